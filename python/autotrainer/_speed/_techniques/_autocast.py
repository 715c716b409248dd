"""The techniques "bf16" and "fp16": a model runs under autocast, and its outputs are in fp32."""

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from autotrainer._model._forward import Call, in_precision
from autotrainer._model._module_watch import HOOKED, ModuleWatch
from autotrainer._model._modules import device_of
from autotrainer._speed._registry import Target, count_use, give_way, register


def _obstacle(model: nn.Module, _optimizer: Optimizer | None, _device: torch.device) -> str:
    return HOOKED if ModuleWatch(model).has_hooks() else ""


class _InLowerPrecision:
    """Lowers the precision of calls that would run in fp32, where no hook would see it."""

    def __init__(self, model: nn.Module, precision: str, inner: Call) -> None:
        self._precision, self._inner, self._watch = precision, inner, ModuleWatch(model)
        self._device_type = device_of(model).type
        self._lowered = in_precision(inner, precision, self._device_type)
        self._weights = [p for p in model.parameters() if p.dtype == torch.float32][:1]

    def _obstacle(self) -> str:
        if torch.is_autocast_enabled(self._device_type):
            return "the script has an autocast of its own"
        if any(weight.dtype != torch.float32 for weight in self._weights):
            return "the model has been cast to another type"
        return HOOKED if self._watch.has_hooks() else ""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if reason := self._obstacle():
            give_way(self._precision, reason)
            return self._inner(*args, **kwargs)
        count_use(self._precision)
        return self._lowered(*args, **kwargs)


def _install(target: Target) -> None:
    precision = target.settings.precision
    target.wrappers.append(lambda inner: _InLowerPrecision(target.model, precision, inner))


register("bf16", _install, _obstacle)
register("fp16", _install, _obstacle)
