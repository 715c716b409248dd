"""Finds a batch size or a learning rate once, and pins it in a file."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from autotrainer import _core
from autotrainer._base._frameworks import takes_a_model
from autotrainer._base._log import make_log
from autotrainer._base._native import native
from autotrainer._base._ranks import PathLike
from autotrainer._data._loader import Loader, require_loader
from autotrainer._data._sampling import sample_batches
from autotrainer._data._splitting import whole_of
from autotrainer._loop._optimizers import follow_parameters, needs_closure, stand_in
from autotrainer._loop._step import train_step
from autotrainer._model._batches import LossFn, split_for, tensors_in
from autotrainer._model._modules import device_of, has_batch_norm, start_training
from autotrainer._model._placing._host_inputs import place
from autotrainer._parallel import _group
from autotrainer._recipes._auto import next_seed
from autotrainer._recipes._recipe_optimizer import make_optimizer
from autotrainer._recipes._start import local_path
from autotrainer._recipes._trainable import Trainable, join_job
from autotrainer._speed._batch_size import memory_probe, resized


@dataclass(frozen=True)
class BatchPin:
    """A batch size whose product with the accumulation and the devices is the effective one."""

    __module__ = "autotrainer._pins"  # torch.load's `weights_only` knows a class by this name.
    device_batch: int
    accumulate_grad_batches: int
    effective_batch_size: int
    num_devices: int


@dataclass(frozen=True)
class LRPin:
    """A learning rate that was found or read from its pin."""

    __module__ = BatchPin.__module__
    learning_rate: float


def require_path_in_multirun(pin_path: PathLike | None) -> None:
    """Raise in a Hydra sweep without a path, where each job would find a value of its own."""
    module = sys.modules.get("hydra.core.hydra_config")
    if pin_path is None and module and module.HydraConfig.initialized():
        mode = module.HydraConfig.get().mode
        if getattr(mode, "name", mode) == "MULTIRUN":
            raise RuntimeError(
                "In a Hydra multirun every job would search for itself. Pass one pin_path for all."
            )


def _encoded(path: PathLike | None) -> bytes:
    return b"" if path is None else os.fsencode(local_path(path))


def resizer(loader: Loader) -> Callable[[int], Any]:
    """Return a function that makes a batch of any size from the loader's largest sampled batch."""
    example = max(sample_batches(loader), key=lambda b: sum(t.numel() for t in tensors_in(b)))
    rows = next((len(tensor) for tensor in tensors_in(example) if tensor.dim()), 1)
    return lambda size: resized(example, rows, size)


def pin_batch(
    model: nn.Module,
    try_size: Callable[[int], object],
    effective: int,
    devices: int,
    pin_path: PathLike | None,
    retune: bool,
    peers: _core.Peers,
    loss_fn: LossFn | None = None,
    optimizer: Optimizer | None = None,
) -> BatchPin:
    has_norm = has_batch_norm(model)
    probe = memory_probe(model, lambda size: try_size(max(size, 1 + has_norm)), loss_fn, optimizer)
    fits = native.within_memory_of(device_of(model), probe)
    with torch.enable_grad():
        batch, steps = _core.pin_batch_size(
            fits, effective, devices, _encoded(pin_path), bool(retune), peers, make_log()
        )
    return BatchPin(batch, steps, effective, devices)


def pin_rate(
    find: Callable[[], _core.FoundRate], pin_path: PathLike | None, retune: bool, peers: _core.Peers
) -> LRPin:
    return LRPin(_core.pin_learning_rate(find, _encoded(pin_path), bool(retune), peers, make_log()))


@takes_a_model
def tune_batch_size(
    model: nn.Module,
    dataloader: Loader,
    *,
    effective_batch_size: int,
    loss_fn: LossFn | None = None,
    optimizer: Optimizer | None = None,
    pin_path: PathLike | None = None,
    num_devices: int | None = None,
    retune: bool = False,
) -> BatchPin:
    """Return the largest batch that fits a device and divides its share of the effective batch.

    Args:
        model, dataloader: The model, before `prepare`. It is moved to its device, and not changed.
        effective_batch_size, num_devices: A step's samples, and its devices (by default the ranks).
        loss_fn, optimizer: Used in trial steps, so that their memory counts. The default is AdamW.
        pin_path, retune: A YAML file that keeps the result, and whether to search again regardless.
    """
    require_path_in_multirun(pin_path)
    require_loader(dataloader)
    device = join_job(model)
    for part in (model, loss_fn):
        if isinstance(part, nn.Module):
            place(part, device)
    follow_parameters(optimizer)
    batch_of, peers = resizer(whole_of(dataloader)), _group.peers()

    def try_size(size: int) -> None:
        if optimizer is None or needs_closure(optimizer):
            twin = make_optimizer(model, _core.Recipe(lr=0.0), loss_fn)
        else:
            twin = stand_in(optimizer, model.modules())
        start_training(model)
        for _ in range(2):  # The state is made in one, and meets the next one's activations.
            train_step(model, loss_fn, *split_for(model, batch_of(size)), twin, autocast=False)

    devices = peers.size if num_devices is None else num_devices
    return pin_batch(
        model, try_size, effective_batch_size, devices, pin_path, retune, peers, loss_fn, optimizer
    )


@takes_a_model
def tune_learning_rate(
    model: nn.Module,
    dataloader: Loader,
    *,
    loss_fn: LossFn | None = None,
    pin_path: PathLike | None = None,
    retune: bool = False,
) -> LRPin:
    """Return the pinned rate, or else the one that `find_lr` gives for AdamW.

    Args:
        model, dataloader, loss_fn: As for `find_lr`. The model is moved to its device.
        pin_path, retune: A YAML file that keeps the result, and whether to search again regardless.
    """
    require_path_in_multirun(pin_path)
    place(model, join_job(model))

    def find() -> _core.FoundRate:
        trainable = Trainable(model, dataloader, loss_fn, make_log(False))
        return trainable.find_lr(_core.Recipe(), next_seed())

    return pin_rate(find, pin_path, retune, _group.peers())
