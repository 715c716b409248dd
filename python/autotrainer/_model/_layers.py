"""Describes a model's modules to the C++ core, which picks those to shard or to recompute."""

from collections.abc import Callable

from torch import nn

from autotrainer import _core
from autotrainer._base import _compat

_STACKS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_MATRICES = (nn.Linear, _compat.Convolution)


def choose_modules(
    model: nn.Module, choose: Callable[[list[_core.Layer]], list[int]]
) -> list[nn.Module]:
    modules: list[nn.Module] = []
    layers: list[_core.Layer] = []
    first_seen: dict[int, int] = {}  # The first layer that holds each parameter, by its id.

    def visit(module: nn.Module, parent: int) -> None:
        index, own = len(layers), list(module.parameters(recurse=False))
        holders = [first_seen.setdefault(id(part), index) for part in own]
        # Attention uses its out_proj's weight without calling it.
        is_called = parent < 0 or not isinstance(modules[parent], nn.MultiheadAttention)
        modules.append(module)
        layers.append(
            _core.Layer(
                parent=parent,
                bytes=sum(parameter.numel() * parameter.element_size() for parameter in own),
                is_stack=isinstance(module, _STACKS),
                callable=type(module).forward is not nn.Module.forward,
                is_matrix=isinstance(module, _MATRICES) and is_called,
                tied_to=next((holder for holder in holders if holder != index), -1),
            )
        )
        for child in module.children():
            visit(child, index)

    visit(model, -1)
    return list({id(modules[index]): modules[index] for index in choose(layers)}.values())
