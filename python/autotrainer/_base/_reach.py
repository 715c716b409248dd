"""Finds what an object refers to: attributes, closures, and the globals that its code names.

It runs none of the object's own code, since a proxy may answer any attribute with an error.
"""

import dis
import functools
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")

COLLECTIONS = list, tuple, set, frozenset, deque, dict
CODE = types.FunctionType, types.ModuleType, type
ALWAYS_LIBRARIES = "autotrainer", "torch", "torchvision", "numpy", "PIL"
_FIELDS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}


def per_class(function: Callable[[type], T]) -> Callable[[type], T]:
    """Remember what a function returns for the classes that it has been given lately."""
    return functools.lru_cache(maxsize=4096)(function)


@functools.cache
def is_library(module: object) -> bool:
    """Return whether the module of this name is installed, and so not the program's own code."""
    package = str(module).partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None)
    file = file or getattr(sys.modules.get(str(module)), "__file__", None)
    if not file or package == "__main__":
        return package in sys.stdlib_module_names
    is_installed = "-packages/" in file or file.startswith(sysconfig.get_path("stdlib"))
    return is_installed or package in ALWAYS_LIBRARIES


def package_of(value: Any) -> str:
    """Return the top-level package of a module, or the one that defines any other value's code."""
    kind = type(value)
    if issubclass(kind, types.ModuleType):
        return str(value.__name__).partition(".")[0]
    return str((value if issubclass(kind, CODE) else kind).__module__).partition(".")[0]


@per_class
def slots_of(kind: type) -> list[Any]:
    classes = (base for base in kind.__mro__ if "__slots__" in vars(base))
    fields = (field for base in classes for field in vars(base).values())
    return [field for field in fields if type(field) is types.MemberDescriptorType]


def attributes_of(value: object) -> dict[str, Any]:
    """Return an object's own attributes, including those in slots."""
    found = dict(object.__getattribute__(value, "__dict__")) if type(value).__dictoffset__ else {}
    for slot in slots_of(type(value)):
        with suppress(AttributeError):  # The slot is empty.
            found[slot.__name__] = slot.__get__(value)
    return found


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> tuple[dict[str, None], dict[str, None]]:
    """Return the globals and imports that the code names, and then those with its attributes. They
    are kept apart so that `self.x` is not taken for the `x` of a script's loop."""
    endings = "GLOBAL", "GLOBALS", "NAME", "IMPORT_FROM"
    used = (step.argval for step in dis.get_instructions(code) if step.opname.endswith(endings))
    variables, names = dict.fromkeys(used), dict.fromkeys(code.co_names)
    for part in code.co_consts:
        if type(part) is types.CodeType:
            variables |= names_in(part)[0]
            names |= names_in(part)[1]
    return variables, names


def _data_in(namespace: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in namespace.items()
        if not name.startswith("__") and not issubclass(type(value), CODE)
    }


def _globals_of(function: types.FunctionType) -> dict[str, Any]:
    """Return the globals that a function names, also through the program's other modules."""
    (variables, attributes), own = names_in(function.__code__), function.__globals__
    found = _data_in(own) if "globals" in variables or "eval" in variables else {}
    imported = {
        name: sys.modules[full]
        for name in variables
        for full in (name, f"{own.get('__package__')}.{name}")
        if full in sys.modules and not is_library(full)
    }
    pending, seen = [("", own, variables), ("import ", imported, variables)], set()
    while pending:
        prefix, namespace, names = pending.pop()
        for name in filter(namespace.__contains__, names):
            value = found[prefix + name] = namespace[name]
            if type(value) is types.ModuleType and value not in seen:
                seen.add(value)
                if not is_library(value.__name__):
                    pending.append((f"{value.__name__}.", vars(value), attributes))
    return found


def _of_function(function: types.FunctionType) -> dict[str, Any]:
    found = {**vars(function), **(function.__kwdefaults__ or {}), "defaults": function.__defaults__}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable is not assigned yet.
            found[name] = cell.cell_contents
    return (
        found if is_library(function.__globals__.get("__name__")) else found | _globals_of(function)
    )


def _of_class(kind: type) -> dict[str, Any]:
    if is_library(kind.__module__):
        return {}
    own = {
        name: value
        for name, value in vars(kind).items()
        if not name.startswith(("__", "_abc_")) or (callable(value) and name != "__init__")
    }
    return {**own, "__bases__": kind.__bases__}


def references_of(value: Any) -> dict[str, Any]:
    """Return by name what an object, function, class or module refers to. The items of a collection
    are left out, and so are the globals and class attributes of installed libraries."""
    kind = type(value)
    if kind is types.FunctionType:
        return _of_function(value)
    if issubclass(kind, type):
        return _of_class(value)
    if issubclass(kind, types.ModuleType):
        return {} if is_library(value.__name__) else _data_in(vars(value))
    if kind in (types.BuiltinMethodType, types.MethodWrapperType):
        return {"__self__": value.__self__}
    if kind in _FIELDS:
        return {name: getattr(value, name) for name in _FIELDS[kind]}
    found = attributes_of(value)
    return found if is_library(kind.__module__) else {**found, "__class__": kind}


def items_of(collection: Any) -> Iterable[Any]:
    """Return a collection's values through its built-in base class, whatever a subclass does."""
    if issubclass(type(collection), dict):
        return dict.values(collection)
    base: Any = next(base for base in COLLECTIONS if issubclass(type(collection), base))
    items: Iterable[Any] = base.__iter__(collection)
    return items


def reachable(
    roots: Iterable[object],
    parts_of: Callable[[Any], Iterable[object]],
    is_hub: Callable[[type], bool],
    beside: object = None,
) -> Iterator[object]:
    """Yield, nearest first, each object within ten references of a root or of a hub that is found.
    The search does not pass through `beside`."""
    most_references = 10
    found = {id(beside): beside}  # It keeps the objects alive, so that their ids stay distinct.
    pending = deque((root, 0) for root in roots)
    while pending:
        value, distance = pending.popleft()
        if id(value) not in found:
            found[id(value)] = value
            yield value
            distance = 1 if is_hub(type(value)) else distance + 1
            if distance <= most_references:
                pending.extend((part, distance) for part in parts_of(value))
