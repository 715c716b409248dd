"""Plans the native transforms of single images, and carries the plans out."""

import sys
from typing import Any

import torch
from torch import Tensor

from autotrainer._base._native import native
from autotrainer._data._images._forms import Form, pixel_limit
from autotrainer._data._images._reading import Reading
from autotrainer._data._images._unread import LateLoad

_CHANNELS = {"L": 1, "RGB": 3}
_HOLDERS = {torch.uint8: "bytes", torch.float32: "floats"}
_TO_GREY = [native.ImageStep.grayscale(1)]


def wrapped_class() -> Any:
    return getattr(sys.modules.get("torchvision.tv_tensors"), "Image", None)


def _form_of_tensor(image: Tensor) -> Form | None:
    is_wrapped = type(image) is wrapped_class()
    is_plain = (is_wrapped or type(image) is Tensor) and image.is_cpu and not image.requires_grad
    if not is_plain or image.layout != torch.strided or image.is_nested:
        return None
    shape, holder = image.shape, _HOLDERS.get(image.dtype)
    is_image = len(shape) == 3 and shape[0] in (1, 3) and 0 not in shape
    return Form(holder, shape[0], is_wrapped) if holder and is_image else None


def form_of(image: Any) -> Form | None:
    """Return the form of an image, or None for anything that the native transforms do not take."""
    kind = type(image)
    if kind.__module__.startswith("PIL.") and isinstance(image, sys.modules["PIL.Image"].Image):
        return Form("pillow", _CHANNELS[image.mode]) if image.mode in _CHANNELS else None
    if isinstance(image, Tensor):
        return _form_of_tensor(image)
    if kind is sys.modules["numpy"].ndarray and image.dtype == "uint8" and image.ndim in (2, 3):
        channels = image.shape[2] if image.ndim == 3 else 1
        return Form("array", channels) if channels in (1, 3) and image.size else None
    return None


def describe(image: Any) -> str:
    """Return the type of something that has no form."""
    if isinstance(image, Tensor | sys.modules["numpy"].ndarray):
        return f"{type(image).__name__} of {image.dtype} in {image.ndim} dimensions"
    is_pillows = isinstance(image, sys.modules["PIL.Image"].Image)
    return f"an image of mode {image.mode}" if is_pillows else type(image).__name__


def _size_of(image: Any, form: Form) -> tuple[int, int]:
    if form.holder == "pillow":
        return image.height, image.width
    height, width = image.shape[:2] if form.holder == "array" else image.shape[1:]
    return height, width


def pixels_in(image: Any, form: Form) -> int:
    height, width = _size_of(image, form)
    return height * width


def _source_in(image: Any, form: Form, box: tuple[int, int, int, int]) -> "native.ImageSource":
    """Return a copy of the pixels in a box, since the program may change the image later."""
    left, top, right, bottom = box
    if form.is_tensor:
        part = image.as_subclass(Tensor)[:, top:bottom, left:right]
        layout = torch.contiguous_format if form.holder == "floats" else torch.preserve_format
        return native.ImageSource.in_tensor(part.clone(memory_format=layout))
    if form.holder == "array":
        pixels = image[top:bottom, left:right].tobytes()
    else:
        part = image if box == (0, 0, *image.size) else image.crop(box)
        # Pillow holds 4 bytes for a pixel of 3 channels.
        pixels = part.tobytes("raw", "RGBX") if form.channels == 3 else part.tobytes()
    return native.ImageSource.in_bytes(pixels, bottom - top, right - left)


class Unplannable(Exception):
    """Raised if an image does not suit its transforms, for which the library has its own error."""


class Job:
    """One image's native transforms, with their parameters drawn."""

    def __init__(self, reading: Reading, image: Any, form: Form, load: LateLoad | None) -> None:
        self.form, self._file = reading.form, load.file if load else None
        planner, (height, width) = None, _size_of(image, form)
        try:
            turns_grey = self._file is not None and form.channels == 1 and self._file.mode != "L"
            channels = 3 if turns_grey else form.channels
            planner = native.ImagePlanner(height, width, form.kind, channels, pixel_limit())
            if turns_grey:
                planner.add(_TO_GREY)
            reading.add_to(planner)
        except (RuntimeError, ValueError) as error:
            if planner is not None:
                planner.rewind()
            raise Unplannable(str(error)) from None
        self._plan = planner.finish()
        box = (0, 0, width, height) if self._file else self._plan.narrow_input(height, width)
        self._source = self._file.source if self._file else _source_in(image, form, box)
        pixels = (box[2] - box[0]) * (box[3] - box[1]) if self._source.is_decoded else 0
        self.source_bytes = pixels * (4 * form.channels if form.holder == "floats" else 4)
        self.shape = self._plan.shape
        self.dtype = torch.float32 if self.form.holder == "floats" else torch.uint8

    def _use_pillows_pixels(self) -> None:
        assert self._file is not None
        image = self._file.opened_by_pillow().convert("RGB")
        self._source = _source_in(image, Form("pillow", 3), (0, 0, image.width, image.height))

    def result(self, info: Any) -> Any:
        """Carry out the plan now. A Pillow image gets a copy of `info`."""
        output = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        render([self], [output], 0)
        if self.form.is_tensor:
            return output.as_subclass(wrapped_class()) if self.form.is_wrapped else output
        channels, height, width = self.shape
        mode = "L" if channels == 1 else "RGB"
        image = sys.modules["PIL.Image"].frombytes(mode, (width, height), output.numpy())
        image.info = dict(info)
        return image


def render(jobs: list[Job], outputs: list[Tensor], helpers: int) -> None:
    """Carry out the plans on threads: each into its own tensor, or all into the rows of one."""
    for failed in native.render([(job._plan, job._source) for job in jobs], outputs, helpers):
        job = jobs[failed]
        job._use_pillows_pixels()
        output = outputs[failed] if len(outputs) == len(jobs) else outputs[0][failed]
        native.render([(job._plan, job._source)], [output], 0)
