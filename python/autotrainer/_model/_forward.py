"""Runs a model under settings while it stays the same object, class and state dict."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from autotrainer import _core
from autotrainer._base._log import warn_here
from autotrainer._base._native import native
from autotrainer._model._amp import autocast_in, widened
from autotrainer._model._batches import map_tensors
from autotrainer._model._compiled import CompiledCall
from autotrainer._model._modules import device_of

# Where `Module.compile` puts its function. Torch leaves it out of copies and pickles.
_SLOT = "_compiled_call_impl"


class _FastCall:
    """Stands in for the model's call. Its outputs look like the plain model's."""

    def __init__(self, model: nn.Module, settings: _core.Settings, falls_back: bool) -> None:
        self.previous = users_own_call(model)
        self.inner: Callable[..., Any] = self.previous or model._call_impl
        self._model = model
        self._device_type = device_of(model).type
        self._precision = settings.precision
        self._relaid = settings.channels_last
        self._overwritten = settings.uses_cuda_graphs()
        self._falls_back = falls_back

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._overwritten:
            self._keep_gradients()
        try:
            return self._run(args, kwargs)
        except RuntimeError as error:
            if not (self._falls_back and self._relaid and native.is_layout_error(str(error))):
                raise
        self._relaid = False
        native.set_channels_last(list(self._model.named_parameters()), False)
        output = self._run(args, kwargs)
        warn_here(native.LAYOUT_FALLBACK)
        return output

    def _keep_gradients(self) -> None:
        """Gradients that are being accumulated lie where a CUDA graph's next run writes."""
        for parameter in self._model.parameters():
            if parameter.grad is not None:
                parameter.grad = parameter.grad.clone()

    def _run(self, args: Any, kwargs: Any) -> Any:
        with autocast_in(self._precision, self._device_type):
            return map_tensors(self._as_plain, self.inner(*args, **kwargs))

    def _as_plain(self, output: Tensor) -> Tensor:
        plain = output if self._precision == "fp32" else widened(output)
        output = plain.clone() if self._overwritten and plain is output else plain
        return output.contiguous() if self._relaid and output.layout == torch.strided else output


def users_own_call(model: nn.Module) -> Callable[..., Any] | None:
    """What `model.compile()` has put in place, if anything."""
    call = vars(model).get(_SLOT)
    return call.previous if isinstance(call, _FastCall) else call


def around_forward(model: nn.Module, context: Callable[[], AbstractContextManager[Any]]) -> None:
    """Run every call of the model, however it is sped up, inside a new `context()`."""
    inner = vars(model).get(_SLOT) or model._call_impl

    def call(*args: Any, **kwargs: Any) -> Any:
        with context():
            return inner(*args, **kwargs)

    vars(model)[_SLOT] = call


def run_in(model: nn.Module, precision: str) -> None:
    """Run every call of the model under autocast, and widen its outputs again."""
    inner, device_type = vars(model).get(_SLOT) or model._call_impl, device_of(model).type

    def call(*args: Any, **kwargs: Any) -> Any:
        with autocast_in(precision, device_type):
            return map_tensors(widened, inner(*args, **kwargs))

    vars(model)[_SLOT] = call


def speed_up_forward(
    model: nn.Module,
    settings: _core.Settings,
    compiled: dict[str, CompiledCall],
    *,
    falls_back: bool = True,
) -> None:
    """Apply precision, layout and compile mode. `compiled` keeps what an earlier call compiled.

    Unless it `falls_back`, a setting that breaks the model raises, as a trial needs.
    """
    if settings.channels_last:
        native.set_channels_last(list(model.named_parameters()), True)
    call = _FastCall(model, settings, falls_back)
    if settings.compile != "off":
        if settings.compile not in compiled:
            compiled[settings.compile] = CompiledCall(model, settings.compile)
        call.inner = compiled[settings.compile]
        compiled[settings.compile].falls_back = falls_back
    if settings.channels_last or settings.precision != "fp32" or settings.compile != "off":
        vars(model)[_SLOT] = call
    elif _SLOT in vars(model):
        vars(model)[_SLOT] = call.previous
