"""What speed techniques and trials do to a user's optimizer: fuse it in place, keep its state in
its parameters' layout and device, save it as plain, and copy it."""

import copy
import inspect
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from autotrainer._base import _compat
from autotrainer._base._log import make_log
from autotrainer._base._native import native
from autotrainer._model._modules import parameters_of

_fused_by_us: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()
_saved_plain: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()


def is_fused(optimizer: Optimizer | None) -> bool:
    return optimizer is not None and any(group.get("fused") for group in optimizer.param_groups)


def needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def fused_kernel_obstacle(model: nn.Module, optimizer: Optimizer) -> str:
    """Return why the optimizer's options or parameters rule out a fused kernel, or ""."""
    for group in optimizer.param_groups:
        if group["foreach"] is not None or group["fused"] is False:
            return "the optimizer's foreach or fused was set by hand"
        if group.get("capturable") or group["differentiable"] or isinstance(group["lr"], Tensor):
            return "the optimizer is capturable or differentiable, or its lr is a tensor"
    if any(getattr(module, "sparse", None) is True for module in model.modules()):
        return "the model has sparse gradients"
    return native.fusion_obstacle(parameters_of(optimizer))


def follow_parameters(optimizer: Optimizer | None) -> None:
    """Move the optimizer's state to the devices that its parameters are now on."""
    if optimizer is not None and any(
        isinstance(value, Tensor) and value.dim() and value.device != parameter.device
        for parameter in parameters_of(optimizer)
        for value in optimizer.state.get(parameter, {}).values()
    ):
        optimizer.load_state_dict(optimizer.state_dict())


def match_layouts(optimizer: Optimizer) -> None:
    native.match_optimizer_layouts(parameters_of(optimizer), dict(optimizer.state))


def match_if_fused(optimizer: Optimizer, *_: Any) -> None:
    if is_fused(optimizer):
        match_layouts(optimizer)


def _switch_on(optimizer: Optimizer) -> None:
    for group in optimizer.param_groups:
        group.update(fused=True, foreach=None)
    for parameter, state in optimizer.state.items():
        if "step" in state:
            state["step"] = state["step"].to(parameter.device, torch.float32)


def switch_to_fused(optimizer: Optimizer, before_step: Callable[..., None]) -> None:
    """Set `fused=True` in place, also after loading a state, and add a hook before each step."""
    is_sharded = any(hasattr(parameter, "device_mesh") for parameter in parameters_of(optimizer))
    if is_sharded and not isinstance(optimizer, Adam | AdamW):
        make_log().warn(f"{type(optimizer).__name__} is not fused: its kernel takes no shards")
        return
    _fused_by_us.add(optimizer)
    _switch_on(optimizer)
    optimizer.register_load_state_dict_post_hook(_switch_on)
    optimizer.register_step_pre_hook(before_step)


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
    """Make `state_dict()` that of an unprepared optimizer, so any script can resume from it."""
    if optimizer not in _saved_plain:
        _saved_plain.add(optimizer)
        optimizer.register_state_dict_post_hook(_as_plain)


def stand_in(optimizer: Optimizer, shared: Iterable[object]) -> Optimizer:
    """Return a copy for trials, on the same parameters, without schedulers or hooks."""
    twin = object.__new__(type(optimizer))
    attributes: dict[str, Any] = {
        name: OrderedDict() if _compat.is_hook_table(name) else value
        for name, value in vars(optimizer).items()
        if name != "step"  # This is a scheduler's wrapper, bound to the original.
    }
    if type(optimizer) in (SGD, Adam, AdamW):  # These step as fast without their old state.
        attributes["state"] = defaultdict(dict)
    memo: dict[int, Any] = {id(item): item for item in (*shared, *parameters_of(optimizer))}
    vars(twin).update(copy.deepcopy(attributes, {**memo, id(optimizer): twin}))
    return twin
