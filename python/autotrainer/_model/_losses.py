"""Chooses the loss function for training: inferred, named, the model's own, or the user's."""

import copy
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from autotrainer._base import _compat
from autotrainer._base._native import native
from autotrainer._model._batches import (
    TARGET_ADVICE,
    LossFn,
    OwnLoss,
    call_model,
    map_tensors,
    own_loss,
    predictions_in,
    split_for,
    tensors_in,
    to_device,
)
from autotrainer._model._copying._copies import copy_of
from autotrainer._model._modules import device_of, eval_mode, modes_kept, start_training
from autotrainer._model._undo import Undo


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

    keeps_shape = False  # Pickles of release 0.1.0 lack it.

    def __init__(self, loss_fn: LossFn, keeps_shape: bool = False) -> None:
        """With `keeps_shape`, the targets only get the output's type."""
        super().__init__()
        self.loss_fn, self.keeps_shape = loss_fn, keeps_shape

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        target = target if self.keeps_shape else target.reshape(output.shape)
        return self.loss_fn(output, target.to(output.dtype))


def _as_given(loss_fn: Any) -> Any:
    return loss_fn.loss_fn if isinstance(loss_fn, Reshaping) else loss_fn


class _Pairing(torch.overrides.TorchFunctionMode):
    """Notices an operator that pairs each output with each target, as (N, 1) - (N,) does."""

    saw_output = broadcasts = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, given = func(*args, **(kwargs or {})), tensors_in((args, kwargs))
        is_loss = getattr(func, "__module__", None) == nn.functional.__name__
        size = result.numel() if isinstance(result, Tensor) else 0
        for output in (tensor for tensor in given if tensor.requires_grad):
            self.saw_output = True
            for other in (t for t in given if not t.requires_grad and t.numel() == output.numel()):
                with suppress(RuntimeError):  # The shapes cannot be broadcast.
                    pairs = torch.broadcast_shapes(output.shape, other.shape).numel()
                    self.broadcasts |= pairs > output.numel() and (is_loss or size == pairs)
        return result


def _works(loss_fn: LossFn, output: Tensor, target: Tensor) -> bool:
    """Return whether the loss has a gradient for these tensors, and is seen not to broadcast."""
    if output.dim() and target.dim() and len(output) == 1:  # One row would hide a broadcast.
        output, target = torch.cat([output] * 2), torch.cat([target] * 2)
    with Undo(None, loss_fn), torch.enable_grad(), warnings.catch_warnings(), suppress(Exception):
        warnings.simplefilter("ignore")
        given = (leaf := output.detach().requires_grad_()).clone(), target.clone()
        with _Pairing() as pairing:
            loss = loss_fn(*given)
        torch.autograd.grad(loss.sum(), leaf, retain_graph=True)
        return pairing.saw_output and not pairing.broadcasts
    return False


def _users_loss(loss_fn: LossFn, output: Any, target: Any) -> tuple[LossFn, str]:
    """Return the loss as it is, unless it needs targets of the output's type or shape."""
    if isinstance(target, Tensor) and (isinstance(output, Tensor) or hasattr(output, "logits")):
        output = predictions_in(output)
        is_alike = output.shape == target.shape and output.dtype == target.dtype
        may_differ = output.squeeze().shape == target.squeeze().shape and not is_alike
        if may_differ and not _works(loss_fn, output, target):
            keeps_shape = _works(loss_fn, output, target.to(output.dtype))
            shape = target.shape if keeps_shape else output.shape
            change = f"{list(target.shape)} {target.dtype} to {list(shape)} {output.dtype}"
            return Reshaping(loss_fn, keeps_shape), f"yours, with the targets brought from {change}"
    return loss_fn, "yours"


def _inferred(
    output: Any, target: Any, targets: Tensor | None, name: str | None
) -> tuple[Any, str]:
    if not isinstance(target, Tensor) or targets is None:
        raise ValueError(
            "The batches have no tensor of targets, so no loss can be inferred. Yield (input, "
            f"target) or a mapping, or pass a loss function. {TARGET_ADVICE}."
        )
    found = native.infer_objective(predictions_in(output), target, targets, name)
    return InferredLoss(
        found.name, found.probabilities, found.delta
    ), f"{found.name} ({found.reason})"


def _is_own(loss_fn: LossFn, output: Any, target: Any) -> bool:
    """Return whether the output's own loss, if it has one, is what `loss_fn` gives."""
    if (own := own_loss(output)) is None:
        return True
    with suppress(ValueError, TypeError, IndexError, RuntimeError):
        return torch.allclose(loss_fn(output, target), own.mean().float(), rtol=1e-6, atol=0)
    return False


def _own_or_inferred(
    output: Any, in_training: Any, target: Any, targets: Tensor | None
) -> tuple[Any, str]:
    """Return the inferred loss, which can smooth labels, if it equals the model's own in both
    modes. Otherwise return the model's own: a language model, for one, shifts its labels first."""
    if own_loss(output) is None and own_loss(in_training) is None:
        return _inferred(output, target, targets, None)
    try:
        loss, reason = _inferred(output, target, targets, None)
    except (ValueError, TypeError, IndexError, RuntimeError):
        return OwnLoss(), "the model's own"
    if not _is_own(loss, output, target):
        return OwnLoss(), "the model's own"
    if _is_own(loss, in_training, target):
        return loss, reason
    elsewhere = f", and in evaluation mode {reason}" if own_loss(output) is None else ""
    return OwnLoss(loss), f"the model's own{elsewhere}"


def _is_network(module: nn.Module, inside: set[nn.Module]) -> bool:
    """Return whether a part of a loss is more than a head, as a perceptual loss's network is."""
    layers = [layer for layer in module.modules() if layer not in inside]
    convolutions = sum(isinstance(layer, _compat.Convolution) for layer in layers)
    return convolutions > 1 or sum(isinstance(layer, nn.Linear) for layer in layers) > 3


def _trained_parts(module: nn.Module, inside: set[nn.Module]) -> Iterator[nn.Module]:
    yield module
    for child in module.children():
        if child not in inside and child.training and not _is_network(child, inside):
            yield from _trained_parts(child, inside)


def held_parameters(loss_fn: Any, model: nn.Module) -> dict[str, Tensor]:
    """Return by name a loss module's parameters that get gradients, besides any of the model's."""
    inside, loss_fn = set(model.parameters()), _as_given(loss_fn)
    held = loss_fn.named_parameters() if isinstance(loss_fn, nn.Module) else ()
    return {name: each for name, each in held if each.requires_grad and each not in inside}


def own_parameters(loss_fn: Any, model: nn.Module) -> list[Tensor]:
    """Return those of them that we train. A submodule in evaluation mode, and a whole network, is a
    fixed measure: trained, it would learn to give a loss of zero for any output."""
    if not (held := held_parameters(loss_fn, model)):
        return []
    parts = _trained_parts(_as_given(loss_fn), set(model.modules()))
    trained = {parameter for part in parts for parameter in part.parameters(recurse=False)}
    return [parameter for parameter in held.values() if parameter in trained]


def copy_with_loss(model: nn.Module, loss_fn: Any, *more: Any) -> tuple[Any, ...]:
    """Return copies of the arguments. The loss is copied only if training changes its parameters,
    or if it holds the model's. It then holds the copy's, and so does a function's closure."""
    if isinstance(loss_fn, Reshaping):
        model, copied, *rest = copy_with_loss(model, loss_fn.loss_fn, *more)
        return model, Reshaping(copied, loss_fn.keeps_shape), *rest
    is_module = isinstance(loss_fn, nn.Module)
    holds_model = is_module and not set(model.parameters()).isdisjoint(loss_fn.parameters())
    memo = {} if holds_model or own_parameters(loss_fn, model) else {id(loss_fn): loss_fn}
    return copy_of((model, loss_fn, *more), memo)


def _is_plain(value: Any) -> bool:
    """Return whether a loss's attribute is state that a checkpoint can hold."""
    if type(value) is Tensor:
        return not value.requires_grad and value.layout == torch.strided
    if isinstance(value, np.ndarray | np.generic):
        return type(value) is not np.memmap and value.dtype.kind in "biufc"
    return value is None or type(value) in (bool, int, float)


def _is_equal(first: Any, second: Any) -> bool:
    if type(first) is not type(second) or first is None:
        return first is second
    if isinstance(first, Tensor):
        return first.dtype == second.dtype and torch.equal(first.cpu(), second.cpu())
    return bool(np.array_equal(first, second))


def _saved(value: Any) -> Any:
    return value.to("cpu", copy=True) if isinstance(value, Tensor) else copy.copy(value)


class LossState:
    """Reads and writes what training changes in a loss module: its trained parameters, its buffers,
    and plain attributes such as a step counter. `others` train beside the model too."""

    def __init__(self, loss_fn: Any, model: nn.Module, others: Sequence[Tensor] = ()) -> None:
        loss_fn = _as_given(loss_fn)
        self._loss_fn = loss_fn if isinstance(loss_fn, nn.Module) else nn.Module()
        self._model, self._trained = model, {*own_parameters(loss_fn, model), *others}
        held = set(self._loss_fn.parameters())
        self._others = {f"#{i}": p for i, p in enumerate(p for p in others if p not in held)}
        self._first_names = set(self._attributes())
        self._first_values = {name: _saved(value) for name, value in self._values().items()}

    def _modules(self) -> dict[str, nn.Module]:
        """Return the loss's modules by the prefixes of their members, without the model's."""
        inside, named = set(self._model.modules()), self._loss_fn.named_modules()
        return {f"{name}." if name else "": part for name, part in named if part not in inside}

    def _attributes(self) -> dict[str, Any]:
        return {
            prefix + name: value
            for prefix, part in self._modules().items()
            for name, value in vars(part).items()
            if name != "training"
        }

    def _values(self) -> dict[str, Any]:
        return {name: value for name, value in self._attributes().items() if _is_plain(value)}

    def tensors(self) -> dict[str, Tensor]:
        found = dict(self._others)
        for prefix, part in self._modules().items():
            parameters = [p for p in part.named_parameters(recurse=False) if p[1] in self._trained]
            own = *parameters, *part.named_buffers(recurse=False)
            found.update((prefix + name, tensor) for name, tensor in own)
        return found

    def read(self) -> dict[str, Any]:
        """Return a copy of the state. It has only the attributes that training has changed, so that
        a setting which is edited before a run resumes keeps its new value."""
        state = {name: _saved(tensor.detach()) for name, tensor in self.tensors().items()}
        for name, value in sorted(self._values().items()):
            if name not in self._first_values or not _is_equal(value, self._first_values[name]):
                state[name] = _saved(value)
        return state

    def write(self, state: dict[str, Any]) -> None:
        """Load what `read` returned. A parameter or buffer that it lacks stays as it is."""
        tensors, modules, wanted = self.tensors(), self._modules(), self._first_values | state
        for name in self._values().keys() - self._first_names - wanted.keys():
            path, dot, member = name.rpartition(".")
            delattr(modules[path + dot], member)  # The loss makes it at its first call.
        for name, value in wanted.items():
            path, dot, member = name.rpartition(".")
            if name in tensors and isinstance(value, Tensor):
                if tensors[name].shape == value.shape:
                    tensors[name].detach().copy_(value)
                else:  # A buffer may grow, as a queue of samples does.
                    tensors[name].data = value.to(tensors[name].device, copy=True)
            elif name[0] != "#" and path + dot in modules:
                self._assign(modules[path + dot], member, value)

    def _assign(self, module: nn.Module, member: str, value: Any) -> None:
        """Replace an attribute. Writing into a tensor could change a batch that it is a view of."""
        present = getattr(module, member, None)
        if not _is_plain(present) or (_is_equal(present, value) and hasattr(module, member)):
            return
        if isinstance(value, Tensor):
            device = present.device if isinstance(present, Tensor) else device_of(self._model)
            value = value.to(device)
        setattr(module, member, value.clone() if isinstance(value, Tensor) else copy.copy(value))


def _output_of(model: nn.Module, batch: Any) -> tuple[Any, Any]:
    batch = map_tensors(torch.clone, to_device(batch, device_of(model)))
    return call_model(model, *split_for(model, batch))


def _output_in_training(model: nn.Module, batch: Any) -> Any:
    """Return the output in training mode, or None if that fails, which a step will then report."""
    for mode in (torch.no_grad, torch.enable_grad):  # Few models need a graph, which takes memory.
        with Undo(model), modes_kept(model), mode(), suppress(Exception):
            start_training(model)
            return _output_of(model, batch)[0]
    return None


def choose_loss(model: nn.Module, batch: Any, targets: Tensor | None, loss: Any) -> tuple[Any, str]:
    """Return the loss function and a description. `targets` is a sample of all the targets."""
    if not (loss is None or isinstance(loss, str) or callable(loss)) or isinstance(loss, type):
        raise TypeError(f"The loss is {loss!r}. Give a name, or a function of (output, target).")
    device = device_of(model)
    with eval_mode(model), torch.enable_grad():
        output, target = _output_of(model, batch)
    if held_parameters(loss, model):  # The user is to get them back, trained.
        loss.to(device)
    elif isinstance(loss, nn.Module) and device_of(loss) != device and [*loss.buffers()]:
        loss = copy_of(loss).to(device)
    if callable(loss):
        return _users_loss(loss, output, target)
    if loss is None:
        return _own_or_inferred(output, _output_in_training(model, batch), target, targets)
    return _inferred(output, target, targets, loss)


def kind_of(loss_fn: Any) -> str:
    """Return the name by which the data checks know a loss, or "" for an unknown loss."""
    loss_fn = loss_fn.otherwise if isinstance(loss_fn, OwnLoss) else _as_given(loss_fn)
    if isinstance(loss_fn, InferredLoss):
        return loss_fn.objective.name
    name = getattr(loss_fn, "__name__", type(loss_fn).__name__).lower().replace("_", "")
    if name.startswith(("bce", "binarycrossentropy")):
        return "bce"
    return "cross_entropy" if name.startswith(("crossentropy", "nll")) else ""
