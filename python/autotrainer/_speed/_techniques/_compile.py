"""The technique "compile": a model runs through torch.compile."""

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from autotrainer import _core
from autotrainer._base import _compat, _installation
from autotrainer._model._batches import map_tensors
from autotrainer._model._compiled import CompiledCall
from autotrainer._model._forward import Call, users_own_call
from autotrainer._model._module_watch import HOOKED, ModuleWatch
from autotrainer._speed._registry import Target, register


def _obstacle(model: nn.Module, _optimizer: Optimizer | None, device: torch.device) -> str:
    if isinstance(model, torch.jit.ScriptModule):
        return "the model is scripted"
    if users_own_call(model) or _compat.compiled_child(model) is not None:
        return "the model is compiled already"
    if ModuleWatch(model).has_hooks():
        return HOOKED
    facts = _installation.python_facts(frameworks=())
    fault = _core.check_compile(_core.find_compiler(), facts, device.type == "cuda")
    return "" if fault is None else fault.text()


def _outside_graph_memory(model: nn.Module, inner: Call) -> Call:
    """Return a call that copies outputs and kept gradients, which a CUDA graph would overwrite."""

    def call(*args: Any, **kwargs: Any) -> Any:
        for parameter in model.parameters():
            if parameter.grad is not None:
                parameter.grad = parameter.grad.clone()
        return map_tensors(torch.clone, inner(*args, **kwargs))

    return call


def _install(target: Target) -> None:
    mode = target.settings.compile
    target.call = compiled = target.compiled.setdefault(mode, CompiledCall(target.model, mode))
    compiled.falls_back = not target.is_trial
    if target.settings.uses_cuda_graphs():
        target.call = _outside_graph_memory(target.model, compiled)


register("compile", _install, _obstacle)
