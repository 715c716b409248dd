"""Saves and restores the learning-rate schedulers that a workload's own step keeps."""

import gc
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from autotrainer._base._log import make_log


def find_schedulers(optimizer: Optimizer) -> list[LRScheduler]:
    """Return the optimizer's schedulers, in no fixed order. It scans all objects: an optimizer
    has no reference to its schedulers, and a workload may keep them anywhere."""
    alive = (each for each in gc.get_objects() if LRScheduler in type(each).__mro__)
    return [each for each in alive if getattr(each, "optimizer", None) is optimizer]


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return _is_plain([*value, *value.values()])
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return type(value) in (type(None), bool, int, float, str, Tensor)


def state_of(schedulers: list[LRScheduler], optimizer: Optimizer) -> dict[str, Any]:
    """Return the rates and each scheduler's state, under its class name and a "#" for each earlier
    one of that class. Without schedulers it is empty, so that an edited rate holds on resuming."""
    states: dict[str, Any] = {}
    for scheduler in schedulers:
        key = type(scheduler).__name__
        while key in states:
            key += "#"
        states[key] = {k: value for k, value in scheduler.state_dict().items() if _is_plain(value)}
    rates = [float(group["lr"]) for group in optimizer.param_groups]
    return {"schedulers": states, "rates": rates} if states else {}


def _take_match(left: list[LRScheduler], name: str, saved: dict[str, Any]) -> LRScheduler | None:
    """Remove and return the scheduler of that class which shares most settings with `saved`."""
    settings = [(key, repr(value)) for key, value in saved.items() if not key.startswith("_")]
    shared = {
        each: sum(repr(each.state_dict().get(key)) == value for key, value in settings)
        for each in left
        if type(each).__name__ == name
    }
    best = [each for each in shared if shared[each] == max(shared.values())]
    if not best:
        make_log().warn(f"the {name} begins afresh. To resume it, make it in make_optimizer")
    elif len(best) > 1:
        make_log().warn(f"two {name} look alike, and may get each other's state. Subclass one")
    return left.pop(left.index(best[0])) if best else None


def load_state(optimizer: Optimizer, state: dict[str, Any]) -> None:
    """Restore what `state_of` returned, unless one of its schedulers does not exist yet."""
    left, states = find_schedulers(optimizer) if state else [], state.get("schedulers", {})
    matches = {_take_match(left, key.rstrip("#"), saved): saved for key, saved in states.items()}
    if None not in matches:
        for scheduler in filter(None, matches):
            scheduler.load_state_dict({**scheduler.state_dict(), **matches[scheduler]})
        for group, rate in zip(optimizer.param_groups, state.get("rates", ()), strict=False):
            group["lr"] = rate
