"""Calls a data set's `__getitem__` on several threads, where that is safe and measured to pay.

The threads work only while their batch is waited for, and put each sample in its place. So the data
set is as live as without them, and the batches are the same.
"""

import contextvars
import enum
import statistics
import threading
from typing import Any

import torch
from torch.utils.data import Subset

from autotrainer._base._log import fall_back
from autotrainer._base._native import native
from autotrainer._base._object_state import Uncopyable
from autotrainer._base._reach import CODE
from autotrainer._data._fingerprint import Fingerprint, Memo
from autotrainer._data._indices import behaves_as
from autotrainer._data._parts._hooks import current
from autotrainer._data._parts._observed import ObservedCode
from autotrainer._data._workers._large_tables import LargeTables
from autotrainer._model._random import Generators

_MOST_THREADS = 32
# The guards take about a millisecond, and a sample must take longer than passing on the GIL does.
_LEAST_SECONDS, _LEAST_SECONDS_A_SAMPLE = 0.005, 1e-4
_TRIAL_BATCHES = 3  # They are timed this often with threads, and as often without.
_LEAST_GAIN, _CLEAR_GAIN = 1.2, 2.5  # The second ends the trial early.


class _Stage(enum.Enum):
    WAITING = enum.auto()  # The data set's own code has not been slow yet.
    DUE = enum.auto()  # The next batch is watched.
    ON_TRIAL = enum.auto()
    ON = enum.auto()
    OFF = enum.auto()


def _may_start_threads() -> bool:
    """Each thread has its own modes of torch, which begin as these. Beside another thread's
    loop, the random generators could not be watched."""
    if threading.current_thread() is not threading.main_thread():
        return False
    is_plain = not torch.is_inference_mode_enabled() and not torch.is_autocast_enabled("cpu")
    return is_plain and torch.get_default_device().type == "cpu"


def _fetches_singly(dataset: Any) -> bool:
    while behaves_as(dataset, Subset):
        dataset = dataset.dataset
    return not getattr(dataset, "__getitems__", None)


def _on_threads(dataset: Any, indices: list[Any], count: int) -> list[Any]:
    """Return the samples in their order. If some fail, raise the first one's error."""
    samples: list[Any] = [None] * len(indices)
    errors: dict[int, BaseException] = {}
    due, handler, has_gradients = (
        iter(range(len(indices))),
        current.handler,
        torch.is_grad_enabled(),
    )

    def work() -> None:
        current.handler = handler
        torch.set_grad_enabled(has_gradients)
        for position in due:
            try:
                samples[position] = dataset[indices[position]]
            except BaseException as error:
                errors[position] = error
            if errors:
                return

    contexts = [contextvars.copy_context() for _ in range(min(count, len(indices)) - 1)]
    threads = [threading.Thread(target=each.run, args=[work], daemon=True) for each in contexts]
    for thread in threads:
        thread.start()
    work()
    for thread in threads:
        thread.join()
    if errors:
        interruptions = (error for error in errors.values() if not isinstance(error, Exception))
        raise next(interruptions, errors[min(errors)])
    return samples


class _Guard:
    """Tells whether making one batch has drawn random numbers or changed the data set."""

    def __init__(self, dataset: Any, indices: list[Any], number: int) -> None:
        self._arguments = {"the data set": dataset}, indices, number, Memo()
        self.before = Fingerprint(*self._arguments)
        self.code = {
            id(getattr(v, "__code__", v)) for v in self.before.held.values() if isinstance(v, CODE)
        }
        self.code.update(id(type(value)) for value in self.before.held.values())
        self.generators = Generators([])
        self.states = self.generators.read()

    def obstacle(self) -> str:
        if not self.generators.are_at(self.states):
            return "it draws random numbers, whose order threads would change"
        try:
            changed = Fingerprint(*self._arguments).difference(self.before.marks)
        except Uncopyable as cause:
            return _for_threads(cause)
        return f"making a batch changes {changed}" if changed else ""


def _for_threads(cause: Exception) -> str:
    return str(cause).replace("workers", "threads")


class FetchThreads:
    """Decides for one loader whether its samples are made on threads, and makes them."""

    def __init__(self) -> None:
        self._stage, self._count, self._number = _Stage.WAITING, 0, 0
        self._code: set[int] = set()  # The functions and classes that were found safe.
        self._seconds: tuple[list[float], list[float]] = ([], [])  # Without and with threads.
        self._was_threaded = False
        self.verdict = ""  # What was decided and why, once that is known.

    @property
    def is_due_for_watching(self) -> bool:
        return self._stage is _Stage.DUE

    def watch(self, dataset: Any, indices: Any, code: ObservedCode, fetch: Any) -> Any:
        """Make the samples with `fetch`, which `code` observes, and decide if threads are safe."""
        try:
            if type(indices) is not list or not _fetches_singly(dataset):
                raise Uncopyable("it makes its samples a batch at a time")
            guard = _Guard(dataset, indices, self._number)
            tables = LargeTables(guard.before.large.values())
        except Exception as cause:
            self._decide(_Stage.OFF, _for_threads(cause))
            return fetch()
        samples = fetch()
        obstacle = guard.obstacle() or code.obstacle_to_threads()
        if written := tables.changed():
            obstacle = f"making a batch changes {written}"
        self._code |= guard.code
        self._decide(_Stage.OFF if obstacle else _Stage.ON_TRIAL, obstacle)
        return samples

    def _decide(self, stage: _Stage, reason: str) -> None:
        self._stage, self._seconds = stage, ([], [])
        if stage is _Stage.OFF:
            self.verdict = f"the data set's own code gets no threads: {reason}"
        elif stage is _Stage.ON:
            self.verdict = f"the data set's own code runs on {self._count} threads: {reason}"

    @property
    def have_run(self) -> bool:
        return self._was_threaded

    def are_due(self, indices: Any) -> bool:
        alone, threaded = self._seconds
        is_their_turn = self._stage is _Stage.ON_TRIAL and len(threaded) <= len(alone)
        is_due = is_their_turn or self._stage is _Stage.ON
        return is_due and type(indices) is list and _may_start_threads()

    def samples(self, dataset: Any, indices: list[Any]) -> list[Any] | None:
        """Return the samples, or None if they must be made without threads."""
        self._number += 1
        try:
            guard = _Guard(dataset, indices, self._number)
        except Exception as cause:
            self._give_up(_for_threads(cause))
            return None
        if not guard.code <= self._code or not _fetches_singly(dataset):
            self._stage = _Stage.DUE
            return None
        try:
            samples = _on_threads(dataset, indices, self._count)
        except Exception:
            samples = None  # One thread raises the error again, unless the threads caused it.
        if obstacle := guard.obstacle():
            guard.generators.write(guard.states)
            self._give_up(f"{obstacle}. One batch's samples were therefore made twice")
            return None
        self._was_threaded = samples is not None
        return samples

    def _give_up(self, reason: str) -> None:
        self._stage = _Stage.OFF
        fall_back("native_loader", f"the data set's own code gets no more threads: {reason}")

    def note(self, samples: int, seconds: float, own_seconds: float, cpu_seconds: float) -> None:
        """Take an unwatched batch's times: in all, in the data set's own code, and on the CPU."""
        was_threaded, self._was_threaded = self._was_threaded, False
        least = max(_LEAST_SECONDS, samples * _LEAST_SECONDS_A_SAMPLE, seconds / 2)
        if self._stage is _Stage.WAITING and samples > 1 and own_seconds >= least:
            # Threads that mostly wait for a disk or a network may outnumber the cores.
            busy = min(1, max(cpu_seconds / seconds, 1 / _MOST_THREADS))
            self._count = min(_MOST_THREADS, round((1 + native.spare_cores()) / busy))
            self._stage = _Stage.DUE if self._count > 1 else _Stage.WAITING
        elif self._stage is _Stage.ON_TRIAL:
            self._seconds[was_threaded].append(seconds / samples)
            self._judge()

    def _judge(self) -> None:
        if not (rounds := min(map(len, self._seconds))):
            return
        alone, threaded = map(statistics.median, self._seconds)
        if rounds >= _TRIAL_BATCHES or alone >= _CLEAR_GAIN * threaded:
            stage = _Stage.ON if alone >= _LEAST_GAIN * threaded else _Stage.OFF
            self._decide(stage, f"a batch is {alone / threaded:.1f} times as fast with them")
