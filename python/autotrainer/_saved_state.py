"""Remembers what running a model or a loader can change, to put it back afterwards."""

import copy
import functools
import io
import pickle
import random
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from autotrainer._native import native

Stream = tuple[Callable[[], Any], Callable[[Any], Any]]


def _stream_of(value: object) -> Stream | None:
    """How to read and write a random generator's state; None for any other object."""
    if isinstance(value, torch.Generator):
        return lambda: value.get_state().tolist(), lambda state: value.set_state(_bytes(state))
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return value.getstate, value.setstate
    if numpy := sys.modules.get("numpy.random"):
        if isinstance(value, numpy.RandomState):
            return functools.partial(value.get_state, legacy=False), value.set_state
        if isinstance(value, numpy.Generator):
            bits = value.bit_generator
            return lambda: bits.state, functools.partial(setattr, bits, "state")
    return None


def _bytes(values: list[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.uint8, device="cpu")


def _parts_of(value: object) -> list[object]:
    most_items = 64  # Longer containers are data.
    if not isinstance(value, list | tuple | dict):
        return list(getattr(value, "__dict__", {}).values())
    if len(value) > most_items:
        return []
    return list(value.values() if isinstance(value, dict) else value)


def _held_by(holders: Iterable[object]) -> list[object]:
    """What objects hold within a few steps, as a loader does its data set's transforms."""
    found: dict[int, object] = {}
    level = list(holders)
    for _ in range(7):
        fresh = {id(v): v for v in level if not isinstance(v, Tensor | type | types.ModuleType)}
        level = [part for key, v in fresh.items() if key not in found for part in _parts_of(v)]
        found.update(fresh)
    return list(found.values())


def holds_stream(*holders: object) -> bool:
    """Whether they keep a random generator or a file being read, which a fork would duplicate."""
    return any(
        _stream_of(value)
        or (isinstance(value, io.IOBase) and not value.closed and value.readable())
        for value in _held_by(holders)
    )


class RandomState:
    """The global host streams of Python, NumPy and torch, and those that `holders` keep."""

    def __init__(self, holders: Iterable[object]) -> None:
        streams: list[Stream] = [(random.getstate, random.setstate)]
        if numpy := sys.modules.get("numpy.random"):
            streams.append((functools.partial(numpy.get_state, legacy=False), numpy.set_state))
        streams.extend(filter(None, map(_stream_of, _held_by([torch.default_generator, *holders]))))
        self._states = [(read, write, read()) for read, write in streams]

    def restore(self) -> None:
        for _, write, state in self._states:
            write(state)

    def is_current(self) -> bool:
        # NumPy's states hold arrays, which `==` does not reduce to one answer.
        return all(pickle.dumps(read()) == pickle.dumps(state) for read, _, state in self._states)


def _is_unchanged(container: Any, contents: Any) -> bool:
    if len(container) != len(contents):
        return False
    if isinstance(container, dict):
        return all(key in container and container[key] is item for key, item in contents.items())
    return all(now is before for now, before in zip(container, contents, strict=True))


class SavedState:
    """Modules' tensors, gradients, modes and plain attributes, and every random stream."""

    def __init__(
        self, roots: Iterable[object], tensors: Iterable[Tensor] = (), loader: object = None
    ) -> None:
        self.modules = [m for root in roots if isinstance(root, nn.Module) for m in root.modules()]
        attributes = [value for module in self.modules for value in vars(module).values()]
        containers = [value for value in attributes if isinstance(value, dict | list | set)]
        self._containers = [(c, copy.copy(c)) for c in (*map(vars, self.modules), *containers)]
        self._modes = [module.training for module in self.modules]
        self._random = RandomState([loader, *self.modules])
        held = [*tensors, *(v for v in attributes if isinstance(v, Tensor) and v.is_leaf)]
        for module in self.modules:
            held += [*module.parameters(recurse=False), *module.buffers(recurse=False)]
        self.tensors = native.Snapshot(held)

    def restore(self) -> None:
        for container, contents in self._containers:
            if not _is_unchanged(container, contents):
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(contents)
        for module, mode in zip(self.modules, self._modes, strict=True):
            if module.training != mode:  # A scripted module keeps it outside its attributes.
                module.training = mode
        self.tensors.restore()
        self._random.restore()
