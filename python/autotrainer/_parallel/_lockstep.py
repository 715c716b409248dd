"""Makes the ranks of a sharded model agree before each of FSDP's collectives. Those pair up by
their order alone, so ranks that take different branches would swap weights and gradients."""

import functools
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from autotrainer import _core
from autotrainer._base import _compat
from autotrainer._model._batches import tensors_in
from autotrainer._parallel import _group
from autotrainer._parallel._steps import StepCheck
from autotrainer._parallel._streams import ProgramStreams


def _agree(*place: object) -> None:
    if not _group.is_same_everywhere(hash(place)):  # A tuple of numbers hashes alike everywhere.
        raise RuntimeError(_core.SHARDED_BRANCHES)


def _has_gradients(module: nn.Module) -> tuple[bool, ...]:
    return tuple(parameter.grad is not None for parameter in module.parameters())


def _hook(method: Any, *leading: Any) -> Any:
    return functools.partial(_compat.outside_compiler(method.__func__), method.__self__, *leading)


class Lockstep:
    """Hooks on a model's units, which raise on every rank where the ranks part ways."""

    _FORWARD, _LEAVE, _BACKWARD, _REDUCE = range(4)

    def __init__(self, model: nn.Module, log: _core.Log) -> None:
        self._model, self._streams, self._steps = model, ProgramStreams(log), StepCheck(model)
        self._numbers = itertools.count()
        self._known = {place for place, _ in self._places()}
        self._in_backward: set[int] = set()

    def _places(self) -> Iterator[tuple[tuple[nn.Module, str], nn.Parameter]]:
        """Yield each parameter with its module and name, which sharding leaves as they are."""
        for prefix, module in self._model.named_modules():
            for name, parameter in module.named_parameters(prefix, False, remove_duplicate=False):
                yield (module, name), parameter

    @contextmanager
    def around_sharding(self, unit: nn.Module) -> Iterator[None]:
        """Put hooks on a unit, in the right order with those that FSDP adds inside the block."""
        number = next(self._numbers)
        unit.register_forward_hook(_hook(self._after_forward, number))
        yield
        unit.register_forward_pre_hook(_hook(self._before_gather, number), prepend=True)
        unit.register_forward_pre_hook(_hook(self._before_forward, number), with_kwargs=True)

    def _before_gather(self, number: int, unit: nn.Module, _: Any) -> None:
        _agree(self._FORWARD, number)
        if unit is self._model and torch.is_grad_enabled():
            self._in_backward.clear()  # A backward pass that raised has left its units here.
            for place, parameter in self._places():
                if parameter.requires_grad and place not in self._known:
                    raise RuntimeError(_core.describe_unsharded(place[1]))

    def _before_forward(self, number: int, unit: nn.Module, args: Any, kwargs: Any) -> None:
        """Hook the node that FSDP has put on the inputs, which reduces the unit's gradients."""
        nodes = (tensor.grad_fn for tensor in tensors_in((args, kwargs)) if tensor.grad_fn)
        if torch.is_grad_enabled() and (node := next(nodes, None)):
            node.register_prehook(lambda _: _agree(self._REDUCE, number, _has_gradients(unit)))

    def _after_forward(self, number: int, unit: nn.Module, _: Any, output: Any) -> None:
        if unit is self._model:
            _agree(self._LEAVE)
        for tensor in tensors_in(output):
            if tensor.grad_fn:
                tensor.register_hook(functools.partial(self._before_backward, number))

    def _before_backward(self, number: int, _: Any) -> None:
        if not self._in_backward:
            _compat.after_this_backward(self._before_last_reductions)
        if number not in self._in_backward:
            self._in_backward.add(number)
            _agree(self._BACKWARD, number)

    def _before_last_reductions(self) -> None:
        self._in_backward.clear()
        _agree(self._REDUCE, _has_gradients(self._model))
        self._streams.compare_once()
        self._steps.after_averaged_pass()
