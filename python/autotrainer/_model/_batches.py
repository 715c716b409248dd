"""Walks the tensors of a nested batch, and passes a batch to a model and a loss function."""

import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn

from autotrainer._base._log import make_log
from autotrainer._base._native import native
from autotrainer._model._modules import unwrap

LossFn = Callable[..., Tensor]

_TARGET_KEYS = ("labels", "label", "targets", "target", "y")

# The classes and batch lengths of `pass_optional_inputs`. A class serves a model's copies too.
_all_but_last: set[tuple[type, int]] = set()


class _Arguments(tuple[Any, ...]):
    """The inputs of a flat batch, which are passed one by one."""


def _map_sequence(function: Callable[[Tensor], Any], value: Any) -> Any:
    items = [map_tensors(function, item) for item in value]
    if all(new is old for new, old in zip(items, value, strict=True)):
        return value
    if isinstance(value, nn.utils.rnn.PackedSequence):
        items[1] = value.batch_sizes  # A PackedSequence's batch sizes must stay on the CPU.
    return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)


def _changed(function: Callable[[Tensor], Any], items: Mapping[Any, Any]) -> dict[Any, Any]:
    pairs = ((key, old, map_tensors(function, old)) for key, old in items.items())
    return {key: new for key, old, new in pairs if new is not old}


def _map_mapping(function: Callable[[Tensor], Any], value: Mapping[Any, Any]) -> Any:
    changed = _changed(function, value)
    if not changed:
        return value
    if not isinstance(value, MutableMapping):
        return {**value, **changed}
    # A shallow copy of an arbitrary mapping may share its storage with the original.
    shares_nothing = isinstance(value, dict) or hasattr(value, "__copy__")
    result = copy.copy(value) if shares_nothing else dict(value)
    for key, item in changed.items():
        result[key] = item
    return result


def _map_dataclass(function: Callable[[Tensor], Any], value: Any) -> Any:
    fields = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    changed = _changed(function, fields)
    result = copy.copy(value) if changed else value
    for name, item in changed.items():
        object.__setattr__(result, name, item)
    return result


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Return `value` with `function` applied to each tensor, in containers of the same types. The
    original is never altered."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, tuple | list):
        return _map_sequence(function, value)
    if isinstance(value, Mapping):
        return _map_mapping(function, value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _map_dataclass(function, value)
    return value


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, value)
    return found


def to_device(value: Any, device: torch.device) -> Any:
    # A copy to the host that does not block could be read before it has arrived.
    non_blocking = device.type != "cpu"
    return map_tensors(lambda tensor: tensor.to(device, non_blocking=non_blocking), value)


def target_key(batch: Mapping[Any, Any]) -> str | None:
    return next((key for key in _TARGET_KEYS if key in batch), None)


def split_batch(batch: Any) -> tuple[Any, Any]:
    """Return a batch's (inputs, targets). A mapping stays whole, with its target inside."""
    if isinstance(batch, tuple | list) and batch:
        return batch[0], batch[1] if len(batch) > 1 else None
    return batch, None


@functools.lru_cache(maxsize=64)
def _parameters_of(forward: Callable[..., Any] | None) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(forward).parameters.values())[1:] if forward else []
    except (TypeError, ValueError):
        return []


def _forward_parameters(model: nn.Module) -> list[inspect.Parameter]:
    # A scripted module's class has no `forward`.
    return _parameters_of(getattr(type(unwrap(model)), "forward", None))


def _takes_target(model: nn.Module, key: str) -> bool:
    return any(
        parameter.name == key or (parameter.kind is parameter.VAR_KEYWORD and key == "labels")
        for parameter in _forward_parameters(model)
    )


def inputs_needed(model: nn.Module) -> int:
    parameters = _forward_parameters(model)
    return sum(p.kind is p.POSITIONAL_OR_KEYWORD and p.default is p.empty for p in parameters)


def named_inputs(model: nn.Module, batch: Mapping[Any, Any]) -> list[str]:
    """Return the batch's keys that `forward` names, or none if they would not be enough for it."""
    parameters = _forward_parameters(model)
    named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    is_enough = all(p.name in batch or p.default is not p.empty for p in named)
    return [p.name for p in named if p.name in batch] if is_enough else []


@functools.cache
def _name_spare_keys(kind: str, keys: tuple[object, ...]) -> None:
    make_log().info(f"{kind}.forward does not take the batch's {', '.join(map(repr, keys))}")


def _without_spare_keys(model: nn.Module, keywords: dict[Any, Any]) -> dict[Any, Any]:
    """Drop the keys that `forward` would refuse, such as a sample's id, and name them once."""
    takes_any = any(p.kind is p.VAR_KEYWORD for p in _forward_parameters(model))
    if takes_any or len(named := named_inputs(model, keywords)) in (0, len(keywords)):
        return keywords
    _name_spare_keys(type(unwrap(model)).__name__, tuple(k for k in keywords if k not in named))
    return {key: keywords[key] for key in named}


def flat_inputs(model: nn.Module, batch: Any) -> int:
    """Return how many leading items are inputs: 2 for `model(a, b)` and `(a, b, target)`, and 0 for
    a usual batch. Nothing declares that order, so a run names it."""
    if not (isinstance(batch, tuple | list) and batch and isinstance(batch[0], Tensor)):
        return 0
    if len(batch) > 2 and (type(unwrap(model)), len(batch)) in _all_but_last:
        return len(batch) - 1
    count = inputs_needed(model)
    return count if 1 < count <= len(batch) else 0


def has_optional_inputs(model: nn.Module, batch: Any) -> bool:
    """Return whether `forward` does not need all but the batch's last item, and yet takes them."""
    if not isinstance(batch, tuple | list) or len(batch) - 1 <= max(1, inputs_needed(model)):
        return False
    parameters = _forward_parameters(model)
    open_to_tensors = (p for p in parameters if p.default is p.empty or p.default is None)
    kinds = [parameter.kind for parameter in open_to_tensors]
    is_variadic = inspect.Parameter.VAR_POSITIONAL in kinds
    return is_variadic or kinds.count(inspect.Parameter.POSITIONAL_OR_KEYWORD) >= len(batch) - 1


def pass_optional_inputs(model: nn.Module, batch: Any, on: bool) -> None:
    """Choose whether models of this class get all but the last item of batches of this length."""
    (_all_but_last.add if on else _all_but_last.discard)((type(unwrap(model)), len(batch)))


def call_model(model: nn.Module, inputs: Any, targets: Any) -> tuple[Any, Any]:
    """Call the model, and return its output and the targets, which a mapping may supply."""
    if isinstance(inputs, Mapping):
        keywords = dict(inputs)
        if key := target_key(inputs):
            targets = inputs[key] if targets is None else targets
            if not _takes_target(model, key):
                del keywords[key]
        return model(**_without_spare_keys(model, keywords)), targets
    if type(inputs) is _Arguments or (
        isinstance(inputs, tuple | list) and inputs_needed(model) > 1
    ):
        return model(*inputs), targets
    return model(inputs), targets


def _part(output: Any, name: str) -> Any:
    if isinstance(output, Tensor):
        return None
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)


def _takes_output_alone(loss_fn: LossFn) -> bool:
    try:
        inspect.signature(getattr(loss_fn, "forward", loss_fn)).bind(None)
    except (TypeError, ValueError):
        return False
    return True


def _default_loss(output: Any, targets: Any) -> Tensor:
    outputs = tensors_in(output)
    if not outputs or not isinstance(targets, Tensor | None):
        raise TypeError(
            f"No loss can be inferred for an output of type {type(output).__name__} and targets "
            f"of type {type(targets).__name__}. Pass loss_fn."
        )
    return native.default_loss(outputs[0], targets)


def predictions_in(output: Any) -> Tensor:
    """Return the tensor that a metric scores: the output's logits, else its first tensor."""
    logits = _part(output, "logits")
    if not (found := tensors_in(output if logits is None else logits)):
        raise TypeError(f"The model's output, a {type(output).__name__}, holds no tensor to score.")
    return found[0]


def own_loss(output: Any) -> Tensor | None:
    loss = _part(output, "loss")
    return loss if isinstance(loss, Tensor) else None


class OwnLoss:
    """The loss that a model computes itself, as a loss function."""

    def __call__(self, output: Any, _target: Any = None) -> Tensor:
        if (loss := own_loss(output)) is None:
            raise TypeError(
                "This loss is the model's own. Pass its whole output, made with labels."
            )
        return loss


def compute_loss(output: Any, targets: Any, loss_fn: LossFn | None) -> Tensor:
    if isinstance(loss_fn, OwnLoss | None) and (own := own_loss(output)) is not None:
        return own
    if (logits := _part(output, "logits")) is not None:
        output = logits
    if loss_fn is None:
        return _default_loss(output, targets)
    if targets is None and _takes_output_alone(loss_fn):
        return loss_fn(output)
    return loss_fn(output, targets)


def split_for(model: nn.Module, batch: Any) -> tuple[Any, Any]:
    """Return a batch's (inputs, targets), with as many leading inputs as the model needs."""
    count = flat_inputs(model, batch)
    return split_batch((_Arguments(batch[:count]), *batch[count:]) if count else batch)
