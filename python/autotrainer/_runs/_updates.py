"""Accumulation, loss scaling and clipping, around a step that knows of none of them.

A workload's step calls backward and then its optimizer. We take over the backward call, and show
the gradients only after the last batch of a step. Until then the optimizer finds nothing to do.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autotrainer import _core
from autotrainer._model._modules import parameters_of, unwrap
from autotrainer._parallel import _ddp
from autotrainer._recipes import _state_file


class LossScale(torch.amp.GradScaler):
    scale = torch.amp.GradScaler.scale  # Whatever takes its place there.

    def __init__(self, config: _core.TrainConfig, device: torch.device) -> None:
        super().__init__(device.type, config.initial_scale, enabled=config.mode == "fp16")
        self._fixed = config.initial_scale if config.static_scale else None
        self.overflowed = False  # In the last update.

    def settle(self, parameters: list[Tensor]) -> bool:
        """Unscales their gradients and adapts the scale. Returns whether all were finite."""
        detector: Any = _StepDetector(parameters)
        self.step(detector)
        self.update(self._fixed)
        self.overflowed = not detector.stepped
        return not self.overflowed

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._fixed is None:
            super().load_state_dict(state_dict)


class _StepDetector:
    """Stands for the optimizer, whose step is the workload's to call."""

    def __init__(self, parameters: list[Tensor]) -> None:
        self.param_groups, self.stepped = [{"params": parameters}], False

    def step(self) -> None:
        self.stepped = True


class Updates:
    """For one process, DDP and FSDP."""

    def __init__(
        self, model: nn.Module, optimizer: Optimizer, config: _core.TrainConfig, scale: LossScale
    ) -> None:
        self.scale, self._model, self._optimizer = scale, model, optimizer
        self._max_norm = config.max_grad_norm
        self._steps_in = bool(
            config.gradient_accumulation_steps > 1 or self._max_norm or config.mode != "fp32"
        )
        self._held: list[tuple[Tensor, Tensor | None]] = []
        self._wrappers = _ddp.wrappers_of(optimizer, model)

    @contextmanager
    def batch(self, share: float, is_last: bool) -> Iterator[None]:
        """Around the workload's step on a batch that has this share of the update."""
        original, calls = torch.autograd.backward, list[None]()

        def backward(loss: Any, *args: Any, **kwargs: Any) -> None:
            if calls or not isinstance(loss, Tensor):
                raise ValueError(
                    "Accumulation, clipping, lower precision and DeepSpeed need a train_step that "
                    "calls backward once, on one loss. Add up the losses, or leave those keys out."
                )
            calls.append(None)
            with (
                _replaced(torch.autograd, "backward", original),
                torch.autocast(loss.device.type, enabled=False),
            ):
                self._backward(loss * share, is_last, lambda x: original(x, *args, **kwargs))

        self._begin(is_last)
        with ExitStack() as stack:
            if self._steps_in:  # A TorchFunctionMode would do too, and slow every operator.
                stack.enter_context(_replaced(torch.autograd, "backward", backward))
                stack.enter_context(_replaced(torch.amp.GradScaler, "scale", _refuse_to_scale))
            yield

    def _begin(self, is_last: bool) -> None:
        for wrapper in self._wrappers:
            _ddp.defer_reduction(wrapper, not is_last)

    def _backward(self, loss: Tensor, is_last: bool, run: Callable[[Tensor], None]) -> None:
        parameters = parameters_of(self._optimizer)
        for parameter, gradient in self._held:
            parameter.grad = gradient
        run(self.scale.scale(loss))
        self._held = [] if is_last else [(parameter, parameter.grad) for parameter in parameters]
        if not (is_last and self.scale.settle(parameters)):
            for parameter in parameters:
                parameter.grad = None
        elif self._max_norm:
            nn.utils.clip_grad_norm_(parameters, self._max_norm)

    def state(self) -> dict[str, Any]:
        return _state_file.state_by_name(self._optimizer, unwrap(self._model))

    def load(self, state: dict[str, Any]) -> None:
        _state_file.load_state_by_name(self._optimizer, unwrap(self._model), state)

    def note_new_weights(self) -> None:
        """After they were loaded into the model."""


def _refuse_to_scale(scaler: torch.amp.GradScaler, outputs: Any) -> Any:
    """We would clip its scaled gradients, and it would miss those that we hold back."""
    if scaler.is_enabled():
        raise ValueError(
            "train_step has a GradScaler of its own. Remove it, and set precision.mode to fp16."
        )
    return outputs


@contextmanager
def _replaced(owner: object, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
