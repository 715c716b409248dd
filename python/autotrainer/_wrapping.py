"""The one order in which a model is wrapped."""

from collections.abc import Callable

import torch
from torch import nn

from autotrainer import _activations, _core, _group
from autotrainer._amp import autocast_in
from autotrainer._ddp import DataParallelModel
from autotrainer._forward import around_forward
from autotrainer._modules import require_initialized, unwrap


def _layout(model: nn.Module) -> str:
    return "\n".join(
        f"{name} {list(tensor.shape)} {tensor.dtype}{'' if tensor.requires_grad else ' frozen'}"
        for name, tensor in (*model.named_parameters(), *model.named_buffers())
    )


def wrap(
    model: nn.Module,
    device: torch.device,
    wrapping: _core.Wrapping,
    speed_up: Callable[[], None],
    log: _core.Log,
) -> nn.Module:
    """From the inside out, around blocks that are checkpointed already:

    1. FSDP, so that a block is gathered once for its rerun and its backward pass.
    2. `speed_up`: layout, autocast and compile, which must trace the parameters that will be used.
    3. The offloading of activations, whose hooks cannot be compiled.
    4. DDP, whose buckets take the final layout, and which has compile leave gaps for them.
    """
    if wrapping.ddp or wrapping.fsdp:
        require_initialized(model)
        _core.require_same_model(_group.peers(), _layout(model))
    if wrapping.fsdp:
        from autotrainer import _fsdp  # It takes a second to load.

        _fsdp.shard(unwrap(model), device, wrapping, log)
    speed_up()
    if wrapping.bf16_parameters:  # Inputs and buffers stay fp32, and must meet these weights.
        around_forward(unwrap(model), lambda: autocast_in("bf16", device.type))
    if wrapping.activation_offload:
        _activations.offload_activations(unwrap(model))
    return DataParallelModel(model, wrapping) if wrapping.ddp else model
