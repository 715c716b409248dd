"""The technique "channels_last": 2-D convolutions keep their channels innermost in memory."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from autotrainer._base._log import warn_here
from autotrainer._base._native import native
from autotrainer._loop import _optimizers
from autotrainer._model._batches import map_tensors
from autotrainer._model._forward import Call
from autotrainer._speed._registry import Target, count_use, register


def _obstacle(_model: nn.Module, optimizer: Optimizer | None, _device: torch.device) -> str:
    unchecked = optimizer is not None and _optimizers.needs_closure(optimizer)
    return "no trial can check it with an optimizer that needs a closure" if unchecked else ""


def _contiguous(output: Tensor) -> Tensor:
    return output.contiguous() if output.layout == torch.strided else output


class _GuardedCall:
    """Makes the outputs contiguous, and puts the layout back if the model cannot run in it."""

    def __init__(self, model: nn.Module, falls_back: bool, inner: Call) -> None:
        self._model, self._falls_back, self._inner, self._is_on = model, falls_back, inner, True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self._is_on:
            return self._inner(*args, **kwargs)
        try:
            count_use("channels_last")
            return map_tensors(_contiguous, self._inner(*args, **kwargs))
        except RuntimeError as error:
            if not (self._falls_back and native.is_layout_error(str(error))):
                raise
        self._is_on = False
        native.set_channels_last(list(self._model.named_parameters()), False)
        output = self._inner(*args, **kwargs)
        warn_here(native.LAYOUT_FALLBACK)
        return output


@functools.cache
def _guard_all_fused_steps() -> None:
    """Any fused optimizer could now meet state in another layout, also one that we never see."""
    register_optimizer_step_pre_hook(_optimizers.match_if_fused)


def _install(target: Target) -> None:
    native.set_channels_last(list(target.model.named_parameters()), True)
    target.wrappers.append(functools.partial(_GuardedCall, target.model, not target.is_trial))
    if not target.is_trial:
        _guard_all_fused_steps()
    if target.optimizer is not None:
        _optimizers.match_layouts(target.optimizer)
        _optimizers.save_as_plain(target.optimizer)


register("channels_last", _install, _obstacle)
