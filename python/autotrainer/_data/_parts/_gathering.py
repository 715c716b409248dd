"""Gathers whole batches from data sets that only hold their samples, without making each sample."""

import bisect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, StackDataset, Subset, TensorDataset

from autotrainer._base._native import native
from autotrainer._data._indices import NotNative, behaves_as, rows_behind

Collate = Callable[[Any], Any]

_LEAST_ROWS_A_PART = 4  # With fewer, joining the parts of a ConcatDataset costs more than it saves.


def _of_tensors(columns: Any, rows: list[int]) -> list[Tensor]:
    for column in columns:
        is_plain = type(column) is Tensor and column.layout == torch.strided
        if not is_plain or column.requires_grad or column.is_nested or column.is_quantized:
            raise NotNative
    return native.Gather(list(columns), [], False)(rows)


def _of_joined(joined: Any, rows: list[int], collate: Collate) -> Any:
    ends, shares = joined.cumulative_sizes, dict[int, tuple[list[int], list[int]]]()
    for position, row in enumerate(rows):
        if row < 0:
            raise NotNative
        part = bisect.bisect_right(ends, row)
        positions, own_rows = shares.setdefault(part, ([], []))
        positions.append(position)
        own_rows.append(row - ends[part - 1] if part else row)
    if len(shares) > max(1, len(rows) // _LEAST_ROWS_A_PART):
        raise NotNative
    batches = [_of(joined.datasets[part], own, collate, list) for part, (_, own) in shares.items()]
    order = [0] * len(rows)
    for place, position in enumerate(p for positions, _ in shares.values() for p in positions):
        order[position] = place
    return batches[0] if len(batches) == 1 else _merged(batches, order)


def _merged(batches: list[Any], order: list[int]) -> Any:
    first = batches[0]
    if all(
        type(b) is Tensor and (b.dtype, b.shape[1:]) == (first.dtype, first.shape[1:])
        for b in batches
    ):
        return _of_tensors([torch.cat(batches)], order)[0]
    if all(type(batch) is dict and batch.keys() == first.keys() for batch in batches):
        return {key: _merged([batch[key] for batch in batches], order) for key in first}
    if all(type(batch) is list and len(batch) == len(first) for batch in batches):
        return [_merged(list(parts), order) for parts in zip(*batches, strict=True)]
    raise NotNative


def _of_table(table: Any, rows: list[int], collate: Collate) -> dict[str, Any]:
    """A HuggingFace data set reads whole columns, which stock splits into rows and joins again."""
    if table.format["type"] not in (None, "torch", "numpy"):
        raise NotNative
    return {
        name: column if type(column) is Tensor else collate(list(column))
        for name, column in table[rows].items()
    }


def _of(dataset: Any, rows: list[int], collate: Collate, holder: type) -> Any:
    """`holder` is the type in which torch would leave a column of strings at this place."""
    kind = type(dataset)
    if kind in (list, tuple, getattr(sys.modules.get("numpy"), "ndarray", None)):
        return collate(holder(map(dataset.__getitem__, rows)))
    if kind is Tensor:
        return _of_tensors([dataset], rows)[0]
    if behaves_as(dataset, TensorDataset):
        return _of_tensors(dataset.tensors, rows)
    if behaves_as(dataset, Subset):
        return _of(dataset.dataset, rows_behind(dataset, rows), collate, holder)
    if behaves_as(dataset, ConcatDataset) and holder is list:
        return _of_joined(dataset, rows, collate)
    if behaves_as(dataset, StackDataset) and type(parts := dataset.datasets) is dict:
        return {name: _of(part, rows, collate, list) for name, part in parts.items()}
    if behaves_as(dataset, StackDataset):
        return [_of(part, rows, collate, tuple) for part in dataset.datasets]
    table = getattr(sys.modules.get("datasets"), "Dataset", None)
    if isinstance(table, type) and behaves_as(dataset, table):
        return _of_table(dataset, rows, collate)
    raise NotNative


def gathered(dataset: Any, rows: list[int], collate: Collate) -> Any:
    """Return the batch that default_collate would make of these rows, or None if it must be made
    sample by sample. That includes all bad rows and samples, for which stock has its own errors."""
    try:
        return _of(dataset, rows, collate, list)
    except (NotNative, LookupError, ValueError, TypeError, RuntimeError):
        return None
