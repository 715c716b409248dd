"""What the callbacks for Lightning and HuggingFace share: tuning and monitoring a trainer's run."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.utils.data import DataLoader

from autotrainer._base._log import name_ignored, warn_here
from autotrainer._loop._monitors import ThroughputMonitor, TrainingMonitor
from autotrainer._model._batches import tensors_in
from autotrainer._speed._live._enable import Tuning, current, enable_for

_PREFIX = "autotrainer/"


def _samples_in(batch: Any) -> int:
    """Return the length of the batch's first tensor, or 0 if it holds none."""
    return next((tensor.size(0) for tensor in tensors_in(batch) if tensor.dim()), 0)


class _Monitors:
    """Feeds the health and throughput monitors one step for all the batches of an update."""

    def __init__(self) -> None:
        self._health, self._throughput = TrainingMonitor(), ThroughputMonitor()
        self._loss: Tensor | None = None
        self._samples = 0
        self._has_checked = self._has_gradients = False

    def note_batch(self, batch: Any, loss: object) -> None:
        self._samples += _samples_in(batch)
        if isinstance(loss, Tensor):
            part = loss.detach()
            self._loss = part if self._loss is None else self._loss + part

    def note_update(self, model: nn.Module | None, optimizer: Any, scaler: Any) -> None:
        if self._loss is not None:
            if model is not None and not self._has_checked:  # DeepSpeed keeps gradients to itself.
                self._has_gradients = any(p.grad is not None for p in model.parameters())
            sources = {"model": model, "optimizer": optimizer} if self._has_gradients else {}
            self._health.step(self._loss, scaler=scaler, **sources)
            self._has_checked = True
        self._throughput.tick(self._samples)
        self._loss, self._samples = None, 0

    def metrics(self) -> dict[str, float]:
        """Wait for the GPU, and return the figures that are known so far."""
        found = {name: value for name, value in self._throughput.stats().items() if value}
        if self._has_checked:
            found["health_findings"] = len(self._health.diagnostics)
        return {_PREFIX + name: value for name, value in found.items()}

    def finish(self) -> None:
        """Print the findings of the last steps, whose numbers may still be on the GPU."""
        _ = self._health.diagnostics


class TrainerRun:
    """Holds a callback's tuning and monitors from `begin` to `end`. A copy has only the options."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self._own_tuning: Tuning | None = None
        self._monitors: _Monitors | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return TrainerRun, (self._options,)

    def begin(self, model: nn.Module, owns_loader: Callable[[DataLoader[Any]], bool]) -> None:
        self.end()  # A trainer may start over, as after running out of memory.
        if current() is None:
            self._own_tuning = enable_for(model, owns_loader, **self._options)
        else:
            ignored = {name: True for name in self._options if name != "expected_steps"}
            name_ignored("the process is being tuned already, with its own options", **ignored)
        self._monitors = _Monitors()

    def expect_steps(self, remaining: int | None) -> None:
        """Tell the tuner how many steps remain. The user's own `expected_steps` comes first."""
        remaining = self._options.get("expected_steps") or remaining
        if remaining is not None and remaining > 0 and (tuning := self._own_tuning or current()):
            tuning.expect_steps(remaining)

    def _monitor(self, call: Callable[..., Any], *arguments: Any) -> Any:
        """Call a method of the monitors, whose failure must not end the user's run."""
        if self._monitors is None:
            return None
        try:
            return call(self._monitors, *arguments)
        except Exception as error:
            self._monitors = None
            warn_here(f"the callback logs no more health or throughput, after {error!r}")
            return None

    def note_batch(self, batch: Any, loss: object) -> None:
        self._monitor(_Monitors.note_batch, batch, loss)

    def note_update(
        self, model: nn.Module | None = None, optimizer: Any = None, scaler: Any = None
    ) -> None:
        """End a step. Pass `model` only if its gradients are still those of this step."""
        self._monitor(_Monitors.note_update, model, optimizer, scaler)

    def metrics(self) -> dict[str, float]:
        return self._monitor(_Monitors.metrics) or {}

    def end(self) -> None:
        self._monitor(_Monitors.finish)
        tuning, self._own_tuning, self._monitors = self._own_tuning, None, None
        if tuning is not None:
            tuning.disable()
