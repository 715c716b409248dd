"""Guesses at how a user's loop gets from a batch to a loss, so that trials can imitate its step.

A guess only has to run the model's operations on the batch's shapes. It is timed and compared with
itself, and nothing is ever trained with it.
"""

import functools
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from autotrainer._base._frameworks import is_lightning
from autotrainer._model._batches import (
    BOOKKEEPING,
    LossFn,
    OwnLoss,
    call_model,
    compute_loss,
    flat_inputs,
    inputs_needed,
    map_tensors,
    named_inputs,
    predictions_in,
    split_batch,
    split_for,
    target_key,
    tensors_in,
    to_device,
)
from autotrainer._model._modules import unwrap

_PACKED_IDS = torch.int8, torch.uint8, torch.int16, torch.uint16  # No embedding takes these.


class Guess(NamedTuple):
    """One part of a step, with the words that tell the user of it. The usual way has none."""

    run: Callable[..., Any]
    words: str = ""


def _cast(dtype: torch.dtype, batch: Any) -> Any:
    def cast(tensor: Tensor) -> Tensor:
        is_pixels = tensor.dtype == torch.uint8 and tensor.dim() > 2
        if tensor.is_floating_point() or is_pixels:
            return tensor.to(dtype)
        return tensor.long() if tensor.dtype in _PACKED_IDS else tensor

    return map_tensors(cast, batch)


def _flattened(tensor: Tensor) -> Tensor:
    return tensor.flatten(1) if tensor.dim() > 2 else tensor


def _with_channel(tensor: Tensor) -> Tensor:
    return tensor.unsqueeze(1) if tensor.is_floating_point() and tensor.dim() > 1 else tensor


def _channels_first(tensor: Tensor) -> Tensor:
    return tensor.movedim(-1, 1) if tensor.is_floating_point() and tensor.dim() > 2 else tensor


_RESHAPINGS = {
    _flattened: "flatten each sample",
    _with_channel: "give each sample a channel axis",
    _channels_first: "move each sample's last axis to the front",
}


def conversions(model: nn.Module, example: Any) -> Iterator[Guess]:
    """Yield what a loop may do to a batch before it calls the model."""
    yield Guess(lambda batch: batch)
    weights = (p.dtype for p in model.parameters() if p.is_floating_point())
    cast = functools.partial(_cast, next(weights, torch.float32))
    converted = cast(example)
    pairs = zip(tensors_in(converted), tensors_in(example), strict=True)
    types = dict.fromkeys(str(new.dtype) for new, old in pairs if new is not old)
    casting = [f"cast the batch to {' and '.join(types)}"] if types else []
    if casting:
        yield Guess(cast, *casting)

    def reshaped(reshape: Callable[[Tensor], Tensor], batch: Any) -> Any:
        return map_tensors(reshape, cast(batch))

    for reshape, words in _RESHAPINGS.items():
        if map_tensors(reshape, converted) is not converted:
            yield Guess(functools.partial(reshaped, reshape), ", ".join([*casting, words]))
    if isinstance(example, tuple | list) and len(example) > 2:
        yield Guess(lambda b: cast(b[1:]), ", ".join([*casting, "leave out a batch's first item"]))
    if isinstance(example, tuple | list) and example and isinstance(example[0], list):
        yield Guess(lambda b: cast((b[0][0], *b[1:])), ", ".join([*casting, "take the first view"]))


def _training_step(module: Any, batch: Any) -> tuple[Any, None]:
    # No trainer receives what is logged. The undo guard removes these two again.
    vars(module).update(dict.fromkeys(("log", "log_dict"), lambda *_, **__: None))
    takes_number = len(inspect.signature(module.training_step).parameters) > 1
    output = module.training_step(batch, *[0] * takes_number)
    return {"loss": output} if isinstance(output, Tensor) else output, None


def _mapping_calls(model: nn.Module, example: Mapping[Any, Any]) -> Iterator[Guess]:
    target, needed = target_key(example), max(1, inputs_needed(model))

    def giving(arguments: Callable[[Any], Any], words: str) -> Guess:
        return Guess(lambda batch: (model(*arguments(batch)), batch.get(target)), words)

    if named := named_inputs(model, example):
        words = f"give the model only {', '.join(named)}"
        yield Guess(lambda b: (model(**{key: b[key] for key in named}), b.get(target)), words)
    yield giving(lambda batch: [batch], "give the model the whole batch")
    keys = [k for k, v in example.items() if tensors_in(v) and not BOOKKEEPING.fullmatch(str(k))]
    if len(inputs := [key for key in keys if key != target][:needed]) == needed:
        words = f"give the model {', '.join(map(str, inputs))}"
        yield giving(lambda batch: [batch[key] for key in inputs], words)


def _state_calls(model: nn.Module, example: Any) -> Iterator[Guess]:
    """Yield the calls of a recurrent model, whose further arguments are its state."""

    def with_state(make: Callable[[Any], list[Any]], batch: Any) -> tuple[Any, Any]:
        inputs, targets = split_batch(batch)
        return model(inputs, *make(inputs)), targets

    nothing = [None] * (inputs_needed(model) - 1)
    yield Guess(
        functools.partial(with_state, lambda _: nothing), "give the model None as its state"
    )
    inputs, plain = split_batch(example)[0], unwrap(model)
    for name in filter(re.compile(r"init\w*_(hidden|state)s?").fullmatch, dir(type(plain))):
        for axis in range(min(2, inputs.dim()) if isinstance(inputs, Tensor) else 0):
            make = functools.partial(_initial_state, getattr(plain, name), axis)
            yield Guess(
                functools.partial(with_state, make), f"take the model's state from {name}()"
            )


def _initial_state(method: Callable[..., Any], axis: int, inputs: Tensor) -> list[Any]:
    state = method(inputs.size(axis)) if inspect.signature(method).parameters else method()
    return [to_device(state, inputs.device)]


def _plain_calls(model: nn.Module, example: Any) -> Iterator[Guess]:
    if count := flat_inputs(model, example):
        yield Guess(
            lambda batch: call_model(model, *split_for(model, batch)),
            f"give the model a batch's first {count} items",
        )
    else:
        yield Guess(lambda batch: call_model(model, *split_batch(batch)))
    if isinstance(example, Mapping):
        yield from _mapping_calls(model, example)
    elif inputs_needed(model) > 1:
        yield from _state_calls(model, example)
    elif isinstance(example, tuple | list) and len(example) > 1:
        yield Guess(lambda batch: (model(*batch), None), "give the model all of a batch's items")
        yield Guess(lambda batch: (model(batch), None), "give the model the whole batch")


def calls(model: nn.Module, example: Any, has_loss_fn: bool) -> list[Guess]:
    """Return ways to call the model on a batch, each of which returns (output, targets)."""
    module: Any = unwrap(model)
    # With manual optimization, `training_step` would step the trainer's own optimizers.
    if not (is_lightning(module) and module.automatic_optimization):
        return list(_plain_calls(model, example))
    step = Guess(functools.partial(_training_step, module), "call the module's training_step")
    plain = list(_plain_calls(model, example))
    return [*plain, step] if has_loss_fn else [step, *plain]


def _stand_in_loss(output: Any, _targets: Any) -> Tensor:
    parts = [t.abs().float().square().mean() for t in tensors_in(output) if t.requires_grad]
    if not parts:
        raise TypeError(f"The output, a {type(output).__name__}, holds no tensor with a gradient.")
    return torch.stack(parts).sum()


def _by_rows(loss_fn: LossFn, output: Any, targets: Tensor) -> Tensor:
    scores = predictions_in(output)
    if scores.numel() == targets.numel():
        return loss_fn(scores, targets.reshape(scores.shape).to(scores.dtype))
    return loss_fn(scores.reshape(-1, scores.size(-1)), targets.reshape(-1).long())


def losses(loss_fn: LossFn | None) -> list[Guess]:
    """Return ways to get the loss from (output, targets)."""
    usual = Guess(lambda output, targets: compute_loss(output, targets, loss_fn))
    if loss_fn is None:
        return [usual, Guess(_stand_in_loss, "take the output's mean square as the loss")]
    return [
        usual,
        Guess(lambda out, y: loss_fn(predictions_in(out), y), "give loss_fn the first output"),
        Guess(functools.partial(_by_rows, loss_fn), "reshape the output and target for loss_fn"),
        Guess(lambda output, _: compute_loss(output, None, OwnLoss()), "take the model's own loss"),
    ]
