"""Loops of many shapes train under `enable()` as they do in stock PyTorch."""

import gc
import json

import pytest
import torch

import autotrainer
from loops import LOOPS

pytestmark = pytest.mark.usefixtures("alone")

STEPS = 60

OPTIMIZER_STEPS_A_ROUND = {"gan": 2, "wasserstein_gan": 6}


@pytest.mark.parametrize("name", LOOPS)
def test_a_tuned_loop_equals_stock(name):
    stock = LOOPS[name](STEPS)
    gc.collect()  # An optimizer that has yet to step keeps backward passes from counting as steps.
    # A run that is expected to be long affords every trial at once.
    with autotrainer.enable(amp=False, compile=False, cache=False, expected_steps=10**7):
        tuned = LOOPS[name](STEPS)
    report = json.loads(autotrainer.last_report().to_json())

    torch.testing.assert_close(tuned.losses, stock.losses, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(tuned.weights, stock.weights, rtol=1e-3, atol=1e-4)
    assert tuned.random_numbers == stock.random_numbers
    assert report["run"]["steps"] == STEPS * OPTIMIZER_STEPS_A_ROUND.get(name, 1)
    assert {row["status"] for row in report["trials"]}.isdisjoint({"failed", "mismatch"})
    assert report["run"]["step_seconds"]["forward"] > 0
