"""Finds the models of a script that has only shown its parameters, by a search of the heap.

A global hook on modules would find them too. But it would slow every call, and torch.compile would
compile again once it is gone.
"""

import gc
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from autotrainer._base import _compat
from autotrainer._model._modules import unwrap
from autotrainer._speed._live._context import Context

_SHARE_FOR_SEARCHES = 0.02  # A script may make new models all the time, and each needs a search.
_MOST_SEARCHES_FOR_A_PLAN = 64  # A count, unlike a time, is the same in every rerun.
_FROZEN_BY_PYTHON = 10_000  # Python 3.12 freezes some hundred objects by itself.


def _with_subclasses(kind: type) -> set[type]:
    return {kind}.union(*map(_with_subclasses, type.__subclasses__(kind)))


def instances_of(*bases: type) -> list[Any]:
    """Return all live instances. `isinstance` is avoided, as it runs code of the object's."""
    kinds = set().union(*map(_with_subclasses, bases))
    return [each for each in gc.get_objects() if type(each) in kinds]


class Heap:
    """The process's modules and optimizers. A search takes a tenth of a second, so the modules that
    one has found serve for as long as they can."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._modules: list[weakref.ref[nn.Module]] = []
        self._frozen: list[weakref.ref[Any]] = []  # The collector no longer lists these.
        self._began, self._seconds, self._searches = time.monotonic(), 0.0, 0

    def _search(self) -> list[Any]:
        began = time.monotonic()
        frozen = [each for held in self._frozen if (each := held()) is not None]
        listed = instances_of(nn.Module, Optimizer)
        found = list({id(each): each for each in frozen + listed}.values())
        self._modules = [weakref.ref(each) for each in found if isinstance(each, nn.Module)]
        self._searches += 1
        self._seconds += time.monotonic() - began
        return found

    def _may_search(self) -> bool:
        """Under a plan, no timing may decide what is found."""
        if self._context.is_fixed():
            return self._searches < _MOST_SEARCHES_FOR_A_PLAN
        return self._seconds <= 0.5 + _SHARE_FOR_SEARCHES * (time.monotonic() - self._began)

    def before_freeze(self) -> None:
        """Note what there is, since `gc.freeze` hides it from later searches."""
        if self._may_search():
            self._frozen = list(map(weakref.ref, self._search()))

    def say_if_frozen(self) -> None:
        """Name the likely reason why no module holds an optimizer's parameters."""
        is_searched = self._context.scope is None
        if is_searched and not self._frozen and gc.get_freeze_count() > _FROZEN_BY_PYTHON:
            self._context.say_once(
                "no model was found for some trained parameters, so its call is not tuned. "
                "gc.freeze() hides models: call enable() before it"
            )

    def optimizers(self) -> list[Optimizer]:
        """Return the optimizers, apart from any that is still being built."""
        found = (each for each in self._search() if isinstance(each, Optimizer))
        return [each for each in found if "param_groups" in vars(each)]

    def modules(self, suffice: Callable[[list[Tensor]], bool]) -> list[nn.Module]:
        """Return the modules in scope. It searches unless the known ones' parameters suffice."""
        if (scope := self._context.scope) is not None:
            return [module for model in scope.models for module in model.modules()]
        known = [module for held in self._modules if (module := held()) is not None]
        # A plan may name a new wrapper of known modules, which only a search would find.
        is_fixed = self._context.is_fixed()
        if not is_fixed and suffice([each for module in known for each in own_parameters(module)]):
            return known
        if not self._may_search():
            self._context.say_once("finding models takes long here, so some may not be tuned")
            return known
        return [each for each in self._search() if isinstance(each, nn.Module)]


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
