"""Walks the tensors of a nested batch, and passes a batch to a model and a loss function."""

import contextlib
import copy
import dataclasses
import functools
import inspect
import re
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from autotrainer._base._log import make_log
from autotrainer._base._native import native
from autotrainer._model._modules import unwrap

LossFn = Callable[..., Tensor]
_OnOthers = Callable[[Any], Any] | None

_TARGET_KEYS = ("labels", "label", "targets", "target", "y")
TARGET_ADVICE = f"A mapping's target is under one of the keys {', '.join(map(repr, _TARGET_KEYS))}"
# The keys of a batch that name its samples, and are no input.
BOOKKEEPING = re.compile(r"id|ids|idx|index|indices|(sample|example|image|row)_(id|idx|index)")

# The classes and batch lengths of `pass_optional_inputs`. A class serves a model's copies too.
_all_but_last: set[tuple[type, int]] = set()


class _Arguments(tuple[Any, ...]):
    """The inputs of a flat batch, which are passed one by one."""


def _map_sequence(function: Callable[[Tensor], Any], value: Any, other: _OnOthers) -> Any:
    items = [map_tensors(function, item, other) for item in value]
    if all(new is old for new, old in zip(items, value, strict=True)):
        return value
    if isinstance(value, nn.utils.rnn.PackedSequence):
        items[1] = value.batch_sizes  # A PackedSequence's batch sizes must stay on the CPU.
    return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)


def _changed(function: Callable[[Tensor], Any], items: Any, other: _OnOthers) -> dict[Any, Any]:
    pairs = ((key, old, map_tensors(function, old, other)) for key, old in items.items())
    return {key: new for key, old, new in pairs if new is not old}


def _map_mapping(function: Callable[[Tensor], Any], value: Any, other: _OnOthers) -> Any:
    changed = _changed(function, value, other)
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


def _map_dataclass(function: Callable[[Tensor], Any], value: Any, other: _OnOthers) -> Any:
    fields = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    changed = _changed(function, fields, other)
    result = copy.copy(value) if changed else value
    for name, item in changed.items():
        object.__setattr__(result, name, item)
    return result


def map_tensors(function: Callable[[Tensor], Any], value: Any, other: _OnOthers = None) -> Any:
    """Return `value` with `function` applied to each tensor, in containers of the same types, and
    `other` to all that is neither. The original is never altered."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, tuple | list):
        return _map_sequence(function, value, other)
    if isinstance(value, Mapping):
        return _map_mapping(function, value, other)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _map_dataclass(function, value, other)
    return value if other is None else other(value)


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, value)
    return found


@functools.lru_cache(maxsize=64)
def _moves_itself(kind: type) -> bool:
    """Return whether a class has a `to` that takes a device. A physical quantity's takes a unit."""
    method = None if issubclass(kind, nn.Module) else getattr(kind, "to", None)
    first = _parameters_of(method)[:1]
    return any("dev" in each.name or each.kind is each.VAR_POSITIONAL for each in first)


def to_device(value: Any, device: torch.device) -> Any:
    """Move a batch's tensors, and its objects that have a `to` of their own, such as graphs."""
    # A copy to the host that does not block could be read before it has arrived.
    non_blocking = device.type != "cpu"

    def move_object(part: Any) -> Any:
        if not _moves_itself(type(part)):  # type: ignore[arg-type]
            return part
        own = part
        with contextlib.suppress(Exception):
            own = copy.copy(part)  # Many move in place, and the original may be the data set's.
        moved = own.to(device)
        return own if moved is None else moved

    def move(tensor: Tensor) -> Tensor:
        return tensor.to(device, non_blocking=non_blocking)

    return map_tensors(move, value, move_object if non_blocking else None)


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


def names_samples(key: object, value: Any) -> bool:
    """Return whether a batch's entry is the samples' ids. Rows of token ids are an input."""
    is_flat = not isinstance(value, Tensor) or value.dim() <= 1
    return is_flat and bool(BOOKKEEPING.fullmatch(str(key)))


class _Reading(NamedTuple):
    """How a mapping is passed to `forward`."""

    keywords: list[Any]
    first: Any = None  # The key of the first argument, where their names differ.
    is_whole: bool = False  # The mapping itself is the argument.
    fits: bool = True

    def spare_keys(self, batch: Mapping[Any, Any]) -> list[Any]:
        used = batch if self.is_whole else (*self.keywords, self.first, target_key(batch))
        return [key for key in batch if key not in used]


def _wants_mapping(model: nn.Module, argument: inspect.Parameter, batch: Mapping[Any, Any]) -> bool:
    """Return whether the argument's name or type, or a key in the code, shows that it is one."""
    code = getattr(inspect.unwrap(type(unwrap(model)).forward), "__code__", None)
    texts = [each for each in getattr(code, "co_consts", ()) if isinstance(each, str)]
    is_declared = re.search("batch|dict|mapping", f"{argument.name} {argument.annotation}".lower())
    return bool(is_declared) or any(key in texts for key in batch)


def _reading_of(model: nn.Module, batch: Mapping[Any, Any]) -> _Reading:
    parameters, target = _forward_parameters(model), target_key(batch)
    keys = [key for key in batch if target is None or key != target or _takes_target(model, key)]
    named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    taken = [p.name for p in named if p.name in batch]
    missing = [p for p in named if p.name not in batch and p.default is p.empty]
    if not missing:
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        return _Reading(keys if takes_any or not taken else taken)
    if missing == parameters[:1] and missing[0].kind is inspect.Parameter.POSITIONAL_OR_KEYWORD:
        if _wants_mapping(model, missing[0], batch):
            return _Reading(taken, is_whole=True)
        left = (key for key in keys if key not in (*taken, target) and tensors_in(batch[key]))
        if len(inputs := [key for key in left if not names_samples(key, batch[key])]) == 1:
            return _Reading(taken, first=inputs[0])
    return _Reading(keys, fits=False)


def spare_keys(model: nn.Module, batch: Mapping[Any, Any]) -> list[Any]:
    """Return the keys that are neither an input of the model nor the target."""
    return _reading_of(model, batch).spare_keys(batch)


@functools.cache
def _name_once(kind: str, words: str) -> None:
    make_log().info(f"{kind}.forward {words}")


def _call_with_mapping(model: nn.Module, batch: Mapping[Any, Any]) -> Any:
    reading, kind = _reading_of(model, batch), type(unwrap(model)).__name__
    keywords = {key: batch[key] for key in reading.keywords}
    if spare := reading.spare_keys(batch):
        _name_once(kind, f"does not take the batch's {', '.join(map(repr, spare))}")
    if reading.is_whole:
        _name_once(kind, "gets the whole batch")
        return model(batch, **keywords)
    if reading.first is not None:
        _name_once(kind, f"gets the batch's {reading.first!r} as its first argument")
        return model(batch[reading.first], **keywords)
    try:
        return model(**keywords)  # Even if they do not fit, a hook or a wrapper may take them.
    except TypeError as error:
        if reading.fits:
            raise
        raise TypeError(
            f"The batch's keys {list(batch)} do not fit {kind}.forward ({error}). Give them the "
            f"names of its arguments, or call its one argument 'batch'. {TARGET_ADVICE}."
        ) from error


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
        if targets is None and (key := target_key(inputs)):
            targets = inputs[key]
        return _call_with_mapping(model, inputs), targets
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
    """The loss that a model computes itself, as a loss function. `otherwise` stands in where the
    output has none, as many have none in evaluation mode."""

    otherwise: LossFn | None = None  # Pickles of release 0.1.0 lack it.

    def __init__(self, otherwise: LossFn | None = None) -> None:
        self.otherwise = otherwise

    def __call__(self, output: Any, _target: Any = None) -> Tensor:
        if (loss := own_loss(output)) is not None:
            return loss
        if self.otherwise is None or _target is None:
            raise TypeError(
                "This loss is the model's own. Pass its whole output, made with labels. If that "
                "has no loss in evaluation mode, score the model by a metric."
            )
        return self.otherwise(output, _target)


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


def checked_loss(
    model: nn.Module, inputs: Any, output: Any, targets: Any, loss_fn: LossFn | None
) -> Tensor:
    """Return `compute_loss`'s result, unless that would be the output's mean merely because the
    target is under a key that we do not know. An output of one number is itself a loss."""
    if targets is None and loss_fn is None and isinstance(inputs, Mapping):
        dropped = [key for key in spare_keys(model, inputs) if tensors_in(inputs[key])]
        if dropped and own_loss(output) is None and predictions_in(output).dim():
            raise ValueError(
                f"The batch has no target, and the model does not take its {dropped}. "
                f"{TARGET_ADVICE}. Rename yours, or pass a loss function that needs none."
            )
    return compute_loss(output, targets, loss_fn)


def split_for(model: nn.Module, batch: Any) -> tuple[Any, Any]:
    """Return a batch's (inputs, targets), with as many leading inputs as the model needs."""
    count = flat_inputs(model, batch)
    return split_batch((_Arguments(batch[:count]), *batch[count:]) if count else batch)
