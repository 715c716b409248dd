"""Reads as many consecutive transforms as have a native equivalent."""

import itertools
import sys
from collections.abc import Iterable
from typing import Any

from autotrainer._base._native import native
from autotrainer._data._images import _timm, _torchvision
from autotrainer._data._images._forms import Call, Drawer, Form, call, listed
from autotrainer._data._images._identity import is_altered, is_v2, library_of, name_of, steps_of
from autotrainer._data._indices import NotNative

_TAKE_ARRAYS = "ToTensor", "MaybeToTensor", "ToImage", "ToPILImage"
_CONTAINERS = "RandomApply", "RandomChoice", "RandomOrder"
# These return a plain tensor for one of torchvision's class Image, as most of v1 does.
_UNWRAPPING = "ToPureTensor", "ToPILImage"


def _calls_in(container: Any, parts: Iterable[Any], form: Form) -> list[Call]:
    steps = [step for part in parts for step in steps_of(part)]
    inner = Reading(steps, form)
    if inner.obstacle:
        raise NotNative(f"holds {name_of(steps[inner.count])}, which {inner.obstacle}")
    draws_alike = all(is_v2(step) == is_v2(container) for step in steps)
    if not draws_alike or inner.calls is None or inner.form != form:
        raise NotNative("holds transforms of another library, or changes the image's type")
    return inner.calls


def _container(transform: Any, form: Form) -> list[Call]:
    if name_of(transform) == "RandomApply":
        return [call("random_apply", _calls_in(transform, transform.transforms, form), transform.p)]
    parts = [_calls_in(transform, [part], form) for part in transform.transforms]
    if name_of(transform) == "RandomOrder":
        return [call("random_order", parts)]
    return [call("random_choice", parts, [] if transform.p is None else listed(transform.p))]


def _read(transform: Any, form: Form) -> list[Call] | list[Drawer]:
    name, library = name_of(transform), library_of(transform)
    readers: dict[str, Any] = _timm.READERS if library == "timm" else _torchvision.READERS
    read = (_container if name in _CONTAINERS else readers.get(name)) if library else None
    if read is None or (name == "ImageClassification" and form.is_wrapped):
        raise NotNative("has no native equivalent")
    if is_altered(transform):
        raise NotNative("has a hook or a method of its own")
    if form.holder == "array" and name not in _TAKE_ARRAYS:
        raise NotNative("is given a NumPy array")
    if form.is_wrapped and not is_v2(transform) and name not in ("Normalize", *_UNWRAPPING):
        raise NotNative("is a v1 transform, and is given a tv_tensors.Image")
    steps: list[Call] | list[Drawer] = read(transform, form)
    return steps


def _writes_to_input(transform: Any) -> bool:
    is_timms = library_of(transform) == "timm" and name_of(transform) == "RandomErasing"
    return is_timms or (bool(library_of(transform)) and bool(getattr(transform, "inplace", False)))


class Reading:
    """The first `count` of some transforms as native steps, for images of one form. `obstacle` says
    why the next one is not native, and `form` is that of the output."""

    def __init__(self, transforms: list[Any], form: Form) -> None:
        pillow = getattr(sys.modules.get("PIL"), "__version__", "13")
        native.follow_older_pillow(int(pillow.partition(".")[0]) < 13)
        self.form, self.count, self.obstacle = form, 0, ""
        # The steps in a form that can be compared, or None if Python draws for some.
        self.calls: list[Call] | None = []
        self._steps: list[native.ImageStep | Drawer] = []
        try:
            for transform in transforms:
                self._add(transform)
        except NotNative as cause:
            self.obstacle = str(cause)
        except (TypeError, ValueError, AttributeError, IndexError, RuntimeError) as error:
            cause_given = f" ({error})" if type(error) is ValueError else ""
            self.obstacle = f"has unusual arguments{cause_given}"
        # Stock could write through a view to the tensor that it was given, which a copy would hide.
        rest = transforms if form.is_tensor and self.form.holder == form.holder else []
        if self.count and (writer := next(filter(_writes_to_input, rest), None)):
            self.count, self.obstacle = 0, f"is given a tensor that {name_of(writer)} may write to"
        groups = itertools.groupby(self._steps, lambda step: isinstance(step, native.ImageStep))
        self._groups: list[tuple[bool, list[Any]]] = [(kind, [*steps]) for kind, steps in groups]

    def _add(self, transform: Any) -> None:
        read, form = _read(transform, self.form), self.form
        steps = [each.make() if isinstance(each, Call) else each for each in read]
        for step in steps:
            if isinstance(step, native.ImageStep):
                step.is_v2 = is_v2(transform)
                form = Form(*step.form_after(form.kind, form.channels), form.is_wrapped)
        name = name_of(transform)
        is_wrapped = (form.is_wrapped and is_v2(transform) and name not in _UNWRAPPING) or (
            name == "ToImage"
        )
        self.form, self.count = form._replace(is_wrapped=is_wrapped), self.count + 1
        self._steps += steps
        calls = [each for each in read if isinstance(each, Call)]
        is_plain = self.calls is not None and len(calls) == len(read)
        self.calls = [*(self.calls or []), *calls] if is_plain else None

    def is_random(self) -> bool:
        return self.calls is None or any(step.is_random() for step in self.native_steps())

    def native_steps(self) -> "list[native.ImageStep]":
        return [step for step in self._steps if isinstance(step, native.ImageStep)]

    def add_to(self, planner: "native.ImagePlanner") -> None:
        """Draw the parameters for one image, from the generators that the libraries would use."""
        for are_native, steps in self._groups:
            if are_native:
                planner.add(steps)
            else:
                for draw in steps:
                    draw(planner)
