"""Checks training data for common mistakes. Each finding is a string that starts `data check:`."""

from typing import Any

import torch
from torch import nn
from torch.utils.data import TensorDataset

from autotrainer._base._native import native
from autotrainer._data._indices import NotNative, as_rows, unwrap_subsets
from autotrainer._data._loader import Loader, require_loader
from autotrainer._data._sampling import joined, parts_of, sample_batches, without_repeats

__all__ = ["overlap", "report"]


def report(x: Any, targets: Any, loss_name: str | None) -> list[str]:
    """Return findings about the inputs `x` and their `targets`, each array-like or None.

    It finds non-finite, constant, raw or unstandardized inputs, and non-finite or constant targets.
    If `loss_name` is "cross_entropy" or "bce", it also finds a single class or class imbalance.
    """
    inputs, truth = (None if part is None else torch.as_tensor(part) for part in (x, targets))
    name = native.Objective(str(loss_name), False, 1.0, 0.0).name if loss_name else ""
    return native.check_data(inputs, truth, name)


def _picked(loader: Loader) -> tuple[Any, list[int]]:
    """Return the innermost data set, and the rows of it that the loader draws from."""
    dataset, subsets = unwrap_subsets(loader.dataset)
    rows = as_rows(getattr(loader.sampler, "indices", None))
    if rows is None and not type(loader.sampler).__name__.startswith(("Sequential", "Random")):
        raise NotNative("its sampler may leave some out")
    rows = list(range(len(loader.dataset))) if rows is None else rows  # type: ignore[arg-type]
    for subset in subsets:
        rows = [subset[row] for row in rows]
    return dataset, [row % len(dataset) for row in rows]


def _shared_rows(train_loader: Loader, val_loader: Loader) -> list[str]:
    """Compare two parts of one data set by index, as random transforms hide equal samples."""
    try:
        (first, training), (second, validation) = _picked(train_loader), _picked(val_loader)
    except (NotNative, TypeError):
        return []
    return native.check_overlap(list(set(training)), validation, 0) if first is second else []


def _inputs(model: nn.Module | None, loader: Loader, rows: int) -> list[list[torch.Tensor]]:
    batches = sample_batches(loader, rows)
    if model is None:
        # The second of three items may be an input or the target. Equal samples share either.
        batches = [(b[:2],) if isinstance(b, tuple | list) and len(b) > 2 else b for b in batches]
    return [parts_of(batch, model)[0] for batch in batches]


def _hashes(batches: list[list[torch.Tensor]]) -> list[int]:
    return [value for inputs in batches for value in native.hash_rows(inputs)]


def overlap(train_loader: Loader, val_loader: Loader, sample: int = 512) -> list[str]:
    """Return a finding if `val_loader` shares inputs with `train_loader`. It compares `sample`
    inputs of each, or up to 200 times as many training inputs if those are tensors in memory."""
    return overlap_for(None, train_loader, val_loader, sample)


def overlap_for(
    model: nn.Module | None, train_loader: Loader, val_loader: Loader, sample: int = 512
) -> list[str]:
    """Do as `overlap`, with those parts of a batch that `model` takes as its inputs."""
    require_loader(train_loader)
    require_loader(val_loader)
    if sample < 1:
        raise ValueError(f"sample is {sample}. Give 1 or more.")
    if findings := _shared_rows(train_loader, val_loader):
        return findings
    dataset = train_loader.dataset
    is_small = isinstance(dataset, TensorDataset) and dataset.tensors[0].numel() < 2**25
    training = _hashes(
        _inputs(model, without_repeats(train_loader), sample * (200 if is_small else 1))
    )
    held_out = _inputs(model, val_loader, sample)
    columns = [column for column in map(joined, zip(*held_out, strict=False)) if column is not None]
    return native.check_overlap(training, _hashes(held_out), native.chance_of_equal_rows(columns))
