"""Runs a user's code in a forked process, where it can look at data and change nothing."""

import ctypes
import gc
import mmap
import multiprocessing.connection
import os
import resource
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from fcntl import F_GETFL, fcntl
from pathlib import Path
from typing import Any, TypeVar

import torch

T = TypeVar("T")

_PATIENCE = 15  # Seconds.
_MOST_COPIED_BYTES = 1 << 24
_MAP_FIXED = 0x10
_EFFECTS = {"socket.connect", "subprocess.Popen", "os.system", "os.remove", "os.rename", "os.mkdir"}


def _descriptors() -> dict[int, int | None]:
    """Return this process's descriptors, each with its mode of access if it is a regular file."""
    found = {}
    for link in list(Path("/proc/self/fd").iterdir()):
        with suppress(OSError):  # The listing's own descriptor is closed by now.
            mode = fcntl(int(link.name), F_GETFL) & os.O_ACCMODE
            found[int(link.name)] = mode if link.is_file() else None
    return found


def _reopen(descriptor: int, *, as_null: bool = False) -> None:
    """Make a descriptor read its file from a position of its own, or stand for /dev/null."""
    with suppress(OSError):
        if as_null:
            own = os.open(os.devnull, os.O_RDWR)
        else:
            own = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
            os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
        os.dup2(own, descriptor)
        os.close(own)


def take_own_file_positions() -> None:
    """Reopen the files that are open for reading. A fork shares their positions with its parent,
    and a library may hold one where no search finds it."""
    for descriptor, mode in _descriptors().items():
        if mode == os.O_RDONLY:
            _reopen(descriptor)


def _unshare(start: int, size: int) -> None:
    """Put a private copy in the place of shared memory, or if it is large, make writing fatal."""
    libc, span = ctypes.CDLL(None), (ctypes.c_void_p(start), ctypes.c_size_t(size))
    if size > _MOST_COPIED_BYTES:
        libc.mprotect(*span, mmap.PROT_READ)
        return
    content = ctypes.string_at(start, size)
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
    libc.mmap(*span, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, ctypes.c_long(0))
    ctypes.memmove(start, content, size)


def _shared_memory() -> Iterator[tuple[int, int]]:
    """Yield the start and size of each writable shared mapping that is not a device's."""
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, mode, *_ = line.split()
        is_device = b" /dev/" in line and b" /dev/shm/" not in line and b" /dev/zero" not in line
        if mode == b"rw-s" and not is_device:
            start, end = (int(address, 16) for address in span.split(b"-"))
            yield start, end - start


def _refuse_effects(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _EFFECTS or (event == "open" and arguments[2] & os.O_ACCMODE != os.O_RDONLY):
        raise PermissionError(event)


def _isolate(keep: int) -> None:
    gc.disable()  # The parent's garbage, such as a loader's workers, is the parent's to end.
    torch.set_num_threads(1)  # The parent's threads do not exist here.
    for descriptor, mode in _descriptors().items():
        if descriptor != keep:  # Reading would drain a pipe or a socket.
            _reopen(descriptor, as_null=mode in (None, os.O_WRONLY))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for start, size in _shared_memory():
        _unshare(start, size)
    sys.addaudithook(_refuse_effects)


def in_isolation(work: Callable[[], T]) -> T | None:
    """Return the result of `work`, or None if it fails, takes long, writes or connects."""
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
