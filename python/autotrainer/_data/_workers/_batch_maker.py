"""A worker's side of a pass: it makes batches, each with the evidence that the program checks."""

import array
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from autotrainer import _core
from autotrainer._base._object_state import LOCKS, Uncopyable
from autotrainer._base._ranks import rank
from autotrainer._data._fingerprint import Fingerprint, Memo
from autotrainer._data._parts._fetcher import Parts, fetch_function
from autotrainer._data._workers._effects import Effects, Output
from autotrainer._data._workers._large_tables import LargeTables
from autotrainer._model._random import BatchStreams

# A worker makes batches for this many times as long as it reads the large tables.
_WORK_PER_READING = 30


def reason_for(error: BaseException) -> str:
    if isinstance(error, Uncopyable):
        return str(error)
    return f"they met an error ({type(error).__name__}: {_core.first_line(str(error))})"


def roots_of(loader: DataLoader[Any]) -> dict[str, Any]:
    return {"the data set": loader.dataset, "collate_fn": loader.collate_fn}


class Task(NamedTuple):
    number: int
    indices: Any
    is_last: bool  # Whether its worker has no further task in this pass.


class Result(NamedTuple):
    batch: Any = None
    marks: bytes = b""
    drawn_from: tuple[int, ...] = ()
    output: Output | tuple[()] = ()
    written: str = ""  # A large table that this batch or an earlier one has written to.
    failure: str = ""


def failed(error: BaseException) -> Result:
    return Result(failure=reason_for(error))


def _require_free(locks: list[Any]) -> None:
    """A lock that was held during the fork is never released in the worker, which would hang."""
    for lock in locks:
        if not lock.acquire(blocking=False):
            raise Uncopyable("one of the data set's locks was held when they started")
        lock.release()


class BatchMaker:
    """It is made just before the fork, from the program's fingerprint and digests at that time."""

    def __init__(
        self,
        loader: DataLoader[Any],
        data: Fingerprint,
        memo: Memo,
        tables: LargeTables,
        starts_worker: Callable[[int], None] | None,
        parts: Parts | None,
    ) -> None:
        self._loader, self._parts, self._roots = loader, parts, roots_of(loader)
        self._memo, self._tables, self._starts_worker = memo, tables, starts_worker
        self._locks = [value for value in data.held.values() if type(value) in LOCKS]
        self._streams = BatchStreams(rank())

    def start(self, worker: int) -> None:
        if self._parts:
            self._parts.logs &= worker == 0
        self._fetch = fetch_function(self._loader, self._parts, pins=False)
        self._effects, self._last_reading = Effects(), time.monotonic()
        if self._starts_worker is not None:
            self._starts_worker(worker)

    def make(self, task: Task) -> Result:
        _require_free(self._locks)
        self._streams.seed(task.number)
        with self._effects.held_back() as output:
            batch = self._fetch(task.indices)
        drawn_from = tuple(self._streams.drawn_from(task.number))
        marks = Fingerprint(self._roots, task.indices, task.number, self._memo).marks
        packed = array.array("q", marks).tobytes()
        return Result(batch, packed, drawn_from, output, self._written(task))

    def _written(self, task: Task) -> str:
        worked = time.monotonic() - self._last_reading
        if not task.is_last and worked < _WORK_PER_READING * self._tables.seconds:
            return ""
        written, self._last_reading = self._tables.changed(), time.monotonic()
        return written
