"""Writes and reads a checkpoint's payload: only tensors and plain values, so it runs no code."""

import copy
import io
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from autotrainer import _core
from autotrainer._model._modules import gathered, parameters_of

State = dict[str, dict[str, Any]]


def on_host(weights: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of a state dict in host memory, with the versions that torch attaches."""
    copies = copy.copy(weights)
    for name, value in weights.items():
        is_tensor = isinstance(value, torch.Tensor)
        copies[name] = value.detach().to("cpu", copy=True) if is_tensor else copy.deepcopy(value)
    return copies


@dataclass
class OptimizerState:
    """Saves and loads an optimizer's state as "<parameter>/<member>", alike under any strategy."""

    optimizer: Optimizer
    model: nn.Module

    def names(self) -> list[str]:
        """Return the name of each of the optimizer's parameters, or its number if it has none."""
        known: dict[Any, str] = {p: name for name, p in self.model.named_parameters()}
        return [known.get(p, f"#{i}") for i, p in enumerate(parameters_of(self.optimizer))]

    def save(self) -> dict[str, Any]:
        names, states = self.names(), self.optimizer.state_dict()["state"]
        return {f"{names[i]}/{key}": value for i in states for key, value in states[i].items()}

    def load(self, state: dict[str, Any]) -> None:
        numbers = {name: number for number, name in enumerate(self.names())}
        states: dict[int, dict[str, Any]] = {}
        for key, value in state.items():
            name, _, member = key.rpartition("/")
            states.setdefault(numbers[name], {})[member] = value
        if states:
            self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": states})


def _save_shards(tensors: dict[str, Any], folder: Path) -> None:
    from torch.distributed.checkpoint.api import CheckpointException

    from autotrainer._parallel import _shard_files

    try:
        _shard_files.save(tensors, folder)
    except CheckpointException as error:  # It holds each rank's error, without their causes.
        raise next(cause for cause, _ in error.failures.values()) from None


def writer_of(state: State, shards: Path) -> Callable[[Path], None]:
    """Save this rank's part of the sharded tensors, and return the writer of the rest."""
    for entries in () if _core.is_checkpoint_folder_shared() else state.values():
        entries.update({name: gathered(value) for name, value in entries.items()})
    sharded = {
        f"{section}:{name}": entries.pop(name)
        for section, entries in state.items()
        for name in [name for name, value in entries.items() if hasattr(value, "device_mesh")]
    }
    if sharded:
        _core.write_naming(shards, lambda: _save_shards(sharded, shards))

    def write(path: Path) -> None:
        with path.open("wb") as file:
            torch.save(state, file)

    return write


def read(saved: _core.Saved) -> State:
    with saved.file.open("rb") as file:
        payload = io.BytesIO(file.read(saved.payload_bytes))
    try:
        state: State = torch.load(payload, "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ValueError(
            f"{saved.file} holds objects other than tensors and plain values, and is not loaded, "
            "as that could run code. Keep a module's extra state plain."
        ) from error
    if saved.shards:
        from autotrainer._parallel import _shard_files

        for key, tensor in _shard_files.load(saved.shards).items():
            section, _, name = key.partition(":")
            state[section][name] = tensor
    return state
