"""Calls a model through torch.compile, with few recompiles and a way back to eager."""

import functools
import itertools
import operator
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from autotrainer import _core
from autotrainer._base import _compat
from autotrainer._base._log import warn_here
from autotrainer._model._batches import tensors_in
from autotrainer._model._forward import plain_call

Rows = tuple[torch.Size, ...]  # The first dimension of each of a batch's tensors.

_serial = itertools.count()


class CompileError(RuntimeError):
    pass


def _own_function(model: nn.Module) -> Callable[..., Any]:
    """Return a function that calls the model and has its own code object and name, since Dynamo
    counts recompiles by those."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return getattr(model, _compat.PLAIN_CALL)(*args, **kwargs)

    code = call.__code__.replace(co_name=f"autotrainer_forward_{next(_serial)}")
    return types.FunctionType(code, call.__globals__, closure=call.__closure__)


def _is_shorter(rows: Rows, full: Rows) -> bool:
    return len(rows) == len(full) and rows != full and all(map(operator.le, rows, full))


def _summary(error: BaseException) -> str:
    cause = getattr(error, "inner_exception", error)
    return _core.first_line(f"{type(cause).__name__}: {cause}")


class CompiledCall:
    """Calls a model compiled. A compile costs far more than it could save on evaluation or on an
    epoch's short last batch, so those run eagerly. Other new shapes make Dynamo go dynamic."""

    _MOST_SHORT = 2

    def __init__(self, model: nn.Module, mode: str) -> None:
        self._model, self._mode = model, mode
        self._eager = plain_call(model)
        self._full: Rows | None = None
        self._short: set[Rows] = set()
        self._failed = False
        self.falls_back = True

    @functools.cached_property
    def _compiled(self) -> Callable[..., Any]:
        """The compiled model. It is made at the first call, as that loads Inductor."""
        # `fallback_random` gives the same dropout masks as eager mode, so the parity check needs no
        # second compile.
        options = {**_compat.compile_options(self._mode), "fallback_random": True}
        return torch.compile(_own_function(self._model), options=options)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._failed or not torch.is_grad_enabled():
            return self._eager(*args, **kwargs)
        if self._is_short_batch(tuple(tensor.shape[:1] for tensor in tensors_in((args, kwargs)))):
            return self._eager(*args, **kwargs)
        compiled = self._compiled
        try:
            # A compile that failed in the user's `backward()` could not fall back.
            with _compat.backward_compiled_early():
                output = compiled(*args, **kwargs)
            _core.count_use("compile")
            return output
        except _compat.compile_error() as error:
            reason = _summary(error)
        output = self._eager(*args, **kwargs)  # If the fault is the caller's, this raises it.
        if not self.falls_back:
            raise CompileError(reason)
        self._failed = True
        warn_here(f"torch.compile failed, so the model runs eagerly: {reason}")
        return output

    def _is_short_batch(self, rows: Rows) -> bool:
        if self._full is None:
            self._full = rows
        has_room = len(self._short) < self._MOST_SHORT
        if has_room and _is_shorter(rows, self._full):
            self._short.add(rows)
        return rows in self._short
