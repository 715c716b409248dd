"""Writes and reads a checkpoint's payload: only tensors and plain values, so it runs no code."""

import copy
import functools
import importlib.util
import io
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from autotrainer import _core
from autotrainer._base._log import make_log
from autotrainer._base._ranks import PathLike, is_main
from autotrainer._model._modules import gathered, parameters_of
from autotrainer._parallel._together import save0

State = dict[str, dict[str, Any]]

_ARRAY = "autotrainer: a NumPy array"  # The key of a dict that stands for one.


def _replaced(value: Any, replace: Callable[[Any], Any]) -> Any:
    """Return `value` with `replace` applied throughout, in copies of its containers."""
    if (new := replace(value)) is not value:
        return new
    if type(value) in (list, tuple):
        return type(value)(_replaced(item, replace) for item in value)
    if isinstance(value, dict):
        value = copy.copy(value)  # This keeps the versions that torch attaches to a state dict.
        for key, item in list(value.items()):
            value[key] = _replaced(item, replace)
    return value


def _as_plain(value: Any) -> Any:
    """Return an array in NumPy's file format, which can be read without unpickling."""
    if not isinstance(value, np.ndarray | np.generic) or value.dtype.hasobject:
        return value
    np.save(file := io.BytesIO(), value, allow_pickle=False)
    content = torch.frombuffer(file.getbuffer(), dtype=torch.uint8)
    return {_ARRAY: content, "is_scalar": isinstance(value, np.generic)}


def _as_array(value: Any) -> Any:
    if type(value) is not dict or _ARRAY not in value:
        return value
    array = np.load(io.BytesIO(value[_ARRAY].numpy().tobytes()), allow_pickle=False)
    return array[()] if value["is_scalar"] else array


@functools.cache
def _name_objects(names: str) -> None:
    make_log().warn(
        f"the checkpoint holds {names}, so no run can resume from it: loading takes only tensors, "
        "arrays and plain values. Keep a module's extra state plain"
    )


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
            torch.save(_replaced(state, _as_plain), file)
        if names := torch.serialization.get_unsafe_globals_in_checkpoint(path):
            _name_objects(", ".join(sorted(names)))

    return write


def _obstacle_to_safetensors(weights: dict[str, Any]) -> str:
    if importlib.util.find_spec("safetensors") is None:
        return "the package safetensors is not installed"
    is_dense = (isinstance(w, torch.Tensor) and w.layout == torch.strided for w in weights.values())
    return "" if all(is_dense) else "the model's state is more than dense tensors"


def save_weights(weights: dict[str, Any], path: PathLike) -> None:
    """Save a state dict from rank 0, with torch.save unless the suffix names safetensors."""
    if Path(path).suffix.lower() != ".safetensors":
        save0(weights, path)
    elif obstacle := _obstacle_to_safetensors(weights):
        make_log().warn(f"{path} is in torch.save's format, as {obstacle}")
        save0(weights, path)
    elif is_main():
        from safetensors.torch import save

        content = save(on_host(weights), {"format": "pt"})  # It refuses tied weights, not copies.
        _core.replace_file(path, lambda temporary: temporary.write_bytes(content))


def read(saved: _core.Saved) -> State:
    with saved.file.open("rb") as file:
        payload = io.BytesIO(file.read(saved.payload_bytes))
    try:
        loaded = torch.load(payload, "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ValueError(
            f"{saved.file} holds objects other than tensors and plain values, and is not loaded, "
            "as that could run code. Keep a module's extra state plain."
        ) from error
    state: State = _replaced(loaded, _as_array)
    if saved.shards:
        from autotrainer._parallel import _shard_files

        for key, tensor in _shard_files.load(saved.shards).items():
            section, _, name = key.partition(":")
            state[section][name] = tensor
    return state
