"""Notices, cheaply enough for every call, when a model's hooks or submodules change."""

from typing import Any

import torch
from torch import nn

from autotrainer._base import _compat
from autotrainer._model._forward import users_own_call

HOOKED = "the model has hooks, which must see what they would in stock PyTorch"

# Weight norm, pruning and sharding work through hooks, which keep no activations for the script.
_LIBRARIES = ("torch.nn.utils.", "torch.distributed.", "autotrainer.")


class ModuleWatch:
    """Facts about a model's tree of modules, which are looked up again only when it changes."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._look()

    def _tables(self) -> list[tuple[dict[Any, Any], ...]]:
        return [_compat.GLOBAL_HOOK_TABLES, *map(_compat.children_and_hooks, self._attributes)]

    def _look(self) -> None:
        self._modules = list(self._model.modules())
        plain = [each for each in self._modules if not isinstance(each, torch.jit.ScriptModule)]
        self._attributes = list(map(vars, plain))
        self._structure = [tuple(map(dict, tables)) for tables in self._tables()]
        everywhere, *own = self._structure
        tables = [*everywhere, *(table for _children, *hooks in own for table in hooks)]
        origins = (str(getattr(h, "__module__", "")) for table in tables for h in table.values())
        self._has_hooks = not all(origin.startswith(_LIBRARIES) for origin in origins)
        has_wrapper = any(_compat.compiled_child(each) is not None for each in plain)
        self._has_compiled_module = has_wrapper or len(plain) < len(self._modules)

    def structure(self) -> object:
        """Return a value that stays equal while the submodules and their hooks stay the same."""
        if not torch.compiler.is_compiling() and self._tables() != self._structure:
            self._look()
        return self._structure

    def attributes(self) -> list[dict[str, Any]]:
        """Return the attributes of each module, as of the last look at the structure."""
        return self._attributes

    def has_hooks(self) -> bool:
        """Return whether the script has put hooks on any module."""
        self.structure()
        return self._has_hooks

    def has_compiled_parts(self) -> bool:
        """Return whether the script has scripted or compiled any module."""
        self.structure()
        replaced = (each for each in self._modules if _compat.CALL_OVERRIDE in each.__dict__)
        calls = map(users_own_call, replaced)
        return self._has_compiled_module or any(map(_compat.was_compiled, calls))
