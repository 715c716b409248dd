"""Finds the fused operator of torch's that computes the same as a hand-written layer."""

import copy
import functools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from types import MethodType

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from autotrainer._model._hand_written._formulas import Formula

# A form takes the input, and then the layer's parameters.
Form = Callable[..., Tensor]

_ACTIVATIONS: tuple[Form, ...] = (
    F.gelu,
    functools.partial(F.gelu, approximate="tanh"),
    F.silu,
    F.mish,
)
_WIDTH = 24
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


def _probe(layer: nn.Module, formula: Formula, dimensions: int) -> Match | None:
    draw = functools.partial(
        torch.randn, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu"
    )
    # The rows range from those in which a norm's epsilon shows to those that saturate a function.
    scales = torch.logspace(-7, 2, 19, dtype=torch.float32, device="cpu")
    rows = (draw(2 ** (dimensions - 2), 19, _WIDTH) + 0.5) * scales[:, None]
    x = rows.view(*[2] * (dimensions - 2), 19, _WIDTH).requires_grad_().clone()
    parameters = {name: draw(_WIDTH).requires_grad_() for name, _ in layer.named_parameters()}
    saved: list[int] = []
    before = x.detach().clone()
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t.data_ptr()), lambda t: t
    ):
        expected = _twin_of(layer, parameters).forward(x)
    if type(expected) is not Tensor or expected.shape != x.shape or not x.equal(before):
        return None
    allowed = 3e-6 * expected.detach().abs().amax(-1, keepdim=True)
    for form in _forms_for(len(parameters), formula):
        if ((form(before, *parameters.values()) - expected).abs() <= allowed).all():
            return Match(form, saves_input=x.data_ptr() in saved)
    return None


def match_for(layer: nn.Module, formula: Formula, dimensions: int) -> Match | None:
    """Return the form that equals the layer for inputs of so many dimensions, if there is one."""
    if not 2 <= dimensions <= 6 or any(each.dim() != 1 for each in layer.parameters()):
        return None
    key = formula.key(), *dict(layer.named_parameters()), dimensions
    if key not in _matches:
        if len(_matches) == _MOST_MATCHES:
            _matches.clear()
        _matches[key] = _probe_if_possible(layer, formula, dimensions)
    return _matches[key]


def _probe_if_possible(layer: nn.Module, formula: Formula, dimensions: int) -> Match | None:
    try:
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
            return _probe(layer, formula, dimensions)
    except (RuntimeError, TypeError, IndexError, AttributeError):
        return None  # The formula needs other inputs than these.
