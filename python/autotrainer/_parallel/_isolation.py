"""Runs a user's code in a forked process, where it can look at data and change nothing."""

import multiprocessing.connection
import os
import signal
import stat
import sys
from collections.abc import Callable
from contextlib import suppress
from fcntl import F_GETFL, fcntl
from pathlib import Path
from typing import Any, TypeVar

import torch

T = TypeVar("T")

_PATIENCE = 30  # Seconds.
_EFFECTS = {"socket.connect", "subprocess.Popen", "os.system", "os.remove", "os.rename", "os.mkdir"}


def _detach(descriptor: int) -> None:
    """Give a file an offset of its own, and cut off a pipe or socket, which reading would drain."""
    kind, flags = os.fstat(descriptor).st_mode, fcntl(descriptor, F_GETFL)
    if stat.S_ISREG(kind) and flags & os.O_ACCMODE != os.O_WRONLY:
        offset = os.lseek(descriptor, 0, os.SEEK_CUR)
        own = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
        os.lseek(own, offset, os.SEEK_SET)
    else:
        own = os.open(os.devnull, os.O_RDWR)
    os.dup2(own, descriptor)
    os.close(own)


def _refuse_effects(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _EFFECTS or (event == "open" and arguments[2] & os.O_ACCMODE != os.O_RDONLY):
        raise PermissionError(event)


def _isolate(keep: int) -> None:
    torch.set_num_threads(1)  # The parent's threads do not exist here.
    for descriptor in {int(path.name) for path in Path("/proc/self/fd").iterdir()} - {keep}:
        with suppress(OSError):  # That was the listing's own.
            _detach(descriptor)
    sys.addaudithook(_refuse_effects)


def in_isolation(work: Callable[[], T]) -> T | None:
    """Return the result of `work`, or None if it fails, takes long, or needs to write or connect."""
    reading, writing = multiprocessing.connection.Pipe(duplex=False)
    with reading, writing:
        try:
            child = os.fork()
        except OSError:
            return None
        if child == 0:
            try:
                _isolate(writing.fileno())
                writing.send(work())
            finally:
                os._exit(0)
        writing.close()
        try:
            result: T | None = reading.recv() if reading.poll(_PATIENCE) else None
        except EOFError:
            result = None
        finally:
            with suppress(ChildProcessError, ProcessLookupError):  # The program may reap children.
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)
    return result
