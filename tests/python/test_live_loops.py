"""Loops of many shapes train under `enable()` as they do in stock PyTorch."""

import json

import pytest
import torch

import autotrainer
from loops import LOOPS

STEPS = 60

# A loop with several optimizers may count as anything from its rounds to all of their steps.
OPTIMIZER_STEPS_A_ROUND = {"gan": 2, "wasserstein_gan": 6, "truncated_lstm": 0}


@pytest.mark.parametrize("name", LOOPS)
def test_a_tuned_loop_equals_stock(name):
    stock = LOOPS[name](STEPS)
    with autotrainer.enable(amp=False, cache=False):
        tuned = LOOPS[name](STEPS)
        seen = json.loads(autotrainer.last_report().to_json())["run"]["steps"]

    torch.testing.assert_close(tuned.losses, stock.losses, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(tuned.weights, stock.weights, rtol=1e-3, atol=1e-4)
    assert tuned.random_numbers == stock.random_numbers
    most = STEPS * OPTIMIZER_STEPS_A_ROUND.get(name, 1)
    assert min(STEPS, most) <= seen <= most
