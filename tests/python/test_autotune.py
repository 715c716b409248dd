"""Tests `autotune` and `quick_optimize`: their search, their report and the step they return."""

import collections
import copy
import dataclasses
import json
import pickle
import time

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import autotrainer
from autotrainer._speed._cache_key import workload_key
from support import assert_same_weights, conv_net, image_loader, images, plain_step, trial_with

pytestmark = pytest.mark.usefixtures("no_compiler")


class Touchy(nn.Module):
    """A conv model with a `fault` that shows only under the mode that channels_last runs in."""

    def __init__(self, fault):
        super().__init__()
        self.conv, self.head, self.fault = nn.Conv2d(3, 8, 3), nn.Linear(8 * 4 * 4, 5), fault

    def forward(self, x):
        y = self.conv(x)
        return self.head(
            (self.fault(y) if torch.overrides.has_torch_function((y,)) else y).flatten(1)
        )


def run_out_of_memory(y):
    return torch.empty(2**58)


@pytest.mark.parametrize(
    ("fault", "status", "reason"),
    [
        (lambda y: y.view(7, -1), "failed", "is invalid for input of size"),
        (lambda y: y * float("nan"), "non-finite", "NaN"),
        (lambda y: y + (y - y.detach()) / 10, "mismatch", "the gradient of conv."),
        (run_out_of_memory, "out of memory", "allocate"),
    ],
    ids=["view", "nan", "gradients", "memory"],
)
def test_a_faulty_candidate_is_listed_and_training_goes_on(fault, status, reason, search_among):
    search_among("channels_last")
    model, loader = Touchy(fault), image_loader()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    model, loader, optimizer = autotrainer.prepare(model, loader, optimizer, autotune=True)
    trial = trial_with(autotrainer.last_report(), "channels_last")
    assert trial.status == status
    assert reason in trial.reason
    assert not autotrainer.last_report().config.channels_last
    batch = next(iter(loader))
    losses = [plain_step(model, optimizer, *batch) for _ in range(5)]
    assert losses[-1] < losses[0]


def test_dropout_on_feature_maps_does_not_disqualify_channels_last(search_among):
    search_among("channels_last")
    model = conv_net()
    model.insert(2, nn.Dropout(0.5))
    report = autotrainer.autotune(model, images(8), budget=120).report
    assert trial_with(report, "channels_last").speedup is not None


def test_the_result_trains_and_reports(capsys):
    model, batch = conv_net(), images(8)
    result = autotrainer.autotune(model, batch, optimizer="SGD", lr=0.05, budget=5)
    assert result.model is model
    assert (type(result.optimizer), result.optimizer.defaults["lr"]) == (torch.optim.SGD, 0.05)
    assert not result.scaler.is_enabled()
    with result.autocast():
        assert torch.is_autocast_enabled("cpu") == (result.config.precision != "fp32")
    first = result.step(batch)
    assert result.step(*batch) < first
    assert not first.requires_grad

    report, stored = result.report, json.loads(result.report.to_json())
    assert autotrainer.last_report() is report
    assert stored["speedup"] == result.speedup == report.trials[report.winner].speedup
    assert [trial["label"] for trial in stored["trials"]] == [t.label for t in report.trials]
    table = str(report).splitlines()
    assert table[0].split() == ["config", "status", "ms/step", "ratio", "compile"]
    assert table[1 + report.winner].startswith("* ")
    assert "break-even" in table[-1]
    assert str(report) in capsys.readouterr().out


def test_verbose_and_the_log_level_silence_it(capsys, monkeypatch):
    autotrainer.autotune(conv_net(), images(8), budget=0.1, verbose=False)
    monkeypatch.setenv("AUTOTRAINER_LOG_LEVEL", "ERROR")
    autotrainer.prepare(conv_net(), compile=True)
    assert capsys.readouterr() == ("", "")


def cached(model=conv_net, size=8, **options):
    """Searches without candidates, whose noisy timings could keep the result out of the cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AUTOTRAINER_WITHOUT", "all")
        return autotrainer.autotune(model(), images(size), budget=0.1, **options).report.cached


def test_the_cache_key_covers_the_workload(tmp_path):
    assert not cached(cache=False)
    assert not (tmp_path / "cache").exists()
    assert [cached(), cached(lr=0.5), cached(cache="refresh")] == [False, True, False]
    assert not cached(size=4)
    assert not cached(model=lambda: conv_net(dropout=0.1))
    assert not cached(optimizer="sgd")
    assert not cached(loss_fn=lambda output, _: output.sum())
    assert not cached(loss_fn=lambda output, _: output.mean())
    assert cached(loss_fn=lambda output, _: output.sum())


def test_the_cache_key_covers_the_tensors_of_a_dataclass():
    batch = dataclasses.make_dataclass("Batch", ["x"])
    keys = [workload_key(nn.Identity(), None, None, batch(torch.ones(n)), None) for n in (1, 1, 2)]
    assert keys[0] == keys[1] != keys[2]


def test_a_corrupt_cache_is_measured_again(tmp_path, capsys):
    cached()
    (entry,) = (tmp_path / "cache").iterdir()
    entry.write_bytes(entry.read_bytes()[:40])
    assert not cached()
    assert "measuring again" in capsys.readouterr().err


Pair = collections.namedtuple("Pair", "features target")


class Keywords(nn.Linear):
    def forward(self, left, right):
        return super().forward(left + right)


@pytest.mark.parametrize(
    "make",
    [
        lambda x, y: (nn.Linear(4, 3), x),
        lambda x, y: (nn.Linear(4, 3), Pair(x, y)),
        lambda x, y: (nn.Linear(4, 1), [x, y.float(), "ignored"]),
        lambda x, y: (Keywords(4, 3), {"left": x, "right": x, "y": y}),
        lambda x, y: (Keywords(4, 3), ((x, x), y)),
        lambda x, y: (nn.LSTM(4, 3), (x, y)),
        lambda x, y: (nn.Embedding(3, 3, sparse=True), (y, y)),
    ],
    ids=["tensor", "named", "regression", "mapping", "nested", "rnn", "sparse"],
)
def test_every_kind_of_batch_and_model(make):
    model, batch = make(torch.randn(6, 4), torch.randint(3, (6,)))
    result = autotrainer.autotune(model, batch, optimizer="sgd", lr=0.1, budget=2)
    assert result.step(batch) > result.step(batch)
    assert {trial.status for trial in result.report.trials}.isdisjoint({"failed", "mismatch"})


def test_an_optimizer_that_needs_a_closure_is_left_out_of_the_trials():
    model = conv_net()
    optimizer = torch.optim.LBFGS(model.parameters())
    autotrainer.prepare(model, image_loader(), optimizer, autotune=0.5)
    assert autotrainer.last_report().trials[0].ms_per_step > 0
    assert "AdamW, not LBFGS" in trial_with(autotrainer.last_report(), "fused optimizer").reason
    assert not optimizer.state


def test_a_slow_data_set_gets_workers_tried(search_among):
    search_among("native_loader", "workers")

    class Slow(TensorDataset):
        def __getitem__(self, index):
            time.sleep(0.001)
            return super().__getitem__(index)

    autotrainer.prepare(conv_net(), DataLoader(Slow(*images(64)), 4), autotune=120)
    report = autotrainer.last_report()
    assert trial_with(report, "native loader").speedup is not None
    trial = trial_with(report, "workers=")
    assert trial.speedup is not None or "has 1 core" in trial.reason


def test_quick_optimize_measures_nothing():
    result = autotrainer.quick_optimize(conv_net())
    assert (result.report.trials, result.speedup) == ([], 1)
    assert_same_weights(result.model, conv_net())
    batch = images(8)
    assert result.step(batch) > result.step(batch)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"budget": "quick"}, ValueError, "fast, balanced, max"),
        ({"budget": 0}, ValueError, "positive"),
        ({"budget": True}, ValueError, "Unknown budget"),
        ({"optimizer": "lion"}, ValueError, "adamw, adam, sgd"),
        ({"optimizer": list}, TypeError, "must return an Optimizer"),
        ({"cache": "yes"}, ValueError, "True, False, 'refresh'"),
        ({"loss_fn": "mse"}, TypeError, "Pass a function"),
        ({"example_batch": []}, ValueError, "holds no tensor"),
        ({"example_batch": (torch.ones(2, 3, 6, 6), torch.ones(7))}, RuntimeError, "Pass the loss"),
        ({"example_batch": torch.full((2, 3, 6, 6), torch.nan)}, RuntimeError, "NaN"),
        ({"model": nn.LazyLinear(2)}, ValueError, "Run one batch"),
    ],
)
def test_bad_arguments_name_the_remedy(options, error, message):
    with pytest.raises(error, match=message):
        autotrainer.autotune(**{"model": conv_net(), "example_batch": images(2), **options})


def test_a_report_and_its_settings_can_be_copied_and_pickled():
    measured = autotrainer.autotune(conv_net(), images(8), budget=1).report
    for report in (measured, autotrainer.quick_optimize(conv_net()).report):
        for duplicate in (copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))):
            assert duplicate(report).to_json() == report.to_json()
            assert duplicate(report.config) == report.config
    assert copy.deepcopy(measured.trials)[0].label == measured.trials[0].label


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.users, self.items = nn.Embedding(9, 4, sparse=True), nn.Embedding(5, 4, sparse=True)

    def forward(self, user, item):
        return (self.users(user) * self.items(item)).sum(1)


def test_a_model_of_several_inputs_is_measured_on_flat_batches(capsys):
    columns = torch.randint(9, (64,)), torch.randint(5, (64,)), torch.rand(64)
    model, loader = Recommender(), DataLoader(TensorDataset(*columns), 16)
    before, optimizer = copy.deepcopy(model), torch.optim.SparseAdam(model.parameters())
    options = {"loss_fn": nn.functional.mse_loss, "autotune": 2}
    model, loader, _ = autotrainer.prepare(model, loader, optimizer, **options)
    assert "a batch's first 2 items" in capsys.readouterr().out
    assert autotrainer.last_report().trials[0].ms_per_step > 0
    assert [len(batch) for batch in loader] == [3] * 4
    assert_same_weights(model, before)
