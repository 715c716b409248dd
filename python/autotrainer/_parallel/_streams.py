"""Gives each rank's loader workers random streams of their own, and tells the user when the ranks'
programs share theirs."""

import pickle
import random
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, get_worker_info

from autotrainer import _core
from autotrainer._base._native import native
from autotrainer._model._random import Generators
from autotrainer._parallel import _group

T = TypeVar("T")


class _SeedsByRank:
    """A worker_init_fn that runs the user's, and then mixes the rank into each of the worker's
    random generators."""

    def __init__(self, own: Callable[[int], None] | None, rank: int, collate: object) -> None:
        self._own, self._rank, self._collate = own, rank, collate

    def __call__(self, worker: int) -> None:
        if self._own is not None:
            self._own(worker)
        if (info := get_worker_info()) is None:
            return
        # Data sets may seed generators of their own from this. The object refuses assignments.
        object.__setattr__(info, "seed", _core.epoch_seed(info.seed, self._rank) // 2)
        generators = Generators([info.dataset, self._collate])
        states = [s.tolist() if isinstance(s, torch.Tensor) else s for s in generators.save()]
        generators.seed(
            self._rank, lambda rank, number: int(_core.digest(f"{rank} {states[number]}"), 16) // 2
        )


def start_pass(loader: DataLoader[Any], rank: int, start: Callable[[], T]) -> T:
    """Return `start()`, which starts the loader's workers, with random streams of this rank's own.
    Rank 0 keeps those that one process would have."""
    if not (rank and loader.num_workers):
        return start()
    own = loader.worker_init_fn
    loader.worker_init_fn = _SeedsByRank(own, rank, loader.collate_fn)
    try:
        return start()
    finally:
        loader.worker_init_fn = own


def _other_states() -> dict[str, str]:
    states = {"random": _core.digest(repr(random.getstate()))}
    if numpy := sys.modules.get("numpy.random"):
        states["NumPy"] = _core.digest(pickle.dumps(numpy.get_state(legacy=False)).hex())
    return states


class ProgramStreams:
    """The program's own random generators, which are never changed. They are compared once training
    has begun, since a program may seed them again after `prepare`."""

    def __init__(self, log: _core.Log) -> None:
        self._log, self._at_start, self._is_compared = log, _other_states(), False

    def states(self) -> dict[str, str]:
        """Return torch's seed, and the states of the other generators that have been used."""
        used = dict(_other_states().items() - self._at_start.items())
        return {"torch": str(torch.initial_seed()), **used}

    def compare_once(self) -> None:
        if not self._is_compared:
            self._is_compared = True
            native.name_shared_generators(_group.peers(), self.states(), self._log)
