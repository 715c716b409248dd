"""A checkpoint's payload: tensors and plain values, so that reading it runs no code."""

import copy
import io
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from autotrainer import _core

State = dict[str, dict[str, Any]]


def on_host(weights: dict[str, Any]) -> dict[str, Any]:
    """A copy, with the versions that torch attaches to a state dict."""
    copies = copy.copy(weights)
    for name, value in weights.items():
        is_tensor = isinstance(value, torch.Tensor)
        copies[name] = value.detach().to("cpu", copy=True) if is_tensor else copy.deepcopy(value)
    return copies


def writer_of(state: State, shards: Path) -> Callable[[Path], None]:
    """Every rank saves its part of the sharded tensors now. What it returns writes the rest."""
    sharded = {
        f"{section}:{name}": entries.pop(name)
        for section, entries in state.items()
        for name in [name for name, value in entries.items() if hasattr(value, "device_mesh")]
    }
    if sharded:
        from autotrainer import _shard_files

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
        from autotrainer import _shard_files

        for key, tensor in _shard_files.load(saved.shards).items():
            section, _, name = key.partition(":")
            state[section][name] = tensor
    return state
