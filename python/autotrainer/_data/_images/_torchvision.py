"""Reads torchvision's transforms, v1 and v2, as native steps. Each reader takes the transform and
the form of its input, and may raise NotNative with a reason that can follow its name."""

import math
from collections.abc import Callable
from typing import Any

import torch

from autotrainer._base import _compat
from autotrainer._data._images._forms import (
    Call,
    Form,
    Sampling,
    call,
    colour_of,
    filter_of,
    listed,
    pair_of,
)
from autotrainer._data._images._identity import is_librarys, is_v2, name_of
from autotrainer._data._indices import NotNative

Reader = Callable[[Any, Form], list[Call]]

_AUGMENTATIONS = (
    *("Identity", "ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate", "Brightness", "Color"),
    *("Contrast", "Sharpness", "Posterize", "Solarize", "AutoContrast", "Equalize", "Invert"),
)


def _fill(transform: Any) -> Any:
    if not is_v2(transform):
        return transform.fill
    fills = _compat.fills_of(transform)
    if list(fills) != ["others"]:
        raise NotNative("has a fill for each type of input")
    return fills["others"]


def _ratio(transform: Any) -> list[float]:
    """A v2 transform works from the logarithms of the ratio that it was made with."""
    ratio = listed(transform.ratio)
    logarithms = listed(_compat.log_ratio_of(transform)) if is_v2(transform) else []
    if any(abs(math.log(a) - b) > 1e-5 for a, b in zip(ratio, logarithms, strict=False)):
        raise NotNative("has been given another ratio")
    return ratio


def _resampling(transform: Any, form: Form) -> str:
    if form.is_tensor and transform.antialias is not True:
        raise NotNative("resizes a tensor without antialiasing")
    name = filter_of(transform.interpolation)
    if form.holder == "bytes" and name == "bicubic" and not is_v2(transform):
        raise NotNative("resizes a tensor of uint8 with the bicubic filter")
    return name


def _needs_levels(transform: Any, form: Form) -> None:
    if form.holder == "floats" and not is_v2(transform):
        raise NotNative("is given floats")


def _grayscale(transform: Any, form: Form) -> list[Call]:
    stays_single = form.is_tensor and form.channels == 1 and not is_v2(transform)
    return [] if stays_single else [call("grayscale", transform.num_output_channels)]


def _sampling(transform: Any, form: Form) -> Sampling:
    fill = _fill(transform)
    return Sampling(
        filter_of(transform.interpolation), None if fill is None else colour_of(fill, form)
    )


def _resize_to(size: Any, longest: int | None, interpolation: str) -> Call:
    sides = [] if size is None else listed(size)
    both, shorter = (sides, 0) if len(sides) == 2 else ([0, 0], sum(sides))
    return call("resize", both, shorter, longest or 0, interpolation)


def _resize(transform: Any, form: Form) -> list[Call]:
    return [_resize_to(transform.size, transform.max_size, _resampling(transform, form))]


def _padding_fill(transform: Any, form: Form) -> list[int]:
    if form.is_tensor and not is_v2(transform) and isinstance(transform.fill, list | tuple):
        raise NotNative("fills a tensor with a sequence")
    return colour_of(_fill(transform), form)


def _pad(transform: Any, form: Form) -> list[Call]:
    padding, fill = (listed(transform.padding) * 4)[:4], _padding_fill(transform, form)
    return [call("pad", padding, fill, transform.padding_mode)]


def _random_crop(transform: Any, form: Form) -> list[Call]:
    given = listed(transform.padding or 0)
    padding = [given[i] for i in (0, 2, 1, 3)] if is_v2(transform) and any(given) else given
    mode, grows = transform.padding_mode, bool(transform.pad_if_needed)
    if mode in ("reflect", "symmetric") and grows and any(padding) and not is_v2(transform):
        raise NotNative(f"has padding, pad_if_needed and the padding_mode {mode} together")
    size, fill = pair_of(transform.size), _padding_fill(transform, form)
    return [call("random_crop", size, (padding * 4)[:4], grows, fill, mode)]


def _random_resized_crop(transform: Any, form: Form) -> list[Call]:
    ranges = listed(transform.scale), _ratio(transform)
    size, interpolation = pair_of(transform.size), _resampling(transform, form)
    return [call("random_resized_crop", size, *ranges, interpolation)]


def _maybe_listed(value: Any) -> list[Any] | None:
    return None if value is None else listed(value)


def _random_rotation(transform: Any, form: Form) -> list[Call]:
    degrees, center = listed(transform.degrees), _maybe_listed(transform.center)
    if form.is_tensor and degrees[0] == degrees[1] and degrees[0] % 180 == 90:
        raise NotNative("turns a tensor by a right angle, where every pixel may be a tie")
    sampling = _sampling(transform, form)
    return [call("random_rotation", degrees, bool(transform.expand), center, sampling)]


def _random_affine(transform: Any, form: Form) -> list[Call]:
    shear = _maybe_listed(transform.shear) or []
    ranges = map(_maybe_listed, (transform.degrees, transform.translate, transform.scale))
    rest = _maybe_listed(transform.center), _sampling(transform, form)
    return [call("random_affine", *ranges, shear[:2] or None, shear[2:] or None, *rest)]


def _random_perspective(transform: Any, form: Form) -> list[Call]:
    sampling = _sampling(transform, form)
    return [call("random_perspective", transform.distortion_scale, transform.p, sampling)]


def _color_jitter(transform: Any, _: Form) -> list[Call]:
    ranges = transform.brightness, transform.contrast, transform.saturation, transform.hue
    return [call("color_jitter", *map(_maybe_listed, ranges))]


def _sometimes(kind: str, attribute: str = "") -> Reader:
    def read(transform: Any, form: Form) -> list[Call]:
        if kind in ("posterize", "equalize"):
            _needs_levels(transform, form)
        amount = getattr(transform, attribute) if attribute else 0
        white = {"bytes": 255, "floats": 1}.get(form.holder, math.inf)
        if (kind == "solarize" and amount > white) or (kind == "posterize" and amount < 1):
            raise NotNative(f"has {amount} as its {attribute}")
        return [call("random_apply", [call("adjust", kind, amount)], transform.p)]

    return read


def _gaussian_blur(transform: Any, _: Form) -> list[Call]:
    return [call("gaussian_blur", pair_of(transform.kernel_size)[::-1], listed(transform.sigma))]


def _random_erasing(transform: Any, form: Form) -> list[Call]:
    if not form.is_tensor and not is_v2(transform):
        raise NotNative("is not given a tensor")
    is_noise = transform.value is None or isinstance(transform.value, str)
    value = [0.0] if is_noise else listed(transform.value)
    ranges = listed(transform.scale), _ratio(transform)
    return [call("random_erasing", transform.p, *ranges, value, is_noise)]


def _augmentation_sampling(transform: Any, form: Form, names: tuple[str, ...]) -> Sampling:
    """Check that a v2 transform's table of steps, which programs do edit, is the library's."""
    _needs_levels(transform, form)
    if is_v2(transform):
        table = _compat.augmentations_of(transform)
        is_stock = tuple(table) == names and all(is_librarys(each) for each, _ in table.values())
        if not is_stock:
            raise NotNative("has a table of steps of its own")
    return _sampling(transform, form)


def _rand_augment(transform: Any, form: Form) -> list[Call]:
    sampling = _augmentation_sampling(transform, form, _AUGMENTATIONS[:-1])
    numbers = transform.num_ops, transform.magnitude, transform.num_magnitude_bins
    return [call("rand_augment", *numbers, sampling)]


def _trivial_augment(transform: Any, form: Form) -> list[Call]:
    sampling = _augmentation_sampling(transform, form, _AUGMENTATIONS[:-1])
    return [call("trivial_augment", transform.num_magnitude_bins, sampling)]


def _auto_augment(transform: Any, form: Form) -> list[Call]:
    sampling = _augmentation_sampling(transform, form, _AUGMENTATIONS[1:])
    policy = _compat.policy_of(transform) if is_v2(transform) else transform.policies
    return [call("auto_augment", tuple(tuple(map(tuple, pair)) for pair in policy), sampling)]


def _takes_tensors(transform: Any, form: Form) -> None:
    if form.is_tensor and not is_v2(transform) and not name_of(transform).startswith("Maybe"):
        raise NotNative("is given a tensor")


def to_tensor(transform: Any, form: Form) -> list[Call]:
    _takes_tensors(transform, form)
    if torch.get_default_dtype() != torch.float32:
        raise NotNative("does not make float32")
    return [] if form.is_tensor else [call("to_tensor", "unit")]


def pillow_to_tensor(transform: Any, form: Form) -> list[Call]:
    _takes_tensors(transform, form)
    return _to_image(transform, form)


def _to_image(_: Any, form: Form) -> list[Call]:
    return [] if form.is_tensor else [call("to_tensor", "bytes")]


def _to_pillow(transform: Any, form: Form) -> list[Call]:
    if form.holder == "pillow" and not is_v2(transform):
        raise NotNative("is given a Pillow image")
    if transform.mode not in (None, "L" if form.channels == 1 else "RGB"):
        raise NotNative(f"makes an image of mode {transform.mode}")
    return [call("to_image")]


def _to_dtype(transform: Any, form: Form) -> list[Call]:
    if transform.dtype == torch.uint8 and form.holder == "bytes":
        return []
    if transform.dtype != torch.float32 or not form.is_tensor:
        raise NotNative("does not make float32 from a tensor")
    return [call("to_tensor", "unit" if getattr(transform, "scale", True) else "levels")]


def _normalize(transform: Any, _: Form) -> list[Call]:
    mean, spread = ([float(v) for v in listed(p)] for p in (transform.mean, transform.std))
    return [call("normalize", mean, spread)]


def _preset(transform: Any, form: Form) -> list[Call]:
    return [
        _resize_to(transform.resize_size, None, _resampling(transform, form)),
        call("center_crop", pair_of(transform.crop_size)),
        call("to_tensor", "unit"),
        *_normalize(transform, form),
    ]


READERS: dict[str, Reader] = {
    "Resize": _resize,
    "CenterCrop": lambda transform, _: [call("center_crop", pair_of(transform.size))],
    "Pad": _pad,
    "RandomCrop": _random_crop,
    "RandomResizedCrop": _random_resized_crop,
    "RandomHorizontalFlip": lambda transform, _: [call("horizontal_flip", transform.p)],
    "RandomVerticalFlip": lambda transform, _: [call("vertical_flip", transform.p)],
    "RandomRotation": _random_rotation,
    "RandomAffine": _random_affine,
    "RandomPerspective": _random_perspective,
    "ColorJitter": _color_jitter,
    "Grayscale": _grayscale,
    "RandomGrayscale": lambda transform, _: [call("random_grayscale", transform.p)],
    "RGB": lambda _, form: [call("grayscale", 3)] if form.channels == 1 else [],
    "RandomInvert": _sometimes("invert"),
    "RandomPosterize": _sometimes("posterize", "bits"),
    "RandomSolarize": _sometimes("solarize", "threshold"),
    "RandomAdjustSharpness": _sometimes("sharpness", "sharpness_factor"),
    "RandomAutocontrast": _sometimes("autocontrast"),
    "RandomEqualize": _sometimes("equalize"),
    "GaussianBlur": _gaussian_blur,
    "RandomErasing": _random_erasing,
    "RandAugment": _rand_augment,
    "TrivialAugmentWide": _trivial_augment,
    "AutoAugment": _auto_augment,
    "ToTensor": to_tensor,
    "PILToTensor": pillow_to_tensor,
    "ToImage": _to_image,
    "ToPILImage": _to_pillow,
    "ToDtype": _to_dtype,
    "ConvertImageDtype": _to_dtype,
    "Normalize": _normalize,
    "ImageClassification": _preset,
    "ToPureTensor": lambda *_: [],
    "Identity": lambda *_: [],
}
