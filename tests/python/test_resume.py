"""Signals, kills and damaged files. A resumed run must end where the unbroken one does."""

import functools
import json
import multiprocessing
import os
import pickle
import random
import shutil
import signal

import pytest
import torch
from torch import nn

import autotrainer
from autotrainer import _core, preempt
from autotrainer._base._log import make_log
from courses import Tripwire, blobs, mlp, stoppable_fit
from support import ROOT, assert_same_weights, autotrainer_command, python, room_for, run

SCRIPT = ROOT / "tests/courses.py"


@pytest.fixture(autouse=True)
def warned_by_usr1():
    Tripwire.number = signal.SIGUSR1


@functools.cache
def unbroken():
    model, _, study = stoppable_fit(None)
    return model, [(t.state, t.params, t.value) for t in study.trials], Tripwire.passes


def stopped(path, at, **options):
    with pytest.raises(autotrainer.Preempted) as stop:
        stoppable_fit(path, at, **options)
    assert isinstance(stop.value, SystemExit)
    assert stop.value.code == 75


@pytest.mark.parametrize("seed", range(6))
def test_a_signal_at_any_point_resumes_to_the_same_bits(tmp_path, seed):
    expected, trials, passes = unbroken()
    chance, path = random.Random(seed), tmp_path / "run.ckpt"
    Tripwire.number = chance.choice([signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM])
    handler = signal.getsignal(Tripwire.number)
    stopped(
        path, chance.randrange(1, passes - 90) if seed % 2 else passes - chance.randrange(30, 70)
    )
    stopped(path, chance.randrange(1, 20), init_seed=1)
    model, _, study = stoppable_fit(path, init_seed=2)
    assert_same_weights(model, expected)
    assert [(t.state, t.params, t.value) for t in study.trials] == trials
    assert (signal.getsignal(Tripwire.number), preempt.preempted()) == (handler, False)


def test_a_folder_that_the_nodes_do_not_share_gets_no_journal(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOTRAINER_CHECKPOINT_DIR", str(tmp_path))
    monkeypatch.setenv("AUTOTRAINER_CHECKPOINT_UNSHARED", "1")
    unbroken = stoppable_fit("unbroken.ckpt", trials=2)[0]
    with pytest.raises(autotrainer.Preempted):
        stoppable_fit("run.ckpt", Tripwire.passes - 25, trials=2)
    assert_same_weights(stoppable_fit("run.ckpt", trials=2)[0], unbroken)
    assert ((tmp_path / "run.ckpt").exists(), list(tmp_path.glob("*.study"))) == (True, [])


def test_persistent_workers_resume_too(tmp_path):
    options = {"workers": 1, "trials": 1, "epochs_per_trial": 1, "epochs": 3}
    expected = stoppable_fit(tmp_path / "whole", **options)[0]
    stopped(tmp_path / "cut", 25, **options)
    assert_same_weights(stoppable_fit(tmp_path / "cut", **options)[0], expected)


def test_three_kills_end_with_the_same_bits_and_trials(tmp_path):
    expected, trials, _ = unbroken()
    chance = random.Random(0)
    # The kills come in a trial, in the range test, and in the final training.
    for at in (chance.randrange(1, 30), chance.randrange(40, 120), None):
        assert python(SCRIPT, tmp_path, "SIGKILL", at or final_pass(tmp_path)).returncode == -9
    python(SCRIPT, tmp_path, check=True)
    result = torch.load(tmp_path / "result.pt")
    torch.testing.assert_close(result["weights"], expected.state_dict(), rtol=0, atol=0)
    assert result["trials"] == [(state.name, *rest) for state, *rest in trials]
    assert result["passes"] < 80


def final_pass(folder):
    """A pass in the middle of the final training, counted on a copy of the run."""
    shutil.copytree(folder, copy := folder.with_name("rehearsal"), dirs_exist_ok=True)
    stoppable_fit(copy / "run.ckpt")
    return Tripwire.passes - 33


def on_ranks(count, folder, *fault, **options):
    variables = {"FIT_OPTIONS": json.dumps(options)}
    return autotrainer_command("run", "--nproc", count, SCRIPT, folder, *fault, variables=variables)


def result_of(job, folder):
    assert job.returncode == 0, job.stderr
    return torch.load(folder / "result.pt")


@pytest.mark.parametrize("fsdp", [False, True])
def test_two_ranks_resume_to_the_same_bits_and_one_rank_can_take_over(tmp_path, fsdp, capsys):
    options = {"trials": 1, "epochs_per_trial": 1, "epochs": 40, "fsdp": fsdp}
    whole, cut, moved = (tmp_path / name for name in ("whole", "cut", "moved"))
    expected = result_of(on_ranks(2, whole, **options), whole)
    chance = random.Random(fsdp)
    assert on_ranks(2, cut, "SIGKILL", chance.randrange(25, 50), 0, **options).returncode == 137
    warned = on_ranks(2, cut, "SIGUSR1", chance.randrange(2, 20), 1, **options)
    assert (warned.returncode, warned.stderr.count("stopped by a signal in epoch")) == (75, 1)
    assert (cut / "run.ckpt.shards").exists() == fsdp
    shutil.copytree(cut, moved)
    resumed = result_of(on_ranks(2, cut, **options), cut)
    torch.testing.assert_close(resumed["weights"], expected["weights"], rtol=0, atol=0)
    assert resumed["passes"] < 200
    alone = stoppable_fit(moved / "run.ckpt", **options)[0]
    assert "is of 2 ranks, and this run has 1" in capsys.readouterr().err
    assert autotrainer.evaluate(alone, blobs()[1], "accuracy") > 0.8


def test_a_search_on_two_ranks_stops_together_and_keeps_its_trials(tmp_path):
    options = {"trials": 16, "epochs": 1}
    warned = on_ranks(2, tmp_path, "SIGTERM", 140, "any", **options)
    assert (warned.returncode, "stopped by a signal in the search" in warned.stderr) == (75, True)
    assert on_ranks(2, tmp_path, "SIGKILL", 3, 1, **options).returncode == 137
    journal = (tmp_path / "run.ckpt.study").read_bytes()
    trials = result_of(on_ranks(2, tmp_path, **options), tmp_path)["trials"]
    assert (tmp_path / "run.ckpt.study").read_bytes().startswith(journal)
    assert {state for state, *_ in trials} <= {"COMPLETE", "PRUNED"}
    assert len({str(params) for _, params, _ in trials}) == len(trials) == 16


def flip_a_bit(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 4]) + data[middle + 1 :]


@pytest.mark.parametrize("damage", [lambda _: b"", lambda data: data[:-30], flip_a_bit])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(tmp_path, damage, capsys):
    expected, _, passes = unbroken()
    stopped(path := tmp_path / "run.ckpt", passes - 25)
    path.write_bytes(damage(path.read_bytes()))
    assert_same_weights(stoppable_fit(path)[0], expected)
    assert "so the one before it is used" in capsys.readouterr().err
    for file in path, path.with_suffix(".ckpt.previous"):
        file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(RuntimeError, match=r"and the one before it .* Restore it"):
        stoppable_fit(path)


def test_a_full_disk_leaves_the_old_checkpoint_whole(tmp_path):
    expected, _, passes = unbroken()
    stopped(path := tmp_path / "run.ckpt", passes - 25)
    files = {file: file.read_bytes() for file in tmp_path.glob("*run*")}
    with pytest.raises(OSError, match="File too large"), room_for(4096):
        stoppable_fit(path)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == files
    assert_same_weights(stoppable_fit(path)[0], expected)


class Functional(nn.Linear):
    def forward(self, x):
        return nn.functional.relu(super().forward(x))


def other_functional():
    def forward(self, x):
        return nn.functional.gelu(nn.Linear.forward(self, x))

    return type("Functional", (nn.Linear,), {"forward": forward})(4, 3)


WEIGHTED = nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3]))


def short_fit(path, model=None, data=None, **options):
    options = {"trials": 1, "epochs": 2, "loss": WEIGHTED, **options}
    return autotrainer.fit(model or mlp(), *(data or blobs()), checkpoint=path, **options)[0]


@pytest.mark.parametrize("keep", ["checkpoint", "journal"])
@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({}, {"model": mlp(outputs=4), "loss": None}, "another (loss|model)"),
        ({}, {"model": mlp(activation=nn.Tanh)}, "another model: it has '1 ReLU' .* '1 Tanh'"),
        ({"model": Functional(4, 3)}, {"model": other_functional()}, "another model: .*relu.*gelu"),
        ({}, {"data": blobs(seed=1)}, "another training data set"),
        ({}, {"data": (blobs()[0], blobs(200)[1])}, "another validation data set: .*40 samples"),
        ({}, {"metric": "accuracy"}, "another metric"),
        ({}, {"loss": nn.CrossEntropyLoss(torch.ones(3))}, "another loss"),
        ({}, {"loss": nn.CrossEntropyLoss(WEIGHTED.weight, label_smoothing=0.1)}, "smoothing=0.1"),
        (
            {"metric": lambda *given: autotrainer.evaluate(*given, "f1")},
            {"metric": lambda *given: autotrainer.evaluate(*given, "accuracy")},
            "another metric",
        ),
    ],
)
def test_the_files_of_another_run_are_refused(tmp_path, keep, first, second, message):
    short_fit(path := tmp_path / "run.ckpt", **first)
    if keep == "journal":
        path.unlink()
    with pytest.raises(ValueError, match=message):
        short_fit(path, **second)


def test_a_finished_run_with_a_weighted_loss_is_returned_again_or_trained_longer(tmp_path, capsys):
    first = short_fit(path := tmp_path / "run.ckpt")
    assert_same_weights(short_fit(path), first)
    short_fit(path, epochs=3)
    assert "resuming in epoch 3, step 0" in capsys.readouterr().out


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("place", ["payload", "shards"])
def test_loading_runs_no_code(tmp_path, place):
    trap, path = Trap(tmp_path / "sprung"), tmp_path / "run.ckpt"

    def collect(shards):
        if place == "shards":
            shards.mkdir(parents=True)
            (shards / ".metadata").write_bytes(pickle.dumps(trap))
        return lambda file: torch.save({"model": trap if place == "payload" else {}}, file)

    _core.Checkpoints(path, {}, _core.Peers(), make_log()).save({}, _core.Position(), collect)
    with pytest.raises(ValueError, match="could run code"):
        short_fit(path)
    assert not trap.path.exists()


def test_the_preempt_module():
    seen = []
    before = signal.signal(signal.SIGUSR2, lambda *_: seen.append(None))
    try:
        assert preempt.watch([signal.SIGUSR2]) == ["SIGUSR2"]
        assert preempt.watch() == ["SIGUSR1", "SIGTERM"]
        signal.raise_signal(signal.SIGUSR2)
        assert (preempt.preempted(), seen) == (True, [])
        preempt.reset()
        preempt.restore()
        signal.raise_signal(signal.SIGUSR2)
        assert (preempt.preempted(), seen) == (False, [None])
        with pytest.raises(ValueError, match="cannot be caught"):
            preempt.watch(["SIGKILL"])
    finally:
        signal.signal(signal.SIGUSR2, before)


def test_the_cpp_fit_resumes_after_kills_to_the_same_bits(tmp_path):
    def fit(folder, at=0):
        (tmp_path / folder).mkdir(exist_ok=True)
        program = ROOT / "build/dev/tests/torch_tests", "[killed]"
        status = run(*program, variables={"KILL_AT": at}, cwd=tmp_path / folder).returncode
        assert status == (-9 if at else 0)
        return at or (tmp_path / folder / "result").read_text().split()

    passes, expected = fit("whole")
    chance = random.Random(0)
    for at in (chance.randrange(1, 25), int(passes) - chance.randrange(25, 35), 7):
        fit("cut", at)
    left, weights = fit("cut")
    assert (int(left) < 80, weights) == (True, expected)


def test_a_search_whose_trials_all_failed_is_run_again(tmp_path):
    def metric(*_):
        return 1 / divisor

    divisor = 0
    with pytest.raises(ZeroDivisionError):
        short_fit(tmp_path / "run.ckpt", metric=metric)
    divisor = 1
    assert isinstance(short_fit(tmp_path / "run.ckpt", metric=metric), nn.Sequential)


def test_a_sigterm_to_the_workers_too_still_saves(tmp_path, monkeypatch, capsys):
    def kill_all(process, number, kill=os.kill):
        for each in (*(child.pid for child in multiprocessing.active_children()), process):
            kill(each, number)

    Tripwire.number = signal.SIGTERM
    monkeypatch.setattr(os, "kill", kill_all)
    stopped(tmp_path / "run.ckpt", 25, workers=1, trials=1, epochs_per_trial=1)
    assert "stopped by a signal in epoch 2, step 5" in capsys.readouterr().err
