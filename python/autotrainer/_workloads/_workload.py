"""`Workload`, a description of training from which any process can build it, and its loading."""

import ast
import dataclasses
import hashlib
import importlib.machinery
import importlib.util
import numbers
import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any


@dataclass
class Workload:
    """Functions that make a data set, a model and an optimizer, and take one training step.

    `make_dataset`, `make_val_dataset` and `make_model` take no arguments; `make_optimizer` gets the
    model. `train_step(model, optimizer, batch, device)` does a whole step and returns the loss; if
    it is None, autotrainer's step runs, with `loss_fn`. Loaders batch by `default_batch_size` and
    `collate_fn`. `name` and `description` label reports.
    """

    name: str
    make_dataset: Callable[[], Any]
    make_model: Callable[[], Any]
    train_step: Callable[[Any, Any, Any, Any], Any] | None
    make_optimizer: Callable[[Any], Any]
    default_batch_size: int = 32
    collate_fn: Callable[[Any], Any] | None = None
    description: str = ""
    make_val_dataset: Callable[[], Any] | None = None
    loss_fn: Callable[..., Any] | None = None
    # The file that the workload was loaded from, and its members as they were then.
    _origin: tuple[Path, list[Any]] | None = field(
        default=None, init=False, repr=False, compare=False
    )

    def __post_init__(self) -> None:
        for name in ("make_dataset", "make_model", "make_optimizer"):
            _require_function(name, getattr(self, name), "a function that makes it")
        for name in ("train_step", "collate_fn", "make_val_dataset", "loss_fn"):
            if getattr(self, name) is not None:
                _require_function(name, getattr(self, name), "a function, or None")
        size = self.default_batch_size
        if not isinstance(size, numbers.Integral) or isinstance(size, bool) or size < 1:
            raise ValueError(f"default_batch_size is {size!r}. Give a whole number from 1.")


def _require_function(name: str, value: object, wanted: str) -> None:
    # A model can be called too, but only its class would make one.
    is_model = hasattr(value, "named_parameters") and not isinstance(value, type)
    if not callable(value) or (name == "make_model" and is_model):
        raise TypeError(f"{name} is a {type(value).__name__}. Give {wanted}.")


def require_workload(workload: object) -> None:
    if not isinstance(workload, Workload):
        raise TypeError(
            f"Expected an autotrainer.Workload, not {type(workload).__name__}. "
            "Make one, or read a file with load_workload(path)."
        )


def _members(workload: Workload) -> list[Any]:
    return [getattr(workload, part.name) for part in dataclasses.fields(workload) if part.init]


def file_of(workload: Workload) -> Path | None:
    """Return the file that the workload was loaded from, or None if it has changed since."""
    if workload._origin is None:
        return None
    path, members = workload._origin
    same = all(now is then for now, then in zip(_members(workload), members, strict=True))
    return path if same else None


def _module_name(path: Path) -> str:
    """Return the file's importable name, so spawned workers can unpickle, or else a unique one."""
    try:
        found = importlib.util.find_spec(path.stem) if path.stem.isidentifier() else None
    except ValueError:  # The name is that of a module without a spec, as __main__ may be.
        found = None
    if found and found.origin == str(path):
        return path.stem
    return "autotrainer_workload_" + hashlib.sha256(os.fsencode(path)).hexdigest()[:12]


def _may_offer(package: str, seen: set[str]) -> bool:
    """Return whether a star import from this package may give get_workload, without running it."""
    if package in sys.stdlib_module_names or package in seen:
        return False
    seen.add(package)
    try:
        spec = importlib.util.find_spec(package)
        if spec is None:  # The script may yet add its folder to the path.
            return True
        folders = map(Path, spec.submodule_search_locations or ())
        files = [file for folder in folders for file in folder.rglob("*.py")]
        sources = (file.read_bytes() for file in files or [Path(str(spec.origin))])
        if "-packages/" in str(spec.origin):  # A library uses exec and the like for other ends.
            return any(re.search(rb"\bget_workload\b", source) for source in sources)
        return any(_may_define(source, seen) for source in sources)
    except (ValueError, SyntaxError, OSError):
        return True


def _may_define(source: bytes, seen: set[str]) -> bool:
    """Return whether code names get_workload, or has an indirect means of defining it."""

    def may(node: ast.AST) -> bool:
        if isinstance(node, ast.ImportFrom) and node.names[0].name == "*":
            return not node.level and _may_offer(str(node.module).partition(".")[0], seen)
        if isinstance(node, ast.Name) and node.id in ("exec", "globals", "__getattr__"):
            return True
        if isinstance(node, ast.FunctionDef) and node.name == "__getattr__":
            return len(node.args.posonlyargs + node.args.args) == 1  # A class's also takes self.
        return any(value == "get_workload" for _, value in ast.iter_fields(node))

    return any(map(may, ast.walk(ast.parse(source))))


def _run_file(path: Path) -> ModuleType:
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))  # Like a script, it may import the files beside it.
    importlib.invalidate_caches()
    name = _module_name(path)
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    spec = importlib.machinery.ModuleSpec(name, loader, origin=str(path))
    spec.has_location = True
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    # Compile the source, since cached bytecode misses an edit that was made within the second.
    code = compile(source := path.read_bytes(), path, "exec", dont_inherit=True)
    # A plain training script must not train before it is refused.
    if _may_define(source, set()):
        exec(code, vars(module))
    return module


def load_workload(path: str | os.PathLike[str]) -> Workload:
    """Run the Python file at `path`, and return what its `get_workload()` returns."""
    file = Path(path).expanduser().resolve()
    remedy = "Give a Python file whose get_workload() returns an autotrainer.Workload."
    if not file.is_file():
        raise FileNotFoundError(f"There is no file {path}. {remedy}")
    try:
        get_workload = getattr(_run_file(file), "get_workload", None)
    except SyntaxError as error:
        where = f"{error.filename or path}, line {error.lineno or 1}"
        raise ValueError(f"{where}: {error.msg}. {remedy}") from error
    if not callable(get_workload):
        raise ValueError(f"{path} defines no get_workload(). {remedy}")
    workload = get_workload()
    if not isinstance(workload, Workload):
        raise ValueError(f"get_workload() in {path} gave {type(workload).__name__}. {remedy}")
    workload._origin = file, _members(workload)
    return workload
