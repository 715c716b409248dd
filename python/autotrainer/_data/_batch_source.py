"""Takes batches from a user's loader for measuring, without changing what it yields later."""

import copy
import functools
import itertools
import statistics
import time
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch.utils.data import IterableDataset

from autotrainer import _core
from autotrainer._base import _compat
from autotrainer._base._log import make_log
from autotrainer._data._added_workers import counts_epochs, describe_workers, obstacle_to_copying
from autotrainer._data._indices import has_stock_order, stock_fetcher
from autotrainer._data._loader import (
    Loader,
    Resume,
    derive,
    describe_native,
    is_foreign,
    is_native_whole,
    logging_parts,
    seeing_data_as,
    settings_of,
    why_not_native,
)
from autotrainer._data._one_shot import BegunEpoch
from autotrainer._data._parts._fetcher import Parts, fetch_function
from autotrainer._model._batches import tensors_in
from autotrainer._model._random import Generators
from autotrainer._model._undo import data_kept

_NO_BATCH = "The loader yields no batch to measure on. Give it more samples, or drop_last=False."
_CLEARLY_SLOW = 0.2  # The seconds of a batch, beyond which one timing is enough.
_ONE_SHOT = "its sampler cannot be copied for measuring"


def with_spare_sampler(loader: Loader) -> Loader:
    """Return the loader with a copy of its custom sampler, whose state a pass might advance."""
    if is_foreign(loader) or isinstance(loader.dataset, IterableDataset) or has_stock_order(loader):
        return loader
    batches_itself = loader.batch_size is None and loader.batch_sampler is not None
    name = "batch_sampler" if batches_itself else "sampler"
    try:
        spare = copy.deepcopy(getattr(loader, name), {id(loader.dataset): loader.dataset})
    except Exception:  # The sampler is a Python generator, or holds a file or a lock.
        return loader
    return derive(loader, **{name: spare})


def epoch_order(loader: Loader, most_batches: int) -> list[Any] | None:
    """Return an epoch's first batches of indices, or None if they cannot be drawn twice."""
    if is_foreign(loader) or isinstance(loader.dataset, IterableDataset):
        return None
    is_custom = not has_stock_order(loader)
    try:
        sampler = _compat.index_sampler(loader)
        if is_custom:  # It may count epochs.
            sampler = copy.deepcopy(sampler, {id(loader.dataset): loader.dataset})
    except Exception:  # The sampler is a Python generator, or holds a file or a lock.
        return None
    # The copy shares the data set, its class and its closures with the original.
    with Generators([loader]).kept(), data_kept(sampler) if is_custom else nullcontext():
        return [copy.copy(indices) for indices in itertools.islice(sampler, most_batches)]


def fetching(loader: Loader, order: list[Any], *, native: bool = False) -> Loader:
    """Return a loader of just these batches, with one worker if the data set may expect one."""
    workers = 0 if getattr(loader, "_adds_workers", False) else min(1, loader.num_workers)
    settings = _core.LoaderSettings(native=native, workers=workers, prefetch=workers)
    return derive(loader, settings, order=order)


class BatchSource:
    """Supplies a search with a loader's example batch, its traits and batches to time."""

    def __init__(self, loader: Loader) -> None:
        self.loader = loader
        self.begun: Resume | None = None
        self._parts = Parts()  # What one trial has learned of them serves the next.

    @functools.cached_property
    def _order(self) -> list[Any] | None:
        return epoch_order(self.loader, 512)

    @property
    def repeatable(self) -> bool:
        return self._order is not None

    @functools.cached_property
    def example(self) -> Any:
        """The first batch of the next epoch."""
        first = self._take_first() if self._order is None else self._fetch_first(self._order)
        if not first:
            raise ValueError(_NO_BATCH)
        return first[0]

    def _fetch_first(self, order: list[Any]) -> list[Any]:
        with Generators([self.loader]).kept():
            return list(fetching(self.loader, order[:1]))

    def _take_first(self) -> list[Any]:
        epoch = BegunEpoch(self.loader)
        # A loader with `set_epoch` can start again, and must do so after that call.
        if not any(hasattr(part, "set_epoch") for part in self._holders()):
            self.begun = epoch.resume
        return epoch.first

    def _holders(self) -> tuple[object, ...]:
        return self.loader, self.loader.dataset, self.loader.sampler, self.loader.batch_sampler

    def batches(
        self, settings: _core.LoaderSettings, device: torch.device, patience: float = 0
    ) -> Iterator[Any]:
        """Yield the same endless sequence of batches in every trial. An added worker is given up
        if it delivers nothing for `patience` seconds."""
        loader = seeing_data_as(
            self.loader, derive(self.loader, settings, device, order=self._order)
        )
        loader._parts = self._parts
        loader.timeout = patience if loader._adds_workers else loader.timeout
        while True:
            yield from loader

    def _worker_obstacle(self) -> str:
        if isinstance(self.loader.dataset, IterableDataset):
            return "each worker would repeat an IterableDataset's samples"
        if not has_stock_order(self.loader):
            return "workers would read ahead of a custom sampler"
        if any(not tensor.is_cpu for tensor in tensors_in(self.example)):
            return "the data set makes its samples on the GPU"
        return obstacle_to_copying(self.loader.dataset, self.loader.collate_fn)

    def traits(self) -> _core.LoaderTraits:
        if is_foreign(self.loader):
            reason = why_not_native(self.loader)
            return _core.LoaderTraits(
                pinnable=False,
                native_obstacle=reason,
                worker_obstacle=reason,
                resize_obstacle=reason,
            )
        tensors = tensors_in(self.example) if self._order else []
        resizable = self._order and self.loader.batch_size is not None
        return _core.LoaderTraits(
            batch_bytes=sum(tensor.numel() * tensor.element_size() for tensor in tensors),
            pinnable=bool(tensors) and all(tensor.is_cpu for tensor in tensors),
            # A persistent worker would miss changes to the data set between epochs.
            can_persist=not counts_epochs(self.loader.dataset, self.loader.collate_fn),
            native_obstacle=why_not_native(self.loader) or ("" if self._order else _ONE_SHOT),
            is_native_whole=is_native_whole(self.loader),
            worker_obstacle="it is empty" if self._order == [] else self._worker_obstacle(),
            resize_obstacle="" if resizable else "the loader does not batch by a batch_size",
        )

    def with_native_parts(self, traits: _core.LoaderTraits) -> _core.LoaderTraits:
        """Add which parts of a batch the native loader takes, and what the others cost."""
        if traits.native_obstacle or traits.is_native_whole or self.loader.num_workers:
            return traits
        fetch = fetch_function(self.loader, parts := Parts(), pins=False)
        with Generators([self.loader]).kept(), data_kept(self.loader):
            for indices in (self._order or [])[:2]:
                fetch(indices)
        if ledger := parts.ledger:
            traits.native_parts, traits.is_mostly_own_code = str(ledger), ledger.is_mostly_stock()
        return traits

    def batch_seconds(self) -> float | None:
        """Return the time in which a batch is made, or None if that draws random numbers."""
        generators, fetch = Generators([self.loader]), stock_fetcher(self.loader, pins=False)
        before, times = generators.read(), list[float]()
        with generators.kept():
            # The example has warmed the code up. Other samples are not yet in any cache.
            for indices in (self._order or [])[1:4]:
                began = time.perf_counter()
                fetch(indices)
                times.append(time.perf_counter() - began)
                if times[-1] > _CLEARLY_SLOW:
                    break
            return statistics.median_high(times) if times and generators.are_at(before) else None

    def prepared(self, settings: _core.LoaderSettings, device: torch.device) -> Loader:
        """Return the loader for the user's loop, which is their own if nothing has to change."""
        if settings == settings_of(self.loader) and device.type == "cpu" and not self.begun:
            return self.loader
        loader = seeing_data_as(
            self.loader, derive(self.loader, settings, device, begun=self.begun)
        )
        if settings.native and not why_not_native(loader) and not settings_of(self.loader).native:
            make_log().info(f"native loader: {describe_native(logging_parts(loader), device)}")
        if settings.native and is_native_whole(loader):
            return loader
        if loader._adds_workers:
            make_log().info(describe_workers(loader))
        elif loader.num_workers != self.loader.num_workers:
            make_log().info(
                f"workers: {loader.num_workers} instead of {self.loader.num_workers}, so random "
                "augmentation draws other numbers, which follow from your seeds"
            )
        return loader
