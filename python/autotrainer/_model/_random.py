"""Finds a program's random generators, restores their states, and seeds them alike on all ranks."""

import functools
import io
import json
import operator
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
    """Return the accessors of a random generator, or None for any other value."""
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
    """Return the objects within a few references of `holders`, such as a loader's transforms."""
    found: dict[int, object] = {id(beside): None}
    level = list(holders)
    for _ in range(7):
        fresh = {id(v): v for v in level if not isinstance(v, Tensor | type | types.ModuleType)}
        level = [part for key, v in fresh.items() if key not in found for part in _parts_of(v)]
        found.update(fresh)
    return list(found.values())


def holds_generator_or_file(*holders: object) -> bool:
    """Return whether the objects hold a random generator or open file, which a fork copies."""
    return any(
        _generator_of(value)
        or (isinstance(value, io.IOBase) and not value.closed and value.readable())
        for value in _held_by(holders)
    )


def _generators_of(holders: Iterable[object], beside: object = None) -> list[_Generator]:
    return list(filter(None, map(_generator_of, _held_by(holders, beside))))


def _comparable(state: Any) -> bytes:
    """Return a generator's state as bytes, since `==` on its arrays gives no single answer."""
    return pickle.dumps(state.tolist() if isinstance(state, Tensor) else state)


def _as_tuples(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_tuples(item) for key, item in value.items()}
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


class Generators:
    """A set of random generators: Python's, NumPy's and torch's global ones, those that `holders`
    keep, and the GPU's. Generators that are reached only through `beside` are left out."""

    def __init__(
        self, holders: Iterable[object], device: torch.device | None = None, beside: object = None
    ) -> None:
        self._generators = _generators_of([torch.default_generator, *holders], beside)
        self._generators.append(_Generator(random.getstate, random.setstate, random.seed))
        if numpy := sys.modules.get("numpy.random"):
            self._generators.append(_legacy_numpy_generator(numpy))
        if device is not None and device.type == "cuda":
            torch.cuda.init()
            self._generators += _generators_of([torch.cuda.default_generators[device.index]])

    def read(self) -> list[Any]:
        return [generator.read() for generator in self._generators]

    def write(self, states: list[Any]) -> None:
        for generator, state in zip(self._generators, states, strict=True):
            generator.write(state)

    def are_at(self, states: list[Any]) -> bool:
        return list(map(_comparable, self.read())) == list(map(_comparable, states))

    def seed(self, seed: int, derive: Callable[[int, int], int] = _core.epoch_seed) -> None:
        """Seed each generator with `derive(seed, its number)`."""
        for number, generator in enumerate(self._generators):
            generator.seed(derive(seed, number))

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Put each generator back at the end, so that what is drawn inside leaves no trace."""
        before = self.read()
        try:
            yield
        finally:
            self.write(before)

    def save(self) -> list[Tensor | str]:
        """Return the states in types that a checkpoint may hold."""
        as_json = functools.partial(json.dumps, default=lambda array: array.tolist())
        return [state if isinstance(state, Tensor) else as_json(state) for state in self.read()]

    def load(self, states: list[Tensor | str]) -> None:
        """Restore saved states, unless their number shows another device or script."""
        if len(states) == len(self._generators):
            self.write([_as_tuples(json.loads(s)) if isinstance(s, str) else s for s in states])


def gpu_in_use() -> torch.device | None:
    is_used = torch.cuda.is_initialized()
    return torch.device("cuda", torch.cuda.current_device()) if is_used else None


@contextmanager
def seeded(seed: int, *holders: object) -> Iterator[None]:
    """Seed every random generator from `seed` inside the block, and restore each afterwards."""
    generators = Generators(holders, gpu_in_use())
    with generators.kept():
        generators.seed(seed)
        yield


def seed_behind(sampler: object, dataset: object) -> int:
    """Return a seed that follows from the user's. It comes from the sampler's random generators, or
    else is drawn from torch's, as a single process draws its order, so that two loaders differ."""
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
        self._generators = Generators([sampler], beside=dataset)
        self._lent = self._generators.read()
        with self.lent():
            self._generators.seed(seed, operator.xor)

    def _swap(self) -> None:
        states, self._lent = self._lent, self._generators.read()
        self._generators.write(states)

    @contextmanager
    def lent(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()
