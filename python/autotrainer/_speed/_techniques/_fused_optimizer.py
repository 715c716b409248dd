"""The technique "fused_optimizer": SGD, Adam and AdamW switch to torch's fused kernels in place."""

from typing import Any

from torch import nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from autotrainer import _core
from autotrainer._loop import _optimizers
from autotrainer._loop._direct_step import step_directly
from autotrainer._speed._registry import Target, count_use, register


def obstacle(model: nn.Module, optimizer: Optimizer | None, _device: object = None) -> str:
    if optimizer is None:
        return "no optimizer was given"
    if type(optimizer) not in (SGD, Adam, AdamW):  # A subclass may have another update.
        return f"it is for SGD, Adam and AdamW, not {type(optimizer).__name__}"
    ruled_out = _core.TechniqueFilter().obstacle_to("fused_optimizer")
    return ruled_out or _optimizers.fused_kernel_obstacle(model, optimizer)


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    has_closure = any(map(callable, (*args[1:], *kwargs.values())))
    # SGD's kernel cannot start some momentum buffers while it updates others.
    for group in optimizer.param_groups if isinstance(optimizer, SGD) else ():
        group["fused"] = not group["momentum"] or all(
            optimizer.state.get(parameter, {}).get("momentum_buffer") is not None
            for parameter in group["params"]
            if parameter.grad is not None or (has_closure and parameter.requires_grad)
        )
    if _optimizers.is_fused(optimizer):
        _optimizers.match_layouts(optimizer)
        count_use("fused_optimizer")


def fuse(optimizer: Optimizer) -> None:
    if not _optimizers.is_fused(optimizer):
        _optimizers.switch_to_fused(optimizer, _before_step)
        if not isinstance(optimizer, SGD):
            step_directly(optimizer, [_before_step, _optimizers.match_if_fused])


def _install(target: Target) -> None:
    if target.optimizer is not None:
        fuse(target.optimizer)
        _optimizers.save_as_plain(target.optimizer)


register("fused_optimizer", _install, obstacle)
