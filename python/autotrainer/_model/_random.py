"""The host's random generators: finding them, putting them back, and sharing them among ranks."""

import functools
import io
import json
import pickle
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autotrainer import _core


class _Generator(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], Any]
    seed: Callable[[int], Any]


def _legacy_numpy_generator(source: Any) -> _Generator:
    read = functools.partial(source.get_state, legacy=False)
    return _Generator(read, source.set_state, lambda seed: source.seed(seed % 2**32))


def _generator_of(value: object) -> _Generator | None:
    """None for anything but a random generator."""
    if isinstance(value, torch.Generator):
        return _Generator(value.get_state, value.set_state, value.manual_seed)
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return _Generator(value.getstate, value.setstate, value.seed)
    if numpy := sys.modules.get("numpy.random"):
        if isinstance(value, numpy.RandomState):
            return _legacy_numpy_generator(value)
        if isinstance(value, numpy.Generator):
            bits = value.bit_generator
            write = functools.partial(setattr, bits, "state")
            return _Generator(lambda: bits.state, write, lambda seed: write(type(bits)(seed).state))
    return None


def _parts_of(value: object) -> list[object]:
    most_items = 64  # Longer containers are data.
    if not isinstance(value, list | tuple | dict):
        return list(getattr(value, "__dict__", {}).values())
    if len(value) > most_items:
        return []
    return list(value.values() if isinstance(value, dict) else value)


def _held_by(holders: Iterable[object], beside: object = None) -> list[object]:
    """What objects hold within a few steps, as a loader does its data set's transforms."""
    found: dict[int, object] = {id(beside): None}
    level = list(holders)
    for _ in range(7):
        fresh = {id(v): v for v in level if not isinstance(v, Tensor | type | types.ModuleType)}
        level = [part for key, v in fresh.items() if key not in found for part in _parts_of(v)]
        found.update(fresh)
    return list(found.values())


def holds_generator_or_file(*holders: object) -> bool:
    """Whether they keep a random generator or a file being read, which a fork would duplicate."""
    return any(
        _generator_of(value)
        or (isinstance(value, io.IOBase) and not value.closed and value.readable())
        for value in _held_by(holders)
    )


def _generators_of(holders: Iterable[object], beside: object = None) -> list[_Generator]:
    return list(filter(None, map(_generator_of, _held_by(holders, beside))))


def _with_global_generators(holders: Iterable[object], beside: object = None) -> list[_Generator]:
    generators = _generators_of([torch.default_generator, *holders], beside)
    generators.append(_Generator(random.getstate, random.setstate, random.seed))
    if numpy := sys.modules.get("numpy.random"):
        generators.append(_legacy_numpy_generator(numpy))
    return generators


def _comparable(state: Any) -> bytes:
    """States hold arrays, which `==` does not reduce to one answer."""
    return pickle.dumps(state.tolist() if isinstance(state, Tensor) else state)


class RandomState:
    """The global host generators of Python, NumPy and torch, and those that `holders` keep."""

    def __init__(self, holders: Iterable[object]) -> None:
        self._states = [
            (generator, generator.read()) for generator in _with_global_generators(holders)
        ]

    def restore(self) -> None:
        for generator, state in self._states:
            generator.write(state)

    def is_current(self) -> bool:
        return all(_comparable(s.read()) == _comparable(state) for s, state in self._states)


def _as_tuples(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_tuples(item) for key, item in value.items()}
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


class Generators:
    """The global generators, those that `holders` keep, and a GPU's."""

    def __init__(self, holders: Iterable[object], device: torch.device | None = None) -> None:
        self._generators = _with_global_generators(holders)
        if device is not None and device.type == "cuda":
            torch.cuda.init()
            self._generators += _generators_of([torch.cuda.default_generators[device.index]])

    def seed(self, seed: int) -> None:
        for number, generator in enumerate(self._generators):
            generator.seed(_core.epoch_seed(seed, number))

    def save(self) -> list[Tensor | str]:
        """In types that a checkpoint may hold."""
        states = [generator.read() for generator in self._generators]
        return [
            s if isinstance(s, Tensor) else json.dumps(s, default=lambda a: a.tolist())
            for s in states
        ]

    def load(self, states: list[Tensor | str]) -> None:
        if len(states) == len(self._generators):  # Or they are of another device or script.
            for generator, state in zip(self._generators, states, strict=True):
                generator.write(_as_tuples(json.loads(state)) if isinstance(state, str) else state)


@contextmanager
def seeded(seed: int, *holders: object) -> Iterator[None]:
    """Inside, every generator follows from the seed. Afterwards each is where it was."""
    before, gpus = (
        RandomState(holders),
        [torch.cuda.current_device()] if torch.cuda.is_initialized() else [],
    )
    with torch.random.fork_rng(gpus):
        Generators(holders, torch.device("cuda", *gpus) if gpus else None).seed(seed)
        try:
            yield
        finally:
            before.restore()


def seed_behind(sampler: object, dataset: object) -> int:
    """A number that follows the user's seed: from the sampler's generators, or else drawn from
    torch's, as a single process draws its order, so that two loaders differ."""
    states = b"".join(
        _comparable(generator.read()) for generator in _generators_of([sampler], dataset)
    )
    if states:
        return random.Random(states).getrandbits(64)
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_())


class SharedRandomness:
    """Lends a sampler random generators that follow from a seed, and so are the same on every rank.
    The program's own generators, which may differ between ranks, are left where they were."""

    def __init__(self, seed: int, sampler: object = None, dataset: object = None) -> None:
        self._generators = _with_global_generators([sampler], dataset)
        self._lent = [generator.read() for generator in self._generators]
        with self.lent():
            for number, generator in enumerate(self._generators):
                generator.seed(seed ^ number)

    def _swap(self) -> None:
        states, self._lent = self._lent, [generator.read() for generator in self._generators]
        for generator, state in zip(self._generators, states, strict=True):
            generator.write(state)

    @contextmanager
    def lent(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()
