"""Metrics by name, and which way is better."""

from collections.abc import Callable
from typing import Any

from autotrainer import _core

__all__ = ["MAXIMIZE", "MINIMIZE", "is_better", "name_of", "resolve", "score", "worst"]

MINIMIZE = "minimize"
MAXIMIZE = "maximize"

Metric = str | Callable[..., float]


def name_of(metric: Metric) -> str:
    """Raises for an unknown name, and lists the valid ones."""
    if callable(metric):
        return str(getattr(metric, "__name__", type(metric).__name__))
    return _core.choose("metric", str(metric), _core.METRICS)


def resolve(metric: Metric, direction: str = "auto") -> str:
    """MINIMIZE or MAXIMIZE. "auto" minimizes the loss and maximizes the rest, functions too."""
    return _core.direction_of("" if callable(metric) else name_of(metric), str(direction))


def worst(direction: str) -> float:
    """A value that every finite one beats."""
    return _core.worst(direction)


def is_better(new: float, current: float, direction: str, min_delta: float = 0.0) -> bool:
    """Whether `new` beats `current` by more than `min_delta`. NaN never does."""
    return _core.is_better(float(new), float(current), direction, min_delta)


def score(model: Any, loader: Any, metric: Metric, device: Any) -> float:
    """The metric over the whole loader, computed on `device`. The model then goes back."""
    from autotrainer._loop._evaluate import evaluate
    from autotrainer._model._modules import device_of, is_spread, require_module

    require_module(model)
    home = device_of(model)
    if device is None or is_spread(model):
        return evaluate(model, loader, metric)
    try:
        return evaluate(model.to(device), loader, metric)
    finally:
        model.to(home)
