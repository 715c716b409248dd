"""Reads a function's source, to tell whether it may write to an object that other calls share."""

import ast
import linecache
import types
from collections.abc import Iterator
from typing import Any

_Function = ast.FunctionDef | ast.Lambda
_CHANGING_METHODS = {
    *("append", "appendleft", "extend", "insert", "pop", "popleft", "popitem", "remove", "clear"),
    *("add", "discard", "update", "setdefault", "sort", "reverse", "move_to_end", "put", "fill"),
    *("seek", "paste", "thumbnail", "putpixel"),
}
# What these methods return shares no memory with their object.
_COPYING_METHODS = {"copy", "clone", "astype", "convert", "crop", "tolist", "split", "to_dict"}


def _definitions_of(code: types.CodeType, names: dict[str, Any]) -> list[_Function]:
    """A lambda cannot be told from the others in its line, so all of those are returned."""
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename, names)))
    except (SyntaxError, ValueError):
        return []
    functions = (node for node in ast.walk(tree) if isinstance(node, _Function))
    return [
        node
        for node in functions
        if getattr(node, "name", "<lambda>") == code.co_name
        and min(each.lineno for each in [node, *getattr(node, "decorator_list", ())])
        == code.co_firstlineno
    ]


def _names_in(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


class _Sharing:
    """Which of a function's values may be shared: all but its variables that hold fresh ones."""

    def __init__(self, function: _Function, code: types.CodeType, names: dict[str, Any]) -> None:
        stored = {
            node.id
            for node in ast.walk(function)
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
        }
        parameters = [node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)]
        modules = {name for name, value in names.items() if isinstance(value, types.ModuleType)}
        self._fresh = (stored - {*parameters, *code.co_freevars}) | (modules - stored)
        # A new object is its constructor's own, and an index is no object to write to.
        self._fresh |= {*parameters[:1]} if code.co_name == "__init__" else set()
        self._fresh |= {*parameters[1:]} if code.co_name == "__getitem__" else set()
        self._modules = modules - stored
        flows = list(self._flows_in(function))
        while (
            shared := {n for to, value in flows if self.is_shared(value) for n in to} & self._fresh
        ):
            self._fresh -= shared

    @staticmethod
    def _flows_in(function: _Function) -> Iterator[tuple[set[str], ast.expr]]:
        """Yield each value that is assigned, with the variables that it goes to or into."""
        for node in ast.walk(function):
            if isinstance(node, ast.Assign):
                plain = (
                    t for t in node.targets if not isinstance(t, ast.Subscript | ast.Attribute)
                )
                yield {name for target in plain for name in _names_in(target)}, node.value
            elif isinstance(node, ast.AnnAssign | ast.NamedExpr) and node.value:
                yield _names_in(node.target), node.value
            elif isinstance(node, ast.For | ast.comprehension):
                yield _names_in(node.target), node.iter
            elif isinstance(node, ast.withitem) and node.optional_vars:
                yield _names_in(node.optional_vars), node.context_expr

    def is_shared(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Name):
            return node.id not in self._fresh
        if isinstance(node, ast.Attribute | ast.Subscript | ast.Starred):
            return self.is_shared(node.value)
        if isinstance(node, ast.Call):
            return self._returns_shared(node)
        is_container = isinstance(node, ast.Tuple | ast.IfExp | ast.BoolOp)
        return is_container and any(map(self.is_shared, ast.iter_child_nodes(node)))

    def _returns_shared(self, call: ast.Call) -> bool:
        name = getattr(call.func, "attr", getattr(call.func, "id", ""))
        if name in ("asarray", "as_tensor", "from_numpy", "frombuffer", "zip", "enumerate"):
            return any(map(self.is_shared, call.args))
        is_builtin = name in ("list", "dict", "set", "int", "float", "len", "range", "open", "str")
        return not is_builtin and name not in _COPYING_METHODS and self.is_shared(call.func)

    def target_of(self, node: ast.AST) -> ast.AST | None:
        """Return the object that this node changes, if it changes one."""
        if isinstance(node, ast.Subscript | ast.Attribute) and not isinstance(node.ctx, ast.Load):
            return node
        if isinstance(node, ast.AugAssign):
            return node.target
        if isinstance(node, ast.keyword) and node.arg in ("out", "dst"):
            return node.value
        if not isinstance(node, ast.Call) or not isinstance(node.func, ast.Attribute):
            return None
        method, is_function = node.func.attr, bool(_names_in(node.func.value) & self._modules)
        if is_function and method in ("copyto", "put", "fill_diagonal") and node.args:
            return node.args[0]
        is_in_place = method.endswith("_") and not method.endswith("__")
        return node.func.value if is_in_place or method in _CHANGING_METHODS else None


def shared_write_in(code: types.CodeType, names: dict[str, Any]) -> str:
    """Return how a function may write to a shared object, or "". `names` are its globals."""
    if code.co_name.startswith("<") and code.co_name != "<lambda>":
        return ""  # A comprehension is read with the function that it is in.
    is_of_a_record = code.co_name == "__init__" or "namedtuple_" in str(names.get("__name__"))
    if code.co_filename == "<string>" and is_of_a_record:
        return ""  # Python has generated this constructor.
    if not (definitions := _definitions_of(code, names)):
        return f"the source of {code.co_name} cannot be read"
    for function in definitions:
        sharing = _Sharing(function, code, names)
        for node in ast.walk(function):
            if isinstance(node, ast.Global | ast.Nonlocal):
                return f"{code.co_name} assigns to {node.names[0]}"
            if (target := sharing.target_of(node)) and sharing.is_shared(target):
                return f"{code.co_name} may write to {ast.unparse(target)}"
    return ""
