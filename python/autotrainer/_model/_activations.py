"""Saves device memory by recomputing activations, or by offloading them to the host."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from autotrainer import _core
from autotrainer._base import _compat
from autotrainer._model._forward import around_forward
from autotrainer._model._layers import choose_modules


@contextmanager
def _buffers_kept(buffers: list[Tensor]) -> Iterator[None]:
    """Restore the buffers afterwards, so that batch norm does not count a recomputed batch."""
    values = [buffer.clone() for buffer in buffers]
    try:
        yield
    finally:
        for buffer, value in zip(buffers, values, strict=True):
            buffer.data.copy_(value)


def _checkpointed(modules: list[nn.Module], call: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `call`, which runs `modules`, to keep only its inputs for the backward pass."""
    if not torch.is_grad_enabled():
        return call
    parts = [part for module in modules for part in module.modules()]
    norms = [part for part in parts if isinstance(part, _compat.RunningNorm)]
    options: dict[str, Any] = {"use_reentrant": False}
    if statistics := [buffer for norm in norms for buffer in norm.buffers()]:
        options["context_fn"] = lambda: (nullcontext(), _buffers_kept(statistics))
    return functools.partial(checkpoint, call, **options)


def _block_forward(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    # The keywords are bound first, as `checkpoint` has some of its own.
    return _checkpointed([block], functools.partial(type(block).forward, block, **kwargs))(*args)


def _run_in_turn(layers: list[nn.Module], value: Any) -> Any:
    for layer in layers:
        value = layer(value)
    return value


def _segments(layers: list[nn.Module]) -> list[list[nn.Module]]:
    """Cut n layers into about sqrt(n) segments. Each starts at a layer with weights, since other
    layers may change their input in place."""
    starts = [i for i, layer in enumerate(layers) if next(layer.parameters(), None) is not None]
    cuts = [0, *starts[:: max(1, round(math.sqrt(len(starts))))], len(layers)]
    return [layers[first:end] for first, end in itertools.pairwise(cuts)]


def _sequence_forward(sequence: nn.Sequential, value: Any) -> Any:
    before_weights, *segments = _segments(list(sequence))
    value = _run_in_turn(before_weights, value)
    for layers in segments:
        value = _checkpointed(layers, functools.partial(_run_in_turn, layers))(value)
    return value


def _recomputable(model: nn.Module) -> list[tuple[nn.Module, Callable[..., Any]]]:
    """Return the model's blocks, or else its Sequentials, each with a recomputing forward."""
    if blocks := choose_modules(model, _core.checkpointed_blocks):
        return [(block, _block_forward) for block in blocks]
    chains = (module for module in model.modules() if type(module).forward is nn.Sequential.forward)
    return [(c, _sequence_forward) for c in chains if len(_segments(list(c.children()))) > 2]


def _has_own_switch(model: nn.Module) -> bool:
    """Return whether the model has HuggingFace's checkpointing switch. That also turns off the
    model's cache, which recomputing would fill twice."""
    return getattr(model, "supports_gradient_checkpointing", False) is True


def checkpoint_obstacle(model: nn.Module) -> str:
    if isinstance(model, torch.jit.ScriptModule):
        return "the model is scripted"
    if _has_own_switch(model) or _recomputable(model):
        return ""
    return "the model has no Sequential or ModuleList of layers to recompute"


def recompute_activations(model: Any) -> None:
    if _has_own_switch(model):
        renamed = getattr(model, "activation_checkpointing_enable", None)
        (renamed or model.gradient_checkpointing_enable)({"use_reentrant": False})
        return
    for module, forward in _recomputable(model):
        # A partial survives copying and pickling the module, and leaves the state dict unchanged.
        vars(module).setdefault("forward", functools.partial(forward, module))


def _to_host(tensor: Tensor) -> tuple[Tensor, torch.device]:
    # A weight stays on the device anyway.
    if (
        isinstance(_compat.base_of(tensor), nn.Parameter)
        or type(tensor) is not Tensor
        or tensor.is_sparse
    ):
        return tensor.detach(), tensor.device
    copy = torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda)
    return copy.copy_(tensor.detach(), non_blocking=True), tensor.device


def _to_device(saved: tuple[Tensor, torch.device]) -> Tensor:
    return saved[0].to(saved[1], non_blocking=True)


def offload_activations(model: nn.Module) -> None:
    around_forward(model, lambda: torch.autograd.graph.saved_tensors_hooks(_to_host, _to_device))
