"""Restores the paths from one output of a model to another, where the script gets stand-ins.

A script may hook the gradient of the features that a model returns, or differentiate its scores by
them. A compiled or widened output is not the tensor that the other outputs were computed from, so
it would miss the gradient that comes from them.
"""

import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from autotrainer._base import _compat

Edge = tuple[Any, int]  # An autograd node, and the number of one of its forward results.
Gradients = Sequence[Tensor | None]
Sources = dict[int, list[int]]  # Each output is computed from these others.
# Given an output's key and gradient, this returns what each of its sources gets from it.
FindGradients = Callable[[int, Tensor], Gradients]


def _edge_of(tensor: Tensor) -> Edge:
    edge = torch.autograd.graph.get_gradient_edge(tensor)
    return edge.node, edge.output_nr


def _next_outputs(start: Any, keys: dict[Edge, int], oldest: int) -> set[int]:
    """Return the outputs that a node leads to, by paths through no other output."""
    found, seen, nodes = set(), set(), [start]
    while nodes:
        for edge in nodes.pop().next_functions:
            if edge in keys:
                found.add(keys[edge])
            elif edge[0] and edge[0] not in seen and _compat.number_of_node(edge[0]) >= oldest:
                seen.add(edge[0])
                nodes.append(edge[0])
    return found


def sources_of(outputs: dict[int, Tensor]) -> Sources:
    """Return the outputs that each is computed from, with each output after its own sources."""
    edges = {key: _edge_of(output) for key, output in outputs.items()}
    keys = {edge: key for key, edge in edges.items()}
    oldest = min((_compat.number_of_node(node) for node, _ in keys), default=0)
    sources: Sources = {}
    for key in sorted(edges, key=lambda key: _compat.number_of_node(edges[key][0])):
        nearest = _next_outputs(edges[key][0], keys, oldest) & sources.keys()
        sources[key] = sorted(nearest.union(*(sources[each] for each in nearest)))
    return sources


def _without(number: int, gradients: Gradients) -> tuple[Tensor | None, ...]:
    return tuple(None if i == number else each for i, each in enumerate(gradients))


def gradients_of_sources(output: Tensor, sources: list[Tensor], gradient: Tensor) -> Gradients:
    """Return what each source gets from an output, by paths through no other source."""
    with ExitStack() as stack:
        for node, number in map(_edge_of, sources):
            stack.enter_context(node.register_prehook(functools.partial(_without, number)))
        keeps = {"retain_graph": True, "create_graph": torch.is_grad_enabled()}
        return torch.autograd.grad(output, sources, gradient, allow_unused=True, **keeps)


class _FromSources(torch.autograd.Function):
    """Joins an output to the outputs that it is computed from.

    The model's own backward pass covers those paths already. So where the script watches a source,
    the gradient that is sent through it is also sent around it with the opposite sign.
    """

    @staticmethod
    def forward(ctx: Any, find: FindGradients, key: int, output: Tensor, *paths: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.count = len(paths) // 2
        ctx.find, ctx.key, ctx.sources = find, key, paths[: ctx.count]
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        through: Gradients = [None] * ctx.count
        if gradient is not None and any(map(_compat.is_gradient_watched, ctx.sources)):
            through = ctx.find(ctx.key, gradient)
        if not _compat.backward_keeps_graph():
            ctx.find, ctx.sources = None, ()
        return None, None, gradient, *through, *(None if g is None else -g for g in through)


def with_paths(
    stand_ins: dict[int, Tensor], sources: Sources, find: FindGradients
) -> dict[int, Tensor]:
    """Return the outputs to hand to the script, each joined to those that it is computed from."""
    joined: dict[int, Tensor] = {}
    # A source needs a node too, so that its hooks miss what goes around it.
    for key, own in sources.items():
        paths = [*(joined[each] for each in own), *(stand_ins[each] for each in own)]
        joined[key] = _FromSources.apply(find, key, stand_ins[key], *paths)
    return joined
