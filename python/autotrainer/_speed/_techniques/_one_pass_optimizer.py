"""The technique "one_pass_optimizer": the element-wise optimizers that torch does not fuse update
on our kernel."""

import functools
from collections.abc import Callable

import torch
from torch import nn, optim

from autotrainer._base._native import native
from autotrainer._speed import _fused_step
from autotrainer._speed._fused_step import Group, Kernel
from autotrainer._speed._registry import Target, register

_KEY = "one_pass_optimizer"


def _launch(rule: str, names: tuple[str, ...], group: Group, call: native.KernelCall) -> None:
    options = native.RuleOptions(rule)
    options.maximize = bool(group["maximize"])
    if rule in ("nadam", "radam"):  # The others ignore this key, which another optimizer may leave.
        options.decoupled_weight_decay = bool(group["decoupled_weight_decay"])
    for name in names:
        setattr(options, name, group[name])
    call.update_in_one_pass(options)


def _kernel(
    rule: str,
    numbers: str,
    state: str | Callable[[Group], tuple[str, ...]],
    pairs: dict[str, float] | None = None,
    scalars: str = "",
) -> Kernel:
    return Kernel(
        _KEY,
        numbers=tuple(numbers.split()),
        pairs=pairs or {},
        state_names=state if callable(state) else lambda _: tuple(state.split()),
        scalar_names=tuple(scalars.split()),
        launch=functools.partial(_launch, rule, (*numbers.split(), *(pairs or ()))),
        is_ours=True,
    )


def _rmsprop_state(group: Group) -> tuple[str, ...]:
    momentum = ("momentum_buffer",) if group["momentum"] > 0 else ()
    return "square_avg", *momentum, *(("grad_avg",) if group["centered"] else ())


_USUAL, _MOMENTS, _BETAS = "lr weight_decay eps", "exp_avg exp_avg_sq", {"betas": 1.0}
_SIZES = dict.fromkeys(("etas", "step_sizes"), _fused_step.LARGEST)
_KERNELS: dict[type, Kernel] = {  # A subclass may have another update.
    optim.RMSprop: _kernel("rmsprop", f"{_USUAL} alpha momentum", _rmsprop_state),
    optim.Adadelta: _kernel("adadelta", f"{_USUAL} rho", "square_avg acc_delta"),
    optim.Adamax: _kernel("adamax", _USUAL, "exp_avg exp_inf", _BETAS),
    optim.NAdam: _kernel("nadam", f"{_USUAL} momentum_decay", _MOMENTS, _BETAS, "mu_product"),
    optim.RAdam: _kernel("radam", _USUAL, _MOMENTS, _BETAS),
    optim.ASGD: _kernel("asgd", "lr weight_decay lambd alpha t0", "ax", scalars="eta mu"),
    optim.Rprop: _kernel("rprop", "", "prev step_size", _SIZES),
}


def _obstacle(
    model: nn.Module, optimizer: optim.Optimizer | None, device: torch.device
) -> str | None:
    if optimizer is None or type(optimizer) not in _KERNELS or device.type != "cpu":
        return None
    return _fused_step.obstacle(model, optimizer, _KERNELS[type(optimizer)])


def fuse(optimizer: optim.Optimizer) -> None:
    if type(optimizer) in _KERNELS:
        _fused_step.fuse(optimizer, _KERNELS[type(optimizer)])


def _install(target: Target) -> None:
    if target.optimizer is not None:
        fuse(target.optimizer)


register(_KEY, _install, _obstacle)
