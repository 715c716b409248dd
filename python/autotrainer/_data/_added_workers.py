"""Runs a pass on worker processes that the program did not ask for, and so must not notice.

The workers are forked anew for each pass. With each batch, a worker sends the fingerprint of its
copy of the data set, and the batch is used only if the program's own data set has the same one at
that moment. Otherwise the program's process makes the batch, exactly as the stock loader would.
"""

import array
import functools
import itertools
import math
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from autotrainer import _core
from autotrainer._base._log import fall_back
from autotrainer._base._object_state import Kind, Uncopyable, kind_of, pickled_state
from autotrainer._base._ranks import rank, world_size
from autotrainer._base._reach import (
    ALWAYS_LIBRARIES,
    attributes_of,
    is_library,
    package_of,
    reachable,
    references_of,
)
from autotrainer._data._fingerprint import Fingerprint, Memo, is_shared_safely, refuse_unshareable
from autotrainer._data._indices import Order
from autotrainer._data._parts._fetcher import Parts, fetch_function
from autotrainer._data._workers._batch_maker import (
    BatchMaker,
    Result,
    Task,
    failed,
    reason_for,
    roots_of,
)
from autotrainer._data._workers._large_tables import LargeTables
from autotrainer._data._workers._pool import Job, Pool
from autotrainer._data._workers._sharing import shares_memory
from autotrainer._model._random import BatchStreams, is_data_set, is_generator, notable_items

# Workers that have served this many batches have repaid their start.
_BATCHES_TO_REPAY = 64
# A worker hangs if a batch takes longer than these seconds, and than this many first batches.
_LEAST_PATIENCE, _PATIENCE_IN_BATCHES = 10.0, 20
# The loaders that get no workers in later passes either.
_given_up = weakref.WeakSet[DataLoader[Any]]()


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
        return reason_for(error)
    return ""


def counts_epochs(*roots: object) -> bool:
    """Return whether these objects, or any that they hold, may be told the epoch."""
    try:
        held = reachable(roots, _parts_of, is_data_set)
        return any(hasattr(type(value), "set_epoch") for value in held)
    except Exception:
        return True


def has_given_up(loader: DataLoader[Any]) -> bool:
    return loader in _given_up


def describe_workers(loader: DataLoader[Any]) -> str:
    """Return what a program can notice of the workers that were added to its loader."""
    ahead = loader.num_workers * (loader.prefetch_factor or 0)
    text = (
        f"workers: they start anew in each epoch, and read up to {ahead} batches ahead. Changes to "
        "the data set apply at once, to files after those batches, and to an installed library's "
        "globals in the next epoch. What the data set writes through native code, a subprocess or "
        "the network happens ahead too, and may be repeated. Random augmentation draws other "
        "numbers, which follow from your seeds; later shuffles and dropout masks then differ too. "
        "A loader that you build with this one's num_workers has plain workers, which see no change"
        " within an epoch"
    )
    with suppress(Exception):  # The first pass names what cannot be compared.
        data = Fingerprint(roots_of(loader), [], 0, Memo())
        batches, name = data.lag
        if batches > 1:
            text += (
                f". {name} is too large to compare for each batch: within an epoch, an edit in "
                f"place may take {batches} batches to apply, unless it is of the batch's own whole "
                "samples, and a write that only later batches make may be noticed too late"
            )
        if unread := LargeTables(data.large.values()).unread:
            names = ", ".join(dict.fromkeys(unread))
            text += f". If making a batch writes to other samples' items of {names}, that is lost"
    return text


def _tasks(order: Order, workers: int) -> Iterator[Task]:
    for number in itertools.count(order.taken):
        if (indices := order.expected(number)) is None:
            return
        yield Task(number, _compact(indices), order.expected(number + workers) is None)


def _compact(indices: Any) -> Any:
    """Copy indices that are views, which would be sent with the sampler's whole tensor."""
    if type(indices) is list and indices and isinstance(indices[0], Tensor):
        return list(map(_compact, indices))
    return indices.clone() if isinstance(indices, Tensor) else indices


class AddedWorkers(Iterator[Any]):
    """One pass. It makes its first batch here, to see that fetching changes nothing, and then forks
    the workers. After a change it does so again, following a pause that grows each time."""

    def __init__(
        self,
        loader: DataLoader[Any],
        order: Order,
        starts_worker: Callable[[int], None] | None,
        parts: Parts | None = None,
    ) -> None:
        self._loader, self._order, self._starts_worker = loader, order, starts_worker
        self._pins = loader.pin_memory and torch.accelerator.is_available()
        self._stock, self._roots = fetch_function(loader, parts, self._pins), roots_of(loader)
        self._parts = parts
        self._pool: Pool | None = None
        # The number of the batch at which to try workers again.
        self._next_try = math.inf if loader in _given_up else 0
        self._pause = 1

    def __next__(self) -> Any:
        number, pool, self._pool = self._order.taken, self._pool, None
        indices = next(self._order)  # At the end, or on an error, `pool` goes with its workers.
        if not self._order.is_as_foreseen:
            fall_back("workers", "the sampler has changed during the epoch")
        elif pool is not None:
            return self._from_workers(pool, number, indices)
        elif number >= self._next_try:
            return self._try_workers(number, indices)
        return self._stock(indices)

    def _give_way(self, reason: str, *, for_now: bool) -> None:
        fall_back("workers", reason)
        if self._order.taken - self._next_try > _BATCHES_TO_REPAY:
            self._pause = 1
        self._next_try = self._order.taken + self._pause if for_now else math.inf
        self._pause *= 4

    def _give_up(self, reason: str) -> None:
        _given_up.add(self._loader)
        self._give_way(f"{reason}. This loader gets none from now on", for_now=False)

    def _fingerprint(self, number: int, indices: Any) -> Fingerprint:
        return Fingerprint(self._roots, indices, number, self._memo)

    def _from_workers(self, pool: Pool, number: int, indices: Any) -> Any:
        result: Result | None = pool.take(self._patience)
        if result is None:
            self._give_up(
                f"they timed out after {self._patience:.1f} s, as happens if the data set "
                "uses threads that were started before the fork"
            )
        elif result.failure:
            self._give_way(result.failure, for_now=True)
        elif self._accepts(result, number, indices):
            self._pool = pool
            BatchStreams.advance(result.drawn_from)
            _core.count_use("workers")
            for repeat in result.output:
                repeat()
            return result.batch
        pool.close()
        return self._stock(indices)  # A bad sample raises the stock loader's error here.

    def _accepts(self, result: Result, number: int, indices: Any) -> bool:
        """Return whether the worker's data set was as the program's is, and otherwise give way."""
        try:
            data, marks = (
                self._fingerprint(number, indices),
                array.array("q", result.marks).tolist(),
            )
            changed = data.difference(marks)
            written = self._written_by_worker(data, marks) if changed else result.written
        except Exception as error:
            self._give_way(reason_for(error), for_now=True)
            return False
        if written:
            self._give_up(
                f"making a batch changes {written}, which is too large to compare each time, so "
                "what their earlier batches wrote to it may be lost"
            )
        elif changed:
            reason = f"{changed} has changed during the epoch, which their copies cannot follow"
            self._give_way(reason, for_now=True)
        return not written and not changed

    def _written_by_worker(self, data: Fingerprint, marks: list[int]) -> str:
        """Return the large table that differs beyond the batch's rows, if the program left it."""
        name = data.late_difference(marks)
        return name if name and name not in (*self._tables.unread, self._tables.changed()) else ""

    def _try_workers(self, number: int, indices: Any) -> Any:
        self._memo = Memo()
        try:
            if obstacle := obstacle_to_copying(*self._roots.values()):
                raise Uncopyable(obstacle)
            before = self._fingerprint(number, indices)
            self._tables = LargeTables(before.large.values())
        except Exception as error:
            self._give_way(reason_for(error), for_now=False)
            return self._stock(indices)
        began = time.monotonic()
        batch = self._stock(indices) if world_size() == 1 else self._with_ranks_streams(indices)
        patience = max(_LEAST_PATIENCE, _PATIENCE_IN_BATCHES * (time.monotonic() - began))
        self._patience = min(patience, self._loader.timeout or math.inf)
        try:
            after = self._fingerprint(number, indices)
            if changed := after.difference(before.marks) or self._tables.changed():
                self._give_way(f"making a batch changes {changed}", for_now=True)
            elif shares_memory(batch, after):
                self._give_way("the batches share memory with the data set", for_now=False)
            elif self._order.expected(number + 1) is not None:
                self._pool = self._fork(after)
        except Exception as error:
            self._give_way(reason_for(error), for_now=False)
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

    def _fork(self, data: Fingerprint) -> Pool:
        self._memo.is_learning = False
        maker = BatchMaker(
            self._loader, data, self._memo, self._tables, self._starts_worker, self._parts
        )
        count, depth = self._loader.num_workers, self._loader.prefetch_factor or 1
        job = Job(maker.start, maker.make, failed)
        return Pool(job, _tasks(self._order, count), count, depth, self._pins)
