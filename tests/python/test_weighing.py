"""A step in several batches equals that of the joined batch. ranks/test_joining.py has ranks."""

import pytest
import torch
import transformers
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import autotrainer
import joining
from autotrainer._loop._joining import Joiner
from configs import assert_close, trained
from joining import LOSSES, assert_joined, plain_loop, sentences, tagger
from support import assert_same_weights

COUNTS = [1, 7, 0, 0, 3, 7, 2]


@settings(max_examples=40)
@given(
    counts=st.lists(st.integers(0, 7), min_size=1, max_size=7),
    steps=st.integers(1, 4),
    loss=st.sampled_from(["ignored tokens", "mask"]),
    scaled=st.booleans(),
    max_norm=st.sampled_from([None, 0.1]),
)
def test_weights_give_the_step_of_the_joined_batch(counts, steps, loss, scaled, max_norm):
    assume(all(sum(counts[first : first + steps]) for first in range(0, len(counts), steps)))
    (inputs, labels), model, plain = sentences(counts), tagger(), tagger()
    joined = zip(inputs.split(steps), labels.split(steps), strict=True)
    plain_loop(plain, LOSSES[loss], joined, torch.optim.SGD(plain.parameters(), 0.5), max_norm)
    options = {"scaler": torch.amp.GradScaler("cpu", enabled=scaled), "max_grad_norm": max_norm}
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    with autotrainer.accumulate(optimizer, steps=steps, **options) as accumulator:
        for x, y in zip(inputs.split(1), labels.split(1), strict=True):
            accumulator.backward(LOSSES[loss](model(x), y), weight=(y >= 0).sum())
    assert_same_weights(model, plain, 1e-5)


def test_very_unequal_weights_do_not_overflow_in_fp16():
    weight = torch.nn.Parameter(torch.zeros(()))
    scaler = torch.amp.GradScaler("cpu", 1024.0)
    with autotrainer.accumulate(
        torch.optim.SGD([weight], 1), steps=2, scaler=scaler
    ) as accumulator:
        for slope, count in ((8, 1), (2, 9999)):
            accumulator.backward((weight.half() * slope).float(), count)
    assert weight.item() == pytest.approx(-2.0006, rel=1e-3)


@pytest.mark.parametrize(
    ("weights", "error", "message"),
    [
        ([-1], ValueError, "weight is -1"),
        ([float("nan")], ValueError, "weight is nan"),
        ([torch.ones(2)], TypeError, "weight must be one number"),
        ([1, None], ValueError, "Only some batches"),
        ([None, 1], ValueError, "Only some batches"),
    ],
)
def test_a_bad_weight_is_refused_before_any_step(weights, error, message):
    model = tagger()

    def loop():
        with autotrainer.accumulate(torch.optim.SGD(model.parameters(), 1), steps=2) as accumulator:
            for weight in weights:
                accumulator.backward(model(torch.ones(4)).sum(), weight)

    with pytest.raises(error, match=message):
        loop()
    assert_same_weights(model, tagger())


@pytest.mark.parametrize("own_step", [False, True], ids=["ours", "its own"])
@pytest.mark.parametrize("loss", LOSSES)
def test_a_config_run_weighs_by_what_the_loss_counts(tmp_path, capsys, loss, own_step):
    keys = {"batch_size": 1 + own_step, "gradient_accumulation_steps": 7}
    result = trained(tmp_path, *joining.workload(loss, COUNTS, own_step), **keys)
    assert_joined(result, joining.expected(loss, COUNTS, 3))
    assert "may differ" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        ("lambda out, y: out.sigmoid().sum() / out.exp().sum()", "no plain mean or sum"),
        ("lambda out, y: out.mean(0).square().mean(0).sum()", "no plain mean or sum"),
        ("lambda out, y: out.mean() * out.exp().mean()", "no plain mean or sum"),
        ("lambda out, y: out.square().sum(0).mean()", "no plain mean or sum"),
        ("lambda out, y: (out[..., 0] * (torch.ones(y.shape) / y.numel())).sum()", "no plain mean"),
        ("lambda out, y: out.square().sum() / 100", "If it is a constant"),
        ("lambda out, y: out.square().sum() * (1 / (y >= 0).sum())", "divide by the count"),
        ("lambda out, y: joining.tokens(out, y) + out.square().mean()", "count different things"),
    ],
)
def test_a_loss_that_has_no_one_weight_is_named(tmp_path, capsys, loss, message):
    changes, code = joining.workload("mask", [1, 7])
    code += f"\n    loss = {loss}\n"
    trained(tmp_path, changes, code, batch_size=1, gradient_accumulation_steps=2)
    assert "".join(capsys.readouterr()).count(message) == 1


@pytest.mark.parametrize(
    "loss",
    [
        "torch.stack([entropy(out[i], y[i]) for i in range(len(y))]).mean()",
        "sum(map(entropy, out, y)) / len(y)",
        "out[y >= 0].square().sum() * (1 / len(y))",
        "sum(entropy(out[:, t], y[:, t].clamp(min=0)) for t in range(2)) / 2",
    ],
)
def test_a_mean_over_sequences_counts_its_samples(tmp_path, capsys, loss):
    changes, code = joining.workload("mask", [1, 7, 2, 3, 6])
    code += f"\n    entropy, loss = torch.nn.CrossEntropyLoss(), lambda out, y: {loss}\n"
    parts = trained(tmp_path / "parts", changes, code, batch_size=2, gradient_accumulation_steps=3)
    assert_close(parts, trained(tmp_path, changes, code, batch_size=5), 1e-5)
    assert "may differ" not in capsys.readouterr().err


def test_a_last_step_without_targets_does_not_end_the_run(tmp_path):
    """One of the two steps of an epoch has no label, whatever the order."""
    job = joining.workload("ignored tokens", [0, 0, 5])
    result = trained(tmp_path, *job, batch_size=1, gradient_accumulation_steps=2)
    wanted = joining.expected("ignored tokens", [0, 0, 5], 3)
    assert_close(result["weights"], wanted["weights"], 1e-6)


def test_a_penalty_on_the_weights_counts_once(tmp_path, capsys):
    changes, code = joining.workload("mask", [1, 7, 2], own_step=True)
    code = code.replace(
        "batch[1])", "batch[1]) + sum(p.square().sum() for p in model.parameters())"
    )
    parts = trained(tmp_path / "parts", changes, code, batch_size=2, gradient_accumulation_steps=2)
    assert_close(parts, trained(tmp_path, changes, code, batch_size=3), 1e-5)
    assert "may differ" not in capsys.readouterr().err


@pytest.mark.parametrize("is_hidden", [False, True], ids=["plain", "as when compiled"])
def test_a_language_model_counts_its_shifted_labels(is_hidden):
    class Opaque(torch.autograd.Function):
        forward = staticmethod(lambda _, loss, hidden: loss.clone())

    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=2)
    )
    joiner, shares = Joiner(model, torch.optim.SGD(model.parameters(), 1)), []
    for progress, count in ((0.5, 2), (1, 8)):
        ids = torch.randint(20, (1, 8))
        batch = {"input_ids": ids, "labels": ids.masked_fill(torch.arange(8) >= count, -100)}
        output = model(**batch)
        loss = Opaque.apply(output.loss, output.logits.exp()) if is_hidden else output.loss
        shares.append(joiner.factors(loss, batch, False, progress))
    assert (shares[0].loss * shares[1].earlier, shares[1].loss) == pytest.approx((1 / 8, 7 / 8))
