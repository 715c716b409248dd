"""Takes over the backward call of a workload's own step, in the calling thread only."""

import sys
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autotrainer._base._log import make_log

# Gets the loss, and a function that runs the step's backward call on another tensor.
TakeOver = Callable[[Tensor, Callable[[Tensor], None]], None]

_ONE_CALL = (
    "Accumulation, clipping, lower precision and DeepSpeed need a train_step that calls backward "
    "once, on one loss. Add up the losses and call loss.backward(), or leave those keys out."
)
_NO_CALL = (
    "train_step did not call loss.backward() on its first batch. Gradients that it makes in "
    "another way are not weighted, accumulated, scaled or clipped"
)
_OWN_SCALER = "train_step has a GradScaler of its own. Remove it, and set precision.mode to fp16."


def _is_called_by_the_step() -> bool:
    """Return whether the call that the mode is handling comes from other code than ours."""
    if torch.compiler.is_compiling():
        return True
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(2)))
    packages = (str(frame.f_globals.get("__name__")).partition(".")[0] for frame in frames)
    return next(package for package in packages if package != "torch") != "autotrainer"


class BackwardMode(torch.overrides.TorchFunctionMode):
    """Hands the loss to `take_over` when the step calls backward. Enter it once for each batch.

    If it `is_strict`, it refuses a second call, and a GradScaler of the step's own, whose scaled
    gradients would be clipped. `on_sum` hears of the step's own `all_reduce` before its backward.
    """

    def __init__(self, take_over: TakeOver, is_strict: bool, on_sum: Callable[[], None]) -> None:
        self._is_strict, self._on_sum = is_strict, on_sum
        self._take_over, self._calls, self._is_first_batch = take_over, 0, True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.backward or func is torch.autograd.backward:
            return self._backward(args[0], lambda loss: func(loss, *args[1:], **(kwargs or {})))
        if func is torch.distributed.all_reduce and not self._calls and _is_called_by_the_step():
            self._on_sum()
        multiplies = self._is_strict and func is Tensor.mul and not torch.compiler.is_compiling()
        if multiplies and sys._getframe(1).f_globals is vars(torch.amp.grad_scaler):
            raise ValueError(_OWN_SCALER)
        return func(*args, **(kwargs or {}))

    def _backward(self, given: Any, run: Callable[[Tensor], None]) -> None:
        loss, *others = given if isinstance(given, tuple) else (given,)
        if self._is_strict and (others or self._calls):
            raise ValueError(_ONE_CALL)
        if others or not isinstance(loss, Tensor):
            return run(given)
        self._calls += 1
        with torch.autocast(loss.device.type, enabled=False):
            return self._take_over(loss, run)

    def end_batch(self) -> None:
        """Warn if the first batch went without a backward call that this mode could see."""
        if self._is_first_batch and not self._calls:
            make_log().warn(_NO_CALL)
        self._calls, self._is_first_batch = 0, False
