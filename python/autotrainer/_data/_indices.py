"""Inspects a loader's sampler and Subsets, to tell the native loaders which rows to read."""

import numbers
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils import data
from torch.utils.data import DataLoader, Subset

from autotrainer._base import _compat
from autotrainer._data._split_order import SplitOrder

_STOCK_SAMPLERS = (
    data.SequentialSampler,
    data.RandomSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    data.DistributedSampler,
    list,
    tuple,
    range,
)


class NotNative(Exception):
    """Raised, with the reason, when a native loader might not yield the same batches."""


def length_of(sized: Any) -> int:
    """Return the length of a data set, sampler or loader, or 0 if it has none."""
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return 0


def has_stock_order(loader: DataLoader[Any]) -> bool:
    """Return whether the order is fixed at an epoch's start, so that reading ahead is safe."""
    order: Any = _compat.index_sampler(loader)
    order = order.source if isinstance(order, SplitOrder) else order
    return type(order.sampler if type(order) is data.BatchSampler else order) in _STOCK_SAMPLERS


def behaves_as(dataset: object, stock: type) -> bool:
    methods = ("__getitem__", "__getitems__")
    return isinstance(dataset, stock) and all(
        getattr(type(dataset), name, None) is getattr(stock, name, None) for name in methods
    )


def _is_integer(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.dim() == 0 and value.dtype in (torch.int64, torch.int32)
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def as_rows(indices: Any) -> list[int] | None:
    """Return the indices as ints, or None if one is not a single row: a slice, list or mask."""
    if isinstance(indices, Tensor) and indices.dtype == torch.uint8:
        return None
    values = indices.tolist() if hasattr(indices, "tolist") else indices
    if not isinstance(values, list | tuple | range):
        return None
    if set(map(type, values)) <= {int}:
        return list(values)
    return [int(value) for value in values] if all(map(_is_integer, values)) else None


def unwrap_subsets(dataset: Any) -> tuple[Any, list[list[int]]]:
    """Return the innermost data set, and the indices of its Subsets from the outside in."""
    subsets = []
    while behaves_as(dataset, Subset):
        if (rows := as_rows(dataset.indices)) is None:
            raise NotNative("a Subset's indices are not plain integers")
        subsets.append(rows)
        dataset = dataset.dataset
    return dataset, subsets


def read_ahead(items: Iterable[Any], depth: int) -> Iterator[Any]:
    """Return an iterator over `items` that stays `depth` items ahead, starting now."""
    source = iter(items)
    ready = deque(item for _, item in zip(range(depth), source, strict=False))

    def drain() -> Iterator[Any]:
        for item in source:
            ready.append(item)
            yield ready.popleft()
        yield from ready

    return drain() if depth else source
