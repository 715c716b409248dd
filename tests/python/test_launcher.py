"""`autotrainer run`, on workers that need no torch."""

import json
import os
import signal
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from support import autotrainer_command, eventually, script, started

REPORT = """
    import json, os, sys
    import neighbour
    facts = {**os.environ, "argv": sys.argv[1:], "cpus": sorted(os.sched_getaffinity(0))}
    os.write(1, (json.dumps({key: facts.get(key) for key in neighbour.KEYS}) + "\\n").encode())
"""

WAITING = """
    import os, signal, subprocess, sys, time
    say = lambda *words: os.write(1, (" ".join(map(str, words)) + "\\n").encode())
    {handlers}
    say(os.environ["RANK"], os.getpid(), subprocess.Popen(["sleep", "600"]).pid)
    while True:
        time.sleep(1)
"""


def reports(folder, *options, arguments=(), variables=None):
    project = folder / "my project"
    project.mkdir()
    keys = "RANK LOCAL_RANK WORLD_SIZE MASTER_ADDR MASTER_PORT AUTOTRAINER_ACTIVE AUTOTRAINER_MODE"
    (project / "neighbour.py").write_text(f"KEYS = {[*keys.split(), 'argv', 'cpus']}")
    script(project, REPORT)
    command = "run", *options, "my project/train.py", *arguments
    result = autotrainer_command(*command, cwd=folder, variables=variables, check=True)
    lines = [json.loads(line) for line in result.stdout.splitlines() if line.startswith("{")]
    return sorted(lines, key=lambda report: report["RANK"])


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rsplit(") ", 1)[1][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


@contextmanager
def waiting_job(folder, handlers=""):
    """Yields the launcher and each rank's own id. Nothing of the job may be left afterwards."""
    path = script(folder, WAITING.format(handlers=handlers))
    command = sys.executable, "-m", "autotrainer", "run", "--nproc", 2, path
    with started(*command, variables={"AUTOTRAINER_LOG_LEVEL": "error"}) as launcher:
        ranks = sorted(launcher.stdout.readline().split() for _ in range(2))
        yield launcher, [int(own) for _, own, _ in ranks]
        launcher.wait(timeout=60)
        assert eventually(lambda: not any(is_running(pid) for _, *pids in ranks for pid in pids))


def test_workers_get_their_place_their_arguments_and_their_neighbours(tmp_path):
    arguments = ["--nproc", "a b", "$HOME", "--", "", os.fsdecode(b"\xff")]
    first, second = reports(tmp_path, "--nproc", 2, arguments=arguments)
    assert (first["RANK"], second["RANK"], second["LOCAL_RANK"]) == ("0", "1", "1")
    assert (first["WORLD_SIZE"], first["MASTER_ADDR"]) == ("2", "127.0.0.1")
    assert (first["AUTOTRAINER_ACTIVE"], first["AUTOTRAINER_MODE"]) == ("1", "local_multi_gpu")
    assert first["MASTER_PORT"] == second["MASTER_PORT"] != "29500"
    assert first["argv"] == arguments


def test_workers_are_bound_to_cores_of_their_own(tmp_path):
    cpus = sorted(os.sched_getaffinity(0))
    # As two cores, whether or not these are two threads of one.
    topology = {"HWLOC_SYNTHETIC": f"core:{cpus[-1] + 1} pu:1", "HWLOC_THISSYSTEM": "1"}
    first, second = reports(tmp_path, "--nproc", 2, variables=topology)
    assert first["cpus"] + second["cpus"] == (cpus if len(cpus) > 1 else 2 * cpus)


def test_without_gpus_there_is_one_worker_and_a_chosen_port_is_kept(tmp_path):
    (only,) = reports(tmp_path, variables={"AUTOTRAINER_PORT": 23456})
    assert (only["WORLD_SIZE"], only["AUTOTRAINER_MODE"]) == ("1", "single")
    assert only["MASTER_PORT"] == "23456"


def test_any_program_can_be_a_worker():
    result = autotrainer_command("run", "--nproc", 3, "sh", "-c", '[ "$RANK" != 2 ] || exit 9')
    assert result.returncode == 9


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ([], 2, "required: SCRIPT"),
        (["--nproc", "x", "true"], 2, "invalid int value"),
        (["--nproc", 0, "true"], 1, "--nproc is 0"),
        (["missing.py"], 1, "no script or program 'missing.py'"),
        (["--nproc", 2, "headless"], 1, "needs a first line"),
    ],
)
def test_a_bad_command_is_explained(tmp_path, words, status, message):
    (tmp_path / "headless").write_text("echo hello")
    (tmp_path / "headless").chmod(0o755)
    result = autotrainer_command("run", *words, cwd=tmp_path)
    assert result.returncode == status
    assert message in result.stderr
    assert "Traceback" not in result.stderr


def test_a_rank_that_dies_ends_even_those_that_ignore_sigterm(tmp_path):
    with waiting_job(tmp_path, "signal.signal(signal.SIGTERM, signal.SIG_IGN)") as (
        launcher,
        ranks,
    ):
        os.kill(ranks[1], signal.SIGKILL)
        assert "rank 1 of 2 was ended by signal 9" in launcher.communicate(timeout=25)[1]
        assert launcher.returncode == 137


@pytest.fixture
def without_nohup():
    """If the tests run under nohup, the launcher would rightly ignore a hang-up too."""
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, before)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_nothing_outlives_the_launcher(tmp_path, without_nohup, number):
    with waiting_job(tmp_path) as (launcher, _):
        launcher.send_signal(number)
        assert launcher.wait(timeout=60) == (-9 if number == signal.SIGKILL else 128 + number)


def test_after_a_signal_every_rank_has_time_to_save(tmp_path):
    save = "(time.sleep(4 * int(os.environ['RANK'])), say('saved'), sys.exit(75))"
    with waiting_job(tmp_path, f"signal.signal(signal.SIGUSR1, lambda *_: {save})") as (
        launcher,
        _,
    ):
        launcher.send_signal(signal.SIGUSR1)
        assert [launcher.stdout.readline() for _ in range(2)] == ["saved\n"] * 2
        assert launcher.wait(timeout=60) == 75
        assert launcher.stderr.read() == ""


@pytest.mark.parametrize(("second", "status"), [(75, 75), (0, 75), (3, 3)])
def test_a_preemption_is_no_failure_unless_a_rank_fails_to_save(second, status):
    ending = f'[ "$RANK" = 0 ] && exit 75; sleep 0.5; exit {second}'
    result = autotrainer_command("run", "--nproc", 2, "sh", "-c", ending)
    assert result.returncode == status
    assert ("was preempted, and has stopped cleanly" in result.stdout) == (status == 75)
    assert ("rank 1 of 2 failed" in result.stderr) == ("fail" in result.stderr) == (status == 3)


LONERS = {
    "plain": "print('trained')",
    "with a dashboard": "import socket; board = socket.create_server(('127.0.0.1', 0))",
}
OWN_GROUP = """import os, torch
rank = int(os.environ['RANK'])
torch.distributed.init_process_group('gloo', f'file://{__file__}.store', rank=rank, world_size=2)"""


@pytest.mark.parametrize("code", [*LONERS.values(), OWN_GROUP], ids=[*LONERS, "own group"])
def test_workers_that_never_meet_are_named(tmp_path, code):
    path = script(tmp_path, f"{code}\nimport time; time.sleep(3)")
    result = autotrainer_command("run", "--nproc", 2, path, check=True)
    assert ("2 ranks never joined a process group" in result.stderr) == (code != OWN_GROUP)


def test_the_third_ctrl_c_kills(tmp_path):
    with waiting_job(tmp_path, "signal.signal(signal.SIGINT, lambda *_: say('no'))") as (
        launcher,
        _,
    ):
        for _ in range(2):
            launcher.send_signal(signal.SIGINT)
            assert [launcher.stdout.readline() for _ in range(2)] == ["no\n"] * 2
        launcher.send_signal(signal.SIGINT)
        assert launcher.wait(timeout=60) == 130
