"""Samples a loader's data for checks, without advancing the loader or any random generator."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from autotrainer._base._native import native
from autotrainer._data._batch_source import epoch_order, fetching
from autotrainer._data._indices import as_rows
from autotrainer._data._loader import Loader, derive, why_not_native
from autotrainer._data._rewinding import rewinding
from autotrainer._model._batches import (
    names_samples,
    spare_keys,
    split_batch,
    split_for,
    target_key,
    tensors_in,
)
from autotrainer._model._random import seeded

_MOST_BATCHES = 200_000


class BadData(ValueError):
    """An error in the data. No recipe can mend it, so it ends a search."""


def _inputs_in(batch: Mapping[Any, Any], model: nn.Module | None) -> list[Any]:
    left_out = target_key(batch), *(() if model is None else spare_keys(model, batch))
    given = {key: value for key, value in batch.items() if key not in left_out}
    without_ids = [value for key, value in given.items() if not names_samples(key, value)]
    return without_ids if tensors_in(without_ids) else list(given.values())


def parts_of(batch: Any, model: nn.Module | None = None) -> tuple[list[Tensor], Tensor | None]:
    """Return a batch's dense input tensors, and its targets if they are a single tensor. With a
    model, the batch is read as our loops read it for that model."""
    inputs, targets = split_batch(batch) if model is None else split_for(model, batch)
    if isinstance(inputs, Mapping):
        if targets is None and (key := target_key(inputs)):
            targets = inputs[key]
        inputs = _inputs_in(inputs, model)
    dense = [t for t in tensors_in(inputs) if t.layout == torch.strided and not t.is_nested]
    return dense, targets if isinstance(targets, Tensor) else None


def rows_in(batch: Any) -> int:
    return next((len(tensor) for tensor in tensors_in(batch) if tensor.dim()), 1) or 1


def _fetch(loader: Loader, order: list[Any]) -> Iterable[Any]:
    return fetching(loader, order, native=not why_not_native(loader))


def sample_batches(loader: Loader, rows: int | None = None, seed: int = 0) -> list[Any]:
    """Return batches of about `rows` rows in all, by default as many as the data checks take.

    They come from all over an epoch, which may be sorted by class, and are the same in every run.
    `seed` is for the data set's own randomness.
    """
    with seeded(0, loader):
        order = epoch_order(loader, _MOST_BATCHES)
    with seeded(seed if order is not None else 0, loader), rewinding(loader) as passes:
        passes.append(batches := iter(loader if order is None else _fetch(loader, order[:1])))
        if (first := next(batches, None)) is None:
            raise ValueError("A loader yields no batch. Give it more samples, or drop_last=False.")
        elements = sum(tensor.numel() for tensor in tensors_in(first)) // rows_in(first)
        count = -(-(rows or native.rows_to_check(elements)) // rows_in(first))
        if order is None:
            return [first, *itertools.islice(batches, count - 1)]
        count = min(count, len(order))
        spread = [order[i * (len(order) - 1) // (count - 1)] for i in range(1, count)]
        return [first, *_fetch(loader, spread)]


def without_repeats(loader: Loader) -> Loader:
    """Return a loader that yields each row once, if this one's sampler draws some again."""
    with seeded(0, loader):
        order = epoch_order(loader, _MOST_BATCHES) if loader.batch_size else None
    rows = as_rows(list(itertools.chain.from_iterable(order or ()))) or []
    distinct = list(dict.fromkeys(rows))
    return derive(loader, sampler=distinct, drop_last=False) if distinct != rows else loader


def joined(tensors: Iterable[Tensor | None]) -> Tensor | None:
    """Concatenate tensors on the CPU, flattened if row shapes differ, as with padded text."""
    parts = [torch.atleast_1d(t.detach().cpu()) for t in tensors if t is not None]
    if len({part.shape[1:] for part in parts}) > 1:
        parts = [part.flatten() for part in parts]
    return torch.cat(parts) if parts else None


def require_finite(loader: Loader, name: str) -> None:
    """Raise BadData at the first NaN or Inf. This reads all data, so call it after a bad loss."""
    with seeded(0, loader):
        order = epoch_order(loader, _MOST_BATCHES)
        for number, batch in enumerate(loader if order is None else _fetch(loader, order)):
            inputs, _ = parts_of(batch)
            for tensor in tensors_in(batch):
                if (row := native.first_non_finite_row(tensor)) < 0:
                    continue
                rows = order[number] if order else None
                is_known = isinstance(rows, list) and tensor.dim() and len(rows) == len(tensor)
                where = f"Sample {rows[row]}" if rows and is_known else f"Batch {number}"
                part = "input" if any(tensor is each for each in inputs) else "target"
                raise BadData(
                    f"{where} of the {name} data has a non-finite {part} (NaN or Inf), which makes "
                    "the loss NaN. Drop or fill it."
                )
