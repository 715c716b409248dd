"""Gives each rank its share of the indices that the user's own sampler draws."""

import copy
import itertools
import pickle
import threading
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, SequentialSampler

from autotrainer import _core
from autotrainer._base import _compat
from autotrainer._base._log import make_log
from autotrainer._model._random import Generators, SharedRandomness
from autotrainer._parallel._draws import SharedRows, text_of
from autotrainer._parallel._steps import Progress, open_passes

_WITHOUT_CHANCE = list, tuple, range, SequentialSampler
_RESEEDED = (
    "on several ranks, the loader's order follows from its seed in prepare and the epoch's number, "
    "so seeding or restoring a random generator afterwards does not change it. To repeat or resume "
    "an epoch, call autotrainer.set_epoch(loader, number)"
)
_SAME_ORDER = (
    "two passes over the loader have the same order, as the second began when the first had given "
    "one batch, which one rank may take alone. Make both iterators before reading from either"
)
_SAME_BATCH = (
    "the first two looks at the loader gave the same batch, since one rank may take a single look "
    "alone. Later looks differ"
)

_loader_numbers = itertools.count(1)


def _drawn(
    source: Callable[[], Iterable[Any]], randomness: SharedRandomness, at_once: int
) -> Iterator[Any]:
    """Yield the source's items, which it draws with the lent generators, `at_once` at a time."""
    with randomness.lent():
        items = iter(source())
    while True:
        with randomness.lent():
            drawn = list(itertools.islice(items, at_once))
        yield from drawn
        if len(drawn) < at_once:
            return


def _in_lists(items: Iterator[Any], size: Callable[[], int]) -> Iterator[list[Any]]:
    while some := list(itertools.islice(items, size())):
        yield some


def rounds_of(
    source: Callable[[], Iterable[Any]], world: int, randomness: SharedRandomness, ahead: int = 1
) -> Iterator[list[Any]]:
    """Yield the source's items in rounds of one for each rank, drawing `ahead` rounds at once."""
    return _in_lists(_drawn(source, randomness, world * ahead), lambda: world)


def one_of(batches: list[Any], split: _core.DataSplit) -> tuple[Any, bool]:
    """Return this rank's batch of a round, and whether it repeats another rank's."""
    return batches[split.positions(len(batches))[0]], split.repeats(len(batches))


def samplers_of(loader: Any) -> list[Any]:
    """Return the distinct samplers and batch samplers that decide a loader's order."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    parts = getattr(loader, "sampler", None), batch_sampler, getattr(batch_sampler, "sampler", None)
    return list({id(part): part for part in parts if part is not None}.values())


def _states_of(generators: Generators) -> list[int]:
    states = (each.tolist() if isinstance(each, Tensor) else each for each in generators.read())
    return [zlib.crc32(pickle.dumps(state)) for state in states]


class EpochCounter:
    """Advances the epoch of a SplitOrder or a DistributedSampler after each pass has drawn its
    order, so that set_epoch wins.

    A pass that only peeks at one batch does not count. One rank may peek alone, and would then take
    its share from another order than the rest. Repeated peeks do count, since some programs sample
    that way.
    """

    # Loaders that earlier releases pickled lack these.
    peeks = number = 0
    rows: SharedRows | None = None
    _said: tuple[str, ...] = ()
    _at_prepare: Sequence[int] = ()
    # The last pass's epoch, and the generators' states before and after it began.
    _last: tuple[int, list[int], list[int]] | None = None

    def __init__(self, holder: Any) -> None:
        self.holder = holder
        if isinstance(holder, SplitOrder):
            self._at_prepare = _states_of(holder._generators())

    def compare_ranks(self, rows: SharedRows) -> None:
        """Have the ranks' progress, order and rows compared in training. All must call this."""
        self.number, self.rows = next(_loader_numbers), rows

    @property
    def epoch(self) -> int:
        return int(self.holder._epoch if isinstance(self.holder, SplitOrder) else self.holder.epoch)

    def advance_past(self, epoch: int) -> None:
        """Move on to the next epoch, unless the script or another pass has left this one."""
        if self.epoch == epoch and isinstance(self.holder, SplitOrder):
            vars(self.holder)["_epoch"] = epoch + 1
        elif self.epoch == epoch:
            self.holder.epoch = epoch + 1

    def passes(self) -> list["CountedPass"]:
        """Return the passes that have given a batch, and are not over."""
        begun = (each for each in open_passes() if each.taken)
        return [each for each in begun if isinstance(each, CountedPass) and each.counter is self]

    def say_once(self, message: str, *, is_warning: bool) -> None:
        """Say something that is true of a shuffled order only."""
        is_split = isinstance(self.holder, SplitOrder)
        if (self.holder._random if is_split else self.holder.shuffle) and message not in self._said:
            self._said += (message,)
            (make_log().warn if is_warning else make_log().info)(message)

    def watched_generators(self) -> Generators | None:
        """Return the generators that the script may seed in vain, while that is yet to be said."""
        if not isinstance(order := self.holder, SplitOrder) or not self._at_prepare:
            return None
        is_moot = order._was_told or order._random == [] or _RESEEDED in self._said
        return None if is_moot else order._generators()

    def notice_seeding(self, epoch: int, before: list[int], after: list[int]) -> None:
        """Take the states of the generators before and after a pass began."""
        last, self._last = self._last, (epoch, before, after)
        for kind in self.holder._random or ():
            own = slice(kind, kind + 1)
            if last is None and before[own] != self._at_prepare[own]:
                self.say_once(_RESEEDED, is_warning=False)  # The script may only have drawn.
            elif last and last[0] != epoch and before[own] == last[1][own] != last[2][own]:
                self.say_once(_RESEEDED, is_warning=True)

    def count_peek(self, epoch: int) -> None:
        is_alone = not any(each.taken > 1 for each in self.passes())
        if self.peeks and is_alone:
            self.advance_past(epoch)
        self.peeks = self.peeks + 1 if is_alone else 0
        if self.peeks == 3:
            self.say_once(_SAME_BATCH, is_warning=False)

    def order_digest(self, epoch: int) -> int:
        if isinstance(self.holder, SplitOrder):
            return self.holder._first_round
        return epoch if self.holder.shuffle else 0


class CountedPass(Progress, Iterator[Any]):
    """A pass that tells its EpochCounter how far it is. Unlike a generator, it outlasts an error in
    one batch, as a DataLoader's iterator does."""

    def __init__(
        self, counter: EpochCounter, begin: Callable[[], Iterator[Any]], draws_early: bool
    ) -> None:
        """`draws_early` says that `begin` draws the order, as a loader with workers does."""
        self.counter, self.epoch = counter, counter.epoch
        self._begin, self._draws_early = begin, draws_early
        self._earlier = weakref.WeakSet(counter.passes())
        self._generators = counter.watched_generators()
        self._states = _states_of(self._generators) if self._generators else []
        self._batches = begin()
        super().__init__(counter.number, counter.rows.digests if counter.rows else dict)

    def __next__(self) -> Any:
        try:
            if not self.taken:
                return self._first_batch()
            if self.taken == 1:
                self._count_as_epoch()
            self.taken += 1
            on_main = threading.current_thread() is threading.main_thread()
            self.is_in_step = on_main and self.loader > 0
            return next(self._batches)
        except StopIteration:
            self.end()
            raise

    def _first_batch(self) -> Any:
        counter = self.counter
        # Passes that were made before either was read, as by `zip`, are no peeks.
        if twins := [each for each in counter.passes() if each not in self._earlier]:
            counter.peeks = 0
            counter.advance_past(max(each.epoch for each in twins))
            if self._draws_early and any(each.epoch == self.epoch for each in twins):
                self._batches = self._begin()
        self.epoch, self.taken = counter.epoch, 1
        try:
            batch = next(self._batches)
        finally:
            self.order = counter.order_digest(self.epoch)
        if self._generators and not twins:
            counter.notice_seeding(self.epoch, self._states, _states_of(self._generators))
        counter.count_peek(self.epoch)
        return batch

    def _count_as_epoch(self) -> None:
        counter = self.counter
        counter.peeks = 0
        counter.advance_past(self.epoch)
        if any(self in each._earlier and each.epoch == self.epoch for each in counter.passes()):
            counter.say_once(_SAME_ORDER, is_warning=True)


class _Wrapper:
    """An order that stands for the sampler that it draws from, and has that one's attributes. Its
    own are written through `vars`."""

    source: Any

    def __getattr__(self, name: str) -> Any:
        if name == "source" or name.startswith("__"):  # A copy being made has no `source` yet.
            raise AttributeError(name)
        return getattr(self.source, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.source, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.source, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Satisfy a script's `isinstance`, but do not pass for a list or an array."""
        kind = type(vars(self).get("source", self))
        return type(self) if hasattr(kind, "__getitem__") else kind

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank, (type(self),), vars(self)  # Pickle's own way would ask for `__class__`.


def _blank(kind: type) -> object:
    return object.__new__(kind)


class PaddedOrder(_Wrapper):
    """Wraps the order of a rank whose own share is shorter than another's. It repeats its first
    batches, since every rank must take every step. Once the share has another length, the other
    ranks' lengths are unknown, and it repeats nothing."""

    _missing: dict[int, int]

    def __init__(self, source: Any, missing: int) -> None:
        vars(self).update(source=source, _missing={len(source): missing})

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

    _world: int
    _by_sample: bool
    _epoch = 0
    _was_told = False  # Whether the script has named an epoch.
    _random: list[int] | None = None  # The numbers of the generators that the sampler draws from.
    _first_round = 0  # A digest of how the last order began.

    def __init__(
        self, loader: DataLoader[Any], split: _core.DataSplit, seed: int, may_read_ahead: bool
    ) -> None:
        vars(self).update(
            source=_compat.index_sampler(loader),
            _rank=split.rank,
            _world=split.world,
            _seed=seed,
            _dataset=loader.dataset,
            _by_sample=loader.batch_size is not None,  # A batch sampler's batches stay whole.
            _ahead=64 if may_read_ahead else 1,
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_epoch": state.get("epoch", 0), **state})  # Release 0.1.0's name.

    @property
    def epoch(self) -> Any:
        return getattr(self.source, "epoch", self._epoch)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "epoch" and isinstance(value, int):
            vars(self).update(_epoch=value, _was_told=True)
            if not hasattr(self.source, name):
                return
        super().__setattr__(name, value)

    @property
    def _drop_last(self) -> bool:
        return getattr(self.source, "drop_last", False) is True

    @property
    def _split(self) -> _core.DataSplit:
        return _core.DataSplit(rank=self._rank, world=self._world)

    def set_epoch(self, epoch: int) -> None:
        vars(self).update(_epoch=epoch, _was_told=True)
        if hasattr(self.source, "set_epoch"):
            self.source.set_epoch(epoch)

    def __len__(self) -> int:
        return self._split.steps(len(self.source), self._drop_last)

    def _generators(self) -> Generators:
        return Generators([self.source], beside=self._dataset)

    def _begin(self, sampler: Iterable[Any]) -> Iterator[Any]:
        """Start the sampler, and find out once which generators it draws from."""
        if self._random is not None:
            return iter(sampler)
        before = _states_of(generators := self._generators())
        first = list(itertools.islice(rest := iter(sampler), 1))
        pairs = enumerate(zip(before, _states_of(generators), strict=True))
        vars(self)["_random"] = [kind for kind, (old, new) in pairs if old != new]
        return itertools.chain(first, rest)

    def _batches(self) -> Iterator[Any]:
        source = self.source
        is_stock = type(source) is BatchSampler
        if type(source.sampler if is_stock else source) in _WITHOUT_CHANCE:
            vars(self)["_random"] = []
            return map(copy.copy, source)
        seed = _core.epoch_seed(self._seed, self._epoch)
        randomness, ahead = SharedRandomness(seed, source, self._dataset), self._world * self._ahead
        if is_stock and self._ahead > 1 and not source.drop_last:
            # Only rows are drawn ahead, since the script may change the batch size within an epoch.
            at_once = ahead * source.batch_size
            rows = _drawn(lambda: self._begin(source.sampler), randomness, at_once)
            return _in_lists(rows, lambda: source.batch_size)
        # The indices are copied, as a batch sampler may fill the same list again.
        return _drawn(lambda: map(copy.copy, self._begin(source)), randomness, ahead)

    def _rounds(self) -> Iterator[list[Any]]:
        return _in_lists(self._batches(), lambda: self._world)

    def __iter__(self) -> Iterator[Any]:
        split = self._split
        for number, batches in enumerate(self._rounds()):
            if not number:
                text = repr(list(map(text_of, batches)))
                vars(self)["_first_round"] = zlib.crc32(text.encode())
            if self._drop_last and len(batches) < self._world:
                return
            items = list(itertools.chain.from_iterable(batches)) if self._by_sample else batches
            own = [items[position] for position in split.positions(len(items))]
            yield own if self._by_sample else own[0]

    def for_evaluation(self) -> list[tuple[Any, bool]]:
        """Return this rank's whole batches, each with whether it repeats another rank's."""
        return [one_of(batches, self._split) for batches in self._rounds()]
