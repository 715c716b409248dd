"""Tells from a module's code whether its `forward` is a plain formula of its input.

Such a formula is smooth arithmetic. It stores nothing, compares no numbers and asks for no size, so
a few calls show what it computes for all inputs of one type.
"""

import dis
import functools
import inspect
import math
import operator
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
_STEPS = (
    "RESUME NOP NOT_TAKEN RETURN_VALUE RETURN_CONST LOAD_FAST STORE_FAST LOAD_CONST LOAD_SMALL_INT "
    "BINARY_ INPLACE_ UNARY_ BUILD_TUPLE BUILD_LIST PUSH_NULL KW_NAMES PRECALL CALL POP_TOP "
    "IS_OP CONTAINS_OP TO_BOOL POP_JUMP_IF POP_JUMP_FORWARD JUMP_FORWARD"
)
_PLAIN_STEPS = tuple(_STEPS.split())
_MISSING = object()


@dataclass(frozen=True)
class Formula:
    """All that a formula reads beside its input, so that a change to any of it can be noticed."""

    attributes: dict[str, Any]
    variables: list[tuple[dict[str, Any], str, Any]]  # Each has a namespace, a name and a value.
    constants: set[float]
    definitions: dict[FunctionType, tuple[Any, ...]]  # Reloading a module can replace these.

    def key(self) -> Hashable:
        """Return a value that the formulas of layers which compute the same have in common."""
        read = [*self.attributes.items(), *((name, value) for _, name, value in self.variables)]
        values = ((name, getattr(value, "__func__", value)) for name, value in read)
        return *self.definitions.values(), *values

    def still_holds(self, module: nn.Module) -> bool:
        """A parameter may be another one by now, as the caller reads those anew at each call."""
        for name, value in self.attributes.items():
            now = getattr(module, name, _MISSING)
            if now is not value and not (type(now) is type(value) is MethodType and now == value):
                return False
        return all(names.get(name) is value for names, name, value in self.variables) and all(
            _is_same(_definition_of(function), was) for function, was in self.definitions.items()
        )


def _definition_of(function: FunctionType) -> tuple[Any, ...]:
    """Return a function's code, and then its default values."""
    by_keyword = (function.__kwdefaults__ or {}).values()
    return function.__code__, *(function.__defaults__ or ()), *by_keyword


def _is_same(values: tuple[Any, ...], others: tuple[Any, ...]) -> bool:
    return len(values) == len(others) and all(map(operator.is_, values, others))


@functools.lru_cache(maxsize=256)
def _steps_of(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


def _is_constant(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_constant, value))
    return value is None or type(value) in (bool, int, float, str)


def _is_plain(step: dis.Instruction) -> bool:
    """Python 3.14 makes indexing a binary operator, and each version has other names for steps."""
    is_indexing = step.opname in ("BINARY_SUBSCR", "BINARY_SLICE") or step.argrepr == "[]"
    return step.opname.startswith(_PLAIN_STEPS) and not is_indexing


def _locals_in(step: dis.Instruction) -> tuple[str, ...]:
    if not step.opname.startswith(("LOAD_FAST", "STORE_FAST")):
        return ()
    return step.argval if type(step.argval) is tuple else (step.argval,)


class _Reader:
    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._parameters = dict(module.named_parameters())
        self._seen: set[tuple[FunctionType, bool]] = set()
        self.formula = Formula({}, [], set(), {})

    def accepts_attribute(self, name: str) -> bool:
        if name in self._parameters:
            return True
        # Reading a property would run code that has not been accepted.
        of_class = inspect.getattr_static(type(self._module), name, None)
        if hasattr(of_class, "__get__") and type(of_class) not in (FunctionType, staticmethod):
            return False
        value = self.formula.attributes[name] = getattr(self._module, name, _MISSING)
        return self._accepts(value)

    def _accepts(self, value: Any) -> bool:
        if type(value) is float:
            self.formula.constants.add(value)
        if type(value) is MethodType and value.__self__ is self._module:
            return type(value.__func__) is FunctionType and self._accepts_function(
                value.__func__, is_method=True
            )
        if type(value) is FunctionType:
            return self._accepts_function(value, is_method=False)
        if type(value) is BuiltinFunctionType:
            return value.__name__ in _NAMES
        return _is_constant(value) or any(value is library for library in _LIBRARIES)

    def _accepts_function(self, function: FunctionType, is_method: bool) -> bool:
        if (function, is_method) in self._seen:
            return True
        self._seen.add((function, is_method))
        code, *defaults = self.formula.definitions[function] = _definition_of(function)
        if code.co_freevars or (is_method and not code.co_argcount):
            return False
        layer, steps = code.co_varnames[0] if is_method else None, _steps_of(code)
        return all(map(self._accepts, (*code.co_consts, *defaults))) and all(
            self._accepts_step(function, layer, before, step)
            for before, step in zip([None, *steps], steps, strict=False)
        )

    def _accepts_step(
        self,
        function: FunctionType,
        layer: str | None,
        before: dis.Instruction | None,
        step: dis.Instruction,
    ) -> bool:
        """`layer` names the variable that holds the layer. Only its attributes may be read."""
        is_attribute = step.opname in ("LOAD_ATTR", "LOAD_METHOD")
        if before is not None and layer in (names := _locals_in(before)):
            is_read = "LOAD_FAST" in before.opname and layer not in names[:-1]
            is_own = is_read and is_attribute and not step.is_jump_target
            return is_own and self.accepts_attribute(step.argval)
        if step.opname == "LOAD_GLOBAL":
            value = function.__globals__.get(step.argval, _MISSING)
            self.formula.variables.append((function.__globals__, step.argval, value))
            return self._accepts(value)
        return step.argval in _NAMES if is_attribute else _is_plain(step)


def formula_of(module: nn.Module) -> Formula | None:
    """Return None unless the module is a leaf whose `forward` is a plain formula."""
    if next(module.children(), None) is not None:
        return None
    reader = _Reader(module)
    return reader.formula if reader.accepts_attribute("forward") else None
