"""Switches an optimizer to torch's fused kernels in place, and keeps that safe."""

import copy
import functools
import inspect
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from autotrainer._base._native import native
from autotrainer._loop._direct_step import step_directly
from autotrainer._model._modules import parameters_of

_FUSABLE = (SGD, Adam, AdamW)  # Exactly these: a subclass may have another update.

_fused_by_us: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()
_saved_plain: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()


def is_fused(optimizer: Optimizer | None) -> bool:
    return optimizer is not None and any(group.get("fused") for group in optimizer.param_groups)


def needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def fusion_obstacle(model: nn.Module, optimizer: Optimizer | None) -> str:
    if optimizer is None:
        return "no optimizer was given"
    if type(optimizer) not in _FUSABLE:
        return f"{type(optimizer).__name__} has no fused kernel"
    for group in optimizer.param_groups:
        if group["foreach"] is not None or group["fused"] is False:
            return "the optimizer's foreach or fused was set by hand"
        if group.get("capturable") or group["differentiable"] or isinstance(group["lr"], Tensor):
            return "the optimizer is capturable or differentiable, or its lr is a tensor"
    if any(getattr(module, "sparse", None) is True for module in model.modules()):
        return "the model has sparse gradients"
    return native.fusion_obstacle(parameters_of(optimizer))


def follow_parameters(optimizer: Optimizer | None) -> None:
    """Moves its state to where the parameters have gone."""
    if optimizer is not None and any(
        isinstance(value, Tensor) and value.dim() and value.device != parameter.device
        for parameter in parameters_of(optimizer)
        for value in optimizer.state.get(parameter, {}).values()
    ):
        optimizer.load_state_dict(optimizer.state_dict())


def match_layouts(optimizer: Optimizer) -> None:
    native.match_optimizer_layouts(parameters_of(optimizer), dict(optimizer.state))


def _match_if_fused(optimizer: Optimizer, *_: Any) -> None:
    if is_fused(optimizer):
        match_layouts(optimizer)


@functools.cache
def guard_all_fused_steps() -> None:
    """With weights re-laid, any fused optimizer could meet state of other strides: also one that
    we never saw, or that is made or loaded later."""
    register_optimizer_step_pre_hook(_match_if_fused)


def _fuse_sgd_once_started(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    """The kernel cannot start some momentum buffers while it updates others."""
    has_closure = any(map(callable, (*args[1:], *kwargs.values())))
    for group in optimizer.param_groups:
        group["fused"] = not group["momentum"] or all(
            optimizer.state.get(parameter, {}).get("momentum_buffer") is not None
            for parameter in group["params"]
            if parameter.grad is not None or (has_closure and parameter.requires_grad)
        )
    _match_if_fused(optimizer)


def _switch_on(optimizer: Optimizer) -> None:
    for group in optimizer.param_groups:
        group.update(fused=True, foreach=None)
    for parameter, state in optimizer.state.items():
        if "step" in state:
            state["step"] = state["step"].to(parameter.device, torch.float32)


def fuse(optimizer: Optimizer) -> None:
    if is_fused(optimizer):
        return
    _fused_by_us.add(optimizer)
    _switch_on(optimizer)
    optimizer.register_load_state_dict_post_hook(_switch_on)
    if isinstance(optimizer, SGD):
        optimizer.register_step_pre_hook(_fuse_sgd_once_started)
    else:
        optimizer.register_step_pre_hook(_match_if_fused)
        step_directly(optimizer, _match_if_fused)


def _plain_state(state: Any, unfuse: bool) -> Any:
    if not isinstance(state, dict):
        return state
    plain = dict(state)
    for name, value in state.items():
        if isinstance(value, Tensor) and value.layout == torch.strided:
            plain[name] = value.cpu() if unfuse and name == "step" else value.contiguous()
    return plain


def _as_plain(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    unfuse = optimizer in _fused_by_us
    saved["state"] = {key: _plain_state(state, unfuse) for key, state in saved["state"].items()}
    for group in saved["param_groups"] if unfuse else ():
        group["fused"] = None


def save_as_plain(optimizer: Optimizer) -> None:
    """Make `state_dict()` what it would be without us, so that any script can resume from it."""
    if optimizer not in _saved_plain:
        _saved_plain.add(optimizer)
        optimizer.register_state_dict_post_hook(_as_plain)


def stand_in(optimizer: Optimizer, shared: Iterable[object]) -> Optimizer:
    """A twin for trials, on the same parameters, that no scheduler or hook hears of."""
    twin = object.__new__(type(optimizer))
    attributes: dict[str, Any] = {
        name: OrderedDict() if name.startswith("_optimizer_") and name.endswith("_hooks") else value
        for name, value in vars(optimizer).items()
        if name != "step"  # A scheduler's wrapper, bound to the original.
    }
    if type(optimizer) in _FUSABLE:  # As fast from no state, which spares its copy.
        attributes["state"] = defaultdict(dict)
    memo: dict[int, Any] = {id(item): item for item in (*shared, *parameters_of(optimizer))}
    vars(twin).update(copy.deepcopy(attributes, {**memo, id(optimizer): twin}))
    return twin
