"""Inspects a loader's sampler and Subsets, to tell which rows it reads now and will read next."""

import copy
import functools
import itertools
import numbers
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils import data
from torch.utils.data import DataLoader, Subset

from autotrainer._base import _compat
from autotrainer._base._native import native
from autotrainer._data._split_order import SplitOrder
from autotrainer._model._random import Generators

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


def behaves_as(dataset: object, stock: Any) -> bool:
    """Return whether the data set fetches its samples with the unchanged code of `stock`."""
    kind: Any = type(dataset)
    if not issubclass(kind, stock) or (fetch := kind.__getitem__) is not stock.__getitem__:
        return False
    fetches_many = getattr(dataset, "__getitems__", None)
    is_unpatched = getattr(fetch, "__globals__", {}).get("__name__") == stock.__module__
    return is_unpatched and (
        fetches_many is None
        or getattr(fetches_many, "__func__", fetches_many) is getattr(stock, "__getitems__", None)
    )


def _is_integer(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.dim() == 0 and value.dtype in (torch.int64, torch.int32)
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def as_rows(indices: Any) -> list[int] | None:
    """Return the indices as ints, or None if one is not a single row: a slice, list or mask."""
    rows: list[int] = indices
    if native.is_list_of_ints(rows):
        return rows
    if isinstance(indices, Tensor) and indices.dtype == torch.uint8:
        return None
    values = indices.tolist() if hasattr(indices, "tolist") else indices
    if not isinstance(values, list | tuple | range):
        return None
    kinds = set(map(type, values))
    if kinds <= {int}:
        return list(values)
    are_alike = len(kinds) == 1 and not isinstance(values[0], Tensor)
    checked = values[:1] if are_alike else values
    return list(map(int, values)) if all(map(_is_integer, checked)) else None


def rows_behind(subset: Any, rows: list[int]) -> list[int]:
    """Return the rows of a Subset's data set that its own `rows` stand for now."""
    indices = subset.indices
    if type(indices) is Tensor and indices.dim() == 1 and indices.dtype != torch.uint8:
        picked = native.Gather([indices], [], False)(rows)[0].tolist()
    elif type(indices) is getattr(sys.modules.get("numpy"), "ndarray", None):
        picked = indices[rows]
    else:
        picked = [indices[row] for row in rows]
    if (inner := as_rows(picked)) is None:
        raise NotNative("a Subset's indices are not plain integers")
    return inner


def innermost(dataset: Any, rows: list[int]) -> tuple[Any, list[int]]:
    """Return the data set inside any Subsets, and the rows of it that `rows` stand for now."""
    while behaves_as(dataset, Subset):
        dataset, rows = dataset.dataset, rows_behind(dataset, rows)
    return dataset, rows


def unwrap_subsets(dataset: Any) -> tuple[Any, list[list[int]]]:
    """Return the innermost data set, and the indices of its Subsets from the outside in."""
    subsets = []
    while behaves_as(dataset, Subset):
        if (rows := as_rows(dataset.indices)) is None:
            raise NotNative("a Subset's indices are not plain integers")
        subsets.append(rows)
        dataset = dataset.dataset
    return dataset, subsets


def stock_fetcher(loader: DataLoader[Any], pins: bool) -> Callable[[Any], Any]:
    """Return a function that makes a batch from indices, as a loader without workers does."""
    fetch = _compat.fetcher_of(loader).fetch
    return (lambda indices: _compat.pinned(fetch(indices))) if pins else fetch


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


def foresee(loader: DataLoader[Any]) -> Iterator[Any]:
    """Yield what a pass that begins now is expected to draw from a stock sampler, and nothing for
    any other. The random generators stay as they are, so the pass itself draws as it always did."""
    yield from forecast(loader)()


def forecast(loader: DataLoader[Any]) -> Callable[[], Iterator[Any]]:
    """Return a function that does at any later time what `foresee` would do now."""
    if not has_stock_order(loader):
        return lambda: iter(())
    sampler = _compat.index_sampler(loader)
    generators = Generators([sampler], beside=loader.dataset)
    return functools.partial(_drawn_apart, sampler, generators, generators.read())


def _drawn_apart(sampler: Any, generators: Generators, states: list[Any]) -> Iterator[Any]:
    items, at_once = map(copy.copy, itertools.chain(sampler)), 64
    while True:
        with generators.kept():
            generators.write(states)
            drawn, states = list(itertools.islice(items, at_once)), generators.read()
        yield from drawn
        if len(drawn) < at_once:
            return


class Order(Iterator[Any]):
    """A pass's indices, each drawn when the stock loader would draw it, with a forecast of those
    to come. Work that was begun on the forecast is valid as long as `is_as_foreseen`."""

    def __init__(self, actual: Iterator[Any], foreseen: Iterator[Any]) -> None:
        self.taken = 0
        self.is_as_foreseen = True
        self._actual, self._foreseen = actual, foreseen
        self._coming: deque[Any] = deque()

    def expected(self, number: int) -> Any:
        """Return the indices of a batch that is yet to be taken, or None if they are unknown."""
        if self.is_as_foreseen and (missing := number - self.taken + 1 - len(self._coming)) > 0:
            with suppress(Exception):  # The sampler will raise it again, at the right time.
                self._coming.extend(itertools.islice(self._foreseen, missing))
        is_known = self.is_as_foreseen and number - self.taken < len(self._coming)
        return self._coming[number - self.taken] if is_known else None

    def __next__(self) -> Any:
        expected = self.expected(self.taken)  # The forecast starts from the states before the draw.
        indices = next(self._actual)
        self.taken += 1
        if expected is None or (as_rows(indices) or repr(indices)) != (
            as_rows(self._coming.popleft()) or repr(expected)
        ):
            self.is_as_foreseen = False
        return indices
