"""Tells from a module's code whether its `forward` is a plain formula of its input.

Such a formula is smooth arithmetic. It stores nothing, compares nothing and asks for no size, so a
few calls show what it computes for all inputs.
"""

import dis
import functools
import math
from collections.abc import Hashable
from dataclasses import dataclass
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType
from typing import Any

import torch
from torch import nn

_ARITHMETIC = (
    "add sub mul div neg pow square sqrt rsqrt reciprocal exp log1p erf tanh sigmoid softplus "
    "mean sum var std to type_as float dtype float32 float16 bfloat16 pi nn functional"
)
_NAMES = frozenset(_ARITHMETIC.split())
_LIBRARIES = torch, nn, nn.functional, math
_EFFECTS = ("STORE_", "DELETE_", "IMPORT_", "COMPARE_", "RAISE_", "MAKE_", "FOR_", "BEFORE_")
_MISSING = object()


@dataclass(frozen=True)
class Formula:
    """All that a formula reads beside its input, so that a change to any of it can be noticed."""

    attributes: dict[str, Any]
    variables: list[tuple[dict[str, Any], str, Any]]  # Each has a namespace, a name and a value.
    constants: set[float]
    codes: dict[FunctionType, CodeType]  # A notebook that reloads a module replaces these.

    def key(self) -> Hashable:
        """Return a value that the formulas of layers which compute the same have in common."""
        read = [*self.attributes.items(), *((name, value) for _, name, value in self.variables)]
        return *self.codes.values(), *((name, getattr(v, "__func__", v)) for name, v in read)

    def still_holds(self, module: nn.Module) -> bool:
        """A parameter may be another one by now, as the caller reads those anew at each call."""
        for name, value in self.attributes.items():
            now = getattr(module, name, _MISSING)
            if now is not value and not (type(now) is type(value) is MethodType and now == value):
                return False
        return all(names.get(name) is value for names, name, value in self.variables) and all(
            function.__code__ is code for function, code in self.codes.items()
        )


@functools.lru_cache(maxsize=256)
def _steps_of(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


def _is_constant(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_constant, value))
    return value is None or type(value) in (bool, int, float, str)


class _Reader:
    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._parameters = dict(module.named_parameters())
        self.formula = Formula({}, [], set(), {})

    def accepts_attribute(self, name: str) -> bool:
        value = getattr(self._module, name, _MISSING)
        if name in self._parameters:
            return True
        if value is _MISSING or (name in _NAMES and hasattr(nn.Module, name)):
            return name in _NAMES
        self.formula.attributes[name] = value
        return not isinstance(getattr(type(self._module), name, None), property) and self._accepts(
            value
        )

    def _accepts(self, value: Any) -> bool:
        if type(value) is float:
            self.formula.constants.add(value)
        if type(value) is MethodType and value.__self__ is self._module:
            value = value.__func__
        if type(value) is FunctionType:
            return value in self.formula.codes or self._accepts_function(value)
        if type(value) is BuiltinFunctionType:
            return value.__name__ in _NAMES
        return _is_constant(value) or any(value is library for library in _LIBRARIES)

    def _accepts_function(self, function: FunctionType) -> bool:
        code = self.formula.codes[function] = function.__code__
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        return (
            not code.co_freevars
            and all(map(self._accepts, (*code.co_consts, *defaults)))
            and all(self._accepts_step(function, step) for step in _steps_of(code))
        )

    def _accepts_step(self, function: FunctionType, step: dis.Instruction) -> bool:
        if step.opname == "LOAD_GLOBAL":
            value = function.__globals__.get(step.argval, _MISSING)
            self.formula.variables.append((function.__globals__, step.argval, value))
            return self._accepts(value)
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            return self.accepts_attribute(step.argval)
        return step.opname.startswith("STORE_FAST") or not (
            step.opname.startswith(_EFFECTS) or step.opname in ("BINARY_SUBSCR", "BINARY_SLICE")
        )


def formula_of(module: nn.Module) -> Formula | None:
    """Return None unless the module is a leaf whose `forward` is a plain formula."""
    if next(module.children(), None) is not None:
        return None
    reader = _Reader(module)
    return reader.formula if reader.accepts_attribute("forward") else None
