"""DistributedDataParallel, in a form that a script for one process does not notice."""

import copy
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from autotrainer import _core

_alive: "weakref.WeakSet[DistributedDataParallel]" = weakref.WeakSet()


def _add_prefix(_: nn.Module, weights: dict[str, Any], prefix: str, *rest: Any) -> None:
    """For loading as part of a larger module."""
    own = {key: weights.pop(key) for key in list(weights) if key.startswith(prefix)}
    weights.update({f"{prefix}module.{key.removeprefix(prefix)}": own[key] for key in own})


class DataParallelModel(DistributedDataParallel):
    """Has the plain module's attributes and names. A copy or a pickle of it is the plain module."""

    def __init__(self, module: nn.Module, wrapping: _core.Wrapping) -> None:
        super().__init__(
            module,
            static_graph=wrapping.static_graph,
            find_unused_parameters=wrapping.find_unused_parameters,
            gradient_as_bucket_view=True,
        )
        self.training = module.training
        del self.dim  # Only scattering needs it, and it would hide the many models' own.
        self.register_load_state_dict_pre_hook(_add_prefix)  # type: ignore[no-untyped-call]
        _alive.add(self)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # Without gradients nothing is sent, so that rank 0 can validate alone.
        call = super().forward if torch.is_grad_enabled() else self.module
        return call(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module":
                raise
            return getattr(self.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_the_modules = self in _alive and name not in vars(self) and name != "module"
        if is_the_modules and not name.startswith("_") and hasattr(self.module, name):
            setattr(self.module, name, value)
        else:
            super().__setattr__(name, value)

    def __getitem__(self, index: Any) -> Any:
        return self.module[index]

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        yield from self.module.named_parameters(*args, **kwargs)

    def named_buffers(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Tensor]]:
        yield from self.module.named_buffers(*args, **kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.state_dict(*args, **kwargs)

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        return self.module.load_state_dict(state_dict, *args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        plain: nn.Module = copy.deepcopy(self.module, memo)
        return plain

    def __reduce_ex__(self, protocol: Any) -> Any:
        return copy.copy, (self.module,)


def wrappers_of(optimizer: Optimizer, model: nn.Module | None) -> list[DistributedDataParallel]:
    """Those whose gradients this optimizer uses, in the same order on every rank."""
    inside = [] if model is None else model.modules()
    if given := [module for module in inside if isinstance(module, DistributedDataParallel)]:
        return given
    order = {
        id(parameter): position
        for position, parameter in enumerate(p for g in optimizer.param_groups for p in g["params"])
    }
    firsts = {
        min(positions): wrapper
        for wrapper in _alive
        if (positions := [order[id(p)] for p in wrapper.parameters() if id(p) in order])
    }
    return [firsts[position] for position in sorted(firsts)]


def defer_reduction(wrapper: DistributedDataParallel, on: bool) -> None:
    """As `no_sync`, which a static graph does not survive in its first step."""
    wrapper.require_backward_grad_sync = not on or wrapper.static_graph


def finish_reduction(wrapper: DistributedDataParallel) -> None:
    """Average gradients that were deferred. The reducer works only inside a backward pass, so it
    gets one that adds zeros."""
    if wrapper.require_forward_param_sync:  # The last forward pass was not deferred.
        return
    wrapper.require_forward_param_sync = True
    if gradients := {p: p.grad for p in wrapper.parameters() if p.grad is not None}:
        with torch.enable_grad():
            wrapper.reducer.prepare_for_forward()
            wrapper.reducer.prepare_for_backward([p.view_as(p) for p in gradients])
            torch.autograd.backward(
                list(gradients), list(map(torch.zeros_like, gradients.values()))
            )
