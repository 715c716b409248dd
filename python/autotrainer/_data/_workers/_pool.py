"""Forked processes that work ahead, and whose hanging or death does the program no harm.

A DataLoader's workers would not do. Their death raises from a signal handler in whatever code is
running, and one that dies while it writes to their common queue blocks the reader for ever.
"""

import ctypes
import gc
import itertools
import math
import os
import queue
import signal
import socket
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.context import ForkProcess
from typing import Any, NamedTuple

import torch

from autotrainer._base import _compat, _signals
from autotrainer._base._object_state import Uncopyable
from autotrainer._data._workers._slots import Slot
from autotrainer._parallel._isolation import take_own_file_positions

_GRACE = 5.0  # The seconds in which a worker that is no longer needed may finish its task.
_PR_SET_PDEATHSIG = 1


class Job(NamedTuple):
    """What each worker does. `on_error` turns an error of a task into its result."""

    start: Callable[[int], None]
    work: Callable[[Any], Any]
    on_error: Callable[[BaseException], Any]


class _Worker(ForkProcess):
    """A process with a slot for each task that it may have. A byte on the line passes the next slot
    to the other side, so that neither side can block in the middle of a message."""

    def __init__(self, job: Job, number: int, depth: int) -> None:
        super().__init__(daemon=True)
        self._job, self._number, self._program = job, number, os.getpid()
        self.slots = [Slot() for _ in range(depth)]
        self.line, self._far_end = socket.socketpair()
        for end in (self.line, self._far_end):
            end.setblocking(True)  # The script may have set a default timeout.

    def start(self) -> None:
        # A collection in the new process, before it has frozen the program's garbage, would abort
        # it on the first GPU tensor.
        self._collects = gc.isenabled()
        gc.disable()
        try:
            with self._far_end, _signals.blocked() as self._mask:
                super().start()
        finally:
            self._resume_collecting()

    def _resume_collecting(self) -> None:
        if self._collects:
            gc.enable()

    def terminate(self) -> None:
        self.kill()  # The program's exit waits for this, and SIGTERM may be ignored.

    def run(self) -> None:
        try:
            self._detach()
            self._job.start(self._number)
            self._serve()
        finally:
            with suppress(Exception):
                sys.stdout.flush()
            os._exit(0)  # The program's threads and exit handlers are not this process's.

    def _detach(self) -> None:
        _signals.drop_handlers(self._mask)
        # The kernel then ends this process with the program, even if it hangs.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        if os.getppid() != self._program:
            os._exit(0)
        gc.freeze()  # The program's garbage is the program's to finalize.
        self._resume_collecting()
        torch.set_num_threads(1)
        take_own_file_positions()
        _compat.forget_worker_info()

    def _serve(self) -> None:
        for slot in itertools.cycle(self.slots):
            if not self._far_end.recv(1):
                return
            try:
                slot.write(self._job.work(slot.read()()))
            except BaseException as error:  # Even `sys.exit` is for the program to meet.
                slot.write(self._job.on_error(error))
            self._far_end.send(b".", socket.MSG_NOSIGNAL)


_Turns = list[tuple[_Worker, Slot]]
_Ready = queue.SimpleQueue[Callable[[], Any] | Exception]


def _collect(turns: _Turns, ready: _Ready, pins_for: int | None) -> None:
    """Copy the results out in their order. On a thread, that overlaps with the program's step."""
    try:
        if pins_for is not None:
            torch.accelerator.set_device_index(pins_for)
        for worker, slot in itertools.cycle(turns):
            if not _has_answered(worker):
                raise Uncopyable("one of them was ended, by a signal or a crash")
            ready.put(slot.read() if pins_for is None else _pinned(slot.read()()))
    except Exception as error:
        ready.put(error.with_traceback(None))


def _has_answered(worker: _Worker) -> bool:
    with suppress(ConnectionError):
        return bool(worker.line.recv(1))
    return False


def _pinned(result: Any) -> Callable[[], Any]:
    pinned = _compat.pinned(result)
    return lambda: pinned


def _end(workers: list[_Worker], collector: threading.Thread, program: int) -> None:
    if os.getpid() != program:
        return
    for worker in workers:
        worker.line.shutdown(socket.SHUT_RDWR)
    deadline = time.monotonic() + _GRACE
    for worker in workers:
        if worker.pid is not None:
            worker.join(max(0, deadline - time.monotonic()))
            worker.kill()
            worker.join(_GRACE)
    if collector.is_alive() and collector is not threading.current_thread():
        collector.join(_GRACE)
    for worker in workers:
        worker.line.close()
        for slot in worker.slots:
            slot.close()


class Pool:
    """Works on `tasks`, `depth` of them ahead for each worker. The workers end with `close`, or
    when the pool is dropped."""

    def __init__(self, job: Job, tasks: Iterator[Any], count: int, depth: int, pins: bool) -> None:
        self._job, self._tasks, self._program = job, tasks, os.getpid()
        self._workers = [_Worker(job, number, depth) for number in range(count)]
        turns = [(worker, worker.slots[n]) for n in range(depth) for worker in self._workers]
        self._turns, self._ready = itertools.cycle(turns), _Ready()
        device = torch.accelerator.current_device_index() if pins else None
        arguments = turns, self._ready, device
        collector = threading.Thread(target=_collect, args=arguments, daemon=True)
        self.close = weakref.finalize(self, _end, self._workers, collector, self._program)
        for worker in self._workers:
            worker.start()
        collector.start()
        for _ in turns:
            self._submit()

    def _submit(self) -> None:
        for task in itertools.islice(self._tasks, 1):
            worker, slot = next(self._turns)
            slot.write(task)
            with suppress(ConnectionError):  # Its death is reported when its result is due.
                worker.line.send(b".", socket.MSG_NOSIGNAL)

    def take(self, patience: float) -> Any:
        """Return the next result, or kill the workers and return None if `patience` seconds pass.
        An error that the script's signal handler raises during the wait is passed on."""
        if os.getpid() != self._program:
            return self._job.on_error(Uncopyable("the pass has gone on in a forked process"))
        if (ready := self._wait(patience)) is None:
            for worker in self._workers:
                worker.kill()
            return None
        if isinstance(ready, Exception):
            return self._job.on_error(ready)
        try:
            self._submit()
            return ready()
        except Exception as error:
            return self._job.on_error(error)

    def _wait(self, patience: float) -> Callable[[], Any] | Exception | None:
        # With short waits, the time for which a job was suspended counts as one of them at most.
        waits = math.ceil(patience)
        for _ in range(waits):
            with suppress(queue.Empty):
                return self._ready.get(timeout=patience / waits)
        return None
