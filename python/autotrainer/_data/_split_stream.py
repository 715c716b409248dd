"""Gives each rank its share of a stream: batches with no sampler, as from an IterableDataset."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from autotrainer import _core
from autotrainer._base._log import make_log
from autotrainer._data._split_order import one_of, rounds_of
from autotrainer._model._batches import tensors_in
from autotrainer._model._random import SharedRandomness
from autotrainer._parallel import _group

Source = Callable[[], Iterable[Any]]

_OWN_STREAMS = "the ranks' streams differ, so each rank takes all of its own"


def _summary(batches: list[Any]) -> str:
    """Return a digest of enough of the batches' values to tell them from other batches."""
    flat = [t.flatten() for t in tensors_in(batches) if not (t.is_sparse or t.is_nested)]
    samples = [(len(values), values[:: 1 + len(values) // 251].tolist()) for values in flat]
    return _core.digest(repr(samples or batches))


class SplitStream:
    """Splits a stream among the ranks. Nothing declares whether a stream splits itself, so the
    ranks compare their first batches: equal streams are split, and different ones are kept
    whole."""

    _needs_shared_seed = True

    def __init__(self, seed: int, drop_last: bool, is_own: bool = False) -> None:
        """`is_own` says that the stream splits itself, whatever random numbers it gets."""
        self.epoch = 0
        self._seed, self._drop_last = seed, drop_last
        self._is_own, self._needs_shared_seed, self._gave_length = is_own, not is_own, False
        self._said: set[str] = set()

    def length(self, batches: int) -> int:
        self._gave_length = True
        return batches if self._is_own else _group.data_split().steps(batches, self._drop_last)

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            make_log().info(message)

    def share(self, source: Source, drop_last: bool = False) -> Iterator[tuple[Any, bool]]:
        """Yield this rank's batches, each with whether it repeats another rank's."""
        if not self._needs_shared_seed:
            self._say_once(_OWN_STREAMS)
            yield from zip(source(), itertools.repeat(False))
            return
        split = _group.data_split()
        randomness = SharedRandomness(_core.epoch_seed(self._seed, self.epoch))
        rounds = rounds_of(source, split.world, randomness)
        first = list(itertools.islice(rounds, 1))
        is_own = len(set(_group.all_gather(_summary(first)))) > 1
        if is_own and not self._is_own and self._gave_length:
            make_log().warn(
                f"len(loader) was {split.world} times too small before the first batch, as this "
                "stream splits itself. Take a schedule's length from the loader you gave prepare."
            )
        self._is_own = is_own
        if is_own:
            self._say_once(
                f"{_OWN_STREAMS}. They draw the same random numbers, as they may shuffle before "
                "they split"
            )
        for batches in itertools.chain(first, rounds):
            if self._is_own:
                yield from zip(batches, itertools.repeat(False))
            elif len(batches) == split.world or not drop_last:
                yield one_of(batches, split)

    def for_training(self, source: Source) -> Iterator[Any]:
        """Yield this rank's batches until any rank runs out, so that none awaits gradients."""
        world, share = _group.data_split().world, self.share(source, self._drop_last)
        step = next(share, None)
        self.epoch += 1
        while (ready := _group.count_ranks(step is not None)) == world and step:
            yield step[0]
            step = next(share, None)
        if ready:
            self._say_once("one rank's stream ends first, so the others' last batches are left out")
