"""Has a loader's own workers make their batches with native parts."""

import multiprocessing
from collections.abc import Callable
from typing import Any, TypeVar

from torch.utils.data import DataLoader

from autotrainer._base import _compat
from autotrainer._data._indices import length_of
from autotrainer._data._parts._fetcher import Parts, PartsFetcher

T = TypeVar("T")


def make_switch() -> Any:
    """Return a flag that the workers read before each batch. Its `value` begins as False."""
    return multiprocessing.RawValue("b", 0)


class _Switched:
    """A fetcher that uses the native parts while a switch is on."""

    def __init__(self, ours: PartsFetcher, switch: Any) -> None:
        self._ours, self._switch = ours, switch

    def fetch(self, indices: Any) -> Any:
        return (self._ours if self._switch.value else self._ours.stock).fetch(indices)


class _UsesParts:
    """A worker_init_fn that runs the user's, and then puts our fetcher in the place of torch's."""

    def __init__(self, loader: DataLoader[Any], parts: Parts, switch: Any) -> None:
        self._own, self._switch = loader.worker_init_fn, switch
        self._parts = Parts(parts.cache, parts.logs, parts.only_exact)
        self._batches = -(-length_of(loader) // loader.num_workers)

    def __call__(self, worker: int) -> None:
        if self._own is not None:
            self._own(worker)
        self._parts.logs &= worker == 0
        _compat.wrap_new_fetchers(self._wrapped)

    def _wrapped(self, stock: Any) -> Any:
        ours = PartsFetcher(stock, self._parts, self._batches, is_worker=True)
        return ours if self._switch is None else _Switched(ours, self._switch)


def start_with_parts(
    loader: DataLoader[Any], parts: Parts, start: Callable[[], T], switch: Any = None
) -> T:
    """Return `start()`, which starts the loader's workers, with these parts in each."""
    if parts.cache:
        parts.cache.opened()  # The workers must find it open, or each would make its own.
    own = loader.worker_init_fn
    loader.worker_init_fn = _UsesParts(loader, parts, switch)
    try:
        return start()
    finally:
        loader.worker_init_fn = own
