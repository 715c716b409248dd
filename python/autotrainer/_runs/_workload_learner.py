"""A workload's own step, as the core's epoch loop drives it."""

import itertools
from typing import Any

import torch
from torch import Tensor, nn

from autotrainer import _core
from autotrainer._base._log import make_log
from autotrainer._data._loader import Loader
from autotrainer._data._sampling import rows_in
from autotrainer._loop._step import Scaler
from autotrainer._model._amp import autocast_in
from autotrainer._recipes import _state_file
from autotrainer._recipes._learner import Learner
from autotrainer._runs._schedules import Schedules
from autotrainer._runs._updates import Updates
from autotrainer._workloads._instance import WorkloadInstance


class WorkloadLearner(Learner):
    """The rate is the workload's, and the last epoch's weights are the result."""

    def __init__(
        self,
        instance: WorkloadInstance,
        model: nn.Module,
        loader: Loader,
        updates: Updates,
        config: _core.TrainConfig,
        seed: int,
    ) -> None:
        super().__init__(model, loader, instance.optimizer, None, _core.Recipe(), seed)
        self._instance, self._updates, self._config = instance, updates, config
        self._schedules = Schedules(instance.optimizer)
        self.batches_per_step = config.gradient_accumulation_steps

    def _loss_on(self, batch: Any) -> Tensor:
        instance = self._instance
        # Ours leaves the loss out of autocast. Another step may go around the model's call.
        precision = "fp32" if instance.workload.train_step is None else self._config.mode
        with autocast_in(precision, instance.device.type):
            loss = instance.step(instance.optimizer, batch)
        if not isinstance(loss, Tensor | float | int):
            raise TypeError(f"train_step gave {type(loss).__name__}. Return the loss.")
        return torch.as_tensor(loss).detach().float().mean()

    def step(self, lr_factor: float) -> bool:
        batches = list(itertools.islice(self._batches, self.batches_per_step))
        if not batches:
            return False
        sizes = list(map(rows_in, batches)) if len(batches) > 1 else [1]
        losses = []
        for number, (batch, size) in enumerate(zip(batches, sizes, strict=True), 1):
            with self._updates.batch(size / sum(sizes), number == len(batches)):
                losses.append(self._loss_on(batch) * (size / sum(sizes)))
        self._losses.append(sum(losses[1:], losses[0]))
        if self.monitor is not None:
            if self._updates.scale.overflowed:
                self.monitor._native.note_skipped_update()
            self.monitor.step(self._losses[-1], scaler=self._scaler())
        return True

    def keep_best(self) -> None:
        pass

    def _scaler(self) -> Scaler | None:
        return self._updates.scale if self._updates.scale.is_enabled() else None

    def _optimizer_state(self) -> dict[str, Any]:
        return self._updates.state() if self._config.save_optimizer_state else {}

    def _load_optimizer_state(self, state: dict[str, Any]) -> None:
        self._updates.load(state)

    def _loss_weights(self) -> dict[str, Any]:
        loss_fn = self._instance.workload.loss_fn
        return loss_fn.state_dict() if isinstance(loss_fn, nn.Module) else {}

    def _state(self) -> _state_file.State:
        return {
            **super()._state(),
            "loss": self._loss_weights(),
            "schedule": self._schedules.state(),
        }

    def resume(self, state: _state_file.State) -> None:
        super().resume(state)
        for name, weight in self._loss_weights().items():
            weight.copy_(state["loss"][name])
        self._updates.note_new_weights()
        for name in self._schedules.load(state["schedule"]):
            make_log().warn(f"the {name} begins afresh. To resume it, make it in make_optimizer")
