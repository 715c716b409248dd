"""Holds back signals during clean-up and forks, and keeps the script's handlers out of a worker."""

import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any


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


@contextmanager
def blocked() -> Iterator[Iterable[int]]:
    """Block all signals to this thread, and yield those that were blocked before. A process that
    is forked in the block runs no handler before it calls `drop_handlers`."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        yield before
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def drop_handlers(mask: Iterable[int]) -> None:
    """Give each signal that is not ignored its default action, and block only those of `mask`.
    Python does not know of the handlers that C code installed, so none can be skipped."""
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
