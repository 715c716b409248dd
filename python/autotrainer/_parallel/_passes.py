"""Sees the end of each backward pass over a model, even one that reaches only parameters which the
model got later. It tells no other rank."""

import functools
import weakref
from collections.abc import Callable, Sequence

from torch import Tensor, nn

from autotrainer._base._native import native

_watches: "weakref.WeakSet[PassWatch]" = weakref.WeakSet()


class PassWatch(native.BackwardWatch):
    """A BackwardWatch that also listens to what is assigned anywhere in the model."""

    def __init__(
        self, model: nn.Module, parameters: Sequence[Tensor], listener: Callable[[bool], None]
    ) -> None:
        super().__init__(parameters, listener)
        self._modules = weakref.WeakValueDictionary({id(part): part for part in model.modules()})
        _watches.add(self)
        _follow_assignments()

    def note(self, parent: nn.Module, member: nn.Module | nn.Parameter) -> None:
        if id(parent) not in self._modules:
            return
        if isinstance(member, nn.Module):
            self._modules.update({id(part): part for part in member.modules()})
        self.listen_to(list(member.parameters()) if isinstance(member, nn.Module) else [member])


def _on_assignment(parent: nn.Module, _: str, member: object) -> None:
    if isinstance(member, nn.Module | nn.Parameter):
        for watch in list(_watches):
            watch.note(parent, member)


@functools.cache
def _follow_assignments() -> None:
    nn.modules.module.register_module_module_registration_hook(_on_assignment)
    nn.modules.module.register_module_parameter_registration_hook(_on_assignment)
