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
from autotrainer._base._log import make_log
from autotrainer._base._native import native
from autotrainer._data._sampling import rows_in
from autotrainer._loop._joining import Joiner, share_of
from autotrainer._loop._step import Accumulator, clip_gradients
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
        self,
        model: nn.Module,
        optimizer: Optimizer,
        config: _core.TrainConfig,
        scale: LossScale,
        joiner: Joiner | None = None,
    ) -> None:
        super().__init__(optimizer, 1, scale, model, config.max_grad_norm or None)
        self.scale, self.model, self.joiner = scale, model, joiner or Joiner(model, optimizer)
        self._counts = config.gradient_accumulation_steps > 1 or self.joiner.ranks > 1
        self._hidden: dict[Tensor, Tensor | None] = {}

    def run(
        self, batches: list[Any], ends_in_a_repeat: bool, step: Callable[[Any], Tensor]
    ) -> Tensor:
        """Call `step` on each batch of one update. Returns the loss of the joined batch, or on
        several ranks a value whose mean over them is that loss."""
        sizes = list(map(rows_in, batches)) if len(batches) > 1 else [1]
        # The ranks must expect the same progress, and their batches may differ in size.
        spans = sizes if self.joiner.ranks == 1 else [1] * len(batches)
        self._steps, total = len(batches), torch.zeros(())
        self.joiner.begin_step()
        for number, batch in enumerate(batches):
            is_last = number + 1 == self._steps
            self._pending, self._progress = number, sum(spans[: number + 1]) / sum(spans)
            self._batch, self._is_repeat = batch, is_last and ends_in_a_repeat
            self._earlier, self._share = 1.0, sizes[number] / sum(sizes)  # Until `_weigh` knows.
            self._defer_reduction(not is_last)
            share = share_of(step(batch), self._share)
            total = total * self._earlier + share if number else share
        self._defer_reduction(False)
        self._batch = None
        return total

    def _weigh(self, loss: Tensor) -> Tensor:
        """Return the present batch's loss times its share, and set the factor for earlier ones."""
        if self._counts:
            place = self._progress, self._pass_averages()
            factors = self.joiner.factors(loss, self._batch, self._is_repeat, *place)
            self._earlier, self._share = factors.earlier, factors.loss
        return native.weighted(loss, self._share)

    def leave_weights_to_the_step(self) -> None:
        """Stop weighing by targets, since a step that sums over the ranks may do that itself."""
        if self._counts and self.joiner.ranks > 1:
            self._counts = False
            make_log().info(
                "train_step calls all_reduce before backward, so it is taken to weigh the ranks "
                "itself, and its batches count by their rows and not by their targets"
            )

    def weigh_ranks(self, loss: Tensor, backward: Callable[[Tensor], None]) -> None:
        """Run one of a step's backward passes, with nothing changed but each rank's weight."""
        self.joiner.begin_step()
        backward(self._weigh(loss))
        self.joiner.average_outside()

    def add(self, loss: Tensor, backward: Callable[[Tensor], None] = Tensor.backward) -> None:
        """Add the gradients of the present batch's loss, weighted by its share of the targets."""
        for parameter, gradient in self._hidden.items():
            parameter.grad = gradient
        loss = self._weigh(loss)
        self._scale_gradients(self._earlier)
        backward(self.scale.scale(loss))
        self._count_batch()
        self._hidden = {p: p.grad for p in parameters_of(self._optimizer)} if self._pending else {}
        for parameter in self._hidden:
            parameter.grad = None

    def _update(self) -> None:
        """Leave the summed gradients unscaled and clipped, or after an overflow leave none."""
        parameters = parameters_of(self._optimizer)
        self.joiner.average_outside()
        self.scale.unscale_and_update(parameters)
        if self.scale.overflowed:
            for parameter in parameters:
                parameter.grad = None
        elif self._max_grad_norm:
            clip_gradients(parameters, self._max_grad_norm)
