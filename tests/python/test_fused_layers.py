"""Hand-written activations and norms are recognized by what they compute, and by nothing less."""

import copy
import math
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import autotrainer
from all_layers import HandWrittenGelu, HandWrittenNorm
from autotrainer import _core
from autotrainer._speed._techniques import _fused_layers

WIDTH = 12
SLOPE = 1.0
CALLS = []


def formula(forward, **attributes):
    """Returns a layer with this `forward`, whose class is not one of torch's."""
    layer = type("Layer", (nn.Module,), {"forward": forward, "__module__": __name__})()
    for name, value in attributes.items():
        setattr(layer, name, value)
    return layer


def weight():
    return nn.Parameter(torch.randn(WIDTH))


def centred_norm(self, x):
    centred = x - x.mean(-1, keepdim=True)
    return self.gain * (centred / torch.sqrt(centred.pow(2).mean(-1, True) + 1e-12)) + self.shift


def counted(self, x):
    self.calls = x
    return x * torch.sigmoid(x)


def logged(_self, x):
    CALLS.append(1)
    return x * torch.sigmoid(x)


def in_place(_self, x):
    x *= torch.sigmoid(x.float() * 1)
    return x


def norm_by_sum(self, x):
    return self.w * (x * (x.pow(2).sum(-1, True) / self.width + 1e-6).rsqrt())


def norm_by_type(self, x):
    epsilon = 1e-6 if x.dtype is torch.float32 else 1e-2
    return self.w * x * (x.pow(2).mean(-1, True) + epsilon).rsqrt()


def summed_pair(_self, pair):
    first, second = pair
    return first + second


def swish_of(layer, x):
    return x * torch.sigmoid(layer.mean * x)


def huggingface(module, name, *arguments):
    return lambda: getattr(pytest.importorskip(f"transformers.{module}"), name)(*arguments)


KNOWN = {
    "GELU by tanh": HandWrittenGelu,
    "GELU by erf": lambda: formula(lambda _, x: x * 0.5 * (1 + torch.erf(x / math.sqrt(2)))),
    "swish": lambda: formula(lambda _, x: x * torch.sigmoid(SLOPE * x)),
    "Mish": lambda: formula(lambda _, x: x * torch.tanh(functional.softplus(x))),
    "RMS norm": lambda: HandWrittenNorm(WIDTH),
    "layer norm": lambda: formula(centred_norm, gain=weight(), shift=weight()),
    "a sum by the width": lambda: formula(norm_by_sum, w=weight(), width=WIDTH),
    "GPT-2's": huggingface("activations", "NewGELUActivation"),
    "a bound method": huggingface("activations", "GELUActivation", True),
    "Llama's": huggingface("models.llama.modeling_llama", "LlamaRMSNorm", WIDTH),
    "T5's": huggingface("models.t5.modeling_t5", "T5LayerNorm", WIDTH),
    "Gemma's": huggingface("models.gemma.modeling_gemma", "GemmaRMSNorm", WIDTH),
}
UNKNOWN = {
    "another slope": lambda: formula(lambda _, x: x * torch.sigmoid(1.001 * x)),
    "clipped": lambda: formula(lambda _, x: (x * torch.sigmoid(x)).clamp(max=1e4)),
    "branching": lambda: formula(lambda _, x: x if x.mean() > 1e4 else x * torch.sigmoid(x)),
    "by its size": lambda: formula(lambda _, x: x if len(x) == 5 else x * torch.sigmoid(x)),
    "detached": lambda: formula(lambda _, x: x * torch.sigmoid(x).detach()),
    "detached by an option": lambda: formula(
        lambda self, x: x * (x.sigmoid().detach() if self.detach else x.sigmoid()), detach=True
    ),
    "clipped by an option": lambda: formula(
        lambda self, x: (x * x.sigmoid()).clamp(max=self.clamp), clamp=1e3
    ),
    "handing itself on": lambda: formula(lambda self, x: swish_of(self, x), mean=1.0),
    "a sum by another width": lambda: formula(norm_by_sum, w=weight(), width=24),
    "storing": lambda: formula(counted),
    "logging": lambda: formula(logged),
    "epsilon outside": lambda: formula(
        lambda self, x: self.w * x / (x.pow(2).mean(-1, True).sqrt() + 1e-6), w=weight()
    ),
    "another axis": lambda: formula(
        lambda self, x: self.w * x * (x.pow(2).mean(0, True) + 1e-6).rsqrt(), w=weight()
    ),
}


def pair_around(layer, monkeypatch):
    """Returns a prepared model and a stock one."""
    monkeypatch.setenv("AUTOTRAINER_ONLY", "fused_layers")
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), layer, nn.Linear(WIDTH, 3))
    stock = copy.deepcopy(model)
    autotrainer.prepare(model)
    model(torch.ones(2, 2, WIDTH))  # A first call shows the type of the layer's result.
    return model, stock


def fused_calls(model, stock, run=lambda model, x: model(x), sizes=(5, 7)):
    """Checks that both models give the same, and returns the number of fused calls."""

    def results(each):
        output = run(each, x)
        trained = [parameter for parameter in each.parameters() if parameter.requires_grad]
        return output, torch.autograd.grad(output.float().square().sum(), trained)

    x, uses = torch.randn(*sizes, WIDTH), _core.uses_of("fused_layers")
    torch.testing.assert_close(results(model), results(stock), rtol=1e-4, atol=1e-4)
    return _core.uses_of("fused_layers") - uses


@pytest.mark.parametrize("make", KNOWN.values(), ids=KNOWN)
def test_a_known_formula_is_fused_and_leaves_the_model_as_it_is(make, monkeypatch):
    model, stock = pair_around(make(), monkeypatch)
    assert [fused_calls(model, stock, sizes=each) for each in ((5,), (5, 7), (2, 3, 4))] == [1] * 3
    assert (repr(model), list(model.state_dict())) == (repr(stock), list(stock.state_dict()))
    assert vars(model[1]).keys() == vars(stock[1]).keys()


@pytest.mark.parametrize("make", UNKNOWN.values(), ids=UNKNOWN)
def test_a_look_alike_is_left_alone(make, monkeypatch):
    CALLS.clear()
    model, stock = pair_around(make(), monkeypatch)
    assert fused_calls(model, stock) == 0
    assert len(CALLS) in (0, 3)


def test_a_layer_that_changes_its_input_is_left_alone(monkeypatch):
    model, _ = pair_around(formula(in_place), monkeypatch)
    assert "fused_layers" not in _core.prepared_settings()
    assert model(torch.ones(2, WIDTH)).shape == (2, 3)


class Lazy(nn.modules.lazy.LazyModuleMixin, nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.UninitializedParameter()

    def forward(self, x):
        return x * self.w


class Counting(nn.Module):
    @property
    def slope(self):
        CALLS.append(1)
        return 1.0

    def forward(self, x):
        return x * torch.sigmoid(self.slope * x)


UNTOUCHED = {
    "a pair": lambda: formula(summed_pair),
    "a division by zero": lambda: formula(lambda self, x: x * (1 / self.steps), steps=0),
    "dropout": lambda: formula(lambda self, x: functional.dropout(x, self.dropout), dropout=0.5),
    "a lazy weight": Lazy,
    "a property": Counting,
}


@pytest.mark.parametrize("make", UNTOUCHED.values(), ids=UNTOUCHED)
def test_looking_at_another_layer_has_no_effect(make):
    CALLS.clear()
    model, state = nn.Sequential(make()), torch.get_rng_state()
    assert not _fused_layers._hand_written_in(model)
    assert (torch.get_rng_state().equal(state), CALLS) == (True, [])


def test_a_branch_for_another_type_is_followed(monkeypatch):
    model, stock = pair_around(formula(norm_by_type, w=weight()), monkeypatch)
    assert fused_calls(model, stock) == 1
    in_bf16 = torch.autocast("cpu")(lambda model, x: model(x))
    assert fused_calls(model, stock, in_bf16) + fused_calls(model, stock, in_bf16) == 0


@pytest.mark.parametrize("make", KNOWN.values(), ids=KNOWN)
def test_a_known_formula_is_recognized_in_bf16(make):
    assert _fused_layers._FusedLayer(make()).match(3, torch.bfloat16)


def test_a_changed_default_is_followed(monkeypatch):
    layer = formula(lambda _, x, slope=1.0: x * torch.sigmoid(slope * x))
    model, stock = pair_around(layer, monkeypatch)
    assert fused_calls(model, stock) == 1
    type(layer).forward.__defaults__ = (2.0,)
    assert fused_calls(model, stock) + fused_calls(model, stock) == 0


def test_a_changed_attribute_is_followed(monkeypatch):
    model, stock = pair_around(HandWrittenNorm(WIDTH), monkeypatch)
    model[1].epsilon = stock[1].epsilon = 0.05
    assert fused_calls(model, stock) + fused_calls(model, stock) == 1
    model[1].weight = weight()
    stock[1].weight = copy.deepcopy(model[1].weight)
    assert fused_calls(model, stock) == 1


CHANGES = {
    "a global": lambda layer, patch: patch.setitem(globals(), "SLOPE", 2.0),
    "the class": lambda layer, patch: patch.setattr(type(layer), "forward", lambda _, x: x),
    "the code": lambda layer, patch: patch.setattr(
        type(layer).forward, "__code__", (lambda _, x: 2 * x).__code__
    ),
    "the instance": lambda layer, patch: setattr(layer, "forward", torch.relu),
    "a hook": lambda layer, patch: layer.register_forward_hook(lambda _, __, y: 2 * y),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_later_change_gives_way_and_is_named(change, monkeypatch, capsys):
    model, stock = pair_around(KNOWN["swish"](), monkeypatch)
    assert fused_calls(model, stock) == 1
    for each in (model, stock):
        change(each[1], monkeypatch)
    assert fused_calls(model, stock) == 0
    assert capsys.readouterr().err.count("fused_layers gives way") == 1


class Residual(nn.Module):
    def __init__(self, layer, is_checkpointed=False):
        super().__init__()
        self.layer, self.is_checkpointed = layer, is_checkpointed

    def forward(self, x):
        if self.is_checkpointed:
            return checkpoint(self.layer, x, use_reentrant=False)
        x += self.layer(x)
        return x


def test_the_input_may_change_afterwards_if_stock_allows_that(monkeypatch):
    assert fused_calls(*pair_around(Residual(KNOWN["layer norm"]()), monkeypatch)) == 1


def test_an_input_without_a_gradient_may_change_afterwards(monkeypatch):
    model, stock = pair_around(Residual(formula(norm_by_sum, w=weight(), width=WIDTH)), monkeypatch)
    for each in (model, stock):
        each[0].requires_grad_(False)
    assert fused_calls(model, stock) == 1


def test_a_checkpoint_recomputes_what_its_first_pass_ran(monkeypatch):
    assert fused_calls(*pair_around(Residual(HandWrittenGelu(), True), monkeypatch)) == 0


def test_the_result_has_stocks_type_under_autocast(monkeypatch):
    model, stock = pair_around(KNOWN["RMS norm"](), monkeypatch)
    types, uses = [], _core.uses_of("fused_layers")
    for each in (model, model, stock):
        each[2].forward = lambda x: x
        with torch.autocast("cpu"):
            types.append(each(torch.randn(4, WIDTH)).dtype)
    assert (len(set(types)), _core.uses_of("fused_layers")) == (1, uses + 1)


def test_a_copy_is_stock(monkeypatch):
    model, stock = pair_around(HandWrittenGelu(), monkeypatch)
    assert fused_calls(pickle.loads(pickle.dumps(model)), stock) == 0
