"""Keeps the readings of a data set's transforms, and checks each kind against stock once."""

import threading
from collections.abc import Callable
from typing import Any

import torch

from autotrainer._base._log import fall_back
from autotrainer._data._images._forms import Form
from autotrainer._data._images._identity import TransformWatch, name_of, steps_of
from autotrainer._data._images._reading import Reading
from autotrainer._model._random import Generators

_MOST_PROGRAMS = 64  # A data set may make a new Compose for each sample.
DIFFERS = "gave another result than its library"
SMALL_IMAGE = 1 << 14  # The pixels or values below which the overhead of a call matters.
# torch does these in one pass, or with a view.
_LIGHT_STEPS = {
    *("normalize", "center_crop", "random_crop", "pad", "horizontal_flip", "vertical_flip"),
    *("grayscale", "random_grayscale", "random_erasing"),
}


class Segment:
    """Consecutive transforms that run natively. It has none if the first cannot."""

    def __init__(self, transforms: list[Any], form: Form) -> None:
        self.reading = Reading(transforms, form)
        self.transforms = transforms[: self.reading.count]
        self.names = dict.fromkeys(map(name_of, self.transforms))
        self.kind = (form, *map(type, self.transforms))
        makers = {"drawn"} if self.reading.calls is None else {c.maker for c in self.reading.calls}
        self._only_converts = makers == {"to_tensor"}
        self.is_light = self._only_converts or (form.is_tensor and makers <= _LIGHT_STEPS)

    def gains_nothing_on(self, pixels: int) -> bool:
        """Return whether a light segment is as quick in torch, for an image in memory."""
        return pixels < SMALL_IMAGE if self._only_converts else pixels >= SMALL_IMAGE


class Program:
    """A transform's single steps, and its segments by their first step and their input."""

    def __init__(self, transform: Any) -> None:
        self.steps, self.watch = list(steps_of(transform)), TransformWatch(transform)
        self._segments: dict[tuple[int, Form], Segment] = {}

    def segment_at(self, position: int, form: Form) -> Segment:
        if (position, form) not in self._segments:
            self._segments[position, form] = Segment(self.steps[position:], form)
        return self._segments[position, form]


def _values_of(image: Any) -> torch.Tensor:
    if isinstance(image, torch.Tensor):
        return image.as_subclass(torch.Tensor).double()
    return torch.frombuffer(bytearray(image.tobytes()), dtype=torch.uint8).double()


def _are_close(ours: Any, stock: Any) -> bool:
    """A threshold can turn one level of rounding into many, so only the mean error is bounded."""
    facts = "shape", "dtype", "mode", "width"
    has_other_type = isinstance(ours, torch.Tensor) and type(ours) is not type(stock)
    told = [name for name in facts if not callable(getattr(ours, name, print))]
    if has_other_type or any(getattr(ours, name) != getattr(stock, name, None) for name in told):
        return False
    values, expected = _values_of(ours), _values_of(stock)
    if values.shape != expected.shape:
        return False
    values, expected = values.nan_to_num(0, 0, 0), expected.nan_to_num(0, 0, 0)
    level = 0.01 if getattr(ours, "dtype", None) == torch.float32 else 1
    return bool((values - expected).abs().mean() <= level + (expected.max() - expected.min()) / 50)


class Programs:
    def __init__(self) -> None:
        self._known: dict[int, Program] = {}
        self._default_type = torch.get_default_dtype()
        self.are_short_lived = False  # Whether the data set keeps making new transforms.
        # Whether each kind of segment has matched stock. Another release of a library may differ.
        self.verdicts: dict[tuple[Any, ...], bool] = {}

    def knows(self, transform: Any) -> bool:
        return id(transform) in self._known

    def of(self, transform: Any) -> Program:
        self.are_short_lived |= len(self._known) >= _MOST_PROGRAMS
        if len(self._known) >= _MOST_PROGRAMS or torch.get_default_dtype() != self._default_type:
            self._known, self._default_type = {}, torch.get_default_dtype()
        program = self._known.get(id(transform))
        if program is None or not program.watch.holds_for(transform):
            program = self._known[id(transform)] = Program(transform)
        return program

    def must_check(self, segment: Segment) -> bool:
        """A check rewinds the generators, which must not happen behind the main thread's back."""
        if segment.kind in self.verdicts:
            return False
        return (
            threading.current_thread() is threading.main_thread() or not segment.reading.is_random()
        )

    def checked(self, segment: Segment, ours: Callable[[], Any], stock: Callable[[], Any]) -> Any:
        """Return our result if stock gives the same from the same random numbers, or else its."""
        if segment.reading.is_random():
            with (generators := Generators([])).kept():
                result, states = ours(), generators.read()
            expected = stock()
            is_same = generators.are_at(states) and _are_close(result, expected)
        else:
            is_same = _are_close(result := ours(), expected := stock())
        self.verdicts[segment.kind] = is_same
        if not is_same:
            fall_back("native_loader", f"our version of {' + '.join(segment.names)} {DIFFERS}")
        return result if is_same else expected
