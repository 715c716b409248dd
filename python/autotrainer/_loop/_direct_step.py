"""Calls the fused Adam kernel without the Python around it, which on a small model takes four
times as long as the kernel. Anything out of the ordinary goes to the optimizer's own step."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from autotrainer import _core
from autotrainer._base import _compat
from autotrainer._base._native import native


def _update(group: dict[str, Any], states: dict[torch.Tensor, Any]) -> None:
    parameters = list(states)
    native.match_optimizer_layouts(parameters, states)
    names = ("exp_avg", "exp_avg_sq", "step")
    means, squares, steps = ([state[name] for state in states.values()] for name in names)
    gradients: list[Any] = [parameter.grad for parameter in parameters]
    kernel = _compat.fused_adamw if group["decoupled_weight_decay"] else _compat.fused_adam
    _compat.add_to_each(steps, 1)
    kernel(
        parameters,
        gradients,
        means,
        squares,
        [state["max_exp_avg_sq"] for state in states.values()] if group["amsgrad"] else [],
        steps,
        lr=float(group["lr"]),
        beta1=float(group["betas"][0]),
        beta2=float(group["betas"][1]),
        weight_decay=group["weight_decay"],
        eps=group["eps"],
        amsgrad=group["amsgrad"],
        maximize=group["maximize"],
    )


def _try_step(optimizer: Optimizer) -> bool:
    """Update every parameter group and return True, or update none and return False."""
    work = []
    for group in optimizer.param_groups:
        states = {p: optimizer.state.get(p) for p in group["params"] if p.grad is not None}
        if not (group["fused"] and all(state and p.is_cpu for p, state in states.items())):
            return False
        work.append((group, states))
    with torch.no_grad():
        for group, states in work:
            if states:
                _update(group, states)
    return True


def step_directly(optimizer: Optimizer, ours: list[Callable[..., Any]]) -> None:
    """Replace a fused Adam's or AdamW's step. `ours` are hooks whose work the new step does."""
    wrapper = vars(optimizer).get("step")
    if wrapper is not None and not hasattr(wrapper, _compat.SCHEDULER_MARK):
        return
    reference = weakref.ref(optimizer)  # A cycle would keep its state alive until a collection.

    def step(*args: Any, **kwargs: Any) -> Any:
        owner: Any = reference()
        setattr(owner, _compat.STEP_CALLED, True)  # A scheduler's own wrapper does just this.
        is_watched = _compat.is_profiling() or any(h not in ours for h in _compat.step_hooks(owner))
        if args or kwargs or is_watched or not _try_step(owner):
            return wrapper(*args, **kwargs) if wrapper else type(owner).step(owner, *args, **kwargs)
        _core.count_use("fused_optimizer")
        return None

    vars(step)[_compat.SCHEDULER_MARK] = True
    vars(optimizer)["step"] = step
