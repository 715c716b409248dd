"""Signal handling: a time limit for a trial, and clean-up that Ctrl-C cannot cut short."""

import math
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class OutOfTime(BaseException):
    """A trial's timeout. It is not an `Exception`, which an interrupted compiler would catch."""


def _may_handle(number: int) -> bool:
    """Return whether a handler can be set. That needs the main thread, and no handler installed by
    C code, which could not be put back."""
    in_main = threading.current_thread() is threading.main_thread()
    return in_main and signal.getsignal(number) is not None


@contextmanager
def _handled(number: int, handler: Any) -> Iterator[None]:
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)


def _raise_out_of_time(*_: Any) -> None:
    raise OutOfTime


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Raise OutOfTime after `seconds`. If the program has its own alarm, set no limit."""
    alarm_is_free = _may_handle(signal.SIGALRM) and not signal.getitimer(signal.ITIMER_REAL)[0]
    if math.isinf(seconds) or not alarm_is_free:
        yield
        return
    with _handled(signal.SIGALRM, _raise_out_of_time):
        try:
            # The timer repeats, since an exception that is raised in a destructor is dropped.
            signal.setitimer(signal.ITIMER_REAL, min(max(seconds, 1e-3), 1e8), 2)
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold back Ctrl-C until the block is over."""
    if not _may_handle(signal.SIGINT):
        yield
        return
    caught: list[int] = []
    with _handled(signal.SIGINT, lambda number, _: caught.append(number)):
        yield
    if caught:
        signal.raise_signal(signal.SIGINT)
