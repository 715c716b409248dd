"""Each kernel agrees with float64 on seeded random calls, and with torch's layouts and errors."""

import math
import os
import random

import pytest
import torch
from torch.utils._pytree import tree_leaves

from autotrainer import _core
from autotrainer._base._native import native
from kernel_cases import CASES

ROUNDS = int(os.environ.get("KERNEL_ROUNDS", "25"))
DRAWS_MASKS = "dropout", "attention"


def results_of(function, operands, seed, dtype, order):
    """Returns a call's outputs and gradients, and then the generator's state."""
    leaves = [
        each.detach().to(dtype).requires_grad_() if is_float(each) else each for each in operands
    ]
    torch.manual_seed(seed)
    results = tree_leaves(function(*leaves))
    state, ends = torch.get_rng_state(), results
    sources = [each for each in leaves if is_float(each)]
    for remaining in reversed(range(order)):
        ends = [end for end in ends if end.requires_grad]
        slopes = [torch.randn(end.shape).to(dtype) for end in ends]
        found = torch.autograd.grad(ends, sources, slopes, None, remaining > 0, allow_unused=True)
        ends = [each for each in found if each is not None]
        results += ends if not remaining else []
    return [*results, state]


def is_float(operand):
    return operand is not None and operand.is_floating_point()


def outcome(keys, *call, dtype=torch.float32, order=1):
    try:
        return native.Kernels(keys, True).run(results_of, (*call, dtype, order), {})
    except (RuntimeError, ValueError) as error:
        return str(error)


def calls_of(name, rounds):
    for seed in range(rounds):
        torch.manual_seed(seed)
        torch.set_num_threads(1 + seed % 3)
        yield *CASES[name][1](random.Random(seed)), seed


def long_strides(tensor):
    return [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]


def assert_as_good(ours, stock, exact, seed, outputs_only=False):
    """Ours may be as far from the exact result as rounding or as torch's own kernel would be."""
    if isinstance(stock, str) or isinstance(ours, str):
        assert ours == stock, seed
        return
    exact = stock if isinstance(exact, str) else exact  # torch's fp64 path refuses a few sizes.
    for index, (mine, theirs, true) in enumerate(zip(ours, stock, exact, strict=True)):
        where = f"seed {seed}, result {index}"
        assert (mine.shape, mine.dtype) == (theirs.shape, theirs.dtype), where
        if index == 0 or not outputs_only:
            assert long_strides(mine) == long_strides(theirs) or not mine.numel(), where
        if not mine.is_floating_point() or not mine.numel():
            assert torch.equal(mine, theirs), where
            continue
        finite = theirs.isfinite()
        assert torch.equal(mine.isfinite(), finite), where
        errors = [
            (each - true).where(finite, 0).nan_to_num(0).abs().max() for each in (mine, theirs)
        ]
        scale = max(1, true.nan_to_num(0, 0, 0).abs().max())
        assert errors[0] <= 1e-5 * scale + 4 * errors[1], where


def compare(name, call, order=1):
    key = CASES[name][0]
    uses = _core.uses_of(key)
    ours = outcome([key], *call, order=order)
    was_served = _core.uses_of(key) > uses
    stock, exact = (
        outcome([], *call, dtype=t, order=order) for t in (torch.float32, torch.float64)
    )
    # A node of ours is as free as autograd's own to choose the layout of a gradient.
    makes_nodes = key.startswith("fused") or name == "rms_norm"
    assert_as_good(ours, stock, exact, call[-1], outputs_only=makes_nodes or order > 1)
    return was_served


@pytest.fixture(params=CASES)
def name(request):
    if request.param in DRAWS_MASKS and not native.bernoulli_matches_torch():
        pytest.skip("this torch draws its masks in another way")
    return request.param


def test_both_passes_agree_with_float64(name):
    served = [compare(name, call) for call in calls_of(name, ROUNDS)]
    assert sum(served) >= ROUNDS / 2


def test_a_second_derivative_agrees_with_float64(name):
    served = [compare(name, call, order=2) for call in calls_of(name, ROUNDS // 5)]
    assert any(served)


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_nan_and_infinity_spread_as_in_torch(name, bad):
    for function, operands, seed in calls_of(name, ROUNDS // 5):
        rng = random.Random(seed)
        operands = [each.detach() if is_float(each) else each for each in operands]
        victim = rng.choice([each for each in operands if is_float(each)])
        victim[tuple(rng.randrange(size) for size in victim.shape)] = bad
        compare(name, (function, operands, seed))


def test_an_empty_batch_is_torchs(name):
    for function, (first, *others), seed in calls_of(name, 3):
        compare(name, (function, [first[:0], *others], seed))


def test_a_kernel_repeats_its_result_bit_for_bit(name):
    for call in calls_of(name, 3):
        first, second = (outcome([CASES[name][0]], *call) for _ in range(2))
        assert first == second if isinstance(first, str) else all(map(torch.equal, first, second))
