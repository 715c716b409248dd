"""Chooses the loss function for training: inferred, named, the model's own, or the user's."""

import copy
from collections.abc import Sequence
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
    split_for,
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


def own_parameters(loss_fn: Any, model: nn.Module) -> list[Tensor]:
    """Return the parameters that a loss module has to train, besides any of the model's."""
    inside = set(model.parameters())
    held = loss_fn.parameters() if isinstance(loss_fn, nn.Module) else ()
    return [parameter for parameter in held if parameter.requires_grad and parameter not in inside]


def is_trainable(loss_fn: Any) -> bool:
    return isinstance(loss_fn, nn.Module) and any(p.requires_grad for p in loss_fn.parameters())


class LossState:
    """Reads and writes what training changes in a loss module: its trained parameters, its buffers,
    and numbers such as a step counter. `others` are further tensors that train beside the model."""

    def __init__(self, loss_fn: Any, model: nn.Module, others: Sequence[Tensor] = ()) -> None:
        loss_fn = loss_fn.loss_fn if isinstance(loss_fn, Reshaping) else loss_fn
        self._loss_fn = loss_fn if isinstance(loss_fn, nn.Module) else nn.Module()
        self._model = model
        held = set(self._loss_fn.parameters())
        self._others = {f"#{i}": p for i, p in enumerate(p for p in others if p not in held)}
        self._first_numbers = self._numbers()

    def _modules(self) -> dict[str, nn.Module]:
        """Return the loss's modules by the prefixes of their members, without the model's."""
        inside, named = set(self._model.modules()), self._loss_fn.named_modules()
        return {f"{name}." if name else "": part for name, part in named if part not in inside}

    def _numbers(self) -> dict[str, float]:
        return {
            prefix + name: value
            for prefix, part in self._modules().items()
            for name, value in vars(part).items()
            if type(value) in (bool, int, float) and name != "training"
        }

    def tensors(self) -> dict[str, Tensor]:
        trained, found = set(own_parameters(self._loss_fn, self._model)), dict(self._others)
        for prefix, part in self._modules().items():
            parameters = [
                each for each in part.named_parameters(recurse=False) if each[1] in trained
            ]
            own = *parameters, *part.named_buffers(recurse=False)
            found.update((prefix + name, tensor) for name, tensor in own)
        return found

    def read(self) -> dict[str, Any]:
        """Return a copy of the state. It has only the numbers that training has changed, so that a
        setting which is edited before a run resumes keeps its new value."""
        numbers = self._numbers().items() - self._first_numbers.items()
        copies = {name: each.detach().to("cpu", copy=True) for name, each in self.tensors().items()}
        return {**copies, **dict(sorted(numbers))}

    def write(self, state: dict[str, Any]) -> None:
        """Load what `read` returned. A tensor that it lacks stays as it is."""
        tensors, modules = self.tensors(), self._modules()
        for name, value in {**self._first_numbers, **state}.items():
            path, dot, member = name.rpartition(".")
            if name in tensors and isinstance(value, Tensor):
                if tensors[name].shape == value.shape:
                    tensors[name].detach().copy_(value)
                else:  # A buffer may grow, as a queue of samples does.
                    tensors[name].data = value.to(tensors[name].device, copy=True)
            elif path + dot in modules and not isinstance(value, Tensor):
                setattr(modules[path + dot], member, value)


def choose_loss(model: nn.Module, batch: Any, targets: Tensor | None, loss: Any) -> tuple[Any, str]:
    """Return the loss function and a description. `targets` is a sample of all the targets."""
    if not (loss is None or isinstance(loss, str) or callable(loss)) or isinstance(loss, type):
        raise TypeError(f"The loss is {loss!r}. Give a name, or a function of (output, target).")
    device = device_of(model)
    with eval_mode(model), torch.enable_grad():
        output, target = call_model(model, *split_for(model, to_device(batch, device)))
    if own_parameters(loss, model):  # The user is to get them back, trained.
        loss.to(device)
    elif isinstance(loss, nn.Module) and device_of(loss) != device and [*loss.buffers()]:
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
