"""Tells whether a transform is a library's own and unchanged, and what it is made of."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from autotrainer._base import _compat
from autotrainer._base._native import native
from autotrainer._base._reach import per_class

_HOMES = {"torchvision.transforms.": "torchvision", "timm.data.": "timm"}
# A transform's methods may come from these packages. Ours stands in for `__call__` during a batch.
_AUTHORS = "torch", "torchvision", "timm", "autotrainer"


def _library_of_class(kind: type) -> str:
    module = str(kind.__module__)
    return next((name for home, name in _HOMES.items() if module.startswith(home)), "")


def library_of(transform: object) -> str:
    """Return the library that defines the transform's class, or "". A subclass may do anything."""
    return _library_of_class(type(transform))


def is_v2(transform: object) -> bool:
    return ".v2." in type(transform).__module__


def name_of(transform: object) -> str:
    return str(getattr(transform, "__name__", type(transform).__name__))


def is_librarys(function: object) -> bool:
    """Return whether a function was written in torch or a library of transforms. `functools.wraps`
    copies a function's names, but its globals tell where it was written."""
    home = getattr(getattr(function, "__func__", function), "__globals__", {})
    return str(home.get("__name__")).partition(".")[0] in _AUTHORS


@per_class
def _methods_of(kind: type) -> frozenset[str]:
    return frozenset(name for name in dir(kind) if callable(getattr(kind, name, None)))


def _classes_of(transform: object) -> list[type]:
    return [kind for kind in type(transform).__mro__ if _library_of_class(kind)]


def _is_patched(transform: object) -> bool:
    members = (member for kind in _classes_of(transform) for member in vars(kind).values())
    methods = (getattr(member, "__func__", member) for member in members)
    return any(callable(m) and not isinstance(m, type) and not is_librarys(m) for m in methods)


def is_altered(transform: object) -> bool:
    """Return whether the program has given the transform a hook, or replaced one of its methods."""
    overrides = not _methods_of(type(transform)).isdisjoint(getattr(transform, "__dict__", {}))
    return overrides or _is_patched(transform) or _compat.has_forward_hooks(transform)


def _sequence_in(transform: Any) -> list[Any] | None:
    """Return the transforms that a container applies in turn, or None for any other transform."""
    is_compose = library_of(transform) == "torchvision" and name_of(transform) == "Compose"
    if not (is_compose or type(transform) is nn.Sequential) or is_altered(transform):
        return None
    parts = transform.transforms if is_compose else transform
    return list(parts) if isinstance(parts, list | tuple | nn.ModuleList | nn.Sequential) else None


def steps_of(transform: Any) -> Iterator[Any]:
    """Yield the single transforms in the order in which they apply, however they are nested."""
    if (parts := _sequence_in(transform)) is None:
        yield transform
    else:
        for part in parts:
            yield from steps_of(part)


def _known_in(value: Any, depth: int = 12) -> Iterator[Any]:
    """Yield the libraries' objects that a transform consists of, each before its parts."""
    if type(value) in (nn.Sequential, nn.ModuleList) or library_of(value):
        yield value
        is_list = isinstance(value, nn.Sequential | nn.ModuleList)
        names = "transforms", "ops", "policy"
        value = list(value) if is_list else [getattr(value, name, None) for name in names]
    if isinstance(value, list | tuple) and depth:
        for part in value:
            yield from _known_in(part, depth - 1)


class TransformWatch:
    """Tells whether a transform is still the same, far more cheaply than reading it again."""

    def __init__(self, transform: Any) -> None:
        self._transform = transform
        parts = [part for part in _known_in(transform) if hasattr(part, "__dict__")]
        classes = dict.fromkeys(kind for part in parts for kind in _classes_of(part))
        self._snapshot = native.snapshot_of([*parts, *classes])

    def holds_for(self, transform: Any) -> bool:
        return transform is self._transform and native.is_as_in_snapshot(self._snapshot)
