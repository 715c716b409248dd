"""Models, data and loops that several tests use."""

import os
import random
import resource
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from autotrainer._base._native import native
from autotrainer._speed._apply import apply_settings

ROOT = Path(__file__).parents[1]
NEEDS_A_GPU = {"pin_memory", "cudnn_benchmark", "tf32", "fp16", "cuda_graph"}


def conv_net(dropout=0.0):
    torch.manual_seed(0)
    convolution = nn.Conv2d(3, 8, 3, bias=False)
    head = nn.Flatten(), nn.Dropout(dropout), nn.Linear(8 * 4 * 4, 5)
    return nn.Sequential(convolution, nn.BatchNorm2d(8), nn.Tanh(), *head)


def images(count):
    return torch.randn(count, 3, 6, 6), torch.randint(5, (count,))


def image_loader(count=30, **options):
    return DataLoader(
        TensorDataset(*images(count)), **{"batch_size": 8, "shuffle": True, **options}
    )


def plain_step(model, optimizer, x, y):
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    return loss.item()


def force(model, optimizer=None, **changes):
    """Applies settings as if they had won a search, which no test can count on."""
    settings = native.current_backend()
    for name, value in changes.items():
        setattr(settings, name, value)
    apply_settings(model, optimizer, settings, {})


def trial_with(report, change):
    """Returns the trial in which `change` was first tried."""
    return next(trial for trial in report.trials if change in trial.label)


def assert_same_weights(first, second, tolerance=0.0):
    torch.testing.assert_close(
        first.state_dict(), second.state_dict(), rtol=0, atol=tolerance, check_device=False
    )


def seed_everything(seed=0):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def next_random_numbers():
    return random.random(), np.random.rand(), torch.rand(()).item()


def _invocation(command, variables):
    environment = {**os.environ, **{name: str(value) for name, value in (variables or {}).items()}}
    return {"args": list(map(str, command)), "env": environment, "text": True}


def run(*command, variables=None, check=False, **options):
    given = {**_invocation(command, variables), **options}
    result = subprocess.run(**given, capture_output=True, timeout=900)
    assert not (check and result.returncode), result.stdout + result.stderr
    return result


def python(*arguments, **options):
    return run(sys.executable, *arguments, **options)


def autotrainer_command(*arguments, **options):
    return python("-m", "autotrainer", *arguments, **options)


@contextmanager
def started(*command, variables=None):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(**_invocation(command, variables), **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def script(folder, code):
    path = folder / "train.py"
    path.write_text(textwrap.dedent(code))
    return path


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True


@contextmanager
def cluster_folder():
    """Yields a folder for SLURM. munge refuses pytest's folders, as others cannot enter them."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        yield Path(name)


def free_port(count=1):
    """Returns the first of `count` free ports in a row, below those that the kernel assigns."""
    while True:
        first = random.SystemRandom().randrange(10000, 20000)
        with suppress(OSError):
            for port in range(first, first + count):
                socket.create_server(("127.0.0.1", port)).close()
            return first


@contextmanager
def room_for(size):
    """Makes a write fail beyond `size` bytes of a file, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    # An import within the block would cache half its bytecode, and break later runs.
    before, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        sys.dont_write_bytecode = before
