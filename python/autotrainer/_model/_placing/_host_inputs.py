"""Moves a model to its GPU, and lets the script go on calling it with tensors in host memory."""

import re
import weakref
from typing import Any

import torch
from torch import nn

from autotrainer._base._log import make_log
from autotrainer._base._native import native
from autotrainer._model._batches import tensors_in, to_device
from autotrainer._model._forward import Call
from autotrainer._model._modules import device_of

_HOST = torch.device("cpu")
_ABOUT_DEVICES = re.compile(r"\b(devices?|cuda|CPU)\b|Input type .* should be the same")

moved_by_us = weakref.WeakSet[nn.Module]()


def place(model: nn.Module, device: torch.device) -> nn.Module:
    if native.must_move([*model.parameters(), *model.buffers()], device):
        if device_of(model) == _HOST:
            moved_by_us.add(model)
        model.to(device)
    return model


def is_about_devices(error: RuntimeError) -> bool:
    """Return whether an error may mean that a tensor is on the wrong device. Each operator of
    torch's has its own words for that."""
    is_fatal = isinstance(error, torch.OutOfMemoryError | torch.AcceleratorError)
    return not is_fatal and bool(_ABOUT_DEVICES.search(str(error)))


def _on_host(*inputs: Any) -> tuple[bool, ...]:
    return tuple(tensor.is_cpu for tensor in tensors_in(inputs))


class TakingHostInputs:
    """A model's call that moves its inputs, once a call has failed for want of that. Until then it
    leaves them alone, since a model may move them itself, or need some on the host."""

    def __init__(self, model: nn.Module, inner: Call) -> None:
        self._model: Any = weakref.proxy(model)
        self._inner = inner
        self._failed: set[tuple[bool, ...]] = set()  # Each says which inputs were on the host.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._inner(*args, **kwargs)
        if self._failed and _on_host(args, kwargs) in self._failed:
            return self._with_moved(args, kwargs)
        try:
            return self._inner(*args, **kwargs)
        except RuntimeError as error:
            if not is_about_devices(error) or not any(_on_host(args, kwargs)):
                raise
        output = self._with_moved(args, kwargs)
        self._failed.add(_on_host(args, kwargs))
        make_log().info(
            "the model failed on inputs in host memory, and ran again. Such inputs now go to the "
            "GPU, and the outputs come back if no input was there. Pass each loader to prepare to "
            "spare those copies"
        )
        return output

    def _with_moved(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        on_host = _on_host(args, kwargs)
        args, kwargs = to_device((args, kwargs), device_of(self._model))
        output = self._inner(*args, **kwargs)
        return to_device(output, _HOST) if all(on_host) else output  # The targets are there too.
