"""Converts a search space from the form that users write to the core's form and to Optuna's."""

import numbers
from collections.abc import Mapping
from typing import Any

from autotrainer import _core
from autotrainer._study._journal import optuna

Distributions = dict[str, Any]

_FORMS = '("loguniform" | "uniform" | "int", low, high) or ("categorical", [choices])'


def _plain(value: Any) -> Any:
    """Return a NumPy scalar as a Python one, which a journal can hold."""
    return value.item() if hasattr(value, "item") else value


def _entry(name: str, entry: Any) -> tuple[str, float, float, list[Any]]:
    parts = list(entry) if isinstance(entry, list | tuple) else []
    if parts:
        kinds = ["loguniform", "uniform", "int", "categorical"]
        kind = _core.choose(f"kind of range for {name}", str(parts[0]), kinds)
        has_list = (
            len(parts) == 2 and hasattr(parts[1], "__len__") and not isinstance(parts[1], str)
        )
        if kind == "categorical" and has_list:
            return kind, 0, 0, [_plain(choice) for choice in parts[1]]
        has_bounds = len(parts) == 3 and all(isinstance(p, numbers.Real) for p in parts[1:])
        if kind != "categorical" and has_bounds:
            return kind, float(parts[1]), float(parts[2]), []
    raise ValueError(f"The range of {name} is {entry!r}. Write it as {_FORMS}.")


def _entries(space: Any) -> dict[str, tuple[str, float, float, list[Any]]]:
    if not isinstance(space, Mapping) or not space:
        raise ValueError(f"space is {space!r}. Give a dict from names to {_FORMS}, or None.")
    return {str(name): _entry(name, entry) for name, entry in space.items()}


def _distribution(kind: str, low: float, high: float, choices: list[Any]) -> Any:
    kinds = optuna.distributions
    if kind == "categorical":
        return kinds.CategoricalDistribution(choices)
    if kind == "int":
        return kinds.IntDistribution(int(low), int(high))
    return kinds.FloatDistribution(low, high, log=kind == "loguniform")


def recipe_space(space: Any) -> dict[str, _core.Dimension]:
    entries = _entries(space)
    for name, (*_, choices) in entries.items():
        if not all(isinstance(choice, str | int | float) for choice in choices):
            raise ValueError(f"The choices of {name} are {choices!r}. Give numbers or names.")
    return {name: _core.Dimension(*entry) for name, entry in entries.items()}


def of_recipes(space: dict[str, _core.Dimension]) -> Distributions:
    return {name: _distribution(d.kind, d.low, d.high, d.choices) for name, d in space.items()}


def of_anything(space: Any) -> Distributions:
    """Return the distributions of a space whose choices may be any values, as an estimator's."""
    entries = _entries(space)
    for name, (kind, low, high, choices) in entries.items():
        _core.validate_dimension(name, _core.Dimension(kind, low, high, list(map(repr, choices))))
    return {name: _distribution(*entry) for name, entry in entries.items()}
