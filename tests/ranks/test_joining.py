"""Ranks that count different numbers of targets take the step of one process."""

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import autotrainer
import joining
from autotrainer import _core
from autotrainer._parallel._group import all_gather
from configs import trained_on_ranks
from joining import Tempered, assert_joined, plain_loop, sentences, tagger, tokens

RANK, WORLD = autotrainer.rank(), autotrainer.world_size()
COUNTS = [1, 7, 0, 3, 0, 6, 2, 7, 1, 0, 4, 5, 3, 0, 2][: 5 * WORLD]


@pytest.mark.parametrize(
    "options",
    [{}, {"static_graph": True}, {"find_unused_parameters": True}, {"fsdp": True}],
    ids=str,
)
def test_accumulate_with_weights(options):
    """Each rank has five batches: a step of three, and two that are left over."""
    (inputs, labels), model, plain = sentences(COUNTS), tagger(), tagger()
    joined = zip(inputs.split(3 * WORLD), labels.split(3 * WORLD), strict=True)
    plain_loop(plain, tokens, joined, torch.optim.SGD(plain.parameters(), 0.5), 0.4)
    model, optimizer = autotrainer.prepare(
        model, torch.optim.SGD(model.parameters(), 0.5), **options
    )
    with autotrainer.accumulate(optimizer, steps=3, max_grad_norm=0.4) as accumulator:
        for x, y in zip(inputs[RANK::WORLD, None], labels[RANK::WORLD, None], strict=True):
            accumulator.backward(tokens(model(x), y), weight=int((y >= 0).sum()))
    torch.testing.assert_close(autotrainer.state_dict(model), plain.state_dict())


@pytest.mark.parametrize(
    ("strategy", "loss", "own_step", "steps"),
    [
        ("ddp", "smoothing", False, 3),
        ("ddp", "sum", True, 3),
        ("ddp", "mask", True, 1),
        ("ddp", None, True, 1),
        ("fsdp", None, False, 3),
        ("deepspeed", "ignored tokens", False, 3),
    ],
)
def test_a_config_run(shared_path, strategy, loss, own_step, steps):
    """With three steps, the last has one sample, which the other ranks repeat."""
    counts, max_norm = COUNTS[: 4 * WORLD + 1], 0.3 if steps > 1 else 0
    keys = {"batch_size": 2 if steps > 1 else 5, "gradient_accumulation_steps": steps}
    job = joining.workload(loss, counts, own_step)
    result = trained_on_ranks(shared_path, *job, strategy=strategy, max_grad_norm=max_norm, **keys)
    assert_joined(result, joining.expected(loss, counts, 3, max_norm))


@pytest.mark.parametrize("max_norm", [0, 0.3])
def test_a_step_that_weighs_the_ranks_itself_is_not_weighed_again(shared_path, max_norm):
    counts = [max(1, count) for count in COUNTS[: 2 * WORLD]]
    changes, code = joining.workload("ignored tokens", counts)
    job = f"{changes}, train_step=weighing_step", code
    result = trained_on_ranks(shared_path, *job, batch_size=2, max_grad_norm=max_norm)
    assert_joined(result, joining.expected("ignored tokens", counts, 3, max_norm))


def test_train_with_a_loss_that_has_parameters(capsys):
    counts, recipe = [max(1, count) for count in COUNTS[: 2 * WORLD + 1]], _core.standard_recipe()
    data, pairs = TensorDataset(*sentences(counts)), [(tagger(), Tempered()) for _ in range(2)]
    ours, plain = (torch.optim.SGD([*m.parameters(), *f.parameters()], 0.5) for m, f in pairs)
    pairs[0][1].scale.data += RANK  # Rank 0's values count.
    autotrainer.train(
        pairs[0][0], DataLoader(data, 2), epochs=2, loss_fn=pairs[0][1], optimizer=ours
    )
    for step, batch in enumerate([*DataLoader(data, 2 * WORLD)] * 2):
        plain.param_groups[0]["lr"] = 0.5 * recipe.lr_factor(step, 4)
        plain_loop(*pairs[1], [batch], plain)
    torch.testing.assert_close(*([part.state_dict() for part in pair] for pair in pairs))
    assert "outside" not in capsys.readouterr().err


def test_auto_averages_the_losss_gradients():
    (inputs, labels), loss, plain = sentences([7] * WORLD), Tempered(), Tempered()
    model, loader, *_ = autotrainer.auto(
        tagger(), DataLoader(TensorDataset(inputs, labels)), loss=loss, lr=0.1
    )
    for x, y in loader:
        loss(model(x), y).backward()
    plain(tagger()(inputs), labels).backward()
    torch.testing.assert_close(loss.scale.grad, plain.scale.grad)


@pytest.mark.parametrize("search", [autotrainer.tune, autotrainer.fit])
def test_a_search_gives_every_rank_the_trained_loss(search):
    loader, loss = DataLoader(TensorDataset(*sentences([7, 2] * 6)), 2), Tempered()
    options = {"epochs": 2} if search is autotrainer.fit else {}
    search(tagger(), loader, loader, loss=loss, trials=2, epochs_per_trial=1, **options)
    assert all_gather(loss.scale.tolist()) == [loss.scale.tolist()] * WORLD
    assert (loss.scale != 1).all()
