"""Replaces what runs when a model is called, and keeps its identity, class and state dict."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import nn

from autotrainer._base import _compat
from autotrainer._model._amp import autocast_in, widened
from autotrainer._model._batches import map_tensors
from autotrainer._model._modules import device_of

Call = Callable[..., Any]


def plain_call(model: nn.Module) -> Call:
    """Return the call that runs the model's hooks and its forward pass, with nothing around it."""
    call: Call = getattr(model, _compat.PLAIN_CALL)
    return call


def users_own_call(model: nn.Module) -> Call | None:
    """Return the call that `model.compile()` has put in place, if any."""
    call = vars(model).get(_compat.CALL_OVERRIDE)
    return getattr(call, "autotrainer_replaced", call)


def set_fast_call(model: nn.Module, call: Call | None) -> None:
    """Make this the model's call, in the place of an earlier fast call. None only removes that."""
    replaced = users_own_call(model)
    if call is not None:
        vars(call)["autotrainer_replaced"] = replaced
    if call is not None or _compat.CALL_OVERRIDE in vars(model):
        vars(model)[_compat.CALL_OVERRIDE] = call or replaced


def around_forward(model: nn.Module, context: Callable[[], AbstractContextManager[Any]]) -> None:
    """Run every call of the model, however it is sped up, inside a new `context()`."""
    inner = vars(model).get(_compat.CALL_OVERRIDE) or plain_call(model)

    def call(*args: Any, **kwargs: Any) -> Any:
        with context():
            return inner(*args, **kwargs)

    vars(model)[_compat.CALL_OVERRIDE] = call


def in_precision(inner: Call, precision: str, device_type: str) -> Call:
    """Return a call that runs `inner` under autocast, and gives its outputs in fp32."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with autocast_in(precision, device_type):
            return map_tensors(widened, inner(*args, **kwargs))

    return call


def run_in(model: nn.Module, precision: str) -> None:
    """Run every call of the model in this precision, with its outputs in fp32."""
    inner = vars(model).get(_compat.CALL_OVERRIDE) or plain_call(model)
    vars(model)[_compat.CALL_OVERRIDE] = in_precision(inner, precision, device_of(model).type)
