"""Loads the speed techniques, and installs those that given settings name."""

import importlib
import pkgutil

from torch import nn
from torch.optim import Optimizer

from autotrainer import _core
from autotrainer._base._log import make_log
from autotrainer._base._native import native
from autotrainer._model._compiled import CompiledCall
from autotrainer._model._forward import plain_call, set_fast_call, users_own_call
from autotrainer._speed import _registry, _techniques

for _module in pkgutil.iter_modules(_techniques.__path__):
    importlib.import_module(f"{_techniques.__name__}.{_module.name}")


def apply_settings(
    model: nn.Module,
    optimizer: Optimizer | None,
    settings: _core.Settings,
    compiled: dict[str, CompiledCall],
    *,
    trial: bool = False,
) -> None:
    """Install every technique that is on, except the loader's, which `derive` applies."""
    native.apply_backend(settings)
    target = _registry.Target(model, optimizer, settings, compiled, trial)
    for key in _core.technique_keys():
        if key in settings and key in _registry.installers:
            _registry.installers[key](target)
    call = target.call
    for wrap in target.wrappers:
        call = wrap(call or users_own_call(model) or plain_call(model))
    set_fast_call(model, call)


def use_memory_pool(on: bool = True) -> None:
    """Keep freed host tensors for the next step, instead of faulting their pages in again.

    With `on=False`, the pool stops and releases what it keeps.
    """
    if on and (obstacle := _core.TechniqueFilter().obstacle_to("memory_pool")):
        make_log().info(f"the memory pool stays off: {obstacle}")
        return
    backend = native.current_backend()
    backend.memory_pool = bool(on)
    native.apply_backend(backend)
