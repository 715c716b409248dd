"""The techniques "bf16" and "fp16": a model runs under autocast, and its outputs are in fp32."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autotrainer._base import _compat
from autotrainer._base._log import make_log
from autotrainer._model._amp import is_lowered
from autotrainer._model._batches import tensors_in
from autotrainer._model._forward import Call, in_precision
from autotrainer._model._module_watch import HOOKED, ModuleWatch
from autotrainer._model._modules import device_of
from autotrainer._speed._registry import Target, count_use, give_way, register

_EDITED = "an input or a weight was changed in place between a forward pass and its backward pass"


def _obstacle(model: nn.Module, _optimizer: Optimizer | None, _device: torch.device) -> str:
    return HOOKED if ModuleWatch(model).has_hooks() else ""


class _InLowerPrecision:
    """Lowers the precision of calls that would run in fp32, where no hook would see it."""

    def __init__(self, model: nn.Module, precision: str, inner: Call) -> None:
        self._precision, self._inner, self._watch = precision, inner, ModuleWatch(model)
        self._device_type = device_of(model).type
        self._lowered = in_precision(inner, precision, self._device_type)
        self._lowered_with_kept = in_precision(self._with_kept, precision, self._device_type)
        self._weights: list[Tensor] = [p for p in model.parameters() if p.dtype == torch.float32]
        self._has_seen_an_edit = False

    def _obstacle(self) -> str:
        if torch.is_autocast_enabled(self._device_type):
            return "the script has an autocast of its own"
        if self._weights and self._weights[0].dtype != torch.float32:
            return "the model has been cast to another type"
        if self._has_seen_an_edit:
            return _EDITED
        return HOOKED if self._watch.has_hooks() else ""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if reason := self._obstacle():
            give_way(self._precision, reason)
            return self._inner(*args, **kwargs)
        count_use(self._precision)
        if torch.compiler.is_compiling():
            return self._lowered(*args, **kwargs)
        output, kept = self._lowered_with_kept(*args, **kwargs)
        for (position, name), tensor in kept.items():
            self._watch.attributes()[position][name] = tensor
        self._watch_for_edits(tensors_in((args, kwargs)), output)
        return output

    def _lowered_attributes(self) -> dict[tuple[int, str], Tensor]:
        return {
            (position, name): value
            for position, attributes in enumerate(self._watch.attributes())
            if Tensor in map(type, attributes.values())
            for name, value in attributes.items()
            if type(value) is Tensor and is_lowered(value)
        }

    def _with_kept(self, *args: Any, **kwargs: Any) -> tuple[Any, dict[tuple[int, str], Tensor]]:
        """Return the output, and the activations that modules keep, which the script may read."""
        before = self._lowered_attributes()
        output = self._inner(*args, **kwargs)
        after = self._lowered_attributes()
        return output, {key: each for key, each in after.items() if before.get(key) is not each}

    def _watch_for_edits(self, inputs: list[Tensor], output: Any) -> None:
        """Autocast saves copies, so autograd cannot raise when an operand is changed too early."""
        versions = [(weakref.ref(each), _compat.version_of(each)) for each in inputs]
        of_weights = sum(map(_compat.version_of, self._weights))

        def check(_gradients: Any) -> None:
            alive = ((each, old) for held, old in versions if (each := held()) is not None)
            has_new_input = any(_compat.version_of(each) != old for each, old in alive)
            if has_new_input or sum(map(_compat.version_of, self._weights)) != of_weights:
                self._has_seen_an_edit = True
                give_way(self._precision, _EDITED)

        for each in tensors_in(output):
            if each.grad_fn is not None:
                each.grad_fn.register_prehook(check)


def _install(target: Target) -> None:
    precision = target.settings.precision
    if not target.is_trial:
        masks = "" if device_of(target.model).type == "cpu" else ", dropout can give other masks"
        make_log().info(
            f"the model computes in {precision}, so results differ beyond rounding{masks}, and "
            f"tensors that it stores in lists or globals are in {precision}; amp=False rules it out"
        )
    target.wrappers.append(lambda inner: _InLowerPrecision(target.model, precision, inner))


register("bf16", _install, _obstacle)
register("fp16", _install, _obstacle)
