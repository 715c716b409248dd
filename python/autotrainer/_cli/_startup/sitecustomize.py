"""Starts tuning in each Python process of `autotrainer run --tune`, once it has imported torch.

The command puts this folder on PYTHONPATH, so every interpreter that the script starts runs this
file, with or without autotrainer. It therefore keeps to Python 3.6's syntax, and imports only what
Python has loaded already.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


def _start_tuning() -> None:
    try:
        from autotrainer._cli._tuning import start_tuning

        start_tuning()
    except Exception as error:
        is_absent = isinstance(error, ModuleNotFoundError) and error.name == "autotrainer"
        if not is_absent:
            print(
                "[autotrainer] --tune could not start, so this process runs untuned. "
                f"{type(error).__name__}: {error}",
                file=sys.stderr,
            )


class _ImportWatch:
    """An import finder that starts tuning when torch has loaded, and then removes itself.

    If one of autotrainer's modules is what imports torch, tuning starts when that module has loaded
    too, since the tuner cannot import a module that is half done.
    """

    def __init__(self) -> None:
        self._loading = 0
        self._has_torch = False

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name != "torch" and name.partition(".")[0] != "autotrainer":
            return None
        finders: Any = sys.meta_path
        for finder in finders[finders.index(self) + 1 :] if self in finders else ():
            spec: Any = hasattr(finder, "find_spec") and finder.find_spec(name, path, target)
            if spec:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _WatchedLoader(spec.loader, self)
                return spec  # type: ignore[no-any-return]
        return None

    def load(self, loader: "Any", module: "ModuleType") -> None:
        self._loading += 1
        try:
            loader.exec_module(module)
            self._has_torch |= module.__name__ == "torch"
        finally:
            self._loading -= 1
            if self._has_torch and not self._loading and self in sys.meta_path:
                sys.meta_path.remove(self)
                _start_tuning()


class _WatchedLoader:
    """Stands in for a module's loader until the module runs, which sees only the real one."""

    def __init__(self, loader: "Any", watch: _ImportWatch) -> None:
        self._loader, self._watch = loader, watch

    def __getattr__(self, name: str) -> "Any":
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: "Any") -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._watch.load(self._loader, module)


def _run_hidden_sitecustomize() -> None:
    """Import the sitecustomize that Python would have found without this one, if there is one."""
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)  # The import that runs this file looks for it there.


def _install() -> None:
    folder = __file__.rpartition(os.sep)[0]
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    if "torch" in sys.modules:  # A .pth file has imported it.
        _start_tuning()
    else:
        sys.meta_path.insert(0, _ImportWatch())
    _run_hidden_sitecustomize()


if __name__ == "sitecustomize":
    _install()
