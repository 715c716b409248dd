"""Calls the fused Adam kernel without the Python around it, which on a small model takes four
times as long as the kernel. Anything out of the ordinary goes to the optimizer's own step."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from autotrainer._base._native import native

Hook = Callable[..., Any]


def _is_watched(optimizer: Optimizer, ours: Hook) -> bool:
    before = (*_global_optimizer_pre_hooks.values(), *optimizer._optimizer_step_pre_hooks.values())
    return bool(
        _global_optimizer_post_hooks
        or optimizer._optimizer_step_post_hooks
        or before.count(ours) != len(before)
        or torch._C._autograd._profiler_enabled()
    )


def _update(group: dict[str, Any], states: dict[torch.Tensor, Any]) -> None:
    parameters = list(states)
    native.match_optimizer_layouts(parameters, states)
    names = ("exp_avg", "exp_avg_sq", "step")
    means, squares, steps = ([state[name] for state in states.values()] for name in names)
    gradients: list[Any] = [parameter.grad for parameter in parameters]
    kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
    torch._foreach_add_(steps, 1)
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
    """Updates every group, or none."""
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


def step_directly(optimizer: Optimizer, ours: Hook) -> None:
    """For a fused Adam or AdamW. `ours` is a step hook whose work is done here too."""
    wrapper = vars(optimizer).get("step")
    if wrapper is not None and not hasattr(wrapper, "_wrapped_by_lr_sched"):
        return
    reference = weakref.ref(optimizer)  # A cycle would keep its state alive until a collection.

    def step(*args: Any, **kwargs: Any) -> Any:
        owner: Any = reference()
        owner._opt_called = True  # All that a scheduler's own wrapper does.
        if args or kwargs or _is_watched(owner, ours) or not _try_step(owner):
            return wrapper(*args, **kwargs) if wrapper else type(owner).step(owner, *args, **kwargs)
        return None

    vars(step)["_wrapped_by_lr_sched"] = True
    vars(optimizer)["step"] = step
