"""The training step and gradient accumulation, for trials and for users' own loops."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autotrainer._base._native import native
from autotrainer._loop._monitors import TrainingMonitor
from autotrainer._model._amp import GradScaler, autocast_in, widened
from autotrainer._model._batches import LossFn, call_model, compute_loss, map_tensors, to_device
from autotrainer._model._modules import device_of, parameters_of
from autotrainer._parallel import _ddp

Scaler = torch.amp.GradScaler

_own_scalers: "weakref.WeakKeyDictionary[Optimizer, Scaler]" = weakref.WeakKeyDictionary()


def _scaler_for(optimizer: Optimizer, given: Scaler | None, precision: str) -> Scaler | None:
    """Return the scaler for a step. fp16 always gets one, or small gradients would be lost."""
    if given is not None and given.is_enabled():
        return given
    if precision == "fp16" and optimizer not in _own_scalers:
        use_scaler(optimizer, GradScaler())
    return _own_scalers.get(optimizer)


def use_scaler(optimizer: Optimizer, scaler: Scaler) -> None:
    """Make `scaler` the one that this optimizer's steps use when the caller passes none."""
    if scaler.is_enabled():
        _own_scalers[optimizer] = scaler


def _backward(loss: Tensor, scaler: Scaler | None) -> None:
    (loss if scaler is None else scaler.scale(loss)).backward()


def forward_loss(
    model: nn.Module, loss_fn: LossFn | None, inputs: Any, targets: Any, precision: str = "fp32"
) -> Tensor:
    """Move the batch to the model, run the forward pass, and return the loss."""
    device = device_of(model)
    inputs, targets = to_device(inputs, device), to_device(targets, device)
    with autocast_in(precision, device.type):
        output, targets = call_model(model, inputs, targets)
    # The loss is left out of autocast, which refuses some (BCELoss).
    output = output if precision == "fp32" else map_tensors(widened, output)
    return compute_loss(output, targets, loss_fn)


def compute_gradients(
    model: nn.Module,
    loss_fn: LossFn | None,
    inputs: Any,
    targets: Any,
    scaler: Scaler | None = None,
    precision: str = "fp32",
) -> Tensor:
    """Run forward and backward. Leave the scaled gradients, and return the detached loss."""
    loss = forward_loss(model, loss_fn, inputs, targets, precision)
    _backward(loss, scaler)
    return loss.detach()


def _apply_gradients(
    optimizer: Optimizer, scaler: Scaler | None, max_grad_norm: float | None = None
) -> None:
    if max_grad_norm is not None:
        if scaler is not None:
            scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(parameters_of(optimizer), max_grad_norm)
    if scaler is None:
        optimizer.step()
    else:
        scaler.step(optimizer)
        scaler.update()
    zero_grad(optimizer)


def zero_grad(optimizer: Optimizer) -> None:
    """Set the gradients of the optimizer's parameters to None."""
    if type(optimizer).zero_grad is not Optimizer.zero_grad:
        optimizer.zero_grad(set_to_none=True)
        return
    for parameter in parameters_of(optimizer):  # torch's own takes a tenth of a small model's step.
        parameter.grad = None


def train_step(
    model: nn.Module,
    loss_fn: LossFn | None,
    inputs: Any,
    targets: Any,
    optimizer: Optimizer,
    *,
    scaler: Scaler | None = None,
    autocast: bool = True,
) -> Tensor:
    """Move the batch, run forward and backward, step, and drop the gradients.

    Returns the detached loss, without waiting for the device.

    Args:
        model, optimizer: What is trained, and what updates it.
        loss_fn: Is called with (output, targets). None takes the default loss.
        inputs, targets: The batch, on any device.
        scaler: A gradient scaler. Under fp16, the optimizer has one by default.
        autocast: Whether the forward pass runs in the precision that `prepare` chose.
    """
    return take_step(model, loss_fn, inputs, targets, optimizer, scaler, autocast)


def _precision_for(model: nn.Module) -> str:
    precision = native.prepared_precision()
    return precision if precision == "fp32" or device_of(model).type == "cuda" else "fp32"


def scaler_of(optimizer: Optimizer) -> Scaler | None:
    """Return the gradient scaler that this optimizer's steps use when the caller passes none."""
    on_gpu = any(parameter.is_cuda for parameter in parameters_of(optimizer))
    return _scaler_for(optimizer, None, native.prepared_precision() if on_gpu else "fp32")


def take_step(
    model: nn.Module,
    loss_fn: LossFn | None,
    inputs: Any,
    targets: Any,
    optimizer: Optimizer,
    scaler: Scaler | None,
    autocast: bool,
    max_grad_norm: float | None = None,
    monitor: TrainingMonitor | None = None,
) -> Tensor:
    precision = _precision_for(model) if autocast else "fp32"
    scaler = _scaler_for(optimizer, scaler, precision)
    loss = compute_gradients(model, loss_fn, inputs, targets, scaler, precision)
    if monitor is not None:
        monitor.step(loss, model=model, scaler=scaler)
    _apply_gradients(optimizer, scaler, max_grad_norm)
    return loss


class Accumulator:
    """Sums the gradients of several batches for each update. `accumulate` yields one."""

    def __init__(
        self,
        optimizer: Optimizer,
        steps: int,
        scaler: Scaler | None,
        model: nn.Module | None,
        max_grad_norm: float | None,
    ) -> None:
        native.check_accumulation(steps, max_grad_norm)
        self._optimizer, self._steps, self._max_grad_norm = optimizer, steps, max_grad_norm
        self._scaler = _scaler_for(optimizer, scaler, native.prepared_precision())
        self._wrappers = _ddp.wrappers_of(optimizer, model)
        self._pending = 0
        self._defer_reduction(steps > 1)

    def _defer_reduction(self, on: bool) -> None:
        for wrapper in self._wrappers:
            _ddp.defer_reduction(wrapper, on)

    def backward(self, loss: Tensor) -> None:
        """Add this loss's gradients; every `steps`-th call also steps the optimizer."""
        _backward(loss, self._scaler)
        self._count_batch()

    def _count_batch(self) -> None:
        self._pending += 1
        if self._pending == self._steps:
            self._finish()
        self._defer_reduction(self._pending + 1 < self._steps)

    def _finish(self) -> None:
        if self._pending:
            self._pending = 0
            for wrapper in self._wrappers:
                _ddp.finish_reduction(wrapper)
            self._update()

    def _update(self) -> None:
        _apply_gradients(self._optimizer, self._scaler, self._max_grad_norm)


@contextmanager
def accumulate(
    optimizer: Optimizer,
    *,
    steps: int = 1,
    scaler: Scaler | None = None,
    model: nn.Module | None = None,
    max_grad_norm: float | None = None,
) -> Iterator[Accumulator]:
    """Accumulate gradients over `steps` calls of `.backward(loss)`. The caller divides the loss.

    What is left over is stepped on a normal exit, and not after an error.

    Args:
        optimizer, steps: The optimizer, and the number of batches in each of its steps.
        scaler: A gradient scaler. Under fp16, the optimizer has one by default.
        model: Only for a DDP that `prepare` did not make. DDP averages once for each step.
        max_grad_norm: The norm to clip the summed gradients to.
    """
    accumulator = Accumulator(optimizer, steps, scaler, model, max_grad_norm)
    try:
        yield accumulator
        accumulator._finish()
    finally:
        accumulator._defer_reduction(False)
