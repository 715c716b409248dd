"""`autotune` and `quick_optimize`, which return a training step with the fastest settings."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from autotrainer import _core
from autotrainer._loop._step import train_step, use_scaler
from autotrainer._model._amp import autocast_in
from autotrainer._model._batches import LossFn, split_for, tensors_in
from autotrainer._model._modules import device_of
from autotrainer._speed._live._enable import cache_mode
from autotrainer._speed._setup import Search, Setup, make_request, parse_budget

MakeOptimizer = Callable[[Iterable[nn.Parameter]], Optimizer]

_OPTIMIZERS: dict[str, Callable[..., Optimizer]] = {"adamw": AdamW, "adam": Adam, "sgd": SGD}


class Tuned:
    """A model and an optimizer with the chosen settings applied, and their training step."""

    _users_step: Callable[[Any], Any] | None = None  # A pickle of release 0.1.0 has none.

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        loss_fn: LossFn | None,
        report: _core.Report,
        step: Callable[[Any], Any] | None = None,
    ) -> None:
        self._users_step = step
        self.model = model
        self.optimizer = optimizer
        self.report = report
        self.config = report.config
        self.speedup = report.speedup
        self._loss_fn = loss_fn
        self._device_type = device_of(model).type
        self.scaler = torch.amp.GradScaler(
            self._device_type, enabled=self.config.precision == "fp16"
        )
        use_scaler(optimizer, self.scaler)

    def autocast(self) -> AbstractContextManager[Any]:
        """Return autocast in the chosen precision, for other code. The model has its own."""
        return autocast_in(self.config.precision, self._device_type)

    def step(self, batch: Any, targets: Any = None) -> Tensor:
        """Train one step on `(x, y)` or on a whole batch, and return the detached loss."""
        if self._users_step is not None:
            loss: Tensor = self._users_step(batch if targets is None else (batch, targets))
            return loss.detach() if isinstance(loss, Tensor) else loss
        inputs, targets = split_for(self.model, batch) if targets is None else (batch, targets)
        return train_step(
            self.model,
            self._loss_fn,
            inputs,
            targets,
            self.optimizer,
            scaler=self.scaler,
            autocast=False,
        )


def _optimizer_factory(optimizer: object, lr: float) -> MakeOptimizer:
    if isinstance(optimizer, Optimizer):
        return lambda _: optimizer
    if callable(optimizer):
        return optimizer
    kind = _OPTIMIZERS[_core.choose("optimizer", str(optimizer), list(_OPTIMIZERS))]
    return lambda parameters: kind(parameters, lr=lr)


def _make_optimizer(setup: Setup, model: nn.Module, factory: MakeOptimizer) -> Optimizer:
    optimizer = factory(model.parameters())
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer(params) gave {optimizer!r}. It must return an Optimizer.")
    setup.add_optimizer(optimizer)
    return optimizer


def autotune(
    model: nn.Module,
    example_batch: Any,
    *,
    loss_fn: LossFn | None = None,
    optimizer: str | MakeOptimizer | Optimizer = "adamw",
    lr: float = 1e-3,
    budget: str | float = "balanced",
    cache: bool | str = True,
    allow_cudagraphs: bool = True,
    verbose: bool = True,
    step: Callable[[Any], Any] | None = None,
) -> Tuned:
    """Measure which settings make the step of `model` on `example_batch` fastest, and apply them.

    `loss_fn(output, target)` defaults to the model's own loss or an inferred one. `optimizer` is
    "adamw", "adam" or "sgd" at the rate `lr`, a function of the parameters, or an optimizer.
    `budget` is "fast" (2 minutes), "balanced" (6), "max" (15) or seconds. `cache` is True, False or
    "refresh". `allow_cudagraphs` lets CUDA graphs be tried, and `verbose` prints the report.
    `step(batch)` is your own whole step, which is then the one measured and returned; give its
    optimizer too. Measuring leaves no trace, and Ctrl-C keeps the best so far.
    """
    search = Search(parse_budget(budget), cache_mode(cache), step)
    factory = _optimizer_factory(optimizer, lr)
    if not tensors_in(example_batch):
        raise ValueError("example_batch holds no tensor. Pass one batch, as the loader yields it.")
    request = make_request(autotune=True, owns_step=step is None, allow_cudagraphs=allow_cudagraphs)
    setup = Setup(model, loss_fn, request, verbose)
    if not isinstance(optimizer, str) and lr != 1e-3:
        setup.log.warn("lr is ignored: your optimizer has its own")
    if step is not None and not isinstance(optimizer, Optimizer):
        setup.log.warn("step's own optimizer is not tuned. Pass that object as optimizer")
    made = _make_optimizer(setup, model, factory)
    _core.announce(setup.plan(), setup.log)
    report = setup.search_step(example_batch, search)
    return Tuned(setup.apply(report.config), made, loss_fn, report, step)


def quick_optimize(model: nn.Module) -> Tuned:
    """Return `model` and an AdamW as `autotune` does, but set by fixed rules, not measured."""
    setup = Setup(model, None, make_request(owns_step=True))
    optimizer = _make_optimizer(setup, model, AdamW)
    plan = setup.plan()
    _core.announce(plan, setup.log)
    return Tuned(setup.apply(plan.settings), optimizer, None, _core.Report(config=plan.settings))
