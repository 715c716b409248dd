"""Autocast and loss scaling in the precision that `prepare` chose."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from autotrainer._base._native import native

_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def autocast_in(precision: str, device_type: str) -> AbstractContextManager[Any]:
    if precision == "fp32":
        return nullcontext()
    return torch.autocast(device_type, dtype=_TYPES[precision])


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """Return an fp16 or bf16 tensor in fp32, and any other tensor as it is."""
    return tensor.float() if tensor.dtype in _TYPES.values() else tensor


def autocast_context() -> AbstractContextManager[Any]:
    """Return the autocast that `prepare` chose, for forward pass and loss; a no-op on a CPU."""
    return autocast_in(native.prepared_precision(), "cuda")


class GradScaler(torch.amp.GradScaler):
    """A `torch.amp.GradScaler`, with the same arguments, that is enabled only if `prepare` chose
    fp16. Make it after `prepare`."""

    __module__ = "autotrainer._amp"  # torch.load's `weights_only` knows a class by this name.

    def __init__(
        self,
        device: str = "cuda",
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        enabled = enabled and native.prepared_precision() == "fp16"
        super().__init__(
            device, init_scale, growth_factor, backoff_factor, growth_interval, enabled
        )
