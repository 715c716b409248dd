"""Recomputing and offloading activations saves memory and changes no result."""

import copy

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
from support import assert_same_weights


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
