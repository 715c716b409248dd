"""Functions on a whole model: its device, its modes, its wrappers and its state dict."""

import itertools
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar, cast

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
            "The model has lazy parameters, whose shapes must be known for this. "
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
    """Return whether training normalizes any layer by the statistics of its batch."""
    norms = [module for module in model.modules() if isinstance(module, _compat.BatchNorm)]
    kept = set(kept_in_eval(model)) if norms else set()
    return any(norm not in kept or norm.running_mean is None for norm in norms)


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
    # Our DDP wrapper is listed among its parent's children, but `modules()` gives the plain module.
    children = (child for module in model.modules() for child in module.children())
    return any(isinstance(module, wrappers) for module in itertools.chain([model], children))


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


def _set_modes(flags: list[tuple[nn.Module, bool]]) -> None:
    """Give each module its mode. Parents must come before their children."""
    for module, flag in flags:
        if module.training != flag:  # A module's own `train` may do more, such as merge weights.
            module.train(flag)
    for module, flag in flags:
        module.training = flag


@contextmanager
def modes_kept(model: Model) -> Iterator[Model]:
    """Give each submodule its present mode back at the end."""
    flags = [(module, module.training) for module in model.modules()]
    try:
        yield model
    finally:
        _set_modes(flags)


@contextmanager
def _mode(model: Model, training: bool) -> Iterator[Model]:
    with modes_kept(model):
        model.train(training)
        yield model


def _is_frozen(module: nn.Module) -> bool:
    return {parameter.requires_grad for parameter in module.parameters()} == {False}


def _frozen_parts(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from child.modules() if _is_frozen(child) else _frozen_parts(child)


def kept_in_eval(model: nn.Module) -> list[nn.Module]:
    """Return the submodules that stay in evaluation mode while the model trains.

    Inside a model that is in training mode, evaluation mode is the user's choice, and stays. A
    model that is itself in evaluation mode was only loaded or validated, and so was a HuggingFace
    model inside another. Of those, only the frozen parts stay.
    """

    def inside(module: nn.Module, is_root: bool) -> Iterator[nn.Module]:
        is_loaded = is_root or (hasattr(module, "save_pretrained") and not _is_frozen(module))
        if is_loaded and not module.training:
            yield from _frozen_parts(module)
            return
        yield module
        for child in module.children():
            yield from inside(child, False)

    return [module for module in inside(unwrap(model), True) if not module.training]


def start_training(model: nn.Module) -> None:
    """Put the model in training mode, but for the submodules that `kept_in_eval` returns."""
    kept = set(kept_in_eval(model))
    model.train()
    _set_modes([(module, module.training and module not in kept) for module in model.modules()])


def switch_off_dropout(model: nn.Module) -> None:
    """Set evaluation mode, but for batch norm, which must keep using the batch, and recurrent
    layers, which have no backward pass in that mode under cuDNN."""
    for module in model.modules():
        module.training = module.training and isinstance(module, _compat.RunningNorm | nn.RNNBase)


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
        return unwrap(cast(Any, model).module)
    inner = _compat.compiled_child(model)
    return model if inner is None else unwrap(inner)


def make_room_for(model: nn.Module, weights: dict[str, Any]) -> None:
    """Give each buffer the shape that it has in `weights`. A forward pass may fill a buffer that
    was None, or grow one, and a model that has not run would refuse that value."""
    for prefix, module in model.named_modules(remove_duplicate=False):
        for name, buffer in list(getattr(module, _compat.BUFFER_TABLE).items()):
            value = weights.get(f"{prefix}.{name}" if prefix else name)
            if not isinstance(value, Tensor) or nn.parameter.is_lazy(buffer):
                continue
            if buffer is None or buffer.shape != value.shape:
                device = device_of(model) if buffer is None else buffer.device
                setattr(module, name, value.to(device, copy=True))


def load_weights(model: nn.Module, weights: dict[str, Any]) -> None:
    """Load a state dict that this model, or a copy of it, has had in training."""
    make_room_for(model, weights)
    model.load_state_dict(weights)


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
