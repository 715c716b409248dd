"""One line that makes a PyTorch training loop measurably faster.

The public names are listed in __init__.pyi. Each is loaded when it is first used, so importing
this package loads no ML framework.
"""

import ast
import importlib
from pathlib import Path

from autotrainer import _core
from autotrainer._base import _old_names

_STUB = ast.parse(Path(__file__).with_suffix(".pyi").read_bytes())
_IMPORTS = (line for line in _STUB.body if isinstance(line, ast.ImportFrom))
_HOMES = {entry.name: str(line.module) for line in _IMPORTS for entry in line.names}

__version__ = _core.this_build().version
__all__ = sorted([*_HOMES, "__version__"])
_old_names.install()


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'autotrainer' has no attribute {name!r}")
    if _HOMES[name] == __name__:
        return importlib.import_module(f"{__name__}.{name}")
    try:
        module = importlib.import_module(_HOMES[name])
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise ImportError(
            f"autotrainer.{name} needs torch. Run pip install torch, then autotrainer doctor."
        ) from error
    return globals().setdefault(name, getattr(module, name))


def __dir__() -> list[str]:
    return __all__
