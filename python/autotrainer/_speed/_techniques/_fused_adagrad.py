"""The technique "fused_adagrad": Adagrad switches to torch's fused kernel in place."""

from typing import Any

import torch
from torch import nn
from torch.optim import Adagrad, Optimizer

from autotrainer._base._log import warn_here
from autotrainer._loop import _optimizers
from autotrainer._speed._registry import Target, count_use, register


def _obstacle(model: nn.Module, optimizer: Optimizer | None, device: torch.device) -> str | None:
    if type(optimizer) is not Adagrad or _optimizers.is_fused(optimizer):
        return None
    if device.type != "cpu":
        return "not every supported torch has its kernel for a GPU"
    return _optimizers.fused_kernel_obstacle(model, optimizer)


def _guard(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    """Give a group back to the plain update unless its gradients are dense and computed already."""
    has_closure = any(map(callable, (*args[1:], *kwargs.values())))
    for group in (group for group in optimizer.param_groups if group["fused"]):
        gradients = (p.grad for p in group["params"] if p.grad is not None)
        if has_closure or any(gradient.layout != torch.strided for gradient in gradients):
            group["fused"] = None
            warn_here("Adagrad is no longer fused, as it was given a closure or a sparse gradient")
        else:
            count_use("fused_adagrad")
    _optimizers.match_if_fused(optimizer)


def _install(target: Target) -> None:
    if type(target.optimizer) is Adagrad and not _optimizers.is_fused(target.optimizer):
        _optimizers.switch_to_fused(target.optimizer, _guard)
        _optimizers.save_as_plain(target.optimizer)


register(
    "fused_adagrad",
    _install,
    _obstacle,
    summary="Updates the parameters of Adagrad in one kernel, on a CPU. Python only.",
    serves="optimizer",
    exactness="rounding",
    guard="A group that meets a closure or a sparse gradient is updated plainly from then on.",
    order=45,
)
