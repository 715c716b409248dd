"""Gives a compiled graph the backward pass of eager code.

A compiled backward pass runs once, as a whole. It has no second derivative, it takes zeros for
outputs that were not used, and it knows no path from one output to another. What a script will
ask for is not known during the forward pass. So each pass keeps what is needed to repeat it
eagerly, and any backward pass but a plain one differentiates that repetition.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from autotrainer._base import _compat
from autotrainer._model._compiling._graph_facts import Graph, GraphFacts, random_states, read_states
from autotrainer._model._output_paths import Gradients, gradients_of_sources, with_paths

_CHANGED = (
    "one of the variables needed for gradient computation has been modified by an inplace "
    "operation since the compiled forward pass. Change it after the backward pass, or run with "
    "AUTOTRAINER_WITHOUT=compile."
)


def _leaf(tensor: Tensor) -> Tensor:
    if isinstance(tensor, nn.Parameter):  # Offloading leaves parameters on the device.
        return nn.Parameter(tensor.detach())
    return tensor.detach().requires_grad_()


def _copy_with_strides(tensor: Tensor) -> Tensor:
    """Compiled code relies on the strides, which `clone` changes for slices and broadcasts."""
    if tensor.is_contiguous():
        return tensor.clone()
    reach = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((reach + 1,), (1,)).clone().as_strided(tensor.shape, tensor.stride())


class _Pass:
    """One forward pass through a graph."""

    def __init__(
        self, eager: Graph, facts: GraphFacts, args: Sequence[Any], give_up: Callable[[str], None]
    ) -> None:
        self.facts, self._eager, self._give_up = facts, eager, give_up
        self._states = read_states(facts.generators)
        self._args = list(args)
        for i in (*facts.changed, *facts.statistics, *facts.detached):
            self._args[i] = _copy_with_strides(args[i])
        kept = (i for i, each in enumerate(args) if isinstance(each, Tensor))
        self._versions = {i: _compat.version_of(self._args[i]) for i in kept}
        self._repetition: tuple[Sequence[Any], list[Tensor]] | None = None

    def run(self, compiled: Graph, args: Sequence[Any]) -> list[Any]:
        """Run the compiled graph, on arguments that are cut off from the script's own graph."""
        inner = list(args)
        for i in self.facts.trained:
            inner[i] = _leaf(args[i])
        for i in self.facts.statistics:  # Eager code leaves their version counters alone.
            inner[i] = args[i].data
        # The compiled pass may keep these, and the script is free to change the originals.
        for i in self.facts.detached:
            inner[i] = self._args[i]
        try:
            outputs = list(compiled(*inner))
        except RuntimeError:
            self._run_eagerly()  # If the fault is the caller's, this raises stock's own error.
            raise
        self._leaves = [inner[i] for i in self.facts.trained]
        self._edges = {i: get_gradient_edge(outputs[i]) for i in self.facts.sources}
        return outputs

    def _repeat(self) -> tuple[Sequence[Any], list[Tensor]]:
        """Return the eager outputs, and the views of the arguments that they come from."""
        # For a second derivative the repetition joins the script's graph, and is freed with that.
        if torch.is_grad_enabled():
            return self._run_eagerly()
        self._repetition = self._repetition or self._run_eagerly()
        return self._repetition

    def _require_unchanged(self, positions: Iterable[int]) -> None:
        for i in self._versions.keys() & positions:
            if _compat.version_of(self._args[i]) != self._versions[i]:
                raise RuntimeError(_CHANGED)

    def _run_eagerly(self) -> tuple[Sequence[Any], list[Tensor]]:
        self._require_unchanged(self._versions)
        args = self._args.copy()
        with ExitStack() as stack:
            stack.enter_context(torch.enable_grad())
            stack.enter_context(random_states(self._states))
            for autocast in self.facts.autocasts:
                stack.enter_context(torch.autocast(*autocast))
            for i in (*self.facts.changed, *self.facts.statistics):
                args[i] = args[i].clone()
            for i in self.facts.trained:  # With views, the arguments' own hooks run only once.
                args[i] = args[i].view_as(args[i])
            return self._eager(*args), [args[i] for i in self.facts.trained]

    def _oddity(self, used: dict[int, Tensor]) -> str:
        if torch.is_grad_enabled():
            return "the script differentiates its gradients"
        if _compat.backward_keeps_graph():
            return "the script keeps the graph for another backward pass"
        covered = {*used, *(source for i in used for source in self.facts.sources[i])}
        return "a backward pass leaves out an output" if covered != {*self.facts.sources} else ""

    def gradients(self, used: dict[int, Tensor]) -> Gradients:
        """Return the arguments' gradients, given those of the outputs that were used."""
        self._require_unchanged(self.facts.saved)  # The compiled pass may have kept a copy.
        outputs, inputs = self._repetition or (self._edges, self._leaves)
        if self._args and (oddity := self._oddity(used)):
            self._give_up(oddity)
            outputs, inputs = self._repeat()
        found = torch.autograd.grad(
            [outputs[i] for i in used],
            inputs,
            list(used.values()),
            retain_graph=_compat.backward_keeps_graph(),
            create_graph=torch.is_grad_enabled(),
            allow_unused=True,
        )
        if not _compat.backward_keeps_graph():
            self._args, self._versions = [], {}
        return found

    def source_gradients(self, position: int, gradient: Tensor) -> Gradients:
        """Return what each source gets from this output, by paths through no other source."""
        self._give_up("the script asks for the gradient of an activation")
        outputs, _ = self._repeat()
        sources = [outputs[i] for i in self.facts.sources[position]]
        return gradients_of_sources(outputs[position], sources, gradient)


class _WholeGraph(torch.autograd.Function):
    """Joins a pass's differentiable outputs to its arguments in the script's graph."""

    @staticmethod
    def forward(ctx: Any, call: _Pass, outputs: list[Any], *_: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.call = call
        return tuple(outputs[i].detach() for i in call.facts.sources)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        pairs = zip(ctx.call.facts.sources, gradients, strict=True)
        used = {position: gradient for position, gradient in pairs if gradient is not None}
        return (
            None,
            None,
            *(ctx.call.gradients(used) if used else [None] * len(ctx.call.facts.trained)),
        )


def run_guarded(
    compiled: Graph,
    eager: Graph,
    facts: GraphFacts,
    args: Sequence[Any],
    give_up: Callable[[str], None],
) -> Sequence[Any]:
    """Return the compiled graph's outputs. `give_up` hears of any unusual backward pass."""
    call = _Pass(eager, facts, args, give_up)
    outputs = call.run(compiled, args)
    if not facts.sources:
        return outputs
    joined = _WholeGraph.apply(call, outputs, *(args[i] for i in facts.trained))
    whole = dict(zip(facts.sources, joined, strict=True))
    if len(whole) > 1:
        whole = with_paths(whole, facts.sources, call.source_gradients)
    return [whole.get(position, output) for position, output in enumerate(outputs)]
