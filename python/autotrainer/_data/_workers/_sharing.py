"""Tells whether a batch is a view of its data set."""

import bisect
import itertools
from typing import Any

import torch
from torch import Tensor

from autotrainer._base._object_state import Kind, kind_of
from autotrainer._base._reach import attributes_of, items_of, reachable
from autotrainer._data._fingerprint import Fingerprint
from autotrainer._data._workers._slots import span_of
from autotrainer._model._random import is_data_set, notable_items


def _memory_of(value: Any) -> range:
    """Return the addresses through which this part of a batch or data set can be edited."""
    kind = kind_of(type(value))
    if kind is Kind.ARRAY and not isinstance(value, Tensor):
        return range(*span_of(value)) if value.size and value.flags.writeable else range(0)
    if kind is Kind.ARRAY and value.layout == torch.strided:
        return range(*span_of(value.untyped_storage()))
    is_fixed = kind in (Kind.VALUE, Kind.STATELESS, Kind.CODE) or issubclass(type(value), tuple)
    return range(id(value), id(value) + (not is_fixed))


def _inside(value: Any) -> list[Any]:
    kind = kind_of(type(value))
    if kind is Kind.COLLECTION:
        return notable_items(value) or list(itertools.islice(items_of(value), 1))
    return list(attributes_of(value).values()) if kind is Kind.OBJECT else []


def shares_memory(batch: Any, data: Fingerprint) -> bool:
    """Return whether an edit of the batch would reach the data set, as no worker's batch can."""
    held = sorted((span.start, span.stop) for span in map(_memory_of, data.held.values()) if span)
    starts, ends = (
        [start for start, _ in held],
        list(itertools.accumulate((e for _, e in held), max)),
    )
    spans = filter(None, map(_memory_of, reachable([batch], _inside, is_data_set)))
    return any(
        (before := bisect.bisect_left(starts, span.stop)) and ends[before - 1] > span.start
        for span in spans
    )
