"""A time limit ends a trial between two steps, and never raises inside the user's code."""

import multiprocessing
import os
import signal
import time

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import autotrainer
from autotrainer._base._native import native
from support import trial_with

pytestmark = pytest.mark.usefixtures("no_compiler")


class Stalling(nn.Linear):
    """Stalls under the memory pool, and notes in a file whether it got through."""

    def __init__(self, path, seconds):
        super().__init__(4, 3)
        self.path, self.seconds = str(path), seconds

    def note(self, text):
        with open(self.path, "a") as file:  # noqa: PTH123
            print(text, file=file)

    def forward(self, x):
        if native.current_backend().memory_pool:
            self.note(f"begun {signal.getitimer(signal.ITIMER_REAL)[0]}")
            time.sleep(self.seconds)
            self.note("ended")
        return super().forward(x)


def samples():
    return torch.randn(64, 4), torch.randint(3, (64,))


def test_a_step_that_overruns_the_budget_ends_and_is_the_last(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOTRAINER_WITHOUT", "fused_optimizer")
    torch.optim.AdamW([nn.Parameter(torch.ones(1))]).step()  # The first step imports much.
    report = autotrainer.autotune(Stalling(tmp_path / "log", 3), samples(), budget=3).report
    assert (tmp_path / "log").read_text().splitlines() == ["begun 0.0", "ended"]
    trial = trial_with(report, "memory pool")
    assert (trial.status, trial.speedup) == ("skipped", None)
    assert "did not finish within the budget" in trial.reason
    assert not (tmp_path / "cache").exists()


def test_a_search_on_a_busy_machine_is_not_cached(tmp_path, monkeypatch, capsys):
    def search():
        model = nn.Linear(4, 3)
        model.register_forward_hook(lambda *_: time.sleep(float(os.environ["TEST_DELAY"])))
        return autotrainer.autotune(model, samples(), budget=2).report

    monkeypatch.setenv("TEST_DELAY", "0.2")
    assert "timed no candidate" in str(search())
    assert "the result is not cached" in capsys.readouterr().out
    monkeypatch.setenv("TEST_DELAY", "0")
    report = search()
    assert not report.cached
    assert any(trial.speedup for trial in report.trials[1:])


def workload(make_dataset, make_model):
    return autotrainer.Workload(
        name="job",
        make_dataset=make_dataset,
        make_model=make_model,
        train_step=None,
        make_optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.1),
    )


def test_a_loader_trial_in_this_process_ends_between_steps(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOTRAINER_WITHOUT", "native_loader")
    model = Stalling(tmp_path / "log", 2)
    model.register_forward_hook(lambda *_: time.sleep(0.1))  # So no trial is spent on workers.
    job = workload(lambda: TensorDataset(*samples()), lambda: model)
    report = autotrainer.tune_loader(job, steps=4, warmup=1, max_trials=1, fast=True, timeout_s=2)
    (trial,) = (trial for trial in report.trials if trial.status == "failed")
    assert "did not finish in 2 s" in trial.reason
    assert (tmp_path / "log").read_text().splitlines() == ["begun 0.0", "ended"]


class Hanging(TensorDataset):
    def __getitem__(self, index):
        time.sleep(999 if multiprocessing.parent_process() else 0.001)
        return super().__getitem__(index)


def test_an_added_worker_that_hangs_does_not_hang_the_search(monkeypatch, capsys):
    monkeypatch.setenv("AUTOTRAINER_WITHOUT", "native_loader")
    loader = DataLoader(Hanging(*samples()), 2)
    _, prepared = autotrainer.prepare(nn.Linear(4, 3), loader, autotune=3)
    assert trial_with(autotrainer.last_report(), "workers=").status == "skipped"
    assert "timed out" in capsys.readouterr().err
    assert prepared.num_workers == 0


def test_a_worker_that_hangs_in_a_trial_in_this_process_is_given_up():
    job = workload(lambda: Hanging(*samples()), lambda: nn.Linear(4, 3))
    report = autotrainer.tune_loader(job, steps=2, warmup=0, max_trials=1, fast=True, timeout_s=2)
    assert report.trials[0].knobs.num_workers > 0
    assert "did not finish in 2 s" in report.trials[0].reason
