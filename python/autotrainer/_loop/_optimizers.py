"""Questions about a user's optimizer, and the copy of it that a trial uses."""

import copy
import functools
import inspect
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from autotrainer._base import _compat
from autotrainer._model._modules import parameters_of

fused_by_us: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()


def is_fused(optimizer: Optimizer | None) -> bool:
    groups = [] if optimizer is None else optimizer.param_groups
    return optimizer in fused_by_us or any(group.get("fused") for group in groups)


@functools.lru_cache(maxsize=64)
def _arguments_of(method: Any) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(method).parameters if callable(method) else {}


def needs_closure(optimizer: Optimizer) -> bool:
    closure = _arguments_of(getattr(type(optimizer), "step", None)).get("closure")
    return closure is not None and closure.default is closure.empty


def can_set_to_none(optimizer: Optimizer) -> bool:
    """Return whether `zero_grad` takes that option, which a wrapper's may lack."""
    return "set_to_none" in _arguments_of(getattr(type(optimizer), "zero_grad", None))


def set_mode(optimizer: object, training: bool) -> None:
    """Switch an optimizer that has modes. A schedule-free one steps only in training mode, and puts
    the weights that are to be scored and saved into the model in evaluation mode."""
    switch = getattr(optimizer, "train" if training else "eval", None)
    if callable(switch) and hasattr(optimizer, "param_groups"):
        switch()


def follow_parameters(optimizer: Optimizer | None) -> None:
    """Move the optimizer's state to the devices that its parameters are now on."""
    if optimizer is not None and any(
        isinstance(value, Tensor) and value.dim() and value.device != parameter.device
        for parameter in parameters_of(optimizer)
        for value in optimizer.state.get(parameter, {}).values()
    ):
        optimizer.load_state_dict(optimizer.state_dict())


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
    set_mode(twin, training=True)
    return twin
