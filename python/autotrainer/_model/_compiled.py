"""Calls a model through torch.compile, with few recompiles and a way back to eager."""

import contextlib
import itertools
import operator
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from autotrainer import _core
from autotrainer._base import _compat
from autotrainer._base._log import fall_back, warn_here
from autotrainer._model._batches import tensors_in
from autotrainer._model._compiling._compiled_graph import run_guarded
from autotrainer._model._compiling._graph_facts import Graph, GraphFacts, eager_twin, study
from autotrainer._model._forward import Call, plain_call
from autotrainer._model._module_watch import HOOKED, ModuleWatch
from autotrainer._model._placing._unplaced import Unplaced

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


def _backend_for(call: "CompiledCall") -> Callable[..., Graph]:
    """Return a back end for Dynamo, which keeps it and its graphs for ever. So it refers to the
    call weakly, or the model would never be freed."""
    owner: Any = weakref.proxy(call)

    def give_up(reason: str) -> None:
        with contextlib.suppress(ReferenceError):  # A backward pass can outlive the model.
            owner.give_up(reason)

    def backend(graph: torch.fx.GraphModule, examples: list[Any]) -> Graph:
        eager = eager_twin(graph)  # Inductor edits the graph that it is given.
        compiled = owner.compile_graph(graph, examples)
        return eager if compiled is None else _guarded(compiled, eager, give_up)

    return backend


def _guarded(compiled: Graph, eager: torch.fx.GraphModule, give_up: Callable[[str], None]) -> Graph:
    known: list[GraphFacts] = []

    def run(*args: Any) -> Sequence[Any]:
        if not known:
            known.append(study(eager, compiled, args))
        if known[0].obstacle:
            fall_back("compile", known[0].obstacle)
            return eager(*args)  # type: ignore[no-any-return]
        _core.count_use("compile")
        return run_guarded(compiled, eager, known[0], args, give_up)

    return run


class CompiledCall:
    """Calls a model compiled. A compile costs far more than it could save on evaluation or on an
    epoch's short last batch, so those run eagerly. Other new shapes make Dynamo go dynamic."""

    _MOST_SHORT = 2
    _MOST_STRUCTURES = 4

    def __init__(self, model: nn.Module, mode: str) -> None:
        self._model, self._mode = model, mode
        self._eager = plain_call(model)
        self._watch = ModuleWatch(model)
        self._compiled: list[tuple[object, Call]] = []  # There is one for each set of modules.
        self._full: Rows | None = None
        self._short: set[Rows] = set()
        self._has_given_up = False
        self.falls_back = True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or self._has_given_up or not torch.is_grad_enabled():
            return self._eager(*args, **kwargs)
        compiled = self._compiled_for_now()
        inputs = tensors_in((args, kwargs))
        if compiled is None or Unplaced in map(type, inputs) or self._is_short_batch(inputs):
            return self._eager(*args, **kwargs)
        try:
            with _compat.careful_tracing():
                return compiled(*args, **kwargs)
        except _compat.compile_error() as error:
            reason = _summary(error)
        output = self._eager(*args, **kwargs)  # If the fault is the caller's, this raises it.
        self._fail(reason)
        return output

    def _compiled_for_now(self) -> Call | None:
        """Return the compiled model for its present hooks and modules, which Dynamo does not check
        in full. Return None if the call must be eager."""
        has_hooks = self._watch.has_hooks()
        if has_hooks or torch.is_anomaly_enabled():
            fall_back("compile", HOOKED if has_hooks else "anomaly detection is on")
            return None
        structure = self._watch.structure()
        for known, compiled in self._compiled:
            if known is structure or known == structure:
                return compiled
        if len(self._compiled) == self._MOST_STRUCTURES:
            self.give_up("the model's modules keep changing")
            return None
        # Dynamo keeps the graphs of each back end apart, so each structure gets its own.
        backend = _backend_for(self)
        self._compiled.append(
            (structure, _compat.compile_with(_own_function(self._model), backend))
        )
        return self._compiled[-1][1]

    def compile_graph(self, graph: torch.fx.GraphModule, examples: list[Any]) -> Graph | None:
        try:
            return _compat.compile_with_inductor(graph, examples, self._mode)  # type: ignore[no-any-return]
        except _compat.inductor_error() as error:
            self._fail(_summary(error))
            return None

    def give_up(self, reason: str) -> None:
        self._has_given_up = True
        fall_back("compile", reason)

    def _fail(self, reason: str) -> None:
        if not self.falls_back:
            raise CompileError(reason)
        if not self._has_given_up:
            warn_here(f"torch.compile failed, so the model runs eagerly: {reason}")
        self._has_given_up = True

    def _is_short_batch(self, inputs: list[torch.Tensor]) -> bool:
        rows = tuple(tensor.shape[:1] for tensor in inputs)
        if self._full is None:
            self._full = rows
        has_room = len(self._short) < self._MOST_SHORT
        if has_room and _is_shorter(rows, self._full):
            self._short.add(rows)
        return rows in self._short
