"""Runs a Python program's training step for the C++ core's search of the fastest settings."""

import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from autotrainer import _core
from autotrainer._base import _compat, _signals
from autotrainer._base._native import native
from autotrainer._data._batch_source import BatchSource
from autotrainer._loop._optimizers import needs_closure, stand_in
from autotrainer._loop._step import compute_gradients, train_step
from autotrainer._model._batches import LossFn, flat_inputs, map_tensors, split_batch, to_device
from autotrainer._model._compiled import CompiledCall
from autotrainer._model._modules import device_of
from autotrainer._model._undo import Undo
from autotrainer._speed._apply import apply_settings

# Without dropout, batch norm still uses the batch, and cuDNN's RNNs still need their backward.
_ALWAYS_TRAINING = (_compat.RunningNorm, nn.RNNBase)


class StepSubject:
    """The step under test. Each `apply` starts from the same weights, randomness and batches."""

    OutOfTime = _signals.OutOfTime

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | None,
        loss_fn: LossFn | None,
        example: Any,
        source: BatchSource | None,
    ) -> None:
        self.compiled: dict[str, CompiledCall] = {}
        self._model = model
        self._optimizer = optimizer
        self._loss_fn = loss_fn
        self._device = device_of(model)
        self._example = to_device(example, self._device)
        self._source = source
        self.flat_inputs = flat_inputs(model, example) if source else 0
        self._saved: Undo | None = None
        self._end_trial()

    def _end_trial(self) -> None:
        self._twin: Optimizer | None = None
        self._batches: Iterator[Any] | None = None

    def _state(self) -> Undo:
        """Return the undo guard. The first trial makes it, so a cached search copies nothing."""
        if self._saved is None:
            loader = self._source.loader if self._source else None
            self._saved = Undo(self._model, self._loss_fn, optimizer=self._optimizer, data=loader)
        return self._saved

    def apply(self, settings: _core.Settings, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds
        self._fp16 = settings.precision == "fp16"
        # The first steps at the usual scale may overflow, and would be timed without their update.
        self._scaler = torch.amp.GradScaler(
            self._device.type, native.PROBE_LOSS_SCALE, enabled=self._fp16
        )
        self._state().tensors.set_gradients_aside()
        if not self._model.training:  # Pretrained models come in evaluation mode.
            self._model.train()
        if self._optimizer is not None and not needs_closure(self._optimizer):
            self._twin = stand_in(self._optimizer, self._state().modules)
        apply_settings(self._model, self._twin, settings, self.compiled, trial=True)
        if self._source and self._source.repeatable:
            self._batches = self._source.batches(settings.loader, self._device)

    def undo(self) -> None:
        with _signals.uninterrupted():
            if self._saved is not None:
                self._saved.restore()
            self._end_trial()

    def _fresh_example(self) -> Any:
        """Return a copy of the example batch, since a model may change its input in place."""
        return map_tensors(lambda tensor: tensor.detach().clone(), self._example)

    def _split(self, batch: Any) -> tuple[Any, Any]:
        count = self.flat_inputs
        return split_batch((tuple(batch[:count]), *batch[count:]) if count else batch)

    def probe(self, without_dropout: bool, weight_noise: float) -> _core.Fingerprint:
        parameters = list(self._model.named_parameters())
        for module in self._model.modules() if without_dropout else ():
            module.training = module.training and isinstance(module, _ALWAYS_TRAINING)
        native.perturb(parameters, weight_noise)
        scaler = self._scaler
        inputs, targets = self._split(self._fresh_example())
        with _signals.time_limit(self._deadline - time.monotonic()), torch.enable_grad():
            loss = compute_gradients(self._model, self._loss_fn, inputs, targets, scaler)
        drew = self._state().tensors.drew_random_numbers()
        return native.fingerprint(loss.item(), parameters, scaler.get_scale(), drew)

    def advance(self, steps: int) -> float:
        waited = 0.0
        with _signals.time_limit(self._deadline - time.monotonic()), torch.enable_grad():
            for _ in range(steps):
                began = time.perf_counter()
                batch = self._fresh_example() if self._batches is None else next(self._batches)
                waited += time.perf_counter() - began
                self._step(*self._split(batch))
            native.synchronize(self._device)
        return waited

    def _step(self, inputs: Any, targets: Any) -> None:
        model, loss_fn, scaler = self._model, self._loss_fn, self._scaler
        if self._twin is None:
            compute_gradients(model, loss_fn, inputs, targets, scaler)
            model.zero_grad()
        else:
            train_step(model, loss_fn, inputs, targets, self._twin, scaler=scaler, autocast=False)
