"""Finds the models of a script that has only shown its parameters, by a search of the heap.

A global hook on modules would find them too. But it would slow every call, and torch.compile would
compile again once it is gone.
"""

import gc
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from torch import Tensor, nn

from autotrainer._base import _compat
from autotrainer._model._modules import unwrap

Kind = TypeVar("Kind")


def _with_subclasses(kind: type) -> set[type]:
    return {kind}.union(*map(_with_subclasses, type.__subclasses__(kind)))


def instances_of(kind: type[Kind]) -> list[Kind]:
    """Return all live instances. `isinstance` is avoided, as it runs code of the object's."""
    kinds = _with_subclasses(kind)
    return [each for each in gc.get_objects() if type(each) in kinds]


def _members(module: nn.Module) -> Iterator[Iterable[Any]]:
    """Yield a module's parameters and children. One that is still being built may lack both."""
    for name in _compat.MEMBER_TABLES:
        table = vars(module).get(name)
        yield list(table.values()) if isinstance(table, dict) else []


def own_parameters(module: nn.Module) -> list[Tensor]:
    return [each for each in next(_members(module)) if each is not None]


def roots_holding(parameters: Iterable[Tensor], modules: Iterable[nn.Module]) -> list[nn.Module]:
    """Return the outermost of the modules that hold any of the parameters, without wrappers."""
    wanted, parents, waiting = set(map(id, parameters)), defaultdict(list), []
    for module in modules:
        own, children = _members(module)
        if not wanted.isdisjoint(map(id, own)):
            waiting.append(module)
        for child in children:
            parents[id(child)].append(module)
    seen: dict[int, nn.Module] = {}
    while waiting:
        if id(module := waiting.pop()) not in seen:
            seen[id(module)] = module
            waiting += parents[id(module)]
    roots = (module for key, module in seen.items() if not parents[key])
    return list({id(plain): plain for plain in map(unwrap, roots)}.values())


def trained_parts(module: nn.Module) -> list[nn.Module]:
    """Return the children that a script may call instead of the module, looking into containers."""
    parts = []
    for child in map(unwrap, module.children()):
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            parts += trained_parts(child)
        elif any(parameter.requires_grad for parameter in child.parameters()):
            parts.append(child)
    return parts
