"""Hands the calls of a few library methods to the batch that the calling thread is making.

The methods are replaced on their classes, and only while a batch is made. The program's own
objects are never touched, so they print, pickle and change as they always did.
"""

import os
import sys
import threading
from collections.abc import Callable
from typing import Any, Protocol

from autotrainer._base import _compat

_MISSING = object()


class Handler(Protocol):
    def transform(self, transform: Any, image: Any, stock: Callable[[Any, Any], Any]) -> Any: ...
    def convert(self, image: Any, mode: Any, stock: Callable[[Any, Any], Any]) -> Any: ...
    def collate(self, samples: Any) -> Any: ...


class _Current(threading.local):
    handler: Handler | None = None


current = _Current()


class _Hook:
    """Replaces one function, unless the program has replaced it already."""

    def __init__(self, owner: Any, name: str, wrap: Callable[["_Hook"], Any]) -> None:
        self._owner, self._name = owner, name
        self._own: Any = vars(owner).get(name, _MISSING)
        home = getattr(self._own, "__globals__", {}).get("__name__")
        self._is_stock = self._own is _MISSING or home == getattr(
            owner, "__module__", owner.__name__
        )
        self._ours = wrap(self)

    def stock(self, first: Any, *arguments: Any, **options: Any) -> Any:
        if self._own is _MISSING:
            return getattr(super(self._owner, first), self._name)(*arguments, **options)
        return self._own(first, *arguments, **options)

    def install(self) -> None:
        if self._is_stock and vars(self._owner).get(self._name, _MISSING) is self._own:
            setattr(self._owner, self._name, self._ours)

    def remove(self) -> None:
        if vars(self._owner).get(self._name) is not self._ours:
            return
        if self._own is _MISSING:
            delattr(self._owner, self._name)
        else:
            setattr(self._owner, self._name, self._own)


def _for_transform(hook: _Hook) -> Any:
    def call(self: Any, *inputs: Any, **options: Any) -> Any:
        if (handler := current.handler) is None or len(inputs) != 1 or options:
            return hook.stock(self, *inputs, **options)
        return handler.transform(self, inputs[0], hook.stock)

    return call


def _for_convert(hook: _Hook) -> Any:
    def convert(self: Any, mode: Any = None, *arguments: Any, **options: Any) -> Any:
        if (handler := current.handler) is None or arguments or options:
            return hook.stock(self, mode, *arguments, **options)
        return handler.convert(self, mode, hook.stock)

    return convert


def _for_collate(hook: _Hook) -> Any:
    def collate(batch: Any, *, collate_fn_map: Any = None) -> Any:
        is_default = collate_fn_map is _compat.COLLATING.default_collate_fn_map
        if (handler := current.handler) is None or not is_default:
            return hook.stock(batch, collate_fn_map=collate_fn_map)
        return handler.collate(batch)

    return collate


_COLLATE = _Hook(_compat.COLLATING, "collate", _for_collate)
_OF_IMAGES = (
    ("torchvision.transforms.transforms", "Compose", "__call__", _for_transform),
    ("torchvision.transforms._presets", "ImageClassification", "__call__", _for_transform),
    ("torchvision.transforms.v2", "Compose", "__call__", _for_transform),
    ("PIL.Image", "Image", "convert", _for_convert),
)


def stock_collate(samples: Any) -> Any:
    """Collate as torch does. The parts of a sample still come to the batch's handler."""
    return _COLLATE.stock(samples, collate_fn_map=_compat.COLLATING.default_collate_fn_map)


class _Hooks:
    """Keeps the hooks installed while any thread makes a batch."""

    def __init__(self) -> None:
        self._hooks = {("", ""): _COLLATE}
        self._users, self._lock = 0, threading.Lock()
        os.register_at_fork(after_in_child=lambda: setattr(self, "_lock", threading.Lock()))

    def _find_new(self) -> None:
        for module, name, method, wrap in _OF_IMAGES:
            owner = getattr(sys.modules.get(module), name, None)
            if owner is not None and (module, name) not in self._hooks:
                self._hooks[module, name] = _Hook(owner, method, wrap)

    def enter(self, handler: Handler) -> Handler | None:
        """Send this thread's calls to the handler, and return the one that had them."""
        with self._lock:
            if len(self._hooks) <= len(_OF_IMAGES) and "torchvision.transforms" in sys.modules:
                self._find_new()
            self._users += 1
            for hook in self._hooks.values():
                hook.install()
        outer, current.handler = current.handler, handler
        return outer

    def leave(self, outer: Handler | None) -> None:
        current.handler = outer
        with self._lock:
            self._users -= 1
            for hook in () if self._users else self._hooks.values():
                hook.remove()


hooks = _Hooks()
