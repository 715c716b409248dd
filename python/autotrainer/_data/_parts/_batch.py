"""Does the native work for one batch, as the data set's own code calls for it."""

import time
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autotrainer._base._native import native
from autotrainer._data._images import _stand_ins, _unread
from autotrainer._data._images._forms import Form
from autotrainer._data._images._identity import name_of
from autotrainer._data._images._jobs import Job, Unplannable, describe, form_of
from autotrainer._data._images._stand_ins import StandIn
from autotrainer._data._images._unread import LateLoad
from autotrainer._data._parts._collation import Collation
from autotrainer._data._parts._hooks import current
from autotrainer._data._parts._ledger import Ledger
from autotrainer._data._parts._programs import DIFFERS, Programs, Segment

_WORTH_A_STAND_IN = 1 << 14  # The values of an image that take longer than making a stand-in.


def _as_stock(work: Callable[..., Any], *arguments: Any) -> Any:
    handler, current.handler = current.handler, None
    try:
        return work(*arguments)
    finally:
        current.handler = handler


def _apply_all(transforms: list[Any], image: Any) -> Any:
    for transform in transforms:
        image = transform(image)
    return image


class NativeBatch:
    """Handles the hooks' calls. Without `programs`, transforms and images are left to stock."""

    def __init__(
        self,
        programs: Programs | None,
        cache: "native.SampleCache | None",
        collation: Collation,
        may_wait: bool,
    ) -> None:
        self.ledger = Ledger()
        self.may_wait = may_wait  # Whether stand-ins may take the place of images.
        self.could_wait = False  # Whether an image was large enough for that.
        self._programs, self._cache, self._collation = programs, cache, collation
        self._stand_ins: list[weakref.ref[Tensor]] = []
        self._loads: list[LateLoad] = []

    def collate(self, samples: Any) -> Any:
        return self._collation(samples)

    def convert(self, image: Any, mode: Any, stock: Callable[[Any, Any], Any]) -> Any:
        load = _unread.late_load_of(image)
        keeps_levels = load is None or load.file.mode == image.mode or mode == image.mode
        if keeps_levels and _unread.converts(image.mode, mode) and (load := self._late_load(image)):
            new, load = _unread.converted(image, load.file, mode)
            self._loads.append(load)
            return new
        self._load_with_path(image)
        return stock(image, mode)

    def _late_load(self, image: Any) -> LateLoad | None:
        load = _unread.late_load_of(image)
        if load is None and self._programs is not None and _unread.is_unread(image):
            began = time.perf_counter()
            if load := _unread.put_off(image, self._cache):
                self._loads.append(load)
            self.ledger.native_seconds += time.perf_counter() - began
        return load

    @staticmethod
    def _load_with_path(image: Any) -> None:
        try:
            image.load()
        except Exception as error:
            raise _unread.with_path(error, getattr(image, "filename", "")) from None

    def transform(self, transform: Any, image: Any, stock: Callable[[Any, Any], Any]) -> Any:
        if self._programs is None:
            return stock(transform, image)
        program, position = self._programs.of(transform), 0
        while position < len(program.steps):
            if isinstance(image, StandIn):
                _stand_ins.compute([image], 0)
            form = form_of(image)
            segment = program.segment_at(position, form) if form else None
            if form and segment and segment.transforms and self._matches(segment):
                position += len(segment.transforms)
                image = self._natively(segment, image, form, position == len(program.steps))
                continue
            step, position = program.steps[position], position + 1
            began, before = time.perf_counter(), self.ledger.accounted()
            reason = self._obstacle(segment, image)
            image = stock(step, image) if step is transform else step(image)
            if step is transform or not self._is_hooked(step):
                inner = self.ledger.accounted() - before
                self.ledger.stock[name_of(step), reason] += time.perf_counter() - began - inner
        return image

    @staticmethod
    def _is_hooked(step: Any) -> bool:
        """Such a step has entered the ledger through its own call."""
        return getattr(type(step).__call__, "__module__", "").startswith("autotrainer.")

    def _matches(self, segment: Segment) -> bool:
        return self._programs is not None and self._programs.verdicts.get(segment.kind, True)

    @staticmethod
    def _obstacle(segment: Segment | None, image: Any) -> str:
        if segment is None:
            return f"is given {describe(image)}"
        return DIFFERS if segment.transforms else segment.reading.obstacle

    def _natively(self, segment: Segment, image: Any, form: Form, is_last: bool) -> Any:
        assert self._programs is not None
        load = self._late_load(image) if form.holder == "pillow" else None
        if form.holder == "pillow" and load is None:
            self._load_with_path(image)
        began, ledger = time.perf_counter(), self.ledger
        info = image.info if form.holder == "pillow" else {}
        if load:
            ledger.native["decoding"] = None
        ledger.native.update(segment.names)
        try:
            if segment.kind not in self._programs.verdicts:
                result = self._programs.checked(
                    segment,
                    lambda: Job(segment.reading, image, form, load).result(info),
                    lambda: _as_stock(_apply_all, segment.transforms, image),
                )
                ledger.check_seconds += time.perf_counter() - began
                return result
            job = Job(segment.reading, image, form, load)
        except Unplannable:
            job = None
        if job is None:
            return _as_stock(_apply_all, segment.transforms, image)
        result = self._stand_in_for(job, load is not None) if is_last else None
        result = job.result(info) if result is None else result
        ledger.native_seconds += time.perf_counter() - began
        return result

    def _stand_in_for(self, job: Job, decodes: bool) -> Tensor | None:
        is_large = torch.Size(job.shape).numel() >= _WORTH_A_STAND_IN
        if not job.form.is_tensor or not (is_large or decodes):
            return None
        self.could_wait = True
        if not self.may_wait:
            return None
        tensor = _stand_ins.stand_in_for(job)
        self._stand_ins.append(weakref.ref(tensor))
        return tensor

    def compute_stand_ins(self) -> None:
        """Compute the images for which stand-ins are still held."""
        if self._stand_ins:
            held = [each for ref in self._stand_ins if isinstance(each := ref(), StandIn)]
            self._stand_ins = []
            _stand_ins.compute(held, self._collation.helpers)

    def finish(self) -> None:
        """Leave only ordinary images and tensors with the program, as stock does."""
        self.compute_stand_ins()
        for load in self._loads:
            if load.is_due():
                load()
