"""Recomputing and offloading activations saves memory and changes no result."""

import collections
import copy
import dataclasses
import itertools
import random

import numpy as np
import pytest
import torch
import torchvision
import transformers
from torch import nn

import autotrainer
from autotrainer import _core
from autotrainer._loop._step import compute_gradients
from autotrainer._model import _activations
from autotrainer._model._layers import choose_modules
from support import assert_same_weights, next_random_numbers, seed_everything


def chain():
    stages = [(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU(True), nn.Dropout()) for _ in range(8)]
    return nn.Sequential(*(layer for stage in stages for layer in stage)), torch.randn(16, 8)


def encoder():
    layer = nn.TransformerEncoderLayer(8, 2, 32, batch_first=True)
    return nn.TransformerEncoder(layer, 6), torch.randn(4, 5, 8)


def resnet():
    return torchvision.models.resnet18(), torch.randn(2, 3, 64, 64)


def gpt2():
    config = transformers.GPT2Config(vocab_size=20, n_positions=8, n_embd=8, n_layer=6, n_head=2)
    return transformers.GPT2LMHeadModel(config), torch.randint(20, (4, 8))


def saved_for_backward(model, inputs):
    """Runs one pass, and returns the bytes of activations that it kept."""
    sizes = []

    def note(tensor):
        sizes.append(0 if isinstance(tensor, nn.Parameter) else tensor.nbytes)
        return tensor.detach()

    torch.manual_seed(0)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        compute_gradients(model, lambda output: output.square().mean(), inputs, None)
    return sum(sizes)


def assert_same_gradients(first, second):
    for one, other in zip(first.parameters(), second.parameters(), strict=True):
        torch.testing.assert_close(one.grad, other.grad)


@pytest.mark.parametrize("make", [chain, encoder, resnet, gpt2])
def test_checkpointing_keeps_less_and_gives_the_same_gradients_and_statistics(make):
    model, inputs = make()
    plain = copy.deepcopy(model)
    assert autotrainer.prepare(model, gradient_checkpointing=True) is model
    duplicate = copy.deepcopy(model)
    assert saved_for_backward(duplicate, inputs) < 0.7 * saved_for_backward(plain, inputs)
    assert_same_gradients(duplicate, plain)
    assert_same_weights(duplicate, plain)
    assert all(parameter.grad is None for parameter in model.parameters())


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.recent, self.sums = 0, collections.deque(maxlen=3), np.zeros(1)

    def forward(self, x):
        self.calls += 1
        self.recent.append(self.calls)
        self.sums += 0.5
        return (x * (self.calls + sum(self.recent) + float(self.sums[0])) / 9).tanh()


class Averaging(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(8))
        self.register_buffer("size", torch.ones(8), persistent=False)

    def forward(self, x):
        self.mean.data.lerp_(x.detach().mean(0), 0.5)
        self.size = (self.size + x.detach().std(0)) / 2
        return ((x - self.mean) / self.size).tanh()


NOISE = np.random.default_rng()


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.generators = {"torch": torch.Generator().manual_seed(1), "own": random.Random(2)}

    def forward(self, x):
        scale = (
            self.generators["own"].random() + random.random() + np.random.rand() + NOISE.random()
        )
        return x * scale * torch.rand(x.shape, generator=self.generators["torch"])


class Ticking(nn.Module):
    def __init__(self):
        super().__init__()
        self.ticks = itertools.count(1)

    def forward(self, x):
        return (x * next(self.ticks)).tanh()


class Shrinking(nn.Linear):
    def forward(self, x):
        self.weight.data.mul_(0.9)
        return super().forward(x)


RECORD = {"losses": []}


def record(x):
    RECORD["losses"].append(x.detach().mean())
    return x * len(RECORD["losses"]) / 9


class Recording(nn.Module):
    def __init__(self):
        super().__init__()
        RECORD["losses"].clear()

    def forward(self, x):
        return record(x)


class CountingInClass(nn.Module):
    calls = 0

    def __init__(self):
        super().__init__()
        CountingInClass.calls = 0

    def forward(self, x):
        type(self).calls += 1
        return x * self.calls / 9


@dataclasses.dataclass(slots=True)
class Tally:
    calls: int = 0


class CountingInSlots(nn.Module):
    def __init__(self):
        super().__init__()
        self.tally = Tally()

    def forward(self, x):
        self.tally.calls += 1
        return x * self.tally.calls / 9


class Residual(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.Sequential(*layers, nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 8))

    def forward(self, x):
        return self.layers(x) + x


LAYERS = {
    "spectral_norm hook": lambda: nn.utils.spectral_norm(nn.Linear(8, 8)),
    "spectral_norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)),
    "rrelu": nn.RReLU,
    "batch norm": lambda: nn.BatchNorm1d(8, momentum=None),
    "in place": lambda: nn.LeakyReLU(0.3, inplace=True),
    "dropout in place": lambda: nn.Dropout(inplace=True),
    "counters": Counting,
    "averages": Averaging,
    "generators": Noisy,
}
UNREPEATABLE = {
    "holds a count": Ticking,
    "changes a parameter": lambda: Shrinking(8, 8),
    "changes a global": Recording,
    "changes a global, a class": CountingInClass,
    "changes a global, a class or an object with slots": CountingInSlots,
}


def stack_of(layer, shape="blocks"):
    torch.manual_seed(0)
    if shape == "blocks":
        return nn.Sequential(nn.Linear(8, 8), *(Residual(layer()) for _ in range(4)))
    stages = ((nn.Linear(8, 8), layer(), nn.Softsign()) for _ in range(5))
    return nn.Sequential(*itertools.chain.from_iterable(stages))


def trained(model, call=None):
    """Takes steps of two forward passes each. Returns what they changed, and the bytes saved."""
    seed_everything()
    NOISE.bit_generator.state = np.random.default_rng(0).bit_generator.state
    optimizer, sizes = torch.optim.SGD(model.parameters(), 0.01), []
    for _ in range(2):
        optimizer.zero_grad()
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: sizes.append(tensor.nbytes) or tensor.detach(), lambda tensor: tensor
        ):
            loss = sum((call or model)(torch.randn(64, 8)).square().mean() for _ in range(2))
        loss.backward()
        optimizer.step()
    state = [*model.parameters(), *(p.grad for p in model.parameters()), *model.buffers()]
    return [*state, model(torch.ones(4, 8).cumsum(0)), next_random_numbers()], sum(sizes)


@pytest.mark.parametrize("shape", ["blocks", "chain"])
@pytest.mark.parametrize("layer", LAYERS)
def test_stateful_and_random_layers_are_recomputed_to_the_same_bits(layer, shape, capsys):
    expected, plain_bytes = trained(stack_of(LAYERS[layer], shape))
    model = autotrainer.prepare(stack_of(LAYERS[layer], shape), gradient_checkpointing=True)
    result, kept_bytes = trained(model)
    torch.testing.assert_close(result, expected, rtol=0, atol=0)
    assert kept_bytes < 0.6 * plain_bytes
    assert not capsys.readouterr().err


@pytest.mark.parametrize("reason", UNREPEATABLE)
def test_a_block_that_cannot_be_repeated_keeps_its_activations(reason, capsys):
    expected, _ = trained(stack_of(UNREPEATABLE[reason]))
    model = autotrainer.prepare(stack_of(UNREPEATABLE[reason]), gradient_checkpointing=True)
    torch.testing.assert_close(trained(model)[0], expected, rtol=0, atol=0)
    assert capsys.readouterr().err.count(f"keeps the activations of Residual: it {reason}") == 1


class Breaking(nn.BatchNorm1d):
    """Branches on a value, which Dynamo cannot trace."""

    def forward(self, x):
        return super().forward(x) if x.sum() > -1e9 else x


@pytest.mark.parametrize(
    ("layer", "recomputes"),
    [
        (lambda: nn.BatchNorm1d(8), True),
        (lambda: Breaking(8), True),
        (LAYERS["spectral_norm"], False),
        (LAYERS["in place"], False),
        (Averaging, False),
    ],
    ids=["batch norm", "graph break", "spectral_norm", "in place", "averages"],
)
def test_a_compiled_model_equals_the_plain_one(layer, recomputes, capsys):
    torch.compiler.reset()
    expected, plain_bytes = trained(stack_of(layer))
    model = autotrainer.prepare(stack_of(layer), gradient_checkpointing=True)
    result, kept_bytes = trained(model, torch.compile(model, backend="aot_eager"))
    torch.testing.assert_close(result, expected)
    assert ("keeps the activations" in capsys.readouterr().err) != recomputes
    assert kept_bytes < 0.5 * plain_bytes or not recomputes


def test_a_rerun_that_goes_another_way_is_an_error():
    scale = [1.0]

    class Scaled(nn.Module):
        def forward(self, x):
            return (x * scale[0]).tanh()

    model = autotrainer.prepare(stack_of(Scaled), gradient_checkpointing=True)
    loss = model(torch.randn(4, 8)).sum()
    scale[0] = 2.0
    with pytest.raises(RuntimeError, match="ran Residual again, and got another result"):
        loss.backward()


def penalty(model, x):
    (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
    slope.square().sum().backward()


def twice(model, x):
    loss = model(x).square().sum()
    loss.backward(retain_graph=True)
    loss.backward()


def validating_in_between(model, x):
    with torch.autocast("cpu"):
        loss = model(x).float().square().sum()
    model.eval()
    loss.backward()


def with_other_weights(model, x):
    weights = {name: 2 * parameter for name, parameter in model.named_parameters()}
    torch.func.functional_call(model, weights, x).square().sum().backward()


def through_torch_func(model, x):
    torch.func.grad(lambda x: model.eval()(x).sum())(x).sum().backward()


def adding_in_place(model, x):
    x = model[0](x)
    for block in model[1:]:
        x += block(x)
    x.square().sum().backward()


@pytest.mark.parametrize(
    "use",
    [
        penalty,
        twice,
        validating_in_between,
        with_other_weights,
        through_torch_func,
        adding_in_place,
    ],
)
def test_other_ways_to_take_gradients(use):
    plain = stack_of(nn.Dropout)
    model = autotrainer.prepare(stack_of(nn.Dropout), gradient_checkpointing=True)
    for each in (plain, model):
        torch.manual_seed(1)
        use(each, torch.randn(4, 8))
    assert_same_gradients(model, plain)


def test_a_fault_that_stock_refuses_is_refused():
    def faulty():
        return nn.Sequential(nn.Sigmoid(), nn.LeakyReLU(inplace=True))

    for model in (
        stack_of(faulty),
        autotrainer.prepare(stack_of(faulty), gradient_checkpointing=True),
    ):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            model(torch.randn(4, 8)).sum().backward()


def test_blocks_whose_input_is_a_list_that_grows():
    torch.manual_seed(0)
    plain = torchvision.models.DenseNet(4, (3, 3), 8, drop_rate=0.2)
    model, inputs = copy.deepcopy(plain), torch.randn(2, 3, 32, 32)
    autotrainer.prepare(model, gradient_checkpointing=True)
    assert saved_for_backward(model, inputs) < 0.9 * saved_for_backward(plain, inputs)
    assert_same_gradients(model, plain)
    assert_same_weights(model, plain)


def test_a_huggingface_layer_with_state():
    def made():
        torch.manual_seed(0)
        model, inputs = gpt2()
        for block in model.transformer.h:
            nn.utils.parametrizations.spectral_norm(block.mlp.c_fc)
            block.mlp.act = nn.RReLU()
        return model, inputs

    (plain, inputs), (model, _) = made(), made()
    autotrainer.prepare(model, gradient_checkpointing=True)
    assert saved_for_backward(model, inputs) < 0.7 * saved_for_backward(plain, inputs)
    assert_same_gradients(model, plain)
    assert_same_weights(model, plain)


def test_a_model_with_nothing_to_recompute_is_named(capsys):
    autotrainer.prepare(nn.Linear(2, 2), gradient_checkpointing=True)
    assert "gradient_checkpointing is ignored: the model has no" in capsys.readouterr().err


def test_offloading_keeps_copies_in_place_of_the_activations():
    model, inputs = chain()
    plain = copy.deepcopy(model)
    _activations.offload_activations(model)
    torch.manual_seed(0)
    given = inputs.clone()
    loss = model(given).square().mean()
    given.zero_()  # The first layer's gradient needs it.
    loss.backward()
    saved_for_backward(plain, inputs)
    assert_same_gradients(model, plain)


@pytest.mark.parametrize(
    ("make", "names"),
    [
        (encoder, [f"layers.{i}" for i in range(6)]),
        (gpt2, [f"transformer.h.{i}" for i in range(6)]),
        (resnet, [f"layer{i}.{j}" for i in (2, 3, 4) for j in (0, 1) if (i, j) != (2, 0)]),
    ],
)
def test_the_units_of_real_models_are_their_blocks(make, names):
    model, _ = make()
    units = choose_modules(model, _core.sharding_units)
    assert [name for name, module in model.named_modules() if module in units] == names


def test_a_network_may_be_frozen_for_one_forward_pass():
    def gradient(**options):
        torch.manual_seed(0)
        model, inputs = chain()
        model = autotrainer.prepare(model, **options).requires_grad_(False)
        loss = model(inputs.requires_grad_()).square().mean()
        model.requires_grad_(True)
        loss.backward()
        assert all(each.requires_grad and each.grad is None for each in model.parameters())
        return inputs.grad

    torch.testing.assert_close(gradient(gradient_checkpointing=True), gradient())


def test_lazy_layers_are_refused_with_the_remedy():
    with pytest.raises(ValueError, match=r"shapes must be known.*Run one batch"):
        autotrainer.prepare(nn.Sequential(nn.LazyLinear(2)), gradient_checkpointing=True)
