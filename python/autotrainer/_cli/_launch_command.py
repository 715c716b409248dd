"""The command `run`, which starts a script as one process or as the workers of a job."""

import argparse
import errno
import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

from autotrainer import _core
from autotrainer._base._ranks import world_size
from autotrainer._cli import _sbatch, _tuning


def add_options(command: argparse.ArgumentParser) -> None:
    command.usage = (
        "autotrainer run [--tune [--report FILE] [--plan FILE]] [--nproc N] [--own-gpu-first] "
        "[-m] SCRIPT [ARGS]"
    )
    _tuning.add_options(command)
    add = command.add_argument
    add("--nproc", type=int, metavar="N", help="by default, one for each GPU; with --tune, one")
    add("--own-gpu-first", **_sbatch.OWN_GPU_FIRST)
    add("-m", dest="is_module", action="store_true", help="SCRIPT is a module, as in python -m")
    add(
        "command",
        nargs=argparse.REMAINDER,
        metavar="SCRIPT [ARGS]",
        help="a Python script or any program, and its arguments",
    )


def _command(words: list[str], is_module: bool) -> list[bytes]:
    python, script, *rest = map(os.fsencode, [sys.executable, *words])
    return [python, b"-m", script, *rest] if is_module else _core.command_for(script, rest, python)


def _become(command: list[bytes]) -> NoReturn:
    """Replace this process with the command, as a shell would start it."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these two for itself.
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execv(command[0], command)
    except OSError as error:
        remedy = "Check the file and its interpreter."
        if error.errno == errno.ENOEXEC:
            remedy = "A script needs a first line such as #!/bin/sh."
        raise OSError(f"Cannot run {os.fsdecode(command[0])}: {error.strerror}. {remedy}") from None


def run(arguments: argparse.Namespace) -> int:
    words = arguments.command[arguments.command[:1] == ["--"] :]
    if not words:
        arguments.usage_error("the following arguments are required: SCRIPT")
    _tuning.check_usage(arguments)
    command = _command(words, arguments.is_module)
    if arguments.tune:
        _tuning.pass_on(arguments, None if arguments.is_module else Path(words[0]))
        # Even a lone worker gets RANK and LOCAL_RANK, which many scripts take as a call for DDP.
        if arguments.nproc is None and world_size() == 1:
            _become(command)
    os.environ.setdefault("PYTHONUNBUFFERED", "1")  # A killed rank would lose its buffered lines.
    return _core.run(command, arguments.nproc, arguments.own_gpu_first)
