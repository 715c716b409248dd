"""Recognises loaders over in-memory tensors, and makes their batches with the native gather."""

import numbers
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import data
from torch.utils.data import DataLoader, Subset, TensorDataset

from autotrainer._native import native
from autotrainer._shard_order import ShardedOrder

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


def has_stock_order(loader: DataLoader[Any]) -> bool:
    """Whether its order is fixed when an epoch starts, so that reading ahead cannot change it."""
    order: Any = loader._index_sampler
    order = order.source if isinstance(order, ShardedOrder) else order
    return type(order.sampler if type(order) is data.BatchSampler else order) in _STOCK_SAMPLERS


def _behaves_as(dataset: object, stock: type) -> bool:
    methods = ("__getitem__", "__getitems__")
    return isinstance(dataset, stock) and all(
        getattr(type(dataset), name, None) is getattr(stock, name, None) for name in methods
    )


def _is_integer(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.dim() == 0 and value.dtype in (torch.int64, torch.int32)
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _as_rows(indices: Any) -> list[int] | None:
    """None unless each index picks exactly one row, as a slice, list or mask does not."""
    if isinstance(indices, Tensor) and indices.dtype == torch.uint8:
        return None
    values = indices.tolist() if hasattr(indices, "tolist") else indices
    if not isinstance(values, list | tuple | range):
        return None
    if set(map(type, values)) <= {int}:
        return list(values)
    return [int(value) for value in values] if all(map(_is_integer, values)) else None


@dataclass
class _Tensors:
    columns: list[Tensor]
    subsets: list[list[int]]
    bare: bool  # A tensor that is the data set itself gives tensors, and not lists.


def _find_tensors(dataset: Any) -> _Tensors | str:
    """The tensors behind a data set, or why we cannot be certain of them."""
    subsets = []
    while _behaves_as(dataset, Subset):
        if (rows := _as_rows(dataset.indices)) is None:
            return "a Subset's indices are not plain integers"
        subsets.append(rows)
        dataset = dataset.dataset
    bare = type(dataset) is Tensor
    if not bare and not _behaves_as(dataset, TensorDataset):
        return f"{type(dataset).__name__} is not a plain TensorDataset"
    columns = [dataset] if bare else list(dataset.tensors)
    for column in columns:
        if type(column) is not Tensor or column.layout != torch.strided or column.is_nested:
            return "one of the tensors is not an ordinary dense tensor"
        if column.requires_grad or column.is_quantized:
            return "one of the tensors is quantized or requires a gradient"
    return _Tensors(columns, subsets, bare)


def native_obstacle(loader: DataLoader[Any]) -> str:
    """Why the native gather might not yield exactly this loader's batches; empty if it will."""
    if isinstance(found := _find_tensors(loader.dataset), str):
        return found
    if loader.batch_sampler is None:
        return "the loader does not batch"
    if loader.collate_fn is not data.default_collate:
        return "the loader has its own collate_fn"
    if loader.num_workers and loader.worker_init_fn is not None:
        return "the loader has a worker_init_fn"
    if loader.num_workers and not has_stock_order(loader):
        return "workers read ahead of a custom sampler"
    return ""


def read_ahead(items: Iterable[Any], depth: int) -> Iterator[Any]:
    """The same items, with `depth` of them drawn early: now, and after each one that is taken."""
    source = iter(items)
    ready = deque(item for _, item in zip(range(depth), source, strict=False))

    def drain() -> Iterator[Any]:
        for item in source:
            ready.append(item)
            yield ready.popleft()
        yield from ready

    return drain() if depth else source


def gather_batches(
    loader: DataLoader[Any], order: Iterator[Any], device: torch.device | None
) -> Iterator[Any]:
    """The loader's batches for `order`. Its tensors are looked up anew in every epoch."""
    found = _find_tensors(loader.dataset)
    if isinstance(found, str):
        raise TypeError(f"The data set has changed, and now {found}. Make a new DataLoader.")
    to_gpu = device is not None and device.type == "cuda"
    pinned = to_gpu or (loader.pin_memory and torch.accelerator.is_available())
    gather = native.Gather(found.columns, found.subsets, pinned)

    def fetch(indices: Any) -> list[Tensor]:
        if rows := _as_rows(indices):
            return gather(rows)
        batch = loader.collate_fn([loader.dataset[index] for index in indices])
        return [batch] if found.bare else list(batch)

    batches: Iterator[Any] = map(fetch, order)
    if device is not None:
        uploads = (native.Upload(batch, device) for batch in batches)
        batches = _finished(uploads, ahead=has_stock_order(loader))
    return (batch[0] for batch in batches) if found.bare else batches


def _finished(uploads: Iterator[Any], ahead: bool) -> Iterator[list[Tensor]]:
    for upload in read_ahead(uploads, int(ahead)):
        yield upload.finish()
