"""Names, computes and compares metrics. A metric is a name or a function of (model, loader)."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from autotrainer import _core

if TYPE_CHECKING:
    from torch.nn import Module
    from torch.types import Device

    from autotrainer._data._loader import Loader

__all__ = ["MAXIMIZE", "MINIMIZE", "is_better", "name_of", "resolve", "score", "worst"]

MINIMIZE = "minimize"
MAXIMIZE = "maximize"

Metric = str | Callable[..., float]


def name_of(metric: Metric) -> str:
    """Return the name of `metric`. An unknown name raises an error that lists the valid ones."""
    if callable(metric):
        return str(getattr(metric, "__name__", type(metric).__name__))
    return _core.choose("metric", str(metric), _core.METRICS)


def resolve(metric: Metric, direction: str = "auto") -> str:
    """Return `direction` as MINIMIZE or MAXIMIZE. "auto" minimizes if `metric` is the loss, and
    maximizes every other metric, functions too."""
    return _core.direction_of("" if callable(metric) else name_of(metric), str(direction))


def worst(direction: str) -> float:
    """Return a value that every finite value beats in `direction`."""
    return _core.worst(direction)


def is_better(new: float, current: float, direction: str, min_delta: float = 0.0) -> bool:
    """Return whether `new` beats `current` in `direction` by over `min_delta`. NaN never does."""
    return _core.is_better(float(new), float(current), direction, min_delta)


def score(model: "Module", loader: "Loader", metric: Metric, device: "Device") -> float:
    """Return the `metric` of `model` on all of `loader`. The model moves to `device` for the
    evaluation, unless that is None, and then moves back."""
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
