"""Splits a user's DataLoader among the ranks, for training or for evaluation."""

import itertools
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    TensorDataset,
)

from autotrainer import _core
from autotrainer._base import _compat
from autotrainer._data._indices import has_stock_order, length_of
from autotrainer._data._loader import Loader, PreparedLoader, derive
from autotrainer._data._split_order import EpochCounter, SplitOrder, samplers_of
from autotrainer._data._split_stream import SplitStream
from autotrainer._model._random import seed_behind
from autotrainer._parallel import _group


def whole_of(loader: Loader) -> Loader:
    """Return the loader as it was before `split_for_training`."""
    whole = loader._whole if isinstance(loader, PreparedLoader) else None
    return loader if whole is None else whole


def unsplit(loader: Loader) -> Loader:
    """Return a loader of all the data, even if the user gave it a DistributedSampler."""
    loader = whole_of(loader)
    if (sampler := _splitting_sampler(loader)) is None:
        return loader
    if type(sampler) is not DistributedSampler or sampler is not loader.sampler:
        raise ValueError(
            f"Each rank runs whole trials, and this loader's {type(sampler).__name__} gives it "
            "only a share. Pass a loader of all the data, which is split where that is needed."
        )
    rows = range(len(sampler.dataset))  # type: ignore[arg-type]
    return _derived(loader, sampler=(RandomSampler if sampler.shuffle else SequentialSampler)(rows))


def is_split(loader: Loader) -> bool:
    return whole_of(loader) is not loader or _splitting_sampler(loader) is not None


def _splitting_sampler(loader: Loader) -> Any:
    """Return the user's sampler if it takes a rank's share itself, like DistributedSampler."""
    splitting = (s for s in samplers_of(loader) if (getattr(s, "num_replicas", 1) or 1) > 1)
    return max(splitting, key=lambda s: isinstance(s, DistributedSampler), default=None)


def _is_stream(loader: Loader) -> bool:
    """Return whether the loader's batches can be had only by iterating over it."""
    if isinstance(loader, PreparedLoader):
        if loader._begun is not None:
            return True
        if loader._foreign is not None:
            return _is_stream(loader._foreign)
    elif type(loader).__iter__ is not DataLoader.__iter__:
        return True
    return isinstance(loader.dataset, IterableDataset)


def _is_array(value: Any) -> bool:
    """Return whether the value is a dense torch tensor or a NumPy array."""
    is_dense = not isinstance(value, torch.Tensor) or value.layout == torch.strided
    return is_dense and hasattr(type(value), "reshape") and hasattr(type(value), "tolist")


def _is_plain(rows: Any) -> bool:
    """Return whether `rows` is a sequence that can be read without side effects."""
    return _is_array(rows) or isinstance(rows, list | tuple | range)


def _excerpt(rows: Any) -> str:
    some = (rows[i] for i in range(0, len(rows), 1 + len(rows) // 32))
    values = [row.reshape(-1)[:512].tolist() if _is_array(row) else row for row in some]
    return re.sub(r"0x[0-9a-f]+|cuda:\d+", "", repr(values))  # Addresses and GPUs differ by rank.


def _selection(loader: Loader) -> str:
    """Return a digest of which samples the loader draws from, without fetching any."""
    parts, dataset = [getattr(loader.sampler, "indices", None)], loader.dataset
    while isinstance(dataset, Subset):
        parts, dataset = [*parts, dataset.indices], dataset.dataset
    held = [dataset, *getattr(dataset, "__dict__", {}).values()]
    held += dataset.tensors if isinstance(dataset, TensorDataset) else ()
    parts += [part for part in filter(_is_plain, held) if length_of(part) == length_of(dataset) > 0]
    excerpts = map(_excerpt, filter(_is_plain, parts))
    # HuggingFace's data sets keep a hash of how they were made.
    return _core.digest(repr([*excerpts, getattr(dataset, "_fingerprint", None)]))


def _shared_seed(loader: Loader) -> int:
    return int(_group.all_gather(seed_behind(_compat.index_sampler(loader), loader.dataset))[0])


def _split_order(loader: Loader) -> SplitOrder:
    return SplitOrder(loader, _group.data_split(), _shared_seed(loader), has_stock_order(loader))


def _derived(loader: Loader, **changes: Any) -> PreparedLoader:
    """Derive a loader that keeps this one's device, and an epoch that it has begun."""
    if isinstance(loader, PreparedLoader):
        return derive(loader, None, loader._device, begun=loader._begun, **changes)
    return derive(loader, **changes)


def split_for_training(loader: Loader, log: _core.Log) -> Loader:
    """Return this rank's share, with equal steps on all ranks and a new order in each epoch."""
    if (sampler := _splitting_sampler(loader)) is not None:
        log.info(f"the loader's {type(sampler).__name__} splits the data itself, and is kept")
        if not isinstance(sampler, DistributedSampler):
            return loader
        split = _derived(loader)
        split._epochs = EpochCounter(sampler)
    elif _is_stream(loader):
        split = _derived(loader)
        split._stream = SplitStream(_shared_seed(loader), bool(loader.drop_last))
    else:
        _core.require_same_length(_group.peers(), length_of(loader))
        if finding := _core.check_same_selection(_group.peers(), _selection(loader)):
            log.tell(finding)
        split = _derived(loader, order=(order := _split_order(loader)))
        split._epochs = EpochCounter(order)
    if isinstance(loader, PreparedLoader):
        loader._begun = None  # The split loader has taken over the begun epoch.
    split._whole = loader
    return split


def split_for_evaluation(loader: Loader) -> Iterator[tuple[Any, bool]]:
    """Return this rank's batches, each with whether another rank counts it. They are the batches of
    a single process, so the result is the same. Ranks with different data get different counts."""
    loader = whole_of(loader)
    sampler = _splitting_sampler(loader)
    if _is_stream(loader):
        return SplitStream(_shared_seed(loader), drop_last=False).share(lambda: loader)
    if type(sampler) is DistributedSampler and sampler is loader.sampler:  # Its shares are padded.
        rows = range(len(sampler.dataset))  # type: ignore[arg-type]
        loader = _derived(loader, sampler=rows, drop_last=False)
    elif (
        sampler is not None
        or len(set(_group.all_gather((length_of(loader), _selection(loader))))) > 1
    ):
        return zip(loader, itertools.repeat(False))
    share = _split_order(loader).for_evaluation()
    batches = _derived(loader, order=[indices for indices, _ in share])
    return zip(batches, (repeats for _, repeats in share), strict=True)
