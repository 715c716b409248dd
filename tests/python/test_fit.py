"""`tune` and `fit` on torch models."""

import copy
import math
import os
import pty
import subprocess
import sys

import optuna
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, SubsetRandomSampler

import autotrainer
from autotrainer import metrics
from courses import blobs, loaders, mlp
from support import ROOT, assert_same_weights, next_random_numbers, python, seed_everything


def only(**values):
    return {name: ("categorical", [value]) for name, value in values.items()}


def states(study):
    return [trial.state.name for trial in study.trials]


def test_the_search_begins_with_the_plain_recipe_and_returns_the_best_trials_model():
    model, (train, val) = mlp(), blobs()
    before = copy.deepcopy(model)
    best, params, study = autotrainer.tune(model, train, val, trials=12)
    plain = study.trials[0]
    assert isinstance(study, optuna.Study)
    assert plain.params["lr"] * math.sqrt(16 / 32) == pytest.approx(1e-3)
    assert (plain.params["scheduler"], plain.params["batch_size"]) == ("constant", 16)
    assert (plain.state.name, len(study.trials), params) == ("COMPLETE", 12, study.best_params)
    assert "PRUNED" in states(study)
    assert "label_smoothing" in params
    assert "aug_strength" not in params
    assert autotrainer.evaluate(best, val) == pytest.approx(study.best_value)
    assert study.best_value < plain.value
    assert_same_weights(model, before)


def test_the_plain_recipe_is_never_pruned():
    ruthless = optuna.pruners.ThresholdPruner(upper=0.0)
    assert states(autotrainer.tune(mlp(), *blobs(), trials=3, pruner=ruthless)[2]) == [
        "COMPLETE",
        "PRUNED",
        "PRUNED",
    ]


def test_a_seed_gives_one_result_and_the_programs_streams_go_on():
    model = mlp().insert(2, nn.Dropout())

    def fitted(seed):
        return autotrainer.fit(model, *blobs(), trials=7, epochs=2, seed=seed)

    seed_everything()
    expected = next_random_numbers()
    seed_everything()
    first = fitted(1)
    assert next_random_numbers() == expected
    second = fitted(1)
    assert [t.params for t in first[2].trials] == [t.params for t in second[2].trials]
    assert_same_weights(first[0], second[0])
    assert not torch.equal(first[0][0].weight, fitted(2)[0][0].weight)


def test_a_best_rate_at_the_edge_widens_the_range():
    x = torch.randn(200, 4).numpy()
    _, params, study = autotrainer.tune(nn.Linear(4, 1), *loaders(x, 300 * x[:, 0]), trials=12)
    assert params["lr"] > 0.1
    assert study.trials[0].distributions["lr"].high == 0.03


def test_trials_of_different_lengths_are_scored_at_equal_fractions():
    steps, seen = [], []

    def count(model, _):
        seen.append(len(steps))
        return 1.0

    def loss(output, target):
        steps.append(None)
        return nn.functional.cross_entropy(output, target)

    for epochs, expected in ((1, [1, 3, 8]), (6, [6, 16, 48])):
        autotrainer.tune(mlp(), *blobs(), space=only(epochs=epochs), loss=loss, metric=count)
        assert seen == expected
        del steps[:], seen[:]


def test_a_search_over_the_batch_size_keeps_the_sampler():
    class Watched(Dataset):
        def __len__(self):
            return 120

        def __getitem__(self, index):
            assert index < 80
            return train.dataset[index]

    train, val = blobs()
    loader = DataLoader(Watched(), 16, sampler=SubsetRandomSampler(range(80)))
    study = autotrainer.fit(mlp(), loader, val, space={"batch_size": ("int", 5, 7)}, epochs=1)[2]
    assert sorted(trial.params["batch_size"] for trial in study.trials) == [5, 6, 7]
    assert "FAIL" not in states(study)


def test_one_failed_trial_is_survived_and_all_raise_the_first_error(capsys):
    model = mlp().insert(1, nn.BatchNorm1d(16))
    _, params, study = autotrainer.tune(
        model,
        *blobs(),
        space={"batch_size": ("categorical", [7, 8])},
        pruner=optuna.pruners.NopPruner(),
    )
    assert (params, sorted(states(study))) == ({"batch_size": 8}, ["COMPLETE", "FAIL"])
    assert "failed (ValueError: Expected more than 1 value" in capsys.readouterr().err
    with pytest.raises(ValueError, match="Expected more than 1 value"):
        autotrainer.tune(model, *blobs(), space={"batch_size": ("categorical", [7, 17])})


@pytest.mark.parametrize(("optimizer", "factor"), [("sgd", 4), ("adam", 2)])
def test_the_rate_is_scaled_with_the_batch(optimizer, factor):
    model = mlp()

    def weights(lr, lr_scaling):
        space = only(lr=lr, batch_size=128, optimizer=optimizer)
        best, params, _ = autotrainer.tune(model, *blobs(), space=space, lr_scaling=lr_scaling)
        assert params["lr"] == lr
        return best

    assert_same_weights(weights(0.01, "auto"), weights(0.01 * factor, "none"))


def test_fit_stops_early_and_returns_the_best_epoch(tmp_path):
    scores, seen = iter([0, 0, 0, 0.5, 0.9, 0.91, 0.2, 0.3, 0.7]), []

    def metric(model, _):
        seen.append(copy.deepcopy(model))
        return next(scores)

    train, val = blobs()
    options = {"metric": metric, "patience": 3, "min_delta": 0.05, "test_loader": val}
    best, _, study = autotrainer.fit(
        mlp(), train, val, trials=1, save_path=tmp_path / "m.pt", **options
    )
    assert_same_weights(best, seen[5])
    assert (study.user_attrs["test_score"], "test_loss" in study.user_attrs) == (0.7, False)
    torch.testing.assert_close(torch.load(tmp_path / "m.pt"), best.state_dict())


def test_scores_use_the_plain_loss_on_clean_data():
    model = nn.Sequential(nn.Conv2d(1, 2, 2), nn.Flatten(), nn.Linear(2 * 9, 2))
    train, val = loaders(torch.randn(64, 1, 4, 4).numpy(), (torch.arange(64) // 4 % 2).numpy())
    space = only(label_smoothing=0.5, aug_strength=0.5, grad_clip=0.1, scheduler="onecycle")
    best, _, study = autotrainer.fit(model, train, val, test_loader=val, space=space, epochs=1)
    x, y = val.dataset.tensors
    assert study.user_attrs["test_loss"] == pytest.approx(nn.CrossEntropyLoss()(best(x), y).item())


@pytest.mark.usefixtures("no_compiler")
def test_a_stream_is_fitted_and_so_is_an_autotuned_model():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(train.dataset[row] for row in range(120))

    train, val = blobs()
    for loader, autotune in ((DataLoader(Stream(), 8), False), (train, 2)):
        best = autotrainer.fit(mlp(), loader, val, trials=2, epochs=8, autotune=autotune)[0]
        assert autotrainer.evaluate(best, val, "accuracy") > 0.8


def test_a_journal_is_resumed_only_when_asked_and_survives_half_a_line(tmp_path):
    model, path = mlp(), tmp_path / "a/study"
    unbroken = autotrainer.tune(model, *blobs(), trials=8)
    autotrainer.tune(model, *blobs(), trials=4, storage=path)
    with pytest.raises(ValueError, match="resume=True"):
        autotrainer.tune(model, *blobs(), trials=8, storage=path)
    path.write_bytes(path.read_bytes() + b'{"op_code":4,"wor')
    resumed = autotrainer.tune(model, *blobs(), trials=8, storage=path, resume=True)
    assert [t.value for t in resumed[2].trials] == [t.value for t in unbroken[2].trials]
    assert_same_weights(resumed[0], unbroken[0])
    with pytest.raises(ValueError, match="another metric: it has 'loss, to minimize'"):
        autotrainer.tune(model, *blobs(), storage=path, resume=True, metric="f1")
    path.write_text("my notes")
    with pytest.raises(ValueError, match="no Optuna journal"):
        autotrainer.tune(model, *blobs(), storage=path)
    assert path.read_text() == "my notes"


def test_a_terminal_gets_a_progress_bar():
    terminal, its_end = pty.openpty()
    code = "from courses import *; autotrainer.train(mlp(), blobs()[0], epochs=1)"
    subprocess.run([sys.executable, "-c", code], stderr=its_end, cwd=ROOT / "tests", check=True)
    os.close(its_end)
    assert b"\r[autotrainer] epoch 1/1 [" in os.read(terminal, 4096)
    os.close(terminal)


def test_the_metrics_module():
    assert [metrics.resolve(m) for m in ("loss", "F1", len)] == ["minimize", "maximize", "maximize"]
    assert (metrics.resolve(len, "minimize"), metrics.name_of(len)) == (metrics.MINIMIZE, "len")
    assert metrics.is_better(1e300, metrics.worst(metrics.MINIMIZE), metrics.MINIMIZE)
    assert not metrics.is_better(0.52, 0.5, metrics.MAXIMIZE, 0.05)
    assert not metrics.is_better(math.nan, 0.5, metrics.MAXIMIZE)
    model, (_, val) = mlp(), blobs()
    assert metrics.score(model, val, "auc", "cpu") == autotrainer.evaluate(model, val, "auc")
    names = "a.metrics.resolve('f1'), a.preempt.reset(), a.tune, a.train, a.prepare"
    assert (
        python("-c", f"import sys, autotrainer as a; {names}; print('torch' in sys.modules)").stdout
        == "False\n"
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"space": {"momentum": ("uniform", 0, 1)}}, "lr, weight_decay"),
        ({"space": {"lr": ("log", 0, 1)}}, "loguniform, uniform"),
        ({"space": {"lr": ("loguniform", 0, 1)}}, "must be positive"),
        ({"space": {"lr": ("uniform", 2, 1)}}, "the lower first"),
        ({"space": {"lr": 0.1}}, "Write it as"),
        ({"space": {"epochs": ("uniform", 1, 3)}}, "must be whole"),
        ({"space": only(scheduler="linear")}, "constant, cosine, onecycle"),
        ({"space": only(aug_strength=0.1)}, "needs a convolutional model"),
        ({"trials": 0}, "trials is 0"),
        ({"metric": "recall"}, "loss, accuracy"),
        ({"direction": "up"}, "minimize, maximize, auto"),
        ({"lr_scaling": "linear"}, "auto, none"),
        ({"resume": True}, "Pass storage"),
    ],
)
def test_bad_options_are_explained(options, message):
    with pytest.raises(ValueError, match=message):
        autotrainer.tune(mlp(), *blobs(), **options)


def test_a_late_divergence_returns_the_best_epoch_before_it(capsys):
    steps = iter(range(10**6))

    def loss(output, target):
        is_late = torch.is_grad_enabled() and next(steps) > 45
        return nn.functional.cross_entropy(output, target) * (math.nan if is_late else 1)

    best = autotrainer.fit(mlp(), *blobs(), trials=1, loss=loss)[0]
    assert all(parameter.isfinite().all() for parameter in best.parameters())
    assert "The best epoch before that is returned" in capsys.readouterr().err
