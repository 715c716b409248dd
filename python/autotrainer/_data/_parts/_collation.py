"""Collates samples natively, with the batches that torch's default_collate gives."""

import sys
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from autotrainer._base import _compat
from autotrainer._base._native import native
from autotrainer._data._images._stand_ins import StandIn, stacked
from autotrainer._data._parts._hooks import stock_collate

_NUMBERS = "bool_ uint8 int8 int16 int32 int64 float16 float32 float64"


class Collation:
    """Collates the batches of one pass. Images are computed with that many further threads."""

    def __init__(self, helpers: int, recycler: "native.Recycler") -> None:
        self.helpers, self._recycler = helpers, recycler
        numpy = sys.modules.get("numpy")
        numbers = frozenset(getattr(numpy, name, None) for name in _NUMBERS.split())
        self._types = getattr(numpy, "ndarray", None), numbers

    def __call__(self, samples: Any) -> Any:
        if type(samples) not in (list, tuple) or not _compat.collates_as_shipped():
            return stock_collate(samples)
        return native.collate(samples, self._others, self._allocate, *self._types)

    def _allocate(self, shape: list[int], dtype: torch.dtype) -> Tensor:
        if get_worker_info() is not None:  # The batch would be copied there to be sent.
            return _compat.shared_tensor(shape, dtype)
        return self._recycler(shape, dtype)

    def _others(self, column: Any) -> Any:
        has_stand_ins = bool(column) and isinstance(column[0], StandIn)
        batch = stacked(column, self._allocate, self.helpers) if has_stand_ins else None
        return stock_collate(column) if batch is None else batch
