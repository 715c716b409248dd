"""Accumulation, loss scaling and clipping for a workload, whose step calls the optimizer itself.

The gradients stay hidden until the last batch of an update. Until then, the step's call of
`optimizer.step()` finds none, and so does nothing.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autotrainer import _core
from autotrainer._data._sampling import rows_in
from autotrainer._loop._step import Accumulator
from autotrainer._model._modules import parameters_of


class LossScale(torch.amp.GradScaler):
    """A config's fp16 loss scale, dynamic or static. It never steps the optimizer."""

    def __init__(self, config: _core.TrainConfig, device: torch.device) -> None:
        super().__init__(device.type, config.initial_scale, enabled=config.mode == "fp16")
        self._fixed = config.initial_scale if config.static_scale else None
        self.overflowed = False  # In the last update.

    def unscale_and_update(self, parameters: list[Tensor]) -> None:
        """Unscale the parameters' gradients, adapt the scale, and set `overflowed`."""
        # GradScaler.step returns what the optimizer's step returns, or None if it skips that.
        stand_in: Any = SimpleNamespace(param_groups=[{"params": parameters}], step=lambda: True)
        self.overflowed = not self.step(stand_in)
        self.update(self._fixed)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._fixed is None:
            super().load_state_dict(state_dict)


class Updates(Accumulator):
    """The Accumulator of a workload's run, in one process or under DDP or FSDP."""

    def __init__(
        self, model: nn.Module, optimizer: Optimizer, config: _core.TrainConfig, scale: LossScale
    ) -> None:
        super().__init__(optimizer, 1, scale, model, config.max_grad_norm or None)
        self.scale, self.model, self._share = scale, model, 1.0
        self._hidden: dict[Tensor, Tensor | None] = {}

    def run(self, batches: list[Any], step: Callable[[Any], Tensor]) -> Tensor:
        """Call `step` on each batch of one update. Returns the loss of the joined batch."""
        sizes = list(map(rows_in, batches)) if len(batches) > 1 else [1]
        self._steps, losses = len(batches), []
        for number, batch in enumerate(batches):
            self._pending, self._share = number, sizes[number] / sum(sizes)
            self._defer_reduction(number + 1 < self._steps)
            losses.append(step(batch) * self._share)
        self._defer_reduction(False)
        return sum(losses[1:], losses[0])

    def add(self, loss: Tensor, backward: Callable[[Tensor], None] = Tensor.backward) -> None:
        """Add the gradients of the present batch's loss, weighted by its share of the samples."""
        for parameter, gradient in self._hidden.items():
            parameter.grad = gradient
        backward(self.scale.scale(loss * self._share))
        self._count_batch()
        self._hidden = {p: p.grad for p in parameters_of(self._optimizer)} if self._pending else {}
        for parameter in self._hidden:
            parameter.grad = None

    def _update(self) -> None:
        """Leave the summed gradients unscaled and clipped, or after an overflow leave none."""
        parameters = parameters_of(self._optimizer)
        self.scale.unscale_and_update(parameters)
        if self.scale.overflowed:
            for parameter in parameters:
                parameter.grad = None
        elif self._max_grad_norm:
            nn.utils.clip_grad_norm_(parameters, self._max_grad_norm)
