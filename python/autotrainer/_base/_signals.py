"""Holds back Ctrl-C during clean-up, which must not be cut short."""

import signal
import threading
from collections.abc import Iterator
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
