"""Chooses the loss function for training: inferred, named, the model's own, or the user's."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from autotrainer._base._native import native
from autotrainer._model._batches import (
    LossFn,
    OwnLoss,
    call_model,
    own_loss,
    predictions_in,
    split_batch,
    to_device,
)
from autotrainer._model._modules import device_of, eval_mode


class InferredLoss(nn.Module):
    """A built-in loss that gives targets the outputs' shape and type, so nothing broadcasts."""

    def __init__(self, name: str, probabilities: bool, delta: float, smoothing: float = 0) -> None:
        super().__init__()
        self._members = name, probabilities, delta, smoothing
        self.objective = native.Objective(*self._members)

    def forward(self, output: Any, target: Tensor) -> Tensor:
        return self.objective(output if type(output) is Tensor else predictions_in(output), target)

    def smoothed(self, smoothing: float) -> "InferredLoss":
        return InferredLoss(*self._members[:3], smoothing)

    def extra_repr(self) -> str:
        return self._members[0]

    def __reduce__(self) -> Any:
        return InferredLoss, self._members


class Reshaping(nn.Module):
    """Reshapes targets for a user's loss, which would broadcast (N,) and (N, 1) to N x N."""

    def __init__(self, loss_fn: LossFn) -> None:
        super().__init__()
        self.loss_fn = loss_fn

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        return self.loss_fn(output, target.reshape(output.shape).to(output.dtype))


def _users_loss(loss_fn: LossFn, output: Any, target: Any) -> tuple[LossFn, str]:
    if isinstance(target, Tensor) and (isinstance(output, Tensor) or hasattr(output, "logits")):
        output = predictions_in(output)
        is_alike = output.shape == target.shape and output.dtype == target.dtype
        if output.squeeze().shape == target.squeeze().shape and not is_alike:
            shapes = f"{list(target.shape)} {target.dtype} to {list(output.shape)} {output.dtype}"
            return Reshaping(loss_fn), f"yours, with the targets brought from {shapes}"
    return loss_fn, "yours"


def _inferred(
    output: Any, target: Any, targets: Tensor | None, name: str | None
) -> tuple[Any, str]:
    if not isinstance(target, Tensor) or targets is None:
        raise ValueError(
            "The batches have no tensor of targets, so no loss can be inferred. Yield (input, "
            "target) or a mapping with labels, or pass a loss function."
        )
    found = native.infer_objective(predictions_in(output), target, targets, name)
    return InferredLoss(
        found.name, found.probabilities, found.delta
    ), f"{found.name} ({found.reason})"


def _own_or_equal(output: Any, own: Tensor, target: Any, targets: Tensor | None) -> tuple[Any, str]:
    """Return the inferred loss, which can smooth labels, if it equals the model's own. Otherwise
    return the model's own: a language model, for one, shifts its labels first."""
    try:
        loss, reason = _inferred(output, target, targets, None)
        if torch.allclose(loss(output, target), own.mean().float(), rtol=1e-6, atol=0):
            return loss, reason
    except (ValueError, TypeError, IndexError, RuntimeError):
        pass
    return OwnLoss(), "the model's own"


def choose_loss(model: nn.Module, batch: Any, targets: Tensor | None, loss: Any) -> tuple[Any, str]:
    """Return the loss function and a description. `targets` is a sample of all the targets."""
    if not (loss is None or isinstance(loss, str) or callable(loss)) or isinstance(loss, type):
        raise TypeError(f"The loss is {loss!r}. Give a name, or a function of (output, target).")
    device = device_of(model)
    with eval_mode(model), torch.enable_grad():
        output, target = call_model(model, *split_batch(to_device(batch, device)))
    if isinstance(loss, nn.Module) and device_of(loss) != device and [*loss.buffers()]:
        loss = copy.deepcopy(loss).to(device)
    if callable(loss):
        return _users_loss(loss, output, target)
    if loss is None and (own := own_loss(output)) is not None:
        return _own_or_equal(output, own, target, targets)
    return _inferred(output, target, targets, loss)


def kind_of(loss_fn: Any) -> str:
    """Return the name by which the data checks know a loss, or "" for an unknown loss."""
    loss_fn = loss_fn.loss_fn if isinstance(loss_fn, Reshaping) else loss_fn
    if isinstance(loss_fn, InferredLoss):
        return loss_fn.objective.name
    name = getattr(loss_fn, "__name__", type(loss_fn).__name__).lower().replace("_", "")
    if name.startswith(("bce", "binarycrossentropy")):
        return "bce"
    return "cross_entropy" if name.startswith(("crossentropy", "nll")) else ""
