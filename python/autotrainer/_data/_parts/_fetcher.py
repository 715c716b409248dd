"""Makes a loader's batches with its own code, and natively wherever a part of that is known.

The fetcher takes the place of torch's own, in the loop's process or in a worker. The order, the
workers and the random numbers therefore stay those of the stock loader.
"""

import functools
import os
import time
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, default_collate

from autotrainer import _core
from autotrainer._base import _compat
from autotrainer._base._log import fall_back, make_log
from autotrainer._base._native import native
from autotrainer._data._images._cache import SampleCache
from autotrainer._data._indices import as_rows, length_of, stock_fetcher
from autotrainer._data._parts._batch import NativeBatch
from autotrainer._data._parts._collation import Collation
from autotrainer._data._parts._gathering import gathered
from autotrainer._data._parts._hooks import hooks
from autotrainer._data._parts._ledger import Ledger
from autotrainer._data._parts._observed import ObservedCode
from autotrainer._data._parts._programs import Programs
from autotrainer._data._parts._threads import FetchThreads

OWN_CODE = "the data set's own code"
_MOST_LINES = 4
_UNCACHED = (
    "the cache stays empty, since it keeps only images that go from Pillow's `open` or `convert` "
    "straight to a native transform"
)


class Parts:
    """What the passes of one loader share. A copy begins anew, with the same options."""

    def __init__(
        self, cache: SampleCache | None = None, logs: bool = False, only_exact: bool = False
    ) -> None:
        self.cache, self.logs, self.only_exact = cache, logs, only_exact
        self.programs = None if only_exact else Programs()
        self.threads = FetchThreads()
        self.recycler = native.Recycler()  # Holding it keeps batch memory from pass to pass.
        self.are_stand_ins_safe: bool | None = None  # It is None until a batch has been watched.
        self.would_use_stand_ins = False
        self.ledger: Ledger | None = None  # That of the last batch which was not watched.
        self.process = os.getpid()
        self._said: set[object] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return Parts, (self.cache, self.logs, self.only_exact)

    def say(self, topic: object, describe: Callable[[], str]) -> None:
        if self.logs and topic not in self._said and len(self._said) < _MOST_LINES:
            self._said.add(topic)
            make_log().info(f"native loader: {describe()}")


def _as_they_are(samples: Any) -> Any:
    return samples


class PartsFetcher:
    """Stands in for one of torch's fetchers, for a pass of about `batches` batches."""

    def __init__(self, stock: Any, parts: Parts, batches: int, is_worker: bool = False) -> None:
        self.stock, self._parts = stock, parts
        self._is_stream = isinstance(stock.dataset, IterableDataset)
        self._is_worker = is_worker or os.getpid() != parts.process
        self._collation = Collation(0 if self._is_worker else native.spare_cores(), parts.recycler)
        # These two are tried again in each pass, and given up for it if they were in vain.
        self._gathers = self._puts_off_converting = True
        self._batches_until_log = 1 if batches == 1 else 2  # The first batch pays for imports.
        _core.count_use("native_loader")

    def fetch(self, indices: Any) -> Any:
        if _compat.has_function_modes():
            fall_back("native_loader", "a default device or another mode of torch is set")
            return self.stock.fetch(indices)
        parts = self._parts
        cache = parts.cache.opened() if parts.cache else None
        batch = NativeBatch(parts.programs, cache, self._collation)
        batch.uses_stand_ins = bool(parts.are_stand_ins_safe)
        batch.puts_off_converting &= self._puts_off_converting
        outer = hooks.enter(batch)
        try:
            result = self._gathered(indices, batch.ledger)
            result = self._from_samples(indices, batch) if result is None else result
        finally:
            hooks.leave(outer)
            batch.finish()
        self._puts_off_converting &= not batch.has_put_off or "decoding" in batch.ledger.native
        self._log_parts()
        return result

    def _collates_as_stock(self) -> bool:
        is_default = self.stock.collate_fn is default_collate and self.stock.auto_collation
        return bool(is_default) and _compat.collates_as_shipped()

    def _gathered(self, indices: Any, ledger: Ledger) -> Any:
        if self._is_stream or not self._gathers or not self._collates_as_stock():
            return None
        began, rows = time.perf_counter(), as_rows(indices)
        result = gathered(self.stock.dataset, rows, self._collation) if rows else None
        self._gathers = result is not None
        if rows and result is not None:
            ledger.native["gathering whole batches"] = None
            ledger.samples, ledger.native_seconds = len(rows), time.perf_counter() - began
            self._parts.ledger = ledger
        return result

    def _from_samples(self, indices: Any, batch: NativeBatch) -> Any:
        parts, ledger = self._parts, batch.ledger
        is_watched = parts.threads.is_due_for_watching or (
            parts.would_use_stand_ins and parts.are_stand_ins_safe is None
        )
        began, cpu_began = time.perf_counter(), time.thread_time()
        samples = self._watched(indices, batch) if is_watched else self._samples(indices, batch)
        fetched = time.perf_counter()
        own_seconds = fetched - began - ledger.check_seconds
        ledger.stock[OWN_CODE, ""] = max(0, fetched - began - ledger.accounted())
        ledger.samples = len(samples) if self.stock.auto_collation and type(samples) is list else 1
        result = self._collated(samples, batch)
        parts.would_use_stand_ins |= bool(batch.computed_early)
        if not is_watched:
            # The times of threads overlap, and so would not add up.
            parts.ledger = parts.ledger if parts.threads.have_run else ledger
            if not self._is_worker and not self._is_stream and not ledger.check_seconds:
                times = time.perf_counter() - began, own_seconds, time.thread_time() - cpu_began
                parts.threads.note(ledger.samples, *times)
        return result

    def _one_by_one(self, indices: Any) -> Any:
        collate_fn, self.stock.collate_fn = self.stock.collate_fn, _as_they_are
        try:
            return self.stock.fetch(indices)
        finally:
            self.stock.collate_fn = collate_fn

    def _samples(self, indices: Any, batch: NativeBatch) -> Any:
        threads = self._parts.threads
        if not self._is_worker and threads.are_due(indices):
            batch.uses_stand_ins = False  # These threads compute their images themselves.
            if (samples := threads.samples(self.stock.dataset, indices)) is not None:
                return samples
        return self._one_by_one(indices)

    def _watched(self, indices: Any, batch: NativeBatch) -> Any:
        parts, code = self._parts, ObservedCode()
        batch.uses_stand_ins = False
        fetch = functools.partial(code.run, functools.partial(self._one_by_one, indices))
        if parts.threads.is_due_for_watching and not self._is_worker:
            samples = parts.threads.watch(self.stock.dataset, indices, code, fetch)
        else:
            samples = fetch()
        if batch.computed_early and (code.is_whole or parts.are_stand_ins_safe is None):
            are_returned = all(image() is not None for image in batch.computed_early)
            parts.are_stand_ins_safe = (
                code.is_whole and are_returned and not code.may_see_stand_ins()
            )
        elif parts.are_stand_ins_safe is None:
            parts.would_use_stand_ins = False
        return samples

    def _collated(self, samples: Any, batch: NativeBatch) -> Any:
        ledger, began = batch.ledger, time.perf_counter()
        if self._collates_as_stock():
            result = self._collation(samples)
            ledger.native["collation"] = None
            ledger.native_seconds += time.perf_counter() - began
            return result
        batch.uses_stand_ins = False
        batch.compute_stand_ins()
        ledger.native_seconds += time.perf_counter() - began
        began, before = time.perf_counter(), ledger.accounted()
        result = self.stock.collate_fn(samples)
        seconds = time.perf_counter() - began - (ledger.accounted() - before)
        ledger.stock["collate_fn", ""] = seconds
        return result

    def _log_parts(self) -> None:
        parts, self._batches_until_log = self._parts, self._batches_until_log - 1
        if parts.cache:
            parts.cache.warn_of_errors()
        if not parts.logs or self._batches_until_log > 0 or (ledger := parts.ledger) is None:
            return
        parts.say(frozenset(ledger.stock), ledger.__str__)
        if verdict := parts.threads.verdict:
            parts.say(verdict, verdict.__str__)
        if parts.cache and "decoding" not in ledger.native:
            parts.say(parts.cache, _UNCACHED.__str__)


def fetch_function(
    loader: DataLoader[Any], parts: Parts | None, pins: bool
) -> Callable[[Any], Any]:
    """Return a function that makes a batch from indices: with these parts, or as stock does."""
    if parts is None:
        return stock_fetcher(loader, pins)
    fetch = PartsFetcher(_compat.fetcher_of(loader), parts, length_of(loader)).fetch
    return (lambda indices: _compat.pinned(fetch(indices))) if pins else fetch


def use_in(iterator: Any, parts: Parts | None, batches: int) -> None:
    """Have an iterator without workers make its batches with these parts, or as stock does."""
    fetcher = _compat.fetcher_in(iterator)
    stock = fetcher.stock if isinstance(fetcher, PartsFetcher) else fetcher
    _compat.set_fetcher(iterator, stock if parts is None else PartsFetcher(stock, parts, batches))
