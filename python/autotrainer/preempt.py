"""Turns a job scheduler's warning signal into a flag, which a loop can act on when it chooses."""

import signal
from collections.abc import Iterable

from autotrainer import _core

__all__ = ["preempted", "reset", "restore", "watch"]

_SIGNALS = ("SIGUSR1", "SIGUSR2", "SIGTERM")


def _number(given: str | int) -> int:
    names = list(signal.Signals.__members__)
    if isinstance(given, str):
        return signal.Signals[_core.choose("signal", given, names)]
    return signal.Signals(given)


def watch(signals: Iterable[str | int] = _SIGNALS) -> list[str]:
    """Have these signals only set the flag. Returns the names of those not watched before."""
    wanted = [signals] if isinstance(signals, str | int) else signals
    return [signal.Signals(n).name for n in _core.watch_signals(list(map(_number, wanted)))]


def preempted() -> bool:
    """Return whether a watched signal has come since the last `reset`."""
    return _core.preempted()


def reset() -> None:
    """Clear the flag."""
    _core.reset_preempted()


def restore() -> None:
    """Give every watched signal the handler that it had."""
    _core.restore_signals()
