"""Trains a torch model for the core's epoch loop. src/run/hooks.h describes the methods."""

import functools
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autotrainer import _core
from autotrainer._base._native import native
from autotrainer._data._indices import length_of
from autotrainer._data._loader import Loader, set_epoch
from autotrainer._data._rewinding import rewinding
from autotrainer._data._splitting import is_split, whole_of
from autotrainer._loop import _step
from autotrainer._loop._joining import Joiner, share_of
from autotrainer._loop._monitors import TrainingMonitor
from autotrainer._loop._optimizers import needs_closure, set_mode
from autotrainer._model._batches import LossFn, split_for
from autotrainer._model._losses import LossState
from autotrainer._model._modules import (
    device_of,
    gathered,
    is_spread,
    load_weights,
    local_part,
    start_training,
    unwrap,
)
from autotrainer._model._random import Generators
from autotrainer._parallel import _group
from autotrainer._recipes import _state_file


def _place_of_repeat(loader: Loader, split: _core.DataSplit) -> int | None:
    """Return the number of this rank's batch that repeats another's, which fills a last step that
    has nothing left for it. Returns None if there is none, or if that cannot be known."""
    whole, steps = whole_of(loader), length_of(loader)
    if (
        isinstance(whole.dataset, torch.utils.data.IterableDataset)
        or whole is loader
        or is_split(whole)
    ):
        return None
    items, size = length_of(whole), 1
    if whole.batch_size:
        items, size = length_of(whole.sampler), whole.batch_size
    left = items - (steps - 1) * size * split.world
    return steps - 1 if left > 0 and split.repeats(left) else None


class Learner:
    """A model with its optimizer and data. It seeds every random generator anew for each epoch, so
    only a checkpoint from within an epoch needs the generators' state."""

    def __init__(
        self,
        model: nn.Module,
        loader: Loader,
        optimizer: Optimizer,
        loss_fn: LossFn | None,
        recipe: _core.Recipe,
        seed: int,
        is_trial: bool = False,
        joiner: Joiner | None = None,
    ) -> None:
        self.model, self.best = model, dict[str, Any]()
        self.score: Callable[[nn.Module], float] | None = None
        self.monitor = None if is_trial else TrainingMonitor()
        self._autocast = not is_trial  # Trials run in fp32, whatever an earlier `prepare` chose.
        self.optimizer_state: Any = _state_file.OptimizerState(optimizer, unwrap(model))
        self.batches_per_step, self._saves_optimizer = 1, True
        self._loader, self._optimizer, self._loss_fn = loader, optimizer, loss_fn
        self._clip, self._strength = recipe.grad_clip or None, recipe.aug_strength
        self._rates = [float(group["lr"]) for group in optimizer.param_groups]
        if self.monitor is not None:  # The user chooses the peak rate, and not the scheduled one.
            self.monitor._native.read_rate_from(functools.partial(max, self._rates))
        self._seed = seed
        self._split = _group.data_split() if is_spread(model) else _core.DataSplit()
        self._generators = Generators([loader, *model.modules()], device_of(model))
        self._resumed_generators: list[Any] = []
        self._batches: Iterator[Any] = iter(())
        self._losses: list[Tensor] = []
        self._joiner = joiner or Joiner(model, optimizer)
        self._left_before_repeat: int | None = None
        self._is_stepping: bool | None = None  # The optimizer's mode, once we have set it.
        self.loss_state = LossState(loss_fn, unwrap(model), self._joiner.outside)
        self.best_loss = self._first_loss = self.loss_state.read()
        _step.zero_grad(optimizer)  # The first step must not add to gradients of the user's.

    def batches_per_epoch(self) -> int:
        """Count the batches of a stream, since its length may be unknown or a guess."""
        is_stream = isinstance(self._loader.dataset, torch.utils.data.IterableDataset)
        if not is_stream and (steps := length_of(self._loader)):
            return steps
        with rewinding(self._loader):
            self.begin_epoch(0, 0)
            return max(1, sum(1 for _ in self._batches))

    def begin_epoch(self, epoch: int, skip: int) -> None:
        start_training(self.model)
        self._generators.seed(
            _core.epoch_seed(_core.epoch_seed(self._seed, epoch), self._split.rank)
        )
        set_epoch(self._loader, epoch)
        self._batches = iter(self._loader)
        self._left_before_repeat = _place_of_repeat(self._loader, self._split)
        for _ in range(skip):
            self._next_batches()
        if skip and len(self._resumed_generators) == self._split.world:
            self._generators.load(self._resumed_generators[self._split.rank])

    def _next_batches(self) -> tuple[list[Any], bool]:
        """Return a step's batches, and whether the last one only repeats another rank's."""
        batches = list(itertools.islice(self._batches, self.batches_per_step))
        if self._left_before_repeat is None:
            return batches, False
        self._left_before_repeat -= len(batches)
        return batches, self._left_before_repeat < 0

    def _set_stepping(self, on: bool) -> None:
        if self._is_stepping != on:
            set_mode(self._optimizer, training=on)
            self._is_stepping = on

    def set_rates(self, factor: float) -> None:
        for group, rate in zip(self._optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate * factor

    def step(self, lr_factor: float) -> bool:
        batches, is_repeat = self._next_batches()
        if not batches:
            return False
        inputs, targets = split_for(self.model, batches[0])
        if self._strength:
            inputs = native.augment_batch(inputs, self._strength)
        self.set_rates(lr_factor)
        self._set_stepping(True)
        if needs_closure(self._optimizer):
            parts = self.model, self._loss_fn, inputs, targets, self._optimizer
            self._losses.append(_step.train_step(*parts))
            if self.monitor is not None:
                self.monitor.step(self._losses[-1])
            return True
        precision = _step.precision_for(self.model) if self._autocast else "fp32"
        scaler = _step.scaler_for(self._optimizer, None, precision)
        loss = _step.forward_loss(self.model, self._loss_fn, inputs, targets, precision)
        self._losses.append(self._add_gradients(loss, batches[0], is_repeat, scaler))
        if self.monitor is not None:
            self.monitor.step(self._losses[-1], model=self.model, scaler=scaler)
        _step.apply_gradients(self._optimizer, scaler, self._clip)
        return True

    def _add_gradients(self, loss: Tensor, batch: Any, is_repeat: bool, scaler: Any) -> Tensor:
        """Run the backward pass, and return this rank's share of the joined batch's loss."""
        if self._joiner.ranks == 1:
            _step.backward(loss, scaler)
            return loss.detach()
        self._joiner.begin_step()
        factor = self._joiner.factors(loss, batch, is_repeat).loss
        _step.backward(native.weighted(loss, factor), scaler)
        self._joiner.average_outside()
        return share_of(loss, factor)

    def take_losses(self) -> list[float]:
        if self.monitor is not None:
            self.monitor._native.settle()  # On a GPU, the steps that show a divergence are unread.
        losses, self._losses = self._losses, []
        return torch.stack(losses).flatten().tolist() if losses else []

    def has_finite_weights(self) -> bool:
        weights = (local_part(parameter.detach()) for parameter in self.model.parameters())
        return all(bool(weight.isfinite().all()) for weight in weights)

    def validate(self) -> float | None:
        self._set_stepping(False)
        return None if self.score is None else self.score(self.model)

    def keep_best(self) -> None:
        weights = unwrap(self.model).state_dict()
        weights.update({name: gathered(value) for name, value in weights.items()})
        self.best, self.best_loss = _state_file.on_host(weights), self.loss_state.read()

    def _scaler(self) -> _step.Scaler | None:
        return _step.scaler_of(self._optimizer)

    def _state(self) -> _state_file.State:
        self._set_stepping(False)
        scaler, generators = self._scaler(), self._generators.save()
        return {
            "model": unwrap(self.model).state_dict(),
            "best": self.best,
            "loss": self.loss_state.read(),
            "best_loss": self.best_loss if self.best else {},
            "optimizer": self.optimizer_state.save() if self._saves_optimizer else {},
            "scaler": scaler.state_dict() if scaler else {},
            "random": {
                "ranks": _group.all_gather(generators) if self._split.world > 1 else [generators]
            },
        }

    def collect(self, shards: Path) -> Callable[[Path], None]:
        return _state_file.writer_of(self._state(), shards)

    def resume(self, saved: _core.Saved) -> bool:
        state = _state_file.read(saved)
        self._load(state)
        return bool(state["optimizer"])

    def _load(self, state: _state_file.State) -> None:
        self._set_stepping(False)  # The weights were saved in that mode.
        load_weights(unwrap(self.model), state["model"])
        # The first release did not train a loss, and so its checkpoints may lack these.
        self.loss_state.write(state.get("loss", {}))
        self.best_loss = state.get("best_loss") or self._first_loss
        self.optimizer_state.load(state["optimizer"])
        self.best, self._resumed_generators = state["best"], state["random"]["ranks"]
        if state["scaler"] and (scaler := self._scaler()):
            scaler.load_state_dict(state["scaler"])
