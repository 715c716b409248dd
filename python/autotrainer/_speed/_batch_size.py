"""Finds how large a batch the device's memory holds."""

import gc
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autotrainer import _core
from autotrainer._base._native import native
from autotrainer._data._batch_source import BatchSource
from autotrainer._data._loader import Loader, derive
from autotrainer._loop._step import compute_gradients
from autotrainer._model._batches import LossFn, call_model, map_tensors, split_for, to_device
from autotrainer._model._modules import (
    device_of,
    require_initialized,
    require_module,
    start_training,
)
from autotrainer._model._undo import Undo
from autotrainer._parallel import _group


def memory_probe(
    model: nn.Module,
    try_size: Callable[[int], object],
    loss_fn: LossFn | None = None,
    optimizer: Optimizer | None = None,
) -> Callable[[int], bool]:
    require_initialized(model)
    device, saved = device_of(model), Undo(model, loss_fn, optimizer=optimizer)

    def fits(size: int) -> bool:
        try:
            with saved:
                try_size(size)
                native.synchronize(device)
            return True
        except (RuntimeError, MemoryError) as error:
            if not _core.is_out_of_memory(cause := f"{type(error).__name__}: {error}"):
                raise
            if size == 1:
                raise RuntimeError(_core.no_batch_fits(cause)) from error
        gc.collect()  # The traceback's frames held the activations.
        native.release_cached_memory(device)
        return False

    return fits


def find_batch_size(
    model: nn.Module, sample_batch_fn: Callable[[int], object], start: int = 2, max_bs: int = 4096
) -> int:
    """Return the largest size for which `sample_batch_fn(size)` does not run out of memory.

    The search starts at `start` and ends at `max_bs`. Other errors pass through. `model` and the
    random generators are left as they were.
    """
    require_module(model)
    return _core.largest_batch(memory_probe(model, sample_batch_fn), start, max_bs)


def resized(batch: Any, rows: int, size: int) -> Any:
    def resize(tensor: Tensor) -> Tensor:
        is_batched = tensor.dim() > 0 and len(tensor) == rows
        return tensor[torch.arange(size) % rows] if is_batched else tensor

    return map_tensors(resize, batch)


def with_grown_batch(
    model: nn.Module, source: BatchSource, loss_fn: LossFn | None, max_bs: int, log: _core.Log
) -> Loader:
    """Return a loader with the batch size that `auto_bs` finds. The probe runs in fp32, since a
    loop need not use autocast. Without a loss, only the forward pass and its activations count."""
    loader, device = source.loader, device_of(model)
    current, samples = loader.batch_size or 1, len(loader.sampler)  # type: ignore[arg-type]

    def try_size(size: int) -> None:
        _ballast = native.room_for_optimizer(list(model.parameters()))
        inputs, targets = split_for(model, resized(source.example, current, size))
        start_training(model)
        if loss_fn is None:
            call_model(model, to_device(inputs, device), None)
        else:
            compute_gradients(model, loss_fn, inputs, targets)

    fits, share = memory_probe(model, try_size, loss_fn), samples // _group.data_split().world
    growth = _core.grow_batch(fits, current, max_bs, share, _group.peers())
    log.info(growth.message)
    return derive(loader, batch_size=growth.size)
