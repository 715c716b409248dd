"""A run's files: two jobs on one of them, paths that collide, and writes that fail."""

import errno
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import xgboost
from sklearn import tree

import autotrainer
from autotrainer import _core
from autotrainer._base._log import make_log
from autotrainer._cli._main import main
from autotrainer._recipes import _state_file
from configs import write_job
from courses import Tripwire, blobs, mlp, stoppable_fit
from support import ROOT, autotrainer_command, room_for, started

QUICK = {"trials": 1, "epochs_per_trial": 1, "verbose": False}
TABLE = [[0], [1], [2], [3]], [0, 0, 1, 1]

# It forks a worker that outlives it, as a killed job's loader may.
HOLDER = """if True:
    import os, sys
    from autotrainer import _core
    from autotrainer._base._log import make_log
    lock = _core.RunLock(sys.argv[1], _core.Peers(), make_log(), "")
    pipe = os.open(sys.argv[2], os.O_RDONLY)
    if os.fork():
        print("held", flush=True)
    os.read(pipe, 1)
"""


def lock(path):
    return _core.RunLock(path, _core.Peers(), make_log(), "")


@contextmanager
def another_job_on(path, **variables):
    """Yields a process that holds the path. Its worker lives until the block ends."""
    os.mkfifo(pipe := path.with_name("pipe"))
    with (
        pipe.open("r+b", buffering=0),
        started(sys.executable, "-c", HOLDER, path, pipe, variables=variables) as job,
    ):
        assert job.stdout.readline() == "held\n"
        yield job


def fit(**paths):
    return autotrainer.fit(mlp(), *blobs(), epochs=1, **QUICK, **paths)


def tune(**paths):
    return autotrainer.tune(mlp(), *blobs(), **QUICK, **paths)


def tune_a_tree(**paths):
    return autotrainer.tune(tree.DecisionTreeClassifier(), TABLE, TABLE, trials=1, **paths)


@pytest.mark.parametrize(
    "call",
    [
        lambda path: fit(checkpoint=path),
        lambda path: fit(study_storage=path),
        lambda path: tune(storage=path),
        lambda path: tune_a_tree(storage=path),
        lambda path: tune_a_tree(storage=f"sqlite:///{path}"),
    ],
    ids=["checkpoint", "study_storage", "storage", "estimator", "sqlite"],
)
def test_a_second_job_is_refused_and_a_dead_one_blocks_nobody(tmp_path, call):
    (link := tmp_path / "link").symlink_to("kept")
    with another_job_on(tmp_path / "kept") as job:
        with pytest.raises(RuntimeError, match=f"link is in use by another job .process {job.pid}"):
            call(link)
        assert not link.exists()
        job.kill()
        job.wait()
        assert len(call(link)[2].trials) == 1
    assert not list(tmp_path.glob(".*"))


def test_a_fit_holds_its_files_while_it_trains_and_frees_them_when_it_stops(tmp_path):
    path, refused = tmp_path / "run.ckpt", []

    def metric(*_):
        for each in (path, tmp_path / "run.ckpt.study"):
            refused.append(str(pool.submit(lock, each).exception()))
        return 1

    with ThreadPoolExecutor(1) as pool:
        fit(checkpoint=path, metric=metric)
    assert len(refused) > 2
    assert all("in use by another job" in message for message in refused)
    Tripwire.number = signal.SIGUSR1
    with pytest.raises(autotrainer.Preempted) as stop:  # Its traceback keeps the run alive.
        stoppable_fit(path := tmp_path / "other.ckpt", 3)
    with lock(path):
        assert stop.value.code == 75


def test_every_rank_of_a_second_job_is_refused(tmp_path, capsys):
    words = write_job(tmp_path)
    with lock(tmp_path / "run.ckpt"):
        assert main(words) == 1
        job = autotrainer_command("run", "--nproc", 2, ROOT / "tests/courses.py", tmp_path)
    assert "run.ckpt is in use by another job" in capsys.readouterr().err
    assert (job.returncode, f"another job (process {os.getpid()}" in job.stderr) == (1, True)
    assert main(words) == 0


def test_other_studies_of_a_journal_are_free(tmp_path):
    with lock(path := tmp_path / "journal"):
        assert len(tune_a_tree(storage=path, study_name="mine")[2].trials) == 1


def test_a_requeued_job_takes_over_from_its_earlier_run(tmp_path, monkeypatch):
    with another_job_on(path := tmp_path / "run.ckpt", SLURM_JOB_ID=7):
        for job, restarts in (("7", "0"), ("77", "1")):
            monkeypatch.setenv("SLURM_JOB_ID", job)
            monkeypatch.setenv("SLURM_RESTART_COUNT", restarts)
            with pytest.raises(RuntimeError, match="SLURM job 7, restart 0"):
                lock(path)
        monkeypatch.setenv("SLURM_JOB_ID", "7")
        with lock(path):
            assert len(list(tmp_path.glob(".*.lock"))) == 1


def test_where_no_lock_can_be_had_the_run_warns_and_goes_on(tmp_path, capsys):
    with lock(path := tmp_path / "run.ckpt"):
        (file,) = tmp_path.glob(".*.lock")
    file.mkdir()
    fit(checkpoint=path)
    assert "run.ckpt cannot be locked" in capsys.readouterr().err
    assert path.exists()


@pytest.mark.parametrize(
    ("call", "paths"),
    [
        (fit, {"checkpoint": "run", "card": "run"}),
        (fit, {"checkpoint": "run", "save_path": "./new/../run"}),
        (fit, {"checkpoint": "run", "save_path": "link"}),
        (fit, {"checkpoint": "run", "card": "here/run"}),
        (fit, {"checkpoint": "link", "card": "run.previous"}),
        (fit, {"checkpoint": "run", "save_path": "run.study"}),
        (fit, {"checkpoint": "run", "save_path": "run.shards/1/net.pt"}),
        (fit, {"checkpoint": "run/run.ckpt", "save_path": "run"}),
        (fit, {"checkpoint": "net.card.json", "save_path": "net.pt"}),
        (fit, {"checkpoint": "run", "study_storage": "link"}),
        (fit, {"save_path": "run", "study_storage": "run"}),
        (tune, {"save_path": "link", "storage": "run"}),
        (tune_a_tree, {"save_path": "run", "storage": "sqlite:///run"}),
    ],
)
def test_paths_that_collide_are_refused_before_any_work(tmp_path, monkeypatch, call, paths):
    monkeypatch.chdir(tmp_path)
    Path("link").symlink_to("run")
    Path("here").symlink_to(".")
    with pytest.raises(ValueError, match=r"would collide .* a file of its own"):
        call(**paths)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["here", "link"]


@pytest.mark.parametrize("name", ["job.py", "config.yaml", "run.weights.pt", "old.ckpt"])
def test_a_configs_card_replaces_none_of_its_files(tmp_path, name, capsys):
    assert main(write_job(tmp_path, save_path=str(tmp_path / "old.ckpt"), epochs=1)) == 0
    words = write_job(tmp_path, resume_from=str(tmp_path / "old.ckpt"))
    before = {path: path.read_bytes() for path in tmp_path.glob("*.*")}
    assert main([*words, "--card", str(tmp_path / name)]) == 1
    assert "would collide" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.glob("*.*")} == before


@pytest.mark.parametrize("name", ["save_path", "checkpoint", "study_storage", "card"])
@pytest.mark.parametrize("path", ["file/x", "link", "x" * 300], ids=["file", "link", "long"])
def test_a_path_that_cannot_be_written_is_refused_before_any_work(tmp_path, name, path):
    (tmp_path / "file").touch()
    (tmp_path / "link").symlink_to("file/x")
    with pytest.raises(ValueError, match="No file can be written"):
        stoppable_fit(**{"checkpoint": None, name: tmp_path / path})
    assert Tripwire.passes == 0


WRITERS = {
    "small save0": lambda path: autotrainer.save0(1, path),
    "large save0": lambda path: autotrainer.save0(torch.ones(10**5), path),
    "weights": lambda path: autotrainer.train(mlp(), blobs()[0], epochs=1, lr=0.1, save_path=path),
    "checkpoint": lambda path: fit(checkpoint=path),
    "journal": lambda path: tune_a_tree(storage=path),
    "pickle": lambda path: autotrainer.train(tree.ExtraTreeClassifier(), *TABLE, save_path=path),
    "booster": lambda path: autotrainer.train({}, xgboost.DMatrix(*TABLE), save_path=path),
    "pin": lambda path: autotrainer.tune_learning_rate(mlp(), blobs()[0], pin_path=path),
    "shards": lambda path: _core.write_naming(
        path, lambda: _state_file._save_shards({"x": torch.ones(10**5)}, path)
    ),
}


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.usefixtures("capsys")  # Without it, pytest would capture the log in a file.
@pytest.mark.parametrize("name", WRITERS)
def test_a_full_disk_is_reported_with_the_path(tmp_path, name):
    path = tmp_path / os.fsdecode(b"caf\xe9")
    with pytest.raises(OSError, match="File too large") as raised, room_for(20):
        WRITERS[name](path)
    assert (raised.value.errno, raised.value.filename) == (errno.EFBIG, str(path))
    assert not list(tmp_path.glob(".*"))
