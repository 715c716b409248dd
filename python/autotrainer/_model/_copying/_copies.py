"""Copies a model so that the copy trains as the original would, with its hooks and closures.

`copy.deepcopy` drops the hooks of tensors, and leaves every function pointing at the original.
"""

import copy
import functools
import types
from contextlib import suppress
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from autotrainer._base import _compat, _reach
from autotrainer._base._log import make_log

Copied = TypeVar("Copied")


class _DetachingCopies(torch.overrides.TorchFunctionMode):
    """Lets `copy.deepcopy` copy the value of a computed tensor, which torch refuses."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


@functools.cache
def _name_global(function: str, variable: str) -> None:
    make_log().warn(
        f"a copy of the model is trained, but the function {function} reads the original through "
        f"the global {variable!r}. Let it reach the model through a closure or an argument"
    )


class _Rebinding:
    """Points functions at the copies in a deepcopy's memo. It copies no further object, so a hook
    that records into something outside the model still records there."""

    def __init__(self, memo: dict[int, Any]) -> None:
        self._memo = memo
        self._made: dict[int, tuple[Any, Any]] = {}  # Holding the original keeps its id taken.

    def of(self, value: Any) -> Any:
        """Return what the copy has in place of `value`."""
        return self.code(self._memo.get(id(value), value))

    def code(self, value: Any) -> Any:
        """Return a function that refers to the copies. Anything else is returned as it is."""
        kind = type(value)
        if kind not in (types.FunctionType, types.MethodType, functools.partial, tuple):
            return value
        if id(value) not in self._made:
            self._made[id(value)] = value, value  # A function may refer to itself.
            make = self._function if kind is types.FunctionType else self._compound
            self._made[id(value)] = value, make(value)
        return self._made[id(value)][1]

    def _tuple(self, items: tuple[Any, ...]) -> tuple[Any, ...]:
        made = tuple(map(self.of, items))
        return items if all(new is old for new, old in zip(made, items, strict=True)) else made

    def _compound(self, value: Any) -> Any:
        if type(value) is tuple:
            return self._tuple(value)
        if type(value) is types.MethodType:
            parts: tuple[Any, ...] = value.__func__, value.__self__
            return value if (made := self._tuple(parts)) is parts else types.MethodType(*made)
        parts = value.func, value.args, tuple(value.keywords.items())
        if (made := self._tuple(parts)) is parts:
            return value
        partial = functools.partial(made[0], *made[1], **dict(made[2]))
        vars(partial).update(vars(value))
        return partial

    def _cell(self, cell: types.CellType) -> types.CellType:
        with suppress(ValueError):  # The variable is not assigned yet.
            if (made := self.of(cell.cell_contents)) is not cell.cell_contents:
                # Functions that share a variable must share its copy too.
                cell = self._made.setdefault(id(cell), (cell, types.CellType(made)))[1]
        return cell

    def _function(self, old: types.FunctionType) -> types.FunctionType:
        self._name_globals(old)
        cells = tuple(map(self._cell, old.__closure__ or ()))
        defaults = old.__defaults__ or (), tuple((old.__kwdefaults__ or {}).items())
        made = self._tuple(defaults)
        if made is defaults and list(map(id, cells)) == list(map(id, old.__closure__ or ())):
            return old
        new = types.FunctionType(old.__code__, old.__globals__, old.__name__, made[0], cells)
        new.__kwdefaults__, new.__qualname__ = dict(made[1]), old.__qualname__
        vars(new).update(vars(old))
        return new

    def _name_globals(self, function: types.FunctionType) -> None:
        for name in _reach.names_in(function.__code__)[0]:
            value = function.__globals__.get(name)
            is_part = issubclass(type(value), nn.Module | nn.Parameter)
            if is_part and self._memo.get(id(value), value) is not value:
                _name_global(function.__qualname__, name)

    def mend(self, twin: Any) -> None:
        """Replace the functions that a copied object holds."""
        table: Any = twin if isinstance(twin, dict | list) else getattr(twin, "__dict__", None)
        if not isinstance(table, dict | list):
            return
        for key, value in list(table.items() if isinstance(table, dict) else enumerate(table)):
            if (made := self.code(value)) is not value:
                table[key] = made

    def copy_hooks(self, tensor: Tensor, twin: Tensor) -> None:
        registers: Any = twin.register_hook, twin.register_post_accumulate_grad_hook
        for table, register in zip(_compat.hook_tables_of(tensor), registers, strict=True):
            for hook in (table or {}).values():
                register(self.of(hook))


def copy_of(value: Copied, memo: dict[int, Any] | None = None) -> Copied:
    """Return a deep copy of a model, even one that holds computed tensors. Weight norm and pruning
    keep such a weight, and compute it again in each forward pass."""
    memo = {} if memo is None else memo
    with _DetachingCopies():
        result = copy.deepcopy(value, memo)
    rebinding = _Rebinding(memo)
    for original in memo.get(id(memo), ()):  # Here deepcopy lists all that it has copied.
        twin = memo[id(original)]
        if not isinstance(original, Tensor):
            rebinding.mend(twin)
        elif type(twin) in (Tensor, nn.Parameter) and twin.requires_grad:
            rebinding.copy_hooks(original, twin)
    return cast(Copied, rebinding.code(result))
