"""Finds the fused operator of torch's that computes the same as a hand-written layer."""

import copy
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from types import MethodType
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.parameter import is_lazy

from autotrainer._model._hand_written._formulas import Formula

# A form takes the input, and then the layer's parameters.
Form = Callable[..., Tensor]

_ACTIVATIONS: tuple[Form, ...] = (
    F.gelu,
    functools.partial(F.gelu, approximate="tanh"),
    F.silu,
    F.mish,
)
_WIDTH = 24  # A layer without parameters is probed with rows of this length.
_ROUNDING = {torch.float32: 3e-6, torch.bfloat16: 4e-2}  # These are shares of a row's largest.
_LARGEST_EPSILON = 0.1


def _rms_norm(epsilon: float, offset: float, x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, weight.shape, weight + offset if offset else weight, epsilon)


def _layer_norm(epsilon: float, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, bias, epsilon)


def _forms_for(parameters: int, formula: Formula) -> Iterator[Form]:
    if parameters == 0:
        yield from _ACTIVATIONS
        return
    for epsilon in sorted(each for each in formula.constants if 0 < each < _LARGEST_EPSILON):
        if parameters == 1:
            yield from (functools.partial(_rms_norm, epsilon, offset) for offset in (0, 1))
        if parameters <= 2:
            yield functools.partial(_layer_norm, epsilon)


class InputKind(NamedTuple):
    dimensions: int
    width: int
    dtype: torch.dtype


@dataclass(frozen=True)
class Match:
    form: Form
    saves_input: bool  # If the layer does not, the script may go on to change that in place.


_matches: dict[Hashable, Match | None] = {}  # A model has many layers with the same formula.
_MOST_MATCHES = 256


def _twin_of(layer: nn.Module, parameters: dict[str, Tensor]) -> nn.Module:
    twin = copy.copy(layer)
    methods = {name: each for name, each in vars(twin).items() if type(each) is MethodType}
    vars(twin).update({name: MethodType(each.__func__, twin) for name, each in methods.items()})
    vars(twin).update(parameters)
    return twin


def _draw(*sizes: int, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(sizes, generator=generator, dtype=torch.float32, device="cpu")


def _probe(layer: nn.Module, forms: Iterable[Form], kind: InputKind) -> Match | None:
    # The rows range from those in which a norm's epsilon shows to those that saturate a function.
    scales = torch.logspace(-7, 2, 19, dtype=torch.float32, device="cpu")[:, None]
    rows = (_draw(*[2] * (kind.dimensions - 2), 19, kind.width, seed=0) + 0.5) * scales
    x = rows.to(kind.dtype).requires_grad_().clone()
    names = enumerate(dict(layer.named_parameters()), 1)
    parameters = {name: _draw(kind.width, seed=seed).requires_grad_() for seed, name in names}
    saved: list[int] = []
    before = x.detach().to(torch.float32, copy=True)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t.data_ptr()), lambda t: t
    ):
        expected = _twin_of(layer, parameters).forward(x)
    if type(expected) is not Tensor or expected.shape != x.shape or not before.equal(x.float()):
        return None
    allowed = _ROUNDING[kind.dtype] * expected.detach().abs().amax(-1, keepdim=True)
    for form in forms:
        if ((form(before, *parameters.values()) - expected).abs() <= allowed).all():
            return Match(form, saves_input=x.data_ptr() in saved)
    return None


def _probe_each_type(layer: nn.Module, formula: Formula, kind: InputKind) -> Match | None:
    """Only fp32 tells similar forms apart, but the layer's code may take another branch in bf16."""
    forms = _forms_for(len(list(layer.parameters())), formula)
    match = _probe(layer, forms, kind._replace(dtype=torch.float32))
    return _probe(layer, [match.form], kind) if match and kind.dtype != torch.float32 else match


def match_for(
    layer: nn.Module, formula: Formula, dimensions: int, dtype: torch.dtype
) -> Match | None:
    """Return the form that equals the layer for such inputs, if there is one."""
    parameters = dict(layer.named_parameters())
    if not 2 <= dimensions <= 6 or any(is_lazy(p) or p.dim() != 1 for p in parameters.values()):
        return None
    kind = InputKind(dimensions, max(map(len, parameters.values()), default=_WIDTH), dtype)
    key = formula.key(), *parameters, kind
    if key not in _matches:
        if len(_matches) == _MOST_MATCHES:
            _matches.clear()
        _matches[key] = _probe_if_possible(layer, formula, kind)
    return _matches[key]


def _probe_if_possible(layer: nn.Module, formula: Formula, kind: InputKind) -> Match | None:
    try:
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
            return _probe_each_type(layer, formula, kind)
    except Exception:
        return None  # The formula needs other inputs than these.
