"""The monitors. They only observe."""

import functools
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from autotrainer import _core
from autotrainer._base import _compat
from autotrainer._base._log import make_log
from autotrainer._base._native import native
from autotrainer._base._ranks import process_group, world_size
from autotrainer._model._modules import device_of, local_part, unwrap

_NOTHING = nullcontext()


class _Timer:
    _native: Any

    def step_time(self) -> AbstractContextManager[None]:
        """A context around the forward pass, the backward pass and the update."""
        timer: AbstractContextManager[None] = self._native
        return timer

    def should_report(self) -> bool:
        """Whether this is a `report_every`-th step after the warm-up."""
        return bool(self._native.should_report())

    def stats(self) -> dict[str, Any]:
        """Of the last `window` steps; zeros during the warm-up. It waits for the GPU."""
        return dict(self._native.stats())

    def report(self) -> str | None:
        """Print and return the figures; None during the warm-up."""
        text: str | None = self._native.report(make_log())
        return text


class BottleneckMonitor(_Timer):
    """Whether a loop waits for its data: `stats()` has data_time, step_time and data_fraction."""

    def __init__(self, warmup: int = 10, window: int = 50, report_every: int = 100) -> None:
        self._native = native.BottleneckMonitor(warmup, window, report_every)

    def data_time(self) -> AbstractContextManager[None]:
        """A context around fetching a batch. All time from `tick` to the next step counts as that
        anyway, since a for loop fetches where no block can enclose it."""
        self._native.begin_turn()
        return _NOTHING

    def tick(self) -> None:
        """End a step."""
        self._native.tick()


class ThroughputMonitor(_Timer):
    """`stats()` has this rank's samples_per_sec by the wall clock, peak_mem_gib and mfu.
    `model_flops` are those of one sample, forward and backward."""

    def __init__(
        self,
        *,
        batch_size: int | None = None,
        model_flops: float | None = None,
        warmup: int = 10,
        window: int = 50,
        report_every: int = 100,
    ) -> None:
        self._native = native.ThroughputMonitor(
            batch_size, model_flops, warmup, window, report_every
        )

    def tick(self, batch_size: int | None = None) -> None:
        """End a step, of this many samples or else the monitor's `batch_size`."""
        self._native.tick(batch_size)


def _gradients(model: nn.Module | None, optimizer: Optimizer | None) -> list[tuple[str, Tensor]]:
    if model is not None:
        named = list(unwrap(model).named_parameters())
    else:
        groups = optimizer.param_groups if optimizer else []
        named = [(str(i), p) for i, p in enumerate(p for g in groups for p in g["params"])]
        named = [(name, p) for name, p in named if p.dim() > 1] or named  # No bias by itself.
    return [(name, local_part(p.grad)) for name, p in named if p.grad is not None]


def _reader(model: nn.Module | None, optimizer: Optimizer | None) -> Any:
    is_given = model is not None or optimizer is not None
    return functools.partial(_gradients, model, optimizer) if is_given else None


class TrainingMonitor:
    """Finds what is wrong with a run. Each finding starts `triage:`, and is printed once."""

    def __init__(
        self,
        *,
        warmup: int = 20,
        window: int = 50,
        divergence_factor: float = 3.0,
        spike_factor: float = 20.0,
        plateau_patience: int = 200,
        overflow_patience: int = 3,
        vanish_threshold: float = 1e-7,
    ) -> None:
        options = native.HealthOptions(
            warmup=warmup,
            window=window,
            divergence_factor=divergence_factor,
            spike_factor=spike_factor,
            plateau_patience=plateau_patience,
            overflow_patience=overflow_patience,
            vanish_threshold=vanish_threshold,
        )
        self._native = native.TrainingMonitor(options, make_log())

    def step(
        self,
        loss: Tensor | float,
        *,
        model: nn.Module | None = None,
        optimizer: Optimizer | None = None,
        scaler: Any = None,
    ) -> None:
        """Call it after the backward pass, and before the gradients are dropped."""
        scale = None
        if scaler is not None and scaler.is_enabled():
            scale = _compat.scale_on_device(scaler)
            scale = scaler.get_scale() if scale is None else scale
        self._native.step(loss, _reader(model, optimizer), scale)

    @property
    def diagnostics(self) -> list[str]:
        return self._native.diagnostics()

    def report(self) -> str | None:
        """Print and return "no issues detected" or the findings; None before a step."""
        return self._native.report()


def _name(thing: object) -> str:
    return "" if thing is None else str(getattr(thing, "__name__", type(thing).__name__))


class SummaryTracker:
    """Collects a closing summary, and watches the run's health. `total_samples` is an epoch's."""

    def __init__(
        self,
        *,
        model: nn.Module | None = None,
        total_samples: int | None = None,
        batch_size: int | None = None,
        optimizer: Optimizer | None = None,
        loss_fn: Any = None,
        scheduler: Any = None,
    ) -> None:
        facts = native.Summary(
            total_samples=total_samples or 0,
            batch_size=batch_size or 0,
            loss=_name(loss_fn),
            scheduler=_name(scheduler),
        )
        self._native = native.SummaryTracker(facts, make_log())
        self._model: nn.Module | None = None
        self._optimizer: Optimizer | None = None
        self._note(model, optimizer)

    def _note(self, model: nn.Module | None, optimizer: Optimizer | None) -> None:
        if model is not None and model is not self._model:
            self._model, facts = model, self._native.facts
            facts.model, facts.device = _name(unwrap(model)), str(device_of(model))
            facts.parameters = sum(
                p.numel() for p in model.parameters() if not nn.parameter.is_lazy(p)
            )
        if optimizer is not None and optimizer is not self._optimizer:
            self._optimizer, group = optimizer, optimizer.param_groups[0]
            rate = float(group.get("initial_lr", group["lr"]))
            self._native.facts.optimizer = f"{_name(optimizer)}, lr {rate:.3g}"

    def step(
        self,
        loss: Tensor | float | None = None,
        batch_count: int = 1,
        model: nn.Module | None = None,
        optimizer: Optimizer | None = None,
    ) -> None:
        self._note(model, optimizer)
        self._native.step(loss, batch_count, _reader(self._model, self._optimizer))

    def log_epoch(
        self, train_loss: float, val_loss: float | None = None, val_acc: float | None = None
    ) -> None:
        self._native.log_epoch(train_loss, val_loss, val_acc)

    def report(self, checkpoint: Any = None) -> str:
        """Print and return the summary."""
        self._native.facts.ranks = world_size()
        return self._native.report("" if checkpoint is None else str(checkpoint))


_shared = functools.cache(SummaryTracker)


def step(
    loss: Tensor | float | None = None,
    batch_count: int = 1,
    model: nn.Module | None = None,
    optimizer: Optimizer | None = None,
) -> None:
    """`SummaryTracker.step`, on a tracker that the first call starts."""
    _shared().step(loss, batch_count, model, optimizer)


def log_epoch(
    train_loss: float, val_loss: float | None = None, val_acc: float | None = None
) -> None:
    """`SummaryTracker.log_epoch`, on the same tracker."""
    _shared().log_epoch(train_loss, val_loss, val_acc)


def finish(checkpoint: Any = None, cleanup_dist: bool = False) -> str:
    """Print and return that tracker's summary; the next call starts another. With `cleanup_dist`,
    also leave the process group."""
    text = _shared().report(checkpoint)
    _shared.cache_clear()
    if cleanup_dist and (group := process_group()):
        _core.note_leaving()
        group.destroy_process_group()
    return text
