"""Applies FSDP, speed techniques, activation offloading and DDP to a model, in a fixed order."""

from collections.abc import Callable

import torch
from torch import nn

from autotrainer import _core
from autotrainer._base._ranks import world_size
from autotrainer._model import _activations
from autotrainer._model._amp import autocast_in
from autotrainer._model._forward import around_forward
from autotrainer._model._modules import has_batch_norm, is_spread, require_initialized, unwrap
from autotrainer._parallel._ddp import DataParallelModel, spread_once_trained
from autotrainer._parallel._replica import require_same_tensors, shared_buffers, shared_parameters


def wrap(
    model: nn.Module,
    device: torch.device,
    wrapping: _core.Wrapping,
    speed_up: Callable[[], None],
    log: _core.Log,
) -> nn.Module:
    """Wrap a model, whose blocks are checkpointed already, in this order from the inside out:

    1. FSDP, so that a block is gathered once for its rerun and its backward pass.
    2. `speed_up`: layout, autocast and compile, which must trace the parameters that will be used.
    3. The offloading of activations, whose hooks cannot be compiled.
    4. DDP, whose buckets take the final layout, and which has compile leave gaps for them.
    """
    if wrapping.ddp or wrapping.fsdp:
        require_initialized(model)
        require_same_tensors(shared_parameters(model) + shared_buffers(model))
        if has_batch_norm(model) and not any(type(m) is nn.SyncBatchNorm for m in model.modules()):
            log.info(_core.OWN_STATISTICS)
    if wrapping.fsdp:
        from autotrainer._parallel import _fsdp  # This import takes a second.

        _fsdp.shard(unwrap(model), device, wrapping, log)
    speed_up()
    if wrapping.bf16_parameters:  # Autocast lets fp32 inputs and buffers meet bf16 weights.
        around_forward(unwrap(model), lambda: autocast_in("bf16", device.type))
    if wrapping.activation_offload:
        _activations.offload_activations(unwrap(model))
    if wrapping.ddp:
        return DataParallelModel(model, wrapping)
    is_frozen = not any(parameter.requires_grad for parameter in model.parameters())
    if world_size() > 1 and is_frozen and not is_spread(model):
        spread_once_trained(model)
    return model
