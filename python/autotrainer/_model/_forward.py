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


@_compat.hidden_from_torchscript
class _OurCall:
    """A call of ours in the place of a model's own. A copy of the model gets none, since it would
    run the original. torch sees to that only for classes that keep its `__getstate__`."""

    def __init__(self, call: Call) -> None:
        self._call = call

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


class _FastCall(_OurCall):
    def __init__(self, call: Call, replaced: Call | None) -> None:
        super().__init__(call)
        self.replaced = replaced


def users_own_call(model: nn.Module) -> Call | None:
    """Return the call that `model.compile()` has put in place, if any."""
    call = vars(model).get(_compat.CALL_OVERRIDE)
    return call.replaced if isinstance(call, _FastCall) else call


def set_fast_call(model: nn.Module, call: Call | None) -> None:
    """Make this the model's call, in the place of an earlier fast call. None only removes that."""
    replaced = users_own_call(model)
    if call is not None or _compat.CALL_OVERRIDE in vars(model):
        vars(model)[_compat.CALL_OVERRIDE] = replaced if call is None else _FastCall(call, replaced)


def around_forward(model: nn.Module, context: Callable[[], AbstractContextManager[Any]]) -> None:
    """Run every call of the model, however it is sped up, inside a new `context()`."""
    inner = vars(model).get(_compat.CALL_OVERRIDE) or plain_call(model)

    def call(*args: Any, **kwargs: Any) -> Any:
        with context():
            return inner(*args, **kwargs)

    vars(model)[_compat.CALL_OVERRIDE] = _OurCall(call)


def in_precision(inner: Call, precision: str, device_type: str) -> Call:
    """Return a call that runs `inner` under autocast, and gives its outputs in fp32."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with autocast_in(precision, device_type):
            return map_tensors(widened, inner(*args, **kwargs))

    return call


def run_in(model: nn.Module, precision: str) -> None:
    """Run every call of the model in this precision, with its outputs in fp32."""
    inner = vars(model).get(_compat.CALL_OVERRIDE) or plain_call(model)
    call = in_precision(inner, precision, device_of(model).type)
    vars(model)[_compat.CALL_OVERRIDE] = _OurCall(call)
