"""A checkpoint's payload: tensors and plain values, so that reading it runs no code."""

import copy
import io
import os
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from autotrainer import _core
from autotrainer._model._modules import gathered, parameters_of

State = dict[str, dict[str, Any]]


def on_host(weights: dict[str, Any]) -> dict[str, Any]:
    """A copy, with the versions that torch attaches to a state dict."""
    copies = copy.copy(weights)
    for name, value in weights.items():
        is_tensor = isinstance(value, torch.Tensor)
        copies[name] = value.detach().to("cpu", copy=True) if is_tensor else copy.deepcopy(value)
    return copies


def names_in(optimizer: Optimizer, model: nn.Module) -> list[str]:
    """Of its parameters. One that is not the model's goes by its number."""
    names: dict[Any, str] = {parameter: name for name, parameter in model.named_parameters()}
    return [names.get(p, f"#{number}") for number, p in enumerate(parameters_of(optimizer))]


def state_by_name(optimizer: Optimizer, model: nn.Module) -> dict[str, Any]:
    """Under "<parameter>/<member>", which is the same under any strategy."""
    names, states = names_in(optimizer, model), optimizer.state_dict()["state"]
    return {f"{names[i]}/{key}": value for i in states for key, value in states[i].items()}


def load_state_by_name(optimizer: Optimizer, model: nn.Module, state: dict[str, Any]) -> None:
    numbers = {name: number for number, name in enumerate(names_in(optimizer, model))}
    states: dict[int, dict[str, Any]] = {}
    for key, value in state.items():
        name, _, member = key.rpartition("/")
        states.setdefault(numbers[name], {})[member] = value
    if states:
        optimizer.load_state_dict({**optimizer.state_dict(), "state": states})


def is_folder_shared() -> bool:
    """Or only rank 0 may write there, as to a bucket of which each node has its own cache."""
    return os.environ.get("AUTOTRAINER_CHECKPOINT_UNSHARED", "") in ("", "0")


def writer_of(state: State, shards: Path) -> Callable[[Path], None]:
    """Every rank saves its part of the sharded tensors now. What it returns writes the rest."""
    for entries in () if is_folder_shared() else state.values():
        entries.update({name: gathered(value) for name, value in entries.items()})
    sharded = {
        f"{section}:{name}": entries.pop(name)
        for section, entries in state.items()
        for name in [name for name, value in entries.items() if hasattr(value, "device_mesh")]
    }
    if sharded:
        from autotrainer._parallel import _shard_files

        _shard_files.save(sharded, shards)

    def write(path: Path) -> None:
        with path.open("wb") as file:
            try:
                torch.save(state, file)
            except RuntimeError as error:  # torch's writer hides a full disk behind its own error.
                raise (
                    error.__context__ if isinstance(error.__context__, OSError) else error
                ) from None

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
