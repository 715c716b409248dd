"""Real ranks, started in each of the ways that users start them."""

import socket
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from support import ROOT, autotrainer_command, free_port, python, script, started

TRAINING = """
    import torch, autotrainer
    {before}
    model = torch.nn.Linear(1, 1)
    model, loader = autotrainer.prepare(model, torch.utils.data.DataLoader(torch.ones(8, 1), 2))
    model(torch.full((1, 1), float(autotrainer.rank()))).backward()
    autotrainer.print0("steps", len(loader), "gradient", model.weight.grad.item())
    {after}
"""
TRAINED = "steps 2 gradient 0.5"


def training(folder, before="", after=""):
    return script(folder, TRAINING.format(before=before, after=after))


@pytest.mark.parametrize("nproc", [2, 3])
def test_the_suite_that_every_rank_runs(nproc):
    pytest_options = "-x", "-q", "-p", "no:cacheprovider", ROOT / "tests/ranks"
    if nproc > 2:  # Of these slow ones, one cuts the state in three under every strategy.
        pytest_options += "-k", "not test_strategies or the_others_checkpoints"
    result = autotrainer_command(
        "run", "--nproc", nproc, sys.executable, "-m", "pytest", *pytest_options
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_a_one_node_job_listens_on_loopback_only(tmp_path):
    listening = """if True:
        import glob, os
        own = {os.path.basename(os.path.realpath(fd)) for fd in glob.glob("/proc/self/fd/*")}
        rows = [line.split() for table in ("tcp", "tcp6") for line in open(f"/proc/net/{table}")]
        ours = [row for row in rows if f"socket:[{row[9]}]" in own]
        autotrainer.print0(*(row[1] for row in ours if row[3] == "0A"))"""
    result = autotrainer_command(
        "run", "--nproc", 2, training(tmp_path, "autotrainer.barrier()", listening)
    )
    *_, trained, addresses = result.stdout.splitlines()
    assert (trained, result.stderr) == (TRAINED, "")
    assert "DDP on 2 ranks" in result.stdout
    assert [address.split(":")[0] for address in addresses.split()] == ["0100007F"] * 2


@pytest.mark.parametrize("launcher", [[], ["-m", "autotrainer", "run"]], ids=["bare", "with ours"])
def test_torchrun(tmp_path, launcher):
    # torchrun's own store would listen on every interface, so it meets through a file.
    meeting = "store_type=file,is_host=1"
    options = "--nproc-per-node=2", "--rdzv-backend=c10d", "--local-addr=127.0.0.1"
    file = f"--rdzv-endpoint={tmp_path / 'meeting'}", f"--rdzv-conf={meeting}"
    result = python("-m", "torch.distributed.run", *options, *file, *launcher, training(tmp_path))
    assert TRAINED in result.stdout, result.stderr


def test_a_group_that_the_user_made_is_reused(tmp_path):
    code = f"""
        import torch, torch.distributed as dist, autotrainer

        def work(rank):
            dist.init_process_group("gloo", "file://{tmp_path}/meeting", rank=rank, world_size=2)
            group = dist.group.WORLD
            model = autotrainer.prepare(torch.nn.Linear(1, 1))
            model(torch.full((1, 1), float(rank))).backward()
            autotrainer.print0(model.process_group is group, model.weight.grad.item())
            dist.destroy_process_group()

        if __name__ == "__main__":
            torch.multiprocessing.spawn(work, nprocs=2)
    """
    result = python(script(tmp_path, code), variables={"GLOO_SOCKET_IFNAME": "lo"})
    assert result.stdout.endswith("True 0.5\n"), result.stderr


def test_the_rank_that_failed_first_gives_the_status_though_it_exits_last(tmp_path):
    slow_exit = (
        "import atexit, os, time; os.environ['RANK'] == '1' and atexit.register(time.sleep, 1.5)"
    )
    failure = "del model; autotrainer.rank() == 1 and exit(7); autotrainer.barrier()"
    result = autotrainer_command("run", "--nproc", 2, training(tmp_path, slow_exit, failure))
    assert result.returncode == 7
    assert "rank 1 of 2 failed with exit status 7" in result.stderr.splitlines()[-1]


def test_the_first_error_is_shown_while_the_others_wait_for_gradients(tmp_path):
    failure = "assert autotrainer.rank() != 2, 'bad batch'; model(torch.ones(1, 1)).backward()"
    result = autotrainer_command("run", "--nproc", 3, training(tmp_path, after=failure))
    assert result.returncode == 1
    assert "bad batch" in next(line for line in result.stderr.splitlines() if "Error:" in line)
    assert "rank 2 of 3 failed" in result.stderr


def waiting_rank(stack, path, rank, world, port, timeout):
    place = {"RANK": rank, "WORLD_SIZE": world, "MASTER_PORT": port, "AUTOTRAINER_TIMEOUT": timeout}
    return stack.enter_context(started(sys.executable, path, variables=place))


def test_a_failed_rendezvous_names_the_address_and_the_missing_ranks(tmp_path):
    path, port, empty_port = (
        script(tmp_path, "import autotrainer; autotrainer.barrier()"),
        free_port(),
        free_port(),
    )
    with ExitStack() as stack, socket.create_server(("127.0.0.1", 0)) as taken:
        expected = {
            f"Rank 0 of 5 has waited 15 s at 127.0.0.1:{port} for ranks 1, 3-4.": (0, 5, port, 15),
            f"at 127.0.0.1:{port} for ranks 1, 3-4; rank 0 does not answer": (2, 5, port, 600),
            f"at 127.0.0.1:{empty_port} for rank 0; rank 0 does not answer": (1, 2, empty_port, 1),
            "Address already in use. Set AUTOTRAINER_PORT": (0, 2, taken.getsockname()[1], 600),
        }
        ranks = {text: waiting_rank(stack, path, *place) for text, place in expected.items()}
        for text, rank in ranks.items():
            assert text in rank.communicate(timeout=120)[1].splitlines()[-1]


AUTO_LAUNCHED = """
    import os, sys, torch, autotrainer
    from autotrainer._parallel import _launch

    with_gpus = _launch.auto_launch
    _launch.auto_launch = lambda _: with_gpus(2)
    os.chdir("/")
    try:
        autotrainer.prepare(torch.nn.Linear(1, 1), auto_launch=sys.argv[1:] != ["off"])
    finally:
        autotrainer.print0("world", autotrainer.world_size(), sys.argv[1:], sys.flags.optimize)
        autotrainer.barrier()
    sys.exit(5)
"""


@pytest.mark.parametrize(
    ("command", "line"),
    [
        (["-O", "train.py", "a b", "--nproc"], "world 2 ['a b', '--nproc'] 1"),
        (["train.py", "off"], "world 1 ['off'] 0"),
        (["-m", "train"], "world 1 [] 0"),
        (["-c", "import runpy; runpy.run_path('train.py', run_name='__main__')"], "world 1 [] 0"),
    ],
)
def test_auto_launch_reruns_only_a_plain_script(tmp_path, command, line):
    assert Path(script(tmp_path, AUTO_LAUNCHED)).name == "train.py"
    result = python(*command, cwd=tmp_path)
    assert [each for each in result.stdout.splitlines() if each.startswith("world")] == [line]
    assert result.returncode == 5


@pytest.mark.parametrize("attempt", range(3))
def test_a_job_that_ends_right_after_a_collective_does_not_abort(tmp_path, attempt):
    """Gloo's threads are made to lag, and the GIL is kept from them."""
    last_words = """if True:
        import os, sys
        for thread in set(map(int, os.listdir("/proc/self/task"))) - {os.getpid()}:
            os.setpriority(os.PRIO_PROCESS, thread, min(19, os.nice(0) + 5))
        sys.setswitchinterval(100)
        torch.distributed.all_reduce(torch.ones(1))
    """
    result = autotrainer_command("run", "--nproc", 2, training(tmp_path, after=last_words))
    assert result.returncode == 0, result.stderr


def test_a_fork_waits_for_a_native_thread_that_runs(tmp_path):
    """Gloo's thread may hold a lock of Python's just after a collective."""
    fork = """if True:
        import os
        from autotrainer._parallel import _group
        answers = [False, True, True]
        _group._is_a_native_thread_running = lambda: answers and answers.pop()
        os.fork() or os._exit(0)
        autotrainer.print0("left", answers)
    """
    result = autotrainer_command("run", "--nproc", 2, training(tmp_path, after=fork), check=True)
    assert result.stdout.endswith("left []\n")


def test_a_run_too_short_for_any_check_fails_at_its_end_if_the_ranks_drifted(tmp_path):
    code = """
        import torch, autotrainer

        def train(averages):
            torch.manual_seed(0)
            model = autotrainer.prepare(torch.nn.Linear(1, 1, bias=False))
            loss = model(torch.full((1, 1), float(autotrainer.rank()))).sum()
            loss.backward() if averages else None
            (grad,) = [model.weight.grad] if averages else torch.autograd.grad(loss, model.weight)
            model.weight.data -= grad
            return model

        right = train(True)
        if autotrainer.is_main():
            right.load_state_dict({"weight": torch.ones(1, 1)})
        train(False)
        torch.distributed.destroy_process_group()
    """
    result = autotrainer_command("run", "--nproc", 2, script(tmp_path, code))
    assert result.returncode == 1
    (line,) = (line for line in result.stderr.splitlines() if "drifted apart" in line)
    assert "weight differs between rank 0 and rank 1 at the end" in line
    assert "autograd.grad" in line
    assert "warning" not in line
