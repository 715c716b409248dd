"""Reads torchvision's transforms, v1 and v2, as steps of the native image pipeline."""

import numbers
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from autotrainer._base import _compat
from autotrainer._base._native import native
from autotrainer._base._reach import per_class
from autotrainer._data._indices import NotNative

_WORKING_METHODS = "__call__", "forward", "transform", "get_params", "make_params"
_PILLOW_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}


def _is_torchvisions(transform: object) -> bool:
    """Return whether torchvision defines the transform's class. A subclass may do anything."""
    return type(transform).__module__.startswith("torchvision.transforms.")


def _is_v2(transform: object) -> bool:
    return ".v2." in type(transform).__module__


@per_class
def _methods_of(kind: type) -> frozenset[str]:
    return frozenset(name for name in dir(kind) if callable(getattr(kind, name, None)))


def _is_patched(kind: type) -> bool:
    """Return whether the program has replaced a method that does a torchvision transform's work."""
    homes = (getattr(getattr(kind, name, None), "__globals__", None) for name in _WORKING_METHODS)
    return any(not str(home.get("__name__")).startswith("torch") for home in homes if home)


def _is_altered(transform: object) -> bool:
    own = getattr(transform, "__dict__", {})
    overrides = not _methods_of(type(transform)).isdisjoint(own)
    return overrides or _is_patched(type(transform)) or _compat.has_forward_hooks(transform)


def _name_of(transform: object) -> str:
    return getattr(transform, "__name__", type(transform).__name__)


def _parts_of(transform: Any) -> list[Any] | None:
    """Return the transforms that a container applies in turn, or None for any other transform."""
    if _is_altered(transform):
        return None
    if _is_torchvisions(transform) and _name_of(transform) == "Compose":
        return list(transform.transforms)
    return list(transform) if type(transform) is nn.Sequential else None


def _all_in(transform: Any) -> Iterator[Any]:
    if transform is not None:
        yield transform
        for part in _parts_of(transform) or ():
            yield from _all_in(part)


def steps_of(transform: Any) -> Iterator[Any]:
    """Yield the single transforms in the order in which they apply, however they are nested."""
    return (part for part in _all_in(transform) if _parts_of(part) is None)


class _SameValues:
    """Equals an array for as long as that keeps the values that it has now."""

    def __init__(self, array: Any) -> None:
        self._array, self._values = array, array.tolist()

    def __eq__(self, other: object) -> bool:
        return bool(self._array.tolist() == self._values) and other is self._array


def _frozen(value: Any) -> Any:
    """Return something that equals a transform's attribute until that is edited."""
    if isinstance(value, dict):
        return {key: _frozen(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_frozen, value))
    if isinstance(value, tuple):
        return tuple(map(_frozen, value))
    return _SameValues(value) if hasattr(value, "tolist") else value


class TransformWatch:
    """Tells whether a transform that TransformSteps accepts is still the same, far more cheaply
    than reading it again."""

    def __init__(self, transform: Any) -> None:
        self._transform, self._parts = transform, list(_all_in(transform))
        self._methods = [
            operator.attrgetter(
                "__name__", *(name for name in _WORKING_METHODS if hasattr(type(part), name))
            )
            for part in self._parts
        ]
        self._state = _frozen(self._read())

    def _read(self) -> list[Any]:
        return [
            (methods(type(part)), vars(part))
            for part, methods in zip(self._parts, self._methods, strict=True)
        ]

    def holds_for(self, transform: Any) -> bool:
        try:
            return transform is self._transform and bool(self._state == self._read())
        except (AttributeError, ValueError, RuntimeError):  # An array has replaced a number.
            return False


def _fixed(transform: Any) -> Any:
    """Return a transform that does nearly the same work without random numbers."""
    name, package = _name_of(transform), sys.modules[type(transform).__module__]
    if name == "RandomCrop":
        return package.CenterCrop(transform.size)
    if name == "RandomResizedCrop":
        return package.Resize(transform.size, transform.interpolation, None, transform.antialias)
    return type(transform)(p=1) if name.endswith("Flip") else transform


def fixed_version(transform: Any) -> Any:
    """Return a deterministic version of a transform that TransformSteps accepts."""
    steps = [_fixed(step) for step in steps_of(transform)]
    return sys.modules["torchvision.transforms"].Compose(steps)


def _listed(value: Any) -> list[Any]:
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(value) if isinstance(value, Sequence) else [value]


def _pair(size: Any) -> list[int]:
    return (_listed(size) * 2)[:2]


class TransformSteps:
    """A transform as native steps. Raises NotNative, naming the first step that is unknown."""

    def __init__(self, transform: Any, channels: int) -> None:
        self.steps: list[native.ImageTransform] = []
        self.arguments: list[tuple[Any, ...]] = []  # The steps in a form that can be compared.
        self.values = ""  # The tensor's range: "bytes", "unit" or "levels"; empty if Pillow's.
        self.normalization: tuple[list[float], list[float]] | None = None
        self._channels = channels
        for step in steps_of(transform):
            self._add(step)
        if not self.values:
            raise NotNative("the transforms do not convert the image to a tensor")

    def _add(self, transform: Any) -> None:
        read = _READERS.get(_name_of(transform)) if _is_torchvisions(transform) else None
        try:
            if read is None:
                raise NotNative("has no native equivalent")
            if _is_altered(transform):
                raise NotNative("has a hook or a method of its own")
            read(self, transform)
        except NotNative as cause:
            raise NotNative(f"the transform {_name_of(transform)} {cause}") from None
        except (TypeError, ValueError, AttributeError, IndexError):
            raise NotNative(f"the transform {_name_of(transform)} has unusual arguments") from None

    def _append(self, kind: str, *arguments: Any) -> None:
        self.steps.append(getattr(native.ImageTransform, kind)(*arguments))
        self.arguments.append((kind, *arguments))

    def _filter(self, transform: Any) -> str:
        given = getattr(transform.interpolation, "value", transform.interpolation)
        name = str(_PILLOW_FILTERS.get(given, given))
        if name not in _PILLOW_FILTERS.values():
            raise NotNative(f"interpolates by {name}")
        if self.values and (name != "bilinear" or transform.antialias is not True):
            raise NotNative("resizes a tensor other than by antialiased bilinear interpolation")
        return name

    def _before_normalize(self) -> None:
        if self.normalization:
            raise NotNative("comes after Normalize")

    def _resize(self, transform: Any) -> None:
        sides = [] if transform.size is None else _listed(transform.size)
        size, shorter = (sides, 0) if len(sides) == 2 else ([0, 0], sum(sides))
        longest, kind = transform.max_size or 0, self._filter(transform)
        self._append("resize", size, shorter, longest, kind)

    def _center_crop(self, transform: Any) -> None:
        self._before_normalize()  # The crop may pad, and zero would then not be black.
        self._append("center_crop", _pair(transform.size))

    def _fill(self, transform: Any) -> list[int]:
        fill = _listed(transform.fill or 0)
        if len(fill) not in (1, self._channels) or not isinstance(fill[0], numbers.Real):
            raise NotNative("has an unusual fill")
        if self.values not in ("", "bytes") and any(fill):
            raise NotNative("fills a float tensor with a colour")
        return [int(level) for level in (fill * 3)[:3]]

    def _random_crop(self, transform: Any) -> None:
        self._before_normalize()
        given = _listed(transform.padding or 0)
        padding = [given[i] for i in (0, 2, 1, 3)] if _is_v2(transform) and any(given) else given
        mode, grows = transform.padding_mode, bool(transform.pad_if_needed)
        if mode in ("reflect", "symmetric") and grows and any(padding) and not _is_v2(transform):
            raise NotNative("mirrors its own padding")
        size, fill = _pair(transform.size), self._fill(transform)
        self._append("random_crop", size, (padding * 4)[:4], grows, fill, mode)

    def _random_resized_crop(self, transform: Any) -> None:
        ranges = _listed(transform.scale), _listed(transform.ratio)
        size, kind = _pair(transform.size), self._filter(transform)
        self._append("random_resized_crop", size, *ranges, kind)

    def _horizontal_flip(self, transform: Any) -> None:
        self._append("horizontal_flip", transform.p)

    def _vertical_flip(self, transform: Any) -> None:
        self._append("vertical_flip", transform.p)

    def _to_tensor(self, _: Any) -> None:
        if self.values or torch.get_default_dtype() != torch.float32:
            raise NotNative("does not make float32 from a Pillow image")
        self.values = "unit"

    def _to_bytes(self, _: Any) -> None:
        self.values = self.values or "bytes"

    def _to_dtype(self, transform: Any) -> None:
        if transform.dtype == torch.uint8 and self.values == "bytes":
            return
        if transform.dtype != torch.float32 or not self.values:
            raise NotNative("does not make float32 from a tensor")
        if self.values == "bytes":
            self.values = "unit" if getattr(transform, "scale", True) else "levels"

    def _normalize(self, transform: Any) -> None:
        self._before_normalize()
        if self.values not in ("unit", "levels"):
            raise NotNative("is not given a float tensor")
        mean, spread = ([float(v) for v in _listed(p)] for p in (transform.mean, transform.std))
        self.normalization = mean, spread

    def _keep(self, _: Any) -> None:
        pass


_READERS: dict[str, Callable[[TransformSteps, Any], None]] = {
    "Resize": TransformSteps._resize,
    "CenterCrop": TransformSteps._center_crop,
    "RandomCrop": TransformSteps._random_crop,
    "RandomResizedCrop": TransformSteps._random_resized_crop,
    "RandomHorizontalFlip": TransformSteps._horizontal_flip,
    "RandomVerticalFlip": TransformSteps._vertical_flip,
    "ToTensor": TransformSteps._to_tensor,
    "PILToTensor": TransformSteps._to_bytes,
    "ToImage": TransformSteps._to_bytes,
    "ToDtype": TransformSteps._to_dtype,
    "ConvertImageDtype": TransformSteps._to_dtype,
    "Normalize": TransformSteps._normalize,
    "ToPureTensor": TransformSteps._keep,
    "Identity": TransformSteps._keep,
}
