"""The Learner of a workload, which may bring its own step."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from autotrainer import _core
from autotrainer._data._loader import Loader
from autotrainer._loop._step import Scaler, forward_loss, zero_grad
from autotrainer._model._amp import autocast_in
from autotrainer._model._batches import split_for
from autotrainer._recipes import _state_file
from autotrainer._recipes._learner import Learner
from autotrainer._runs import _schedules
from autotrainer._runs._backward_mode import BackwardMode
from autotrainer._runs._updates import Updates
from autotrainer._workloads._instance import WorkloadInstance


class WorkloadLearner(Learner):
    """Trains at the workload's own rate. The last epoch's weights are the result."""

    def __init__(
        self, instance: WorkloadInstance, loader: Loader, updates: Updates, card: _core.Card
    ) -> None:
        parts = updates.model, loader, instance.optimizer, instance.workload.loss_fn
        super().__init__(*parts, _core.Recipe(), card.seed, joiner=updates.joiner)
        self._instance, self._updates, self._config = instance, updates, card.config
        is_strict = card.config.changes_gradients
        take_over = updates.add if is_strict else updates.weigh_ranks
        self._backward = BackwardMode(take_over, is_strict, updates.leave_weights_to_the_step)
        self.batches_per_step = card.config.gradient_accumulation_steps
        self._saves_optimizer = card.config.save_optimizer_state

    def _standard_step(self, batch: Any) -> Tensor:
        loss = forward_loss(self._instance.model, self._loss_fn, *split_for(self.model, batch))
        self._updates.add(loss)
        self._optimizer.step()
        zero_grad(self._optimizer)
        return _as_loss(loss)

    def _own_step(self, batch: Any) -> Tensor:
        # The model's call is under autocast already, but the step may go around that call.
        with autocast_in(self._config.mode, self._instance.device.type):
            if not self._config.changes_gradients and self._joiner.ranks == 1:
                return _as_loss(self._instance.step(self._optimizer, batch))
            with self._backward:
                loss = _as_loss(self._instance.step(self._optimizer, batch))
        self._backward.end_batch()
        return loss

    def step(self, lr_factor: float) -> bool:
        batches, ends_in_a_repeat = self._next_batches()
        if not batches:
            return False
        self._set_stepping(True)
        step = self._own_step if self._instance.workload.train_step else self._standard_step
        self._losses.append(self._updates.run(batches, ends_in_a_repeat, step))
        if self.monitor is not None:
            if self._updates.scale.overflowed:
                self.monitor._native.note_skipped_update()
            self.monitor.step(self._losses[-1], scaler=self._scaler())
        return True

    def keep_best(self) -> None:
        """Keep nothing, since a config's run returns its last epoch."""

    def _scaler(self) -> Scaler | None:
        return self._updates.scale if self._updates.scale.is_enabled() else None

    @functools.cached_property
    def _schedulers(self) -> list[LRScheduler]:
        return _schedules.find_schedulers(self._optimizer)

    def _state(self) -> _state_file.State:
        schedule = _schedules.state_of(self._schedulers, self._optimizer)
        return {**super()._state(), "schedule": schedule}

    def _load(self, state: _state_file.State) -> None:
        super()._load(state)
        _schedules.load_state(self._optimizer, state["schedule"])


def _as_loss(loss: object) -> Tensor:
    if not isinstance(loss, Tensor | float | int):
        raise TypeError(f"train_step gave {type(loss).__name__}. Return the loss.")
    return torch.as_tensor(loss).detach().float().mean()
