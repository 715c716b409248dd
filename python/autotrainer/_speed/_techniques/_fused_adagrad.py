"""The technique "fused_adagrad": Adagrad updates on torch's fused kernel."""

import torch
from torch import nn
from torch.optim import Adagrad, Optimizer

from autotrainer._base import _compat
from autotrainer._base._native import native
from autotrainer._loop._optimizers import is_fused
from autotrainer._speed import _fused_step
from autotrainer._speed._registry import Target, register


def _obstacle(model: nn.Module, optimizer: Optimizer | None, device: torch.device) -> str | None:
    if type(optimizer) is not Adagrad or is_fused(optimizer):
        return None
    if device.type != "cpu":
        return "not every supported torch has its kernel for a GPU"
    return _fused_step.obstacle(model, optimizer, _KERNEL)


def _launch(group: _fused_step.Group, call: native.KernelCall) -> None:
    numbers = {name: float(group[name]) for name in _KERNEL.numbers}
    tensors = call.parameters, call.gradients, call.state[0], call.steps
    _compat.fused_adagrad(*tensors, **numbers, maximize=bool(group["maximize"]))


_KERNEL = _fused_step.Kernel(
    "fused_adagrad",
    numbers=("lr", "lr_decay", "weight_decay", "eps"),
    state_names=lambda _: ("sum",),
    launch=_launch,
)


def _install(target: Target) -> None:
    if type(target.optimizer) is Adagrad:
        _fused_step.fuse(target.optimizer, _KERNEL)


register(
    "fused_adagrad",
    _install,
    _obstacle,
    summary="Updates the parameters of Adagrad in one kernel, on a CPU. Python only.",
    serves="optimizer",
    exactness="rounding",
    guard="It is that of fused_optimizer.",
    order=45,
)
