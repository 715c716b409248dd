"""DistributedDataParallel, adapted so that a script written for one process runs unchanged."""

import copy
import inspect
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from autotrainer import _core
from autotrainer._base import _compat
from autotrainer._base._native import native
from autotrainer._model._modules import parameters_of
from autotrainer._parallel import _group

_OWNER = "_autotrainer_wrapper"
# DDP's own sync of buffers stalls each step, and breaks two forward passes with batch norm.
_IS_RENAMED = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
_NO_BUFFER_SYNC: dict[str, Any] = {
    "forward_sync_buffers" if _IS_RENAMED else "broadcast_buffers": False
}

_alive: "weakref.WeakSet[DistributedDataParallel]" = weakref.WeakSet()


class _Owner:
    """Keeps a DDP wrapper alive while a script uses only the plain module. Copies are None."""

    def __init__(self, wrapper: nn.Module) -> None:
        self.wrapper = wrapper

    def __reduce__(self) -> Any:
        return type(None), ()


def wrapper_of(model: nn.Module) -> nn.Module:
    """Return the DDP wrapper that `prepare` put around the model, or else the model."""
    owner: _Owner | None = vars(model).get(_OWNER)
    return model if owner is None else owner.wrapper


@contextmanager
def alone(model: nn.Module) -> Iterator[None]:
    """Turn off gradient synchronization with the other ranks inside the block."""
    wrapper, names = wrapper_of(model), ("require_backward_grad_sync", "require_forward_param_sync")
    before = {name: vars(wrapper)[name] for name in names if name in vars(wrapper)}
    vars(wrapper).update(dict.fromkeys(before, False))
    try:
        yield
    finally:
        vars(wrapper).update(before)


def _average_gradients(wrapper: DistributedDataParallel) -> None:
    native.average_gradients(list(wrapper.parameters()), dist.get_world_size(), _group.all_reduce)


def _add_prefix(_: nn.Module, weights: dict[str, Any], prefix: str, *rest: Any) -> None:
    """Add DDP's `module.` to the keys, for when the wrapper loads as part of a larger module."""
    own = {key: weights.pop(key) for key in list(weights) if key.startswith(prefix)}
    weights.update({f"{prefix}module.{key.removeprefix(prefix)}": own[key] for key in own})


class DataParallelModel(DistributedDataParallel):
    """DDP with the plain module's attributes and names. A copy or pickle is the plain module."""

    def __init__(self, module: nn.Module, wrapping: _core.Wrapping) -> None:
        self._set_up(module, wrapping.static_graph, wrapping.find_unused_parameters)
        vars(module)[_OWNER] = _Owner(self)

    def _set_up(self, module: nn.Module, static_graph: bool, find_unused: bool) -> None:
        _alive.discard(self)
        super().__init__(
            module,
            static_graph=static_graph,
            find_unused_parameters=find_unused,
            gradient_as_bucket_view=True,
            **_NO_BUFFER_SYNC,
        )
        self.training, self.require_forward_param_sync = module.training, True
        del self.dim  # Only scattering needs `dim`, and it would hide a model's own attribute.
        self.register_load_state_dict_pre_hook(_add_prefix)  # type: ignore[no-untyped-call]
        self._own = list(module.parameters())
        self._trained = [parameter.requires_grad for parameter in self._own]
        self._has_buffers = next(module.buffers(), None) is not None
        _group.broadcast(module.buffers())
        self._in_flight: tuple[Any, native.BufferMessage] | None = None
        self._armed = False  # Whether the reducer expects the next backward pass.
        reference: Any = weakref.ref(self)
        self._watch = native.BackwardWatch(self._own, lambda: reference()._after_backward())
        _alive.add(self)

    def _follow_changes(self) -> bool:
        """Rebuild the reducer if other parameters now train. Return whether any do."""
        trained = [parameter.requires_grad for parameter in self._own]
        if trained != self._trained and any(trained):
            syncs = self.require_backward_grad_sync
            _compat.remove_reducer_hooks(self)
            self._set_up(self.module, self.static_graph, self.find_unused_parameters)
            self.require_backward_grad_sync = syncs
        return any(trained)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self._receive_buffers()
        # Without gradients nothing is sent, so that rank 0 can validate alone.
        if not (torch.is_grad_enabled() and self._follow_changes()):
            return self.module(*args, **kwargs)
        output = super().forward(*args, **kwargs)  # type: ignore[no-untyped-call]
        self._armed = self.require_backward_grad_sync
        if self._armed and self._has_buffers:
            message = native.BufferMessage(list(self.module.buffers()))
            self._in_flight = dist.broadcast(message.bytes, 0, async_op=True), message
        return output

    def _receive_buffers(self) -> None:
        if self._in_flight:
            (work, message), self._in_flight = self._in_flight, None
            work.wait()
            if dist.get_rank() > 0:
                message.deliver()

    def _after_backward(self) -> None:
        """Finish a backward pass, averaging gradients if its forward pass bypassed DDP."""
        self._receive_buffers()
        if self._armed:
            self._armed = False
        elif not self.require_backward_grad_sync:
            self.require_forward_param_sync = False
        elif self.module.training:
            _average_gradients(self)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module":
                raise
            return getattr(self.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            vars(self)[name] = value
        elif self in _alive and not name.startswith("_") and name != "module":
            setattr(self.module, name, value)
            if isinstance(value, nn.Module | nn.Parameter):
                self._own, self._trained = list(self.module.parameters()), []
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
    """Return the DDP wrappers of this optimizer's parameters, in one order on every rank."""
    inside = [] if model is None else model.modules()
    if given := [module for module in inside if isinstance(module, DistributedDataParallel)]:
        return given
    order = {id(parameter): number for number, parameter in enumerate(parameters_of(optimizer))}
    firsts = {
        min(positions): wrapper
        for wrapper in _alive
        if (positions := [order[id(p)] for p in wrapper.parameters() if id(p) in order])
    }
    return [firsts[position] for position in sorted(firsts)]


def defer_reduction(wrapper: DistributedDataParallel, on: bool) -> None:
    """Switch `no_sync` on or off, except for a static graph, whose first step it would break."""
    wrapper.require_backward_grad_sync = not on or wrapper.static_graph


def finish_reduction(wrapper: DistributedDataParallel) -> None:
    """Average gradients that were deferred."""
    if wrapper.require_forward_param_sync:  # The last pass was not deferred.
        return
    wrapper.require_forward_param_sync = True
    used = {p: p.grad for p in wrapper.parameters() if p.grad is not None}
    if not (used and wrapper.find_unused_parameters):
        _average_gradients(wrapper)
        return
    # The reducer forgets which parameters were used only in a backward pass, so run one of zeros.
    vars(wrapper)["_armed"] = True
    with torch.enable_grad():
        wrapper.reducer.prepare_for_forward()
        wrapper.reducer.prepare_for_backward([parameter.view_as(parameter) for parameter in used])
        torch.autograd.backward(list(used), list(map(torch.zeros_like, used.values())))
