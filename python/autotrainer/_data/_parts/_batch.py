"""Does the native work for one batch, as the data set's own code calls for it."""

import math
import time
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor

from autotrainer._base._native import native
from autotrainer._data._images import _stand_ins, _unread
from autotrainer._data._images._forms import Form
from autotrainer._data._images._identity import name_of
from autotrainer._data._images._jobs import Job, Unplannable, describe, form_of, pixels_in
from autotrainer._data._images._stand_ins import StandIn
from autotrainer._data._images._unread import LateLoad
from autotrainer._data._parts._collation import Collation
from autotrainer._data._parts._hooks import current
from autotrainer._data._parts._ledger import Ledger
from autotrainer._data._parts._programs import DIFFERS, SMALL_IMAGE, Programs, Segment

Stock = Callable[[Any, Any], Any]

_MOST_WAITING_BYTES = 64 << 20  # The source pixels that a batch's stand-ins may hold.


def _by_stock(transforms: list[Any], image: Any) -> Any:
    handler, current.handler = current.handler, None
    try:
        for transform in transforms:
            image = transform(image)
        return image
    finally:
        current.handler = handler


def _is_in_a_file(image: Any, form: Form) -> bool:
    return form.holder == "pillow" and bool(_unread.late_load_of(image) or _unread.is_unread(image))


class NativeBatch:
    """Handles the hooks' calls. Without `programs`, transforms and images are left to stock."""

    def __init__(
        self, programs: Programs | None, cache: "native.SampleCache | None", collation: Collation
    ) -> None:
        self.ledger = Ledger()
        self.uses_stand_ins = False
        self.puts_off_converting = programs is not None
        self.has_put_off = False  # Whether the decoding of some image was put off.
        # The images that were computed at once, although they were worth a stand-in.
        self.computed_early: list[weakref.ref[Tensor]] = []
        self._programs, self._cache, self._collation = programs, cache, collation
        self._stand_ins: list[weakref.ref[Tensor]] = []
        self._waiting_bytes = 0
        self._loads: list[weakref.ref[LateLoad]] = []

    def collate(self, samples: Any) -> Any:
        return self._collation(samples)

    def convert(self, image: Any, mode: Any, stock: Stock) -> Any:
        load = _unread.late_load_of(image)
        keeps_levels = load is None or load.file.mode == image.mode or mode == image.mode
        may_put_off = self.puts_off_converting and keeps_levels
        if may_put_off and _unread.converts(image.mode, mode) and (load := self._late_load(image)):
            new, load = _unread.converted(image, load.file, mode)
            self._loads.append(weakref.ref(load))
            return new
        _unread.load_with_path(image)
        return stock(image, mode)

    def _late_load(self, image: Any) -> LateLoad | None:
        load = _unread.late_load_of(image)
        if load is None and _unread.is_unread(image):
            began, self.has_put_off = time.perf_counter(), True
            if load := _unread.put_off(image, self._cache):
                self._loads.append(weakref.ref(load))
            self.ledger.native_seconds += time.perf_counter() - began
        return load

    def transform(self, transform: Any, image: Any, stock: Stock) -> Any:
        if self._programs is None or self._is_not_worth_reading(self._programs, transform, image):
            return stock(transform, image)
        program, position = self._programs.of(transform), 0
        while position < len(program.steps):
            if isinstance(image, StandIn):
                _stand_ins.compute([image], 0)
            form = form_of(image)
            segment = program.segment_at(position, form) if form else None
            obstacle = self._obstacle(self._programs, segment, image, form)
            if form and segment and not obstacle:
                position += len(segment.transforms)
                is_last = position == len(program.steps)
                image = self._natively(self._programs, segment, image, form, is_last)
                continue
            step, position = program.steps[position], position + 1
            began, before = time.perf_counter(), self.ledger.accounted()
            image = stock(step, image) if step is transform else step(image)
            inner = self.ledger.accounted() - before  # The step may have called a Compose.
            self.ledger.stock[name_of(step), obstacle] += time.perf_counter() - began - inner
        return image

    @staticmethod
    def _is_not_worth_reading(programs: Programs, transform: Any, image: Any) -> bool:
        """Reading a transform that is made anew for each sample costs more than a small image."""
        if not programs.are_short_lived or programs.knows(transform):
            return False
        form = form_of(image)
        return form is None or pixels_in(image, form) < SMALL_IMAGE

    @staticmethod
    def _obstacle(
        programs: Programs, segment: Segment | None, image: Any, form: Form | None
    ) -> str:
        if segment is None or form is None:
            return f"is given {describe(image)}"
        if not segment.transforms:
            return segment.reading.obstacle
        if not programs.verdicts.get(segment.kind, True):
            return DIFFERS
        is_light = segment.is_light and segment.gains_nothing_on(pixels_in(image, form))
        return "is as quick in torch" if is_light and not _is_in_a_file(image, form) else ""

    def _natively(
        self, programs: Programs, segment: Segment, image: Any, form: Form, is_last: bool
    ) -> Any:
        load, info = None, {}
        if form.holder == "pillow":
            if (load := self._late_load(image)) is None:
                _unread.load_with_path(image)
            info = image.info
        began, ledger = time.perf_counter(), self.ledger
        ledger.native.update({"decoding": None, **segment.names} if load else segment.names)
        try:
            if programs.must_check(segment):
                result = programs.checked(
                    segment,
                    lambda: Job(segment.reading, image, form, load).result(info),
                    lambda: _by_stock(segment.transforms, image),
                )
                ledger.check_seconds += time.perf_counter() - began
                return result
            job = Job(segment.reading, image, form, load)
        except Unplannable:
            job = None
        if job is None:
            return _by_stock(segment.transforms, image)
        is_large = load is not None or math.prod(job.shape) >= SMALL_IMAGE
        if not (is_last and is_large and job.form.is_tensor):
            result = job.result(info)
        elif self.uses_stand_ins:
            result = self._stand_in_for(job)
        else:
            self.computed_early.append(weakref.ref(result := job.result(info)))
        ledger.native_seconds += time.perf_counter() - began
        return result

    def _stand_in_for(self, job: Job) -> Tensor:
        if self._waiting_bytes > _MOST_WAITING_BYTES:
            self.compute_stand_ins()
        tensor = _stand_ins.stand_in_for(job)
        self._stand_ins.append(weakref.ref(tensor))
        self._waiting_bytes += job.source_bytes
        return tensor

    def compute_stand_ins(self) -> None:
        """Compute the images for which stand-ins are still held."""
        if self._stand_ins:
            held = [each for ref in self._stand_ins if isinstance(each := ref(), StandIn)]
            self._stand_ins, self._waiting_bytes = [], 0
            _stand_ins.compute(held, self._collation.helpers)

    def finish(self) -> None:
        """Leave only ordinary images and tensors with the program, as stock does."""
        self.compute_stand_ins()
        for reference in self._loads:
            if (load := reference()) and load.is_due():
                load()
