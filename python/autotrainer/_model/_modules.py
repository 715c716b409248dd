"""Functions on a whole model: its device, its modes, its wrappers and its state dict."""

import itertools
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autotrainer._base import _compat
from autotrainer._base._frameworks import unrecognized

Model = TypeVar("Model", bound=nn.Module)


def require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise unrecognized(model)


def require_initialized(model: nn.Module) -> None:
    if any(map(nn.parameter.is_lazy, itertools.chain(model.parameters(), model.buffers()))):
        raise ValueError(
            "The model has lazy parameters, which measuring would initialize. "
            "Run one batch through the model first."
        )


def device_of(model: nn.Module) -> torch.device:
    first = next(itertools.chain(model.parameters(), model.buffers()), None)
    if first is None:
        return torch.device("cpu")
    # With cpu_offload, shards rest on another device than they compute on.
    mesh = getattr(first, "device_mesh", None)
    return torch.device(mesh.device_type) if mesh is not None and first.is_cpu else first.device


def parameters_of(optimizer: Optimizer | None) -> list[Tensor]:
    """Return the parameters of all of an optimizer's groups, or none without an optimizer."""
    groups = [] if optimizer is None else optimizer.param_groups
    return [parameter for group in groups for parameter in group["params"]]


def has_batch_norm(model: nn.Module) -> bool:
    return any(isinstance(module, _compat.BatchNorm) for module in model.modules())


def is_sharded(model: nn.Module) -> bool:
    return any(hasattr(parameter, "device_mesh") for parameter in model.parameters())


def _deepspeed_engine() -> tuple[type, ...]:
    engine = getattr(sys.modules.get("deepspeed"), "DeepSpeedEngine", None)
    return () if engine is None else (engine,)


def is_spread(model: nn.Module) -> bool:
    """Return whether DDP, FSDP or DeepSpeed wraps the model, whoever applied it."""
    wrappers = (nn.parallel.DistributedDataParallel, *_deepspeed_engine())
    if fsdp := sys.modules.get("torch.distributed.fsdp"):
        wrappers += (fsdp.FSDPModule, fsdp.FullyShardedDataParallel)
    return any(isinstance(module, wrappers) for module in model.modules())


def local_part(tensor: Any) -> Any:
    """Return this rank's shard of a sharded tensor, and any other tensor as it is."""
    return (
        tensor
        if type(tensor) is torch.Tensor or not hasattr(tensor, "to_local")
        else tensor.to_local()
    )


def gathered(tensor: Any) -> Any:
    """Return a sharded tensor whole, in host memory. All ranks must call this."""
    mesh = getattr(tensor, "device_mesh", None)
    return tensor if mesh is None else tensor.detach().to(mesh.device_type).full_tensor().cpu()


@contextmanager
def _mode(model: Model, training: bool) -> Iterator[Model]:
    flags = [(module, module.training) for module in model.modules()]
    model.train(training)
    try:
        yield model
    finally:
        for module, flag in flags:
            module.training = flag


def eval_mode(model: Model) -> AbstractContextManager[Model]:
    """Return a context with `model` in evaluation mode, which restores each submodule's mode."""
    return _mode(model, training=False)


def train_mode(model: Model) -> AbstractContextManager[Model]:
    """Return a context with `model` in training mode, which restores each submodule's mode."""
    return _mode(model, training=True)


def unwrap(model: nn.Module) -> nn.Module:
    """Return `model` without the wrappers of torch.compile and data parallelism."""
    if isinstance(
        model, (nn.DataParallel, nn.parallel.DistributedDataParallel, *_deepspeed_engine())
    ):
        return unwrap(model.get_submodule("module"))
    inner = _compat.compiled_child(model)
    return model if inner is None else unwrap(inner)


def state_dict(model: nn.Module) -> dict[str, Any]:
    """Return the weights of `model`, contiguous, to load strictly into the unwrapped module.

    A sharded model's weights are gathered, for which every rank must call this.
    """
    weights = unwrap(model).state_dict()
    for key in list(weights):  # Editing in place keeps torch's version metadata.
        value = weights.pop(key)
        if isinstance(value, torch.Tensor) and value.layout == torch.strided:
            value = gathered(value).contiguous()
        weights[".".join(part for part in key.split(".") if part != _compat.COMPILED_CHILD)] = value
    return weights
