"""Builds the search cache's key: a description of a workload that is the same in every run."""

import functools
from collections.abc import Mapping
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autotrainer._data._loader import Loader
from autotrainer._model._batches import tensors_in


def _code(code: CodeType) -> str:
    constants = (_code(c) if isinstance(c, CodeType) else repr(c) for c in code.co_consts)
    return f"{code.co_code.hex()} {code.co_names} {sorted(constants)}"


def _name(thing: Any) -> str:
    named = thing if hasattr(thing, "__qualname__") else type(thing)
    return f"{getattr(named, '__module__', '')}.{named.__qualname__}"


def _function(function: Any) -> str:
    """Describe a function with its code, so that editing a forward or loss changes the key."""
    if isinstance(function, functools.partial):
        return _function(function.func) + _batch([function.args, function.keywords])
    if isinstance(function, nn.Module):
        return _model(function)
    code = getattr(function, "__code__", None)
    return _name(function) + (_code(code) if code else "")


def _recomputes(module: nn.Module) -> bool:
    return "forward" in vars(module) or vars(module).get("gradient_checkpointing") is True


def _model(model: nn.Module) -> str:
    layers = [
        f"{name} {_name(m)} {m.extra_repr()} {m.training} {_recomputes(m)}"
        for name, m in model.named_modules()
    ]
    kinds = {type(m) for m in model.modules() if not isinstance(m, torch.jit.ScriptModule)}
    forwards = sorted(_function(kind.forward) for kind in kinds)
    return "\n".join([*layers, *forwards, _batch([*model.parameters(), *model.buffers()])])


def _batch(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{value.dtype}{list(value.size())}{value.requires_grad}"
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_batch(item)}" for key, item in value.items()) + "}"
    if isinstance(value, tuple | list):
        return "[" + ",".join(map(_batch, value)) + "]"
    return _name(value) + "".join(map(_batch, tensors_in(value)))


def _optimizer(optimizer: Optimizer | None) -> str:
    groups = [] if optimizer is None else optimizer.param_groups
    kinds = [(len(g["params"]), bool(g.get("momentum")), g.get("amsgrad")) for g in groups]
    return f"{_name(optimizer)} {kinds}"


def _loader(loader: Loader | None) -> str:
    if loader is None:
        return ""
    dataset = loader.dataset
    while isinstance(dataset, torch.utils.data.Subset):
        dataset = dataset.dataset
    transforms = getattr(getattr(dataset, "transform", None), "transforms", [])
    fetch = getattr(type(dataset), "__getitem__", None)
    return (
        f"{_name(dataset)} {_function(fetch)} {_batch(transforms)} {_function(loader.collate_fn)}"
    )


def workload_key(
    model: nn.Module, optimizer: Optimizer | None, loss_fn: Any, example: Any, loader: Loader | None
) -> str:
    parts = (
        _model(model),
        _optimizer(optimizer),
        _function(loss_fn),
        _batch(example),
        _loader(loader),
    )
    return "\n".join([f"Python, torch {torch.__version__}", *parts])
