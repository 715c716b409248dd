"""Runs a pass on worker processes that the program did not ask for, and so must not notice.

The workers are forked anew for each pass. With each batch, a worker sends the fingerprint of its
copy of the data set, and the batch is used only if the program's own data set has the same one at
that moment. Otherwise the program's process makes the batch, exactly as the stock loader would.
"""

import array
import bisect
import functools
import itertools
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from autotrainer import _core
from autotrainer._base import _compat
from autotrainer._base._log import fall_back
from autotrainer._base._object_state import LOCKS, Kind, Uncopyable, kind_of, pickled_state
from autotrainer._base._ranks import rank, world_size
from autotrainer._base._reach import (
    ALWAYS_LIBRARIES,
    attributes_of,
    is_library,
    items_of,
    package_of,
    reachable,
    references_of,
)
from autotrainer._data._fingerprint import Fingerprint, Memo, is_shared_safely, refuse_unshareable
from autotrainer._data._indices import Order, stock_fetcher
from autotrainer._model._random import BatchStreams, is_data_set, is_generator, notable_items
from autotrainer._parallel._isolation import take_own_file_positions

# Workers that have served this many batches have repaid their start.
_BATCHES_TO_REPAY = 64


def _reason(error: Exception) -> str:
    if isinstance(error, Uncopyable):
        return str(error)
    return f"they met an error ({type(error).__name__}: {_core.first_line(str(error))})"


@functools.cache
def _library_generators(package: str) -> list[object]:
    """Return the random generators among the globals of an installed package's loaded modules."""
    if not is_library(package) or package in (*ALWAYS_LIBRARIES, *sys.stdlib_module_names):
        return []
    modules = [m for name, m in list(sys.modules.items()) if name.partition(".")[0] == package]
    return [value for m in modules for value in attributes_of(m).values() if is_generator(value)]


def _parts_of(value: Any) -> list[Any]:
    kind = kind_of(type(value))
    if kind in (Kind.VALUE, Kind.STATELESS) or is_shared_safely(value):
        return []
    refuse_unshareable(value)
    if kind in (Kind.ARRAY, Kind.OPAQUE):
        return [] if kind is Kind.ARRAY else pickled_state(value)
    items = notable_items(value) if kind is Kind.COLLECTION else []
    return [*items, *references_of(value).values(), *_library_generators(package_of(value))]


def obstacle_to_copying(*roots: object) -> str:
    """Return why workers cannot be given copies of these objects, or an empty string."""
    try:
        list(reachable(roots, _parts_of, is_data_set))
    except Exception as error:
        return _reason(error)
    return ""


def counts_epochs(*roots: object) -> bool:
    """Return whether these objects, or any that they hold, may be told the epoch."""
    try:
        held = reachable(roots, _parts_of, is_data_set)
        return any(hasattr(type(value), "set_epoch") for value in held)
    except Exception:
        return True


def _roots_of(loader: DataLoader[Any]) -> dict[str, Any]:
    return {"the data set": loader.dataset, "collate_fn": loader.collate_fn}


def describe_workers(loader: DataLoader[Any]) -> str:
    """Return what a program can notice of the workers that were added to its loader."""
    ahead = loader.num_workers * (loader.prefetch_factor or 0)
    text = (
        f"workers: they start anew in each epoch, and read up to {ahead} batches ahead. Changes to "
        "the data set apply at once, to files after those batches, and to an installed library's "
        "globals in the next epoch. Random augmentation draws other numbers, which follow from "
        "your seeds; later shuffles and dropout masks then differ too"
    )
    with suppress(Exception):  # The first pass names what cannot be compared.
        batches, name = Fingerprint(_roots_of(loader), [], 0, Memo()).lag
        if batches > 1:
            text += (
                f". {name} is too large to compare for each batch: within an epoch, an edit in "
                f"place may take {batches} batches to apply, unless it is of the batch's own whole "
                "samples"
            )
    return text


def _memory_of(value: Any) -> range:
    """Return the addresses through which this part of a batch or data set can be edited."""
    kind = kind_of(type(value))
    if kind is Kind.ARRAY and not isinstance(value, Tensor):
        first = value.__array_interface__["data"][0]
        return range(first, first + value.nbytes * value.flags.writeable)
    if kind is Kind.ARRAY and value.layout == torch.strided:
        storage = value.untyped_storage()
        return range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())
    is_fixed = kind in (Kind.VALUE, Kind.STATELESS, Kind.CODE) or issubclass(type(value), tuple)
    return range(id(value), id(value) + (not is_fixed))


def _inside(value: Any) -> list[Any]:
    kind = kind_of(type(value))
    if kind is Kind.COLLECTION:
        return notable_items(value) or list(itertools.islice(items_of(value), 1))
    return list(attributes_of(value).values()) if kind is Kind.OBJECT else []


def _shares_memory(batch: Any, data: Fingerprint) -> bool:
    """Return whether an edit of the batch would reach the data set, as no worker's batch can."""
    held = sorted((span.start, span.stop) for span in map(_memory_of, data.held.values()) if span)
    starts, ends = (
        [start for start, _ in held],
        list(itertools.accumulate((e for _, e in held), max)),
    )
    spans = filter(None, map(_memory_of, reachable([batch], _inside, is_data_set)))
    return any(
        (before := bisect.bisect_left(starts, span.stop)) and ends[before - 1] > span.start
        for span in spans
    )


def _start_worker(first: Callable[[int], None] | None, worker: int) -> None:
    take_own_file_positions()
    _compat.forget_worker_info()
    if first is not None:
        first(worker)


def _require_free(locks: list[Any]) -> None:
    """A lock that was held during the fork is never released in the worker, which would hang."""
    for lock in locks:
        if not lock.acquire(blocking=False):
            raise Uncopyable("one of the data set's locks was held when they started")
        lock.release()


class _Result(NamedTuple):
    batch: Any = None
    marks: bytes = b""
    drawn_from: tuple[int, ...] = ()
    failure: str = ""


class _Pickled:
    """A result that is pickled already. The queue's own thread would lose an error, and hang."""

    def __init__(self, result: _Result) -> None:
        self._bytes = bytes(ForkingPickler.dumps(result))

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._bytes,)


class _Batches(Dataset[Any]):
    """The data set that the workers see. Its items are whole batches with their fingerprints."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._fetch, self._roots = stock_fetcher(loader, pins=False), _roots_of(loader)
        self.memo, self.streams = Memo(), BatchStreams(rank())
        self.locks: list[Any] = []

    def fingerprint(self, number: int, indices: Any) -> Fingerprint:
        return Fingerprint(self._roots, indices, number, self.memo)

    def __getitem__(self, task: tuple[int, Any]) -> _Pickled:
        number, indices = task
        try:
            _require_free(self.locks)
            self.streams.seed(number)
            batch = self._fetch(indices)
            drawn_from = tuple(self.streams.drawn_from(number))
            marks = array.array("q", self.fingerprint(number, indices).marks).tobytes()
            return _Pickled(_Result(batch, marks, drawn_from))
        except Exception as error:
            return _Pickled(_Result(failure=_reason(error)))


def _tasks(order: Order) -> Iterator[tuple[int, Any]]:
    for number in itertools.count(order.taken):
        if (indices := order.expected(number)) is None:
            return
        yield number, indices


class AddedWorkers(Iterator[Any]):
    """One pass. It makes its first batch here, to see that fetching changes nothing, and then forks
    the workers. After a change it does so again, following a pause that grows each time."""

    def __init__(
        self, loader: DataLoader[Any], order: Order, starts_worker: Callable[[int], None] | None
    ) -> None:
        self._loader, self._order, self._starts_worker = loader, order, starts_worker
        self._pins = loader.pin_memory and torch.accelerator.is_available()
        self._stock, self._batches = stock_fetcher(loader, self._pins), _Batches(loader)
        self._results: Iterator[_Result] | None = None
        self._next_try: float = 0  # The number of the batch at which to try workers again.
        self._pause = 1

    def __next__(self) -> Any:
        number, results, self._results = self._order.taken, self._results, None
        indices = next(self._order)  # At the end, or on an error, `results` goes with its workers.
        if not self._order.is_as_foreseen:
            fall_back("workers", "the sampler has changed during the epoch")
        elif results is not None:
            return self._from_workers(results, number, indices)
        elif number >= self._next_try:
            return self._try_workers(number, indices)
        return self._stock(indices)

    def _give_way(self, reason: str, *, for_now: bool) -> None:
        fall_back("workers", reason)
        if self._order.taken - self._next_try > _BATCHES_TO_REPAY:
            self._pause = 1
        self._next_try = self._order.taken + self._pause if for_now else float("inf")
        self._pause *= 4

    def _from_workers(self, results: Iterator[_Result], number: int, indices: Any) -> Any:
        try:
            result = next(results)
            marks = array.array("q", result.marks).tolist()
            changed = self._batches.fingerprint(number, indices).difference(marks)
        except Exception as error:
            result, changed = _Result(failure=_reason(error)), ""
        if not result.failure and not changed:
            self._results = results
            BatchStreams.advance(result.drawn_from)
            _core.count_use("workers")
            return result.batch
        reason = f"{changed} has changed during the epoch, which their copies cannot follow"
        self._give_way(result.failure or reason, for_now=True)
        return self._stock(indices)  # A bad sample raises the stock loader's error here.

    def _try_workers(self, number: int, indices: Any) -> Any:
        batches = self._batches
        batches.memo = Memo()
        try:
            if obstacle := obstacle_to_copying(*_roots_of(self._loader).values()):
                raise Uncopyable(obstacle)
            before = batches.fingerprint(number, indices)
        except Exception as error:
            self._give_way(_reason(error), for_now=False)
            return self._stock(indices)
        batch = self._stock(indices) if world_size() == 1 else self._with_ranks_streams(indices)
        try:
            after = batches.fingerprint(number, indices)
            if changed := after.difference(before.marks):
                self._give_way(f"making a batch changes {changed}", for_now=True)
            elif _shares_memory(batch, after):
                self._give_way("the batches share memory with the data set", for_now=False)
            elif self._order.expected(number + 1) is not None:
                self._results = self._fork(after)
        except Exception as error:
            self._give_way(_reason(error), for_now=False)
        return batch

    def _with_ranks_streams(self, indices: Any) -> Any:
        """Make a batch here with streams like a worker's, since the ranks may be seeded alike."""
        streams, number = BatchStreams(rank()), self._order.taken - 1
        with streams.generators.kept():
            streams.seed(number)
            batch = self._stock(indices)
            drawn_from = streams.drawn_from(number)
        streams.advance(drawn_from)
        return batch

    def _fork(self, data: Fingerprint) -> Iterator[_Result]:
        self._batches.locks = [value for value in data.held.values() if type(value) in LOCKS]
        self._batches.memo.is_learning = False
        self._batches.streams = BatchStreams(rank())
        loader = DataLoader(
            self._batches,
            batch_size=None,
            sampler=_tasks(self._order),
            num_workers=self._loader.num_workers,
            collate_fn=lambda result: result,
            pin_memory=self._pins,
            timeout=self._loader.timeout,
            worker_init_fn=functools.partial(_start_worker, self._starts_worker),
            multiprocessing_context="fork",
            generator=torch.Generator(),  # Its own draw of a seed must leave the program's alone.
            prefetch_factor=self._loader.prefetch_factor,
        )
        return iter(loader)
