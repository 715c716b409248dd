"""Reads timm's transforms as native steps. timm's own code draws their parameters, and is given
stand-ins that add to a plan instead of working on an image."""

import copy
import functools
import random
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autotrainer._base._native import native
from autotrainer._data._images._forms import Call, Drawer, Form, colour_of, filter_of, listed
from autotrainer._data._images._identity import is_altered, is_librarys, library_of, name_of
from autotrainer._data._images._torchvision import pillow_to_tensor, to_tensor
from autotrainer._data._indices import NotNative

Planner = native.ImagePlanner
Step = native.ImageStep

# The native adjustment for each of timm's functions of that name.
_ADJUSTMENTS = {
    **{name: name for name in ("invert", "equalize", "solarize", "solarize_add", "posterize")},
    **{name: name for name in ("contrast", "brightness", "sharpness")},
    "auto_contrast": "autocontrast",
    "color": "saturation",
}
# The matrix of each warp, from its amount and the image's height and width.
_MATRICES: dict[str, Callable[[float, int, int], list[float]]] = {
    "shear_x": lambda amount, *_: [1, amount, 0, 0, 1, 0],
    "shear_y": lambda amount, *_: [1, 0, 0, amount, 1, 0],
    "translate_x_abs": lambda amount, *_: [1, 0, amount, 0, 1, 0],
    "translate_y_abs": lambda amount, *_: [1, 0, 0, 0, 1, amount],
    "translate_x_rel": lambda amount, _, width: [1, 0, amount * width, 0, 1, 0],
    "translate_y_rel": lambda amount, height, _: [1, 0, 0, 0, 1, amount * height],
}


def _any_filter(interpolation: Any) -> str:
    has_choice = isinstance(interpolation, list | tuple)
    return filter_of(random.choice(interpolation) if has_choice else interpolation)


def _random_resized_crop(transform: Any, form: Form) -> list[Drawer]:
    for interpolation in listed(transform.interpolation):
        resize = Step.resize(list(transform.size), 0, 0, filter_of(interpolation))
        resize.form_after(form.kind, form.channels)

    def draw(planner: Planner) -> None:
        shape = torch.empty(0, *planner.size())
        top, left, *size = transform.get_params(shape, transform.scale, transform.ratio)
        planner.add_drawn(Step.crop(top, left, size))
        planner.add_drawn(Step.resize(transform.size, 0, 0, _any_filter(transform.interpolation)))

    return [draw]


def _adjust(kind: str, planner: Planner, amount: float = 0, **_: Any) -> Planner:
    amount = min(max(amount, 0), 8) if kind == "posterize" else amount
    planner.add_drawn(Step.adjust(kind, max(amount, 0) if kind == "solarize" else amount))
    return planner


def _desaturate(planner: Planner, amount: float, **_: Any) -> Planner:
    return _adjust("saturation", planner, min(1, max(0, 1 - amount)))


def _warp(
    name: str, fill: list[int], planner: Planner, amount: float, resample: Any, **_: Any
) -> Planner:
    sampling = native.Sampling(_any_filter(resample), fill)
    if name == "rotate":
        planner.add_rotation(amount, sampling)
    else:
        planner.add_drawn(Step.affine(_MATRICES[name](amount, *planner.size()), sampling))
    return planner


def _planning(operation: Any, form: Form) -> Any:
    """Return a copy of one of timm's augmentations that takes a planner for an image."""
    is_stock = library_of(operation) == "timm" and not is_altered(operation)
    if not is_stock or not is_librarys(operation.aug_fn):
        raise NotNative("has a step of its own")
    name, twin = name_of(operation.aug_fn), copy.copy(operation)
    if name in _ADJUSTMENTS:
        twin.aug_fn = functools.partial(_adjust, _ADJUSTMENTS[name])
    elif name == "desaturate":
        twin.aug_fn = _desaturate
    elif (name == "rotate" or name in _MATRICES) and set(twin.kwargs) == {"fillcolor", "resample"}:
        if len(listed(twin.kwargs["fillcolor"])) != form.channels:
            raise NotNative("has an unusual fill")
        twin.aug_fn = functools.partial(_warp, name, colour_of(twin.kwargs["fillcolor"], form))
    else:
        raise NotNative(f"has the step {name}, which has no native equivalent")
    return twin


def _augmentations(transform: Any, form: Form) -> list[Drawer]:
    if form.holder != "pillow":
        raise NotNative("is not given a Pillow image")
    twin = copy.copy(transform)
    if name_of(transform) == "RandAugment":
        twin.ops = [_planning(operation, form) for operation in transform.ops]
    else:
        twin.policy = [[_planning(each, form) for each in steps] for steps in transform.policy]
    return [twin]


class _Erasable:
    """Stands in for the tensor that timm's RandomErasing writes to."""

    dtype, device = torch.float32, torch.device("cpu")

    def __init__(self, planner: Planner, channels: int) -> None:
        self._planner, self._channels = planner, channels

    def size(self) -> tuple[int, ...]:
        return self._channels, *self._planner.size()

    def __setitem__(self, window: tuple[slice, slice, slice], values: Tensor) -> None:
        _, rows, columns = window
        size = [rows.stop - rows.start, columns.stop - columns.start]
        self._planner.overwrite(rows.start, columns.start, size, values)


def _random_erasing(transform: Any, form: Form) -> list[Drawer]:
    if form.holder != "floats":
        raise NotNative("is not given a tensor of floats")
    if torch.device(getattr(transform, "device", None) or "cpu").type != "cpu":
        raise NotNative("draws on another device")
    return [lambda planner: transform(_Erasable(planner, form.channels))]


READERS: dict[str, Callable[[Any, Form], list[Call] | list[Drawer]]] = {
    "RandomResizedCropAndInterpolation": _random_resized_crop,
    "RandAugment": _augmentations,
    "AutoAugment": _augmentations,
    "RandomErasing": _random_erasing,
    "MaybeToTensor": to_tensor,
    "MaybePILToTensor": pillow_to_tensor,
}
