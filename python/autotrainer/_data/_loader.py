"""The DataLoader that `prepare` and `fast_loader` return, and `derive`, which makes it."""

import copy
import functools
import itertools
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from autotrainer import _core
from autotrainer._base import _compat
from autotrainer._base._log import is_verbose, make_log, name_ignored
from autotrainer._data._added_workers import AddedWorkers
from autotrainer._data._images._cache import SampleCache
from autotrainer._data._images._identity import library_of
from autotrainer._data._indices import (
    NotNative,
    Order,
    foresee,
    has_stock_order,
    length_of,
    read_ahead,
)
from autotrainer._data._native_loader import Uploads, bound_for, native_source, why_not_whole
from autotrainer._data._parts._fetcher import Parts, use_in
from autotrainer._data._parts._in_workers import start_with_parts
from autotrainer._data._split_order import CountedPass, EpochCounter, samplers_of
from autotrainer._data._split_stream import SplitStream
from autotrainer._model._batches import to_device
from autotrainer._model._placing._unplaced import Placement, PlacingPass
from autotrainer._parallel._streams import start_pass

Loader = DataLoader[Any]
# Returns the epoch that was begun to get an example, or None if a new one must begin instead.
Resume = Callable[[], Iterator[Any] | None]


class _Pass(itertools.chain):  # type: ignore[type-arg]
    """An iterator over batches that has a length, as a DataLoader's iterator does. Its base class
    passes the batches on without a Python call."""

    _loader: Loader

    def __new__(cls, batches: Iterator[Any], loader: Loader) -> "_Pass":
        new = super().__new__(cls, batches)
        new._loader = loader
        return new

    def __len__(self) -> int:
        return len(self._loader)


class PreparedLoader(DataLoader[Any]):
    """A DataLoader that draws the same random numbers and batches as the one it was made from."""

    _native = False
    _parts: Parts | None = None  # They serve if the batches cannot be native as a whole.
    _has_workers_of_parts = False
    _device: torch.device | None = None
    # With this, batches go to that device only if the script turns out not to move them itself.
    _placement: Placement | None = None
    # A loader of the user's own class, whose batches are only passed on.
    _foreign: Loader | None = None
    _begun: Resume | None = None
    # How far the original's workers read ahead, and whether they outlive an epoch.
    _ahead = 0
    _seeds_once = False
    _seeded = False
    _seed = 0  # The seed of this epoch's random transforms.
    # Whether the workers are ours, and so must not be noticed, and what each of them runs first.
    _adds_workers = False
    _starts_worker: Callable[[int], None] | None = None
    # The loader that this rank has a share of, and the splitter if its data is a stream.
    _whole: Loader | None = None
    _stream: SplitStream | None = None
    _rank = 0  # The rank that is mixed into the seeds of random transforms.
    _epochs: EpochCounter | None = None

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if self._epochs:
            draws_early = bool(self.num_workers or self._ahead)
            return _Pass(CountedPass(self._epochs, self._batches, draws_early), self)
        return _Pass(self._batches(), self) if self._stream else self._batches()

    def _batches(self) -> Iterator[Any]:
        if self._placement is None or self._placement.loader_moves:
            return self._batches_on(self._device)
        return _Pass(map(PlacingPass(self._placement), self._batches_on(None)), self)

    def _batches_on(self, device: torch.device | None) -> Iterator[Any]:
        if self._native and not self._has_workers_of_parts:
            with suppress(NotNative):  # The parts say what is native then.
                return _Pass(self._native_batches(device), self)
            # Workers that have started keep their state.
            self._has_workers_of_parts = self.num_workers > 0
        stream = self._stream
        batches = stream.for_training(self._stock_batches) if stream else self._stock_batches()
        if device is None:
            return batches
        return _Pass(map(functools.partial(to_device, device=device), batches), self)

    def _native_batches(self, device: torch.device | None) -> Iterator[Any]:
        source = native_source(self, self._parts.cache if self._parts else None)
        order = iter(_compat.index_sampler(self))
        self._draw_seed()
        _core.count_use("native_loader")
        # The original's workers would begin to draw the order now, so the forecast must too.
        foreseen = read_ahead(foresee(self), min(1, self._ahead))
        order = read_ahead(order, self._ahead)
        batches = source.batches(order, self._seed, bound_for(self, self._device), foreseen)
        if device is None:
            return batches
        # Asking for a batch beyond the last could make the sampler draw too early.
        return Uploads(batches, device, length_of(self) - 1 if has_stock_order(self) else 0)

    def _guarded_batches(self) -> Iterator[Any]:
        order = iter(_compat.index_sampler(self))
        self._draw_seed()
        foreseen = Order(order, foresee(self))
        return _Pass(AddedWorkers(self, foreseen, self._starts_worker, self._used_parts()), self)

    def _used_parts(self) -> Parts | None:
        self._parts = self._parts or Parts()
        return self._parts if self._native else None

    def _start_pass(self) -> Iterator[Any]:
        start, parts = super().__iter__, self._used_parts()
        if parts is None:
            return start()
        if self.num_workers:
            _core.count_use("native_loader")
            batches: Iterator[Any] = start_with_parts(self, parts, start)
            parts.logs = False  # A worker has logged its parts.
            return batches
        use_in(batches := start(), parts, length_of(self))
        return batches

    def _stock_batches(self) -> Iterator[Any]:
        begun, self._begun = self._begun, None
        if begun is not None and (resumed := begun()) is not None:
            return resumed
        if self._foreign is not None:
            return start_pass(self._foreign, self._rank, self._foreign.__iter__)
        if self.pin_memory:
            _core.count_use("pin_memory")
        if self.num_workers and self._adds_workers:
            return self._guarded_batches()
        if self.num_workers:
            _core.count_use("workers")
        self._seeded = True
        return start_pass(self, self._rank, self._start_pass)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), _compat.LOADER_ITERATOR: None}

    def _draw_seed(self) -> None:
        """Draw the seed that a DataLoader draws for its workers, even if it has none. Without that
        draw, every later shuffle and dropout mask would change."""
        if self._seeds_once and self._seeded:
            self._seed = _core.epoch_seed(self._seed, 1)
        else:
            self._seed = int(torch.empty((), dtype=torch.int64).random_(generator=self.generator))
            self._seed = _core.epoch_seed(self._seed, self._rank) // 2 if self._rank else self._seed
        self._seeded = True

    def __len__(self) -> int:
        batches = super().__len__() if self._foreign is None else len(self._foreign)
        return self._stream.length(batches) if self._stream else batches

    def __getattr__(self, name: str) -> Any:
        if self._foreign is None:
            raise AttributeError(f"'DataLoader' object has no attribute {name!r}")
        return getattr(self._foreign, name)


def require_loader(loader: object) -> None:
    if not isinstance(loader, DataLoader):
        raise TypeError(
            f"Expected a torch.utils.data.DataLoader, not {type(loader).__name__}. "
            "Wrap the data in one."
        )


def is_foreign(loader: Loader) -> bool:
    """Return whether the loader is a subclass with behaviour that a copy would lose."""
    if isinstance(loader, PreparedLoader):
        return loader._foreign is not None
    own = (
        name
        for kind in type(loader).__mro__
        if not issubclass(DataLoader, kind)
        for name in vars(kind)
    )
    return any(not name.startswith("__") or name in ("__iter__", "__len__") for name in own)


def settings_of(loader: Loader) -> _core.LoaderSettings:
    return _core.LoaderSettings(
        native=isinstance(loader, PreparedLoader) and loader._native,
        workers=loader.num_workers,
        prefetch=loader.prefetch_factor or 0,
        persistent=bool(loader.persistent_workers),
        pin_memory=bool(loader.pin_memory),
    )


def _replace(loader: Loader, attributes: dict[str, Any]) -> None:
    """Set attributes that DataLoader refuses to have assigned, also on a foreign loader inside."""
    vars(loader).update(attributes)
    if attributes and isinstance(loader, PreparedLoader) and loader._foreign is not None:
        loader._foreign = copy.copy(loader._foreign)
        _replace(loader._foreign, {**attributes, _compat.LOADER_ITERATOR: None})


def derive(
    loader: Loader,
    settings: _core.LoaderSettings | None = None,
    device: torch.device | None = None,
    *,
    order: Any = None,
    begun: Resume | None = None,
    **batching: Any,
) -> PreparedLoader:
    """Return a loader of the same data that yields on `device`, and leave `loader` as it is.

    `settings` replace the loader's own. `batching` may replace `sampler`, `batch_size` and
    `drop_last`; `order` gives the indices outright. `begun` replaces the first epoch's batches.
    """
    new, settings = object.__new__(PreparedLoader), settings or settings_of(loader)
    vars(new).update(
        {**vars(loader), _compat.LOADER_ITERATOR: None},
        _native=settings.native,
        _parts=copy.copy(vars(loader).get("_parts"))
        if isinstance(loader, PreparedLoader)
        else None,
        _has_workers_of_parts=False,
        _device=None if device is None or device.type == "cpu" else device,
        _placement=None,
        _begun=begun,
        num_workers=settings.workers,
        prefetch_factor=settings.prefetch if settings.workers else None,
        persistent_workers=settings.persistent and settings.workers > 0,
        pin_memory=settings.pin_memory,
    )
    if not isinstance(loader, PreparedLoader):
        new._foreign = loader if is_foreign(loader) else None
        new._ahead = loader.num_workers * (loader.prefetch_factor or 0)
        seed = _compat.seed_of_workers(loader)
        new._seeds_once, new._seeded = loader.persistent_workers, seed is not None
        new._seed = seed or 0
    _replace(new, batching)
    if batching and new.batch_size is not None:
        order = BatchSampler(new.sampler, new.batch_size, new.drop_last)
    if order is not None:
        _replace(new, {"sampler" if new.batch_sampler is None else "batch_sampler": order})
    return new


def seeing_data_as(loader: Loader, derived: PreparedLoader) -> PreparedLoader:
    """Make `derived` see its data set as `loader` does, although it may have more workers."""
    has_none = not loader.num_workers or getattr(loader, "_adds_workers", False)
    derived._adds_workers = has_none and derived.num_workers > 0 and derived._foreign is None
    vars(derived)["persistent_workers"] &= not has_none and loader.persistent_workers
    return derived


def move_only_if_needed(loader: Loader) -> None:
    """Have a prepared loader leave its batches in host memory for a script that moves them."""
    if isinstance(loader, PreparedLoader) and loader._device is not None:
        loader._placement = Placement(loader._device)


def why_not_native(loader: Loader) -> str:
    """Return why the native loader cannot serve this one, or an empty string."""
    if obstacle := _core.TechniqueFilter().obstacle_to("native_loader"):
        return obstacle
    if is_foreign(loader):
        return "the loader is of a class with behaviour of its own"
    held = getattr(loader.dataset, "__dict__", {}).values()
    may_transform = isinstance(loader.dataset, IterableDataset) or any(map(library_of, held))
    return "the loader does not batch" if loader.batch_sampler is None and not may_transform else ""


def is_native_whole(loader: Loader) -> bool:
    """Return whether the native loader would make whole batches, and so replace any workers."""
    return not why_not_native(loader) and not why_not_whole(loader)


def describe_native(loader: Loader, device: torch.device | None) -> str:
    """Return how the native loader serves this one, and when it sees changes to the data."""
    if cause := why_not_whole(loader):
        where = "in the workers" if loader.num_workers else "in this process"
        return (
            f"{cause}, so the loader's own code runs, {where}. The transforms, decoding and "
            "collation that it calls are native where they are known, with the same random "
            "numbers; warps, blurs and transforms of tensors may round differently"
        )
    notes = [native_source(loader).method]
    if device is not None and device.type != "cpu":
        notes.append("each batch is made and copied one step ahead")
    if loader.num_workers:
        notes.append("unlike the workers that it replaces, it sees changes to the data set at once")
    return "; ".join(notes)


def logging_parts(loader: PreparedLoader, cache: SampleCache | None = None) -> PreparedLoader:
    """Have the loader say, with its first batches, which of their parts are native."""
    kept = loader._parts.cache if loader._parts else None
    loader._parts = Parts(cache or kept, logs=is_verbose())
    return loader


def _say_what_is_cached(loader: Loader, cache: SampleCache) -> None:
    if is_native_whole(loader) and not native_source(loader).reads_files:
        make_log().warn("ignored: cache (the data set is in memory already)")
    else:
        make_log().info(
            f"fast_loader: images from files are kept as they are before their first random "
            f"transform, {cache}"
        )


def fast_loader(
    dataloader: Loader,
    *,
    device: torch.device | str | None = None,
    cache: str | os.PathLike[str] | None = None,
    cache_size: int | None = None,
) -> Loader:
    """Return a native loader that yields the same samples as `dataloader`, in the same order.

    It gathers or collates batches natively, and decodes and transforms images on threads. Whatever
    it does not know is left to the loader's own code, and logged with its cost. With a GPU as
    `device`, batches arrive there.

    `cache` is "memory" or a folder, in which decoded images are kept as they are before their first
    random transform. It takes up to `cache_size` bytes: by default a quarter of the node's memory,
    or half of the disk's free space.
    """
    require_loader(dataloader)
    if cache is None and cache_size is not None:
        raise ValueError('cache_size is given without a cache. Give cache="memory" or a folder.')
    target = None if device is None else torch.empty(0, device=device).device
    obstacle, settings = why_not_native(dataloader), settings_of(dataloader)
    settings.native = not obstacle
    if obstacle:
        make_log().info(f"fast_loader keeps this loader: {obstacle}")
        name_ignored("the loader is not native", cache=cache is not None)
        return dataloader if target is None else derive(dataloader, settings, target)
    store = None if cache is None else SampleCache(cache, cache_size)
    make_log().info(f"fast_loader: {describe_native(dataloader, target)}")
    if store:
        _say_what_is_cached(dataloader, store)
    return logging_parts(derive(dataloader, settings, target), store)


def set_epoch(loader: Loader, epoch: int) -> None:
    """Make `epoch` the next epoch of `loader`, if it is split among ranks or its sampler shuffles
    by epoch. Other loaders are left alone."""
    for sampler in samplers_of(loader):
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)
    if isinstance(loader, PreparedLoader) and loader._stream:
        loader._stream.epoch = epoch
