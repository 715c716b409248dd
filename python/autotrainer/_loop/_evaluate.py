"""`evaluate`, which scores a model on a data set, with the same result on any number of ranks."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from autotrainer import _core
from autotrainer._base._native import native
from autotrainer._base._ranks import world_size
from autotrainer._data._loader import Loader, require_loader
from autotrainer._data._splitting import is_split, split_for_evaluation, whole_of
from autotrainer._model._batches import (
    TARGET_ADVICE,
    LossFn,
    call_model,
    checked_loss,
    predictions_in,
    split_for,
    tensors_in,
    to_device,
)
from autotrainer._model._modules import device_of, eval_mode, is_sharded, is_spread, require_module
from autotrainer._parallel import _ddp, _group

Share = Iterator[tuple[Any, bool]]


def _in_lockstep(share: Share) -> Share:
    """Repeat a batch until all ranks finish, as a sharded model's forward pass needs them all."""
    last = next(share, None)
    started = _group.count_ranks(last is not None)
    if 0 < started < world_size():
        raise ValueError("A sharded model needs a batch on every rank. Give each rank some data.")
    step = last
    while last and _group.count_ranks(step is not None):
        yield step or (last[0], True)
        last, step = step or last, next(share, None)


def _add(
    meter: native.Meter,
    model: nn.Module,
    output: Any,
    inputs: Any,
    targets: Any,
    loss_fn: LossFn | None,
) -> None:
    if meter.of_loss:
        rows = (len(tensor) for tensor in tensors_in((targets, inputs)) if tensor.dim())
        meter.add_loss(checked_loss(model, inputs, output, targets, loss_fn), next(rows, 1))
    elif isinstance(targets, Tensor):
        meter.add(predictions_in(output), targets)
    else:
        raise TypeError(
            f"This metric needs a tensor of targets, and the batch has {type(targets).__name__}. "
            f"Yield (input, target), or a mapping. {TARGET_ADVICE}."
        )


def _score(model: nn.Module, share: Share, meter: native.Meter, loss_fn: LossFn | None) -> None:
    device = device_of(model)
    for batch, is_repeat in share:
        inputs, targets = split_for(model, to_device(batch, device))
        output, targets = call_model(model, inputs, targets)
        if not is_repeat:
            _add(meter, model, output, inputs, targets, loss_fn)


def evaluate(
    model: nn.Module,
    loader: Loader,
    metric: str | Callable[[nn.Module, Loader], float] = "loss",
    *,
    loss_fn: LossFn | None = None,
) -> float:
    """Return the `metric` of `model` on all the data of `loader`.

    `metric` is "loss" (by `loss_fn`, else the model's own or a default), "accuracy", "f1", "auc",
    "r2", or a function of the model and the whole loader, which every rank calls. If the model or
    the loader is prepared for several ranks, all of them must call this. They split the work, count
    each sample once, and get the same value.
    """
    require_module(model)
    require_loader(loader)
    meter = native.Meter("loss" if callable(metric) else str(metric))
    together = world_size() > 1 and (is_spread(model) or is_split(loader))
    peers = _group.peers() if together else _core.Peers()
    if together and is_spread(model):
        _ddp.align(model)  # The model that is saved is rank 0's.
    criterion = eval_mode(loss_fn) if isinstance(loss_fn, nn.Module) else nullcontext()
    with eval_mode(model), criterion, torch.no_grad():
        if callable(metric):
            return float(metric(model, whole_of(loader)))
        share = split_for_evaluation(loader) if together else zip(loader, itertools.repeat(False))
        _score(
            model, _in_lockstep(share) if together and is_sharded(model) else share, meter, loss_fn
        )
    return meter.value(peers)
