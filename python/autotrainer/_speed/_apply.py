"""Puts settings into effect, for a trial or for good."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from torch.optim import Optimizer

from autotrainer import _core
from autotrainer._base._native import native
from autotrainer._loop import _optimizers
from autotrainer._model._compiled import CompiledCall
from autotrainer._model._forward import speed_up_forward


def apply_settings(
    model: nn.Module,
    optimizer: Optimizer | None,
    settings: _core.Settings,
    compiled: dict[str, CompiledCall],
    *,
    trial: bool = False,
) -> None:
    """All but the loader's. A trial's optimizer is a stand-in, and its errors are not softened."""
    native.apply_backend(settings)
    speed_up_forward(model, settings, compiled, falls_back=not trial)
    if settings.channels_last and not trial:
        _optimizers.guard_all_fused_steps()
    if optimizer is None:
        return
    if settings.fused_optimizer:
        _optimizers.fuse(optimizer)
    if settings.channels_last:
        _optimizers.match_layouts(optimizer)
    if settings.fused_optimizer or settings.channels_last:
        _optimizers.save_as_plain(optimizer)


@contextmanager
def process_settings_restored() -> Iterator[None]:
    backend, precision = native.current_backend(), native.prepared_precision()
    try:
        yield
    finally:
        native.apply_backend(backend)
        native.set_prepared_precision(precision)


def use_memory_pool(on: bool = True) -> None:
    """Keep freed host tensors for the next step, instead of faulting their pages in again."""
    backend = native.current_backend()
    backend.memory_pool = bool(on)
    native.apply_backend(backend)
