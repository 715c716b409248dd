"""Gives each rank its share of the indices that the user's own sampler draws."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from autotrainer import _core
from autotrainer._base import _compat
from autotrainer._model._random import SharedRandomness


def rounds_of(
    source: Callable[[], Iterable[Any]], world: int, randomness: SharedRandomness, ahead: int = 1
) -> Iterator[list[Any]]:
    """Yield the source's items in rounds of one for each rank, drawing `ahead` rounds at once."""
    with randomness.lent():
        items = iter(source())
    while True:
        with randomness.lent():
            drawn = list(itertools.islice(items, world * ahead))
        yield from (drawn[first : first + world] for first in range(0, len(drawn), world))
        if len(drawn) < world * ahead:
            return


def one_of(batches: list[Any], split: _core.DataSplit) -> tuple[Any, bool]:
    """Return this rank's batch of a round, and whether it repeats another rank's."""
    return batches[split.positions(len(batches))[0]], split.repeats(len(batches))


def samplers_of(loader: Any) -> list[Any]:
    """Return the distinct samplers and batch samplers that decide a loader's order."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    parts = getattr(loader, "sampler", None), batch_sampler, getattr(batch_sampler, "sampler", None)
    return list({id(part): part for part in parts if part is not None}.values())


class EpochCounter:
    """Advances `holder.epoch` after each pass has drawn its order, so that set_epoch wins."""

    def __init__(self, holder: Any) -> None:
        self.holder = holder
        self._peeked = False
        self._running = 0

    def count(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Yield the batches, and count the pass as an epoch unless it only peeks at one batch.

        One rank may peek alone, and would then take its share from another order than the rest.
        Repeated peeks do count, since some programs sample that way.
        """
        epoch = self.holder.epoch
        first = list(itertools.islice(batches, 1))
        if self._peeked and not self._running:
            self.holder.epoch = epoch + 1
        self._peeked = not self._running
        yield from first
        if self.holder.epoch == epoch:
            self.holder.epoch = epoch + 1
        self._peeked = False
        self._running += 1
        try:
            yield from batches
        finally:
            self._running -= 1


class _Wrapper:
    """An order with the attributes of the sampler that it draws from."""

    source: Any

    def __getattr__(self, name: str) -> Any:
        if name == "source" or name.startswith("__"):  # A copy being made has no `source` yet.
            raise AttributeError(name)
        return getattr(self.source, name)


class PaddedOrder(_Wrapper):
    """Wraps the order of a rank whose own share is shorter than another's. It repeats its first
    batches, since every rank must take every step. Once the share has another length, the other
    ranks' lengths are unknown, and it repeats nothing."""

    def __init__(self, source: Any, missing: int) -> None:
        self.source, self._missing = source, {len(source): missing}

    def __len__(self) -> int:
        return len(self.source) + self._missing.get(len(self.source), 0)

    def __iter__(self) -> Iterator[Any]:
        missing, first = self._missing.get(len(self.source), 0), list[Any]()
        for batch in self.source:
            first += [copy.copy(batch)] if len(first) < missing else []
            yield batch
        yield from itertools.islice(itertools.cycle(first), missing)


class SplitOrder(_Wrapper):
    """Wraps a loader's batch sampler, or its sampler if it does not batch. Every rank draws the
    same whole epoch, and keeps its share of each round of one batch per rank."""

    def __init__(
        self, loader: DataLoader[Any], split: _core.DataSplit, seed: int, may_read_ahead: bool
    ) -> None:
        self.source = _compat.index_sampler(loader)
        self.epoch = 0
        self._rank, self._world, self._seed = split.rank, split.world, seed
        self._dataset = loader.dataset
        self._by_sample = loader.batch_size is not None  # A batch sampler's batches stay whole.
        self._drop_last = getattr(self.source, "drop_last", False) is True
        self._ahead = 64 if may_read_ahead else 1

    @property
    def _split(self) -> _core.DataSplit:
        return _core.DataSplit(rank=self._rank, world=self._world)

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch
        if hasattr(self.source, "set_epoch"):
            self.source.set_epoch(epoch)

    def __len__(self) -> int:
        return self._split.steps(len(self.source), self._drop_last)

    def _rounds(self) -> Iterator[list[Any]]:
        seed = _core.epoch_seed(self._seed, self.epoch)
        randomness = SharedRandomness(seed, self.source, self._dataset)
        # The indices are copied, as a batch sampler may fill the same list again.
        return rounds_of(lambda: map(copy.copy, self.source), self._world, randomness, self._ahead)

    def __iter__(self) -> Iterator[Any]:
        split = self._split
        for batches in self._rounds():
            if self._drop_last and len(batches) < self._world:
                return
            items = list(itertools.chain.from_iterable(batches)) if self._by_sample else batches
            own = [items[position] for position in split.positions(len(items))]
            yield own if self._by_sample else own[0]

    def for_evaluation(self) -> list[tuple[Any, bool]]:
        """Return this rank's whole batches, each with whether it repeats another rank's."""
        return [one_of(batches, self._split) for batches in self._rounds()]
