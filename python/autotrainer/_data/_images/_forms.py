"""Describes the images that native transforms take, and the steps that they are read as."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from autotrainer._base._native import native
from autotrainer._data._indices import NotNative


class Form(NamedTuple):
    """The type of an image."""

    holder: str  # "pillow", NumPy's "array" of bytes, or a tensor of "bytes" or "floats".
    channels: int
    is_wrapped: bool = False  # Whether the tensor is one of torchvision's class Image.

    @property
    def is_tensor(self) -> bool:
        return self.holder in ("bytes", "floats")

    @property
    def kind(self) -> str:
        """The holder as the native code knows it, which takes an array for a Pillow image."""
        return self.holder if self.is_tensor else "pillow"


class Sampling(NamedTuple):
    filter: str
    fill: list[int] | None


class Call(NamedTuple):
    """A native step in a form that can be compared: a maker of `ImageStep` and its arguments."""

    maker: str
    arguments: tuple[Any, ...] = ()

    def make(self) -> "native.ImageStep":
        step: native.ImageStep = getattr(native.ImageStep, self.maker)(*map(_made, self.arguments))
        return step


def call(maker: str, *arguments: Any) -> Call:
    return Call(maker, arguments)


def _made(argument: Any) -> Any:
    if isinstance(argument, Sampling):
        return native.Sampling(*argument)
    if isinstance(argument, Call):
        return argument.make()
    return list(map(_made, argument)) if type(argument) is list else argument


# A step whose library draws its parameters in Python, and which then adds them to the plan.
Drawer = Callable[["native.ImagePlanner"], object]

_PILLOW_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}


def filter_of(interpolation: Any) -> str:
    """Return the native name of torchvision's or Pillow's interpolation."""
    given = getattr(interpolation, "value", interpolation)
    name = str(_PILLOW_FILTERS.get(given, given))
    if name not in _PILLOW_FILTERS.values():
        raise NotNative(f"interpolates by {name}")
    return name


def listed(value: Any) -> list[Any]:
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(value) if isinstance(value, Sequence) else [value]


def pair_of(size: Any) -> list[int]:
    return (listed(size) * 2)[:2]


def colour_of(fill: Any, form: Form) -> list[int]:
    levels = listed(0 if fill is None else fill)
    is_plain = all(isinstance(level, int | float) and 0 <= level <= 255 for level in levels)
    if len(levels) not in (1, form.channels) or not is_plain:
        raise NotNative("has an unusual fill")
    if form.is_tensor and any(level % 1 for level in levels):
        raise NotNative("fills a tensor with a fraction")
    return [int(level) for level in (levels * 3)[:3]]


def pixel_limit() -> int:
    """Return the pixel count at which Pillow refuses an image: twice that at which it warns."""
    limit = sys.modules["PIL.Image"].MAX_IMAGE_PIXELS
    return sys.maxsize if limit is None else max(1, int(2 * limit))
