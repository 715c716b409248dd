"""Sums a loader's values, so that a resumed run notices an edit to any of its samples."""

import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch
from torch.utils.data import RandomSampler, TensorDataset, WeightedRandomSampler, default_collate

from autotrainer import _core
from autotrainer._base._log import make_log
from autotrainer._base._native import native
from autotrainer._data._batch_source import epoch_order, fetching
from autotrainer._data._indices import NotNative, as_rows, behaves_as, unwrap_subsets
from autotrainer._data._loader import Loader, derive, is_foreign
from autotrainer._data._sampling import rows_in, sample_batches
from autotrainer._model._batches import tensors_in
from autotrainer._model._random import seeded

_MOST_BATCHES = 200_000
_ROWS_AT_ONCE = 1024


def _lines(batches: Iterable[Any], samples: str) -> list[str]:
    sums: dict[int, _core.ValueSum] = defaultdict(_core.ValueSum)
    for batch in batches:
        for number, tensor in enumerate(tensors_in(batch)):
            native.add_values(sums[number], tensor)
    return [total.line(f"tensor {number} of {samples}") for number, total in sums.items()]


def _steady(first: list[str], second: list[str]) -> list[str]:
    """Return the lines that two seeds agree on. Random transforms change the others."""
    return [line for line in first if line in second]


def _stored(loader: Loader) -> tuple[Any, list[int] | None]:
    """Return the innermost data set, and its rows that the Subsets choose, or None for all."""
    try:
        dataset, subsets = unwrap_subsets(loader.dataset)
    except NotNative:
        return None, None
    rows = None
    for subset in subsets:
        rows = subset if rows is None else [subset[row] for row in rows]
    return dataset, rows


def _of_tensors(tensors: tuple[torch.Tensor, ...], rows: list[int] | None) -> list[str]:
    chosen = torch.arange(len(tensors[0])) if rows is None else torch.tensor(rows)
    batches = ([tensor[part] for tensor in tensors] for part in chosen.split(_ROWS_AT_ONCE))
    return _lines(batches, "the data set")


def _of_labels(dataset: Any, rows: list[int] | None) -> list[str]:
    """Sum the class labels that a data set like torchvision's lists, which needs no decoding."""
    own = getattr(dataset, "__dict__", {})
    labels = as_rows(own.get("targets", own.get("labels")))
    if not labels or len(labels) != len(dataset):
        return []
    chosen = labels if rows is None else [labels[row] for row in rows]
    return _lines([torch.tensor(chosen)], "the data set's labels")


def _rows_drawn_from(sampler: Any) -> Iterable[Any]:
    """Return the rows that one of torch's random samplers may yield in some epoch."""
    if type(sampler) is RandomSampler:
        return range(len(sampler.data_source))
    if type(sampler) is WeightedRandomSampler:
        return list(sampler.weights.nonzero().flatten().tolist())
    return []


def _with_rows_left_out(loader: Loader, order: list[Any]) -> list[Any]:
    """Add batches of the rows that drop_last or a sampler leaves to other epochs."""
    if not (size := loader.batch_size) or not (rows := _rows_drawn_from(loader.sampler)):
        return order
    drawn = {row for batch in order for row in batch}
    rows = [row for row in rows if row not in drawn]
    rows += rows[-1:] * (-len(rows) % size)  # A collate function may need full batches.
    return order + [rows[start : start + size] for start in range(0, len(rows), size)]


def _of_samples(loader: Loader, kind: str) -> tuple[list[str], int]:
    """Sum as many samples as the data checks read, and all of them if that is quick. Returns the
    lines, and the number of a batch's tensors that vary and so have none."""
    began = time.monotonic()
    batches = sample_batches(loader)
    read, count = sum(map(rows_in, batches)), len(batches)
    some = f"{read} {kind}"
    first = _lines(batches, some)
    lines = _steady(first, _lines(sample_batches(loader, seed=1), some))
    varying = len(first) - len(lines)
    seconds = time.monotonic() - began
    with seeded(0, loader):
        order = epoch_order(loader, _MOST_BATCHES)
    order = order and _with_rows_left_out(loader, order)
    if not lines or (count == len(order) if order else read < _core.SAMPLES_ALWAYS_SUMMED):
        return lines, varying
    if not _core.is_worth_summing(read, read * len(order or ()) // count, seconds, make_log()):
        return lines, varying

    def whole(seed: int) -> list[str]:
        with seeded(seed, loader):
            return _lines(fetching(loader, order or []), f"all {kind}")

    return lines + _steady(whole(0), whole(1)), varying


def _of_batches(loader: Loader) -> list[str]:
    """Sum the batches, and also their samples if a collate function may be mixing those."""
    lines, varying = _of_samples(loader, "samples")
    if varying and loader.collate_fn is not default_collate and not is_foreign(loader):
        plain = derive(loader)
        plain.collate_fn = default_collate
        with suppress(Exception):  # Samples that need their own function cannot be stacked.
            more, varying = _of_samples(plain, "samples before collate_fn")
            lines += more
    if varying:
        make_log().info(
            f"{varying} of a batch's tensors cannot identify the data, as random transforms change "
            "them. A resumed or replayed run misses edits to those"
        )
    return lines


def sum_lines(loader: Loader) -> list[str]:
    dataset, rows = _stored(loader)
    if behaves_as(dataset, TensorDataset) and not any(t.is_sparse for t in dataset.tensors):
        return _of_tensors(dataset.tensors, rows)
    return _of_labels(dataset, rows) + _of_batches(loader)
