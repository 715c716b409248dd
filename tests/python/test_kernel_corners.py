"""Calls on which a script may count on more than a result that is right up to rounding."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from autotrainer import _core
from autotrainer._base._native import native

LAYOUTS = torch.contiguous_format, torch.channels_last


def with_kernel(key, function, *arguments):
    """Returns a call's result, and whether the kernel served it."""
    uses = _core.uses_of(key)
    return native.Kernels([key], True).run(function, arguments, {}), _core.uses_of(key) > uses


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("pool", [nn.AvgPool2d(10), nn.AvgPool2d(28), nn.AdaptiveAvgPool2d(3)])
def test_the_average_of_ones_is_one(pool, layout):
    ones = torch.ones(2, 3, 84, 84).to(memory_format=layout)
    averages, was_served = with_kernel("fast_pooling", pool, ones)
    assert (averages.unique().tolist(), was_served) == ([1], True)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("value", [3.3, -9999.9])
@pytest.mark.parametrize("norm", [nn.LayerNorm(70, 1e-12), nn.GroupNorm(2, 6), nn.BatchNorm2d(6)])
def test_a_constant_is_normalized_to_zero(norm, value, layout):
    constant = torch.full((2, 6, 41, 70), value).to(memory_format=layout)
    normal, was_served = with_kernel("fast_norm", norm, constant)
    assert (normal.unique().tolist(), was_served) == ([0], True)


def test_a_filter_made_by_hand_counts_a_mask_exactly():
    mask = (torch.rand(8, 1, 32, 32) < 0.1).float().repeat(1, 16, 1, 1)
    call = functional.conv2d, mask, torch.ones(16, 16, 3, 3)
    counts, was_served = with_kernel("fast_conv", *call)
    assert (counts.equal(call[0](*call[1:])), was_served) == (True, True)


def test_a_transposed_depthwise_filter_gives_torchs_layout():
    def convolve():
        return functional.conv1d(torch.ones(2, 8, 30), torch.ones(8, 4, 1).mT, groups=8)

    assert with_kernel("fast_conv", convolve)[0].stride() == convolve().stride()


LONG_SIGNALS = {
    "pooling": ("fast_pooling", nn.AvgPool1d(101, 1), 1),
    "adaptive pooling": ("fast_pooling", nn.AdaptiveAvgPool1d(7), 1),
    "convolution": ("fast_conv", nn.Conv1d(8, 2, 41), 8),
    "depthwise convolution": ("fast_conv", nn.Conv1d(2, 2, 101, groups=2), 2),
}


@pytest.mark.parametrize(("key", "layer", "channels"), LONG_SIGNALS.values(), ids=LONG_SIGNALS)
def test_a_signal_whose_windows_would_fill_the_memory_is_torchs(key, layer, channels):
    signals = (torch.ones(1, channels, length) for length in (300, 48_000))
    assert [with_kernel(key, layer, signal)[1] for signal in signals] == [True, False]


def test_rms_norm_takes_features_from_inference_mode():
    with torch.inference_mode():
        features = torch.randn(4, 8)
    norm = nn.RMSNorm(8)
    with_kernel("fast_norm", norm, features)[0].sum().backward()
    torch.testing.assert_close(norm.weight.grad, functional.rms_norm(features, (8,)).sum(0))


def test_one_step_of_a_gru_lets_its_hidden_weights_change():
    gru = nn.GRU(4, 4)
    (output, _), _ = with_kernel("fused_rnn", gru, torch.ones(1, 2, 4))
    gru.weight_hh_l0.detach().add_(1)
    output.sum().backward()
    assert gru.weight_ih_l0.grad.any()


def test_any_class_can_be_ignored():
    logits, targets = torch.zeros(2, 3, requires_grad=True), torch.tensor([1, 2**63 - 1])
    criterion = nn.CrossEntropyLoss(ignore_index=2**63 - 1)
    with_kernel("fused_loss", criterion, logits, targets)[0].backward()
    assert logits.grad.any(1).tolist() == [True, False]
