"""A trial's time limit. It is checked between steps, since an exception that a signal raises could
land anywhere: while a lock is held, in a destructor, or in the middle of a compile."""

import time


class OutOfTime(TimeoutError):
    """The error that ends a trial whose time is up."""


class Deadline:
    def __init__(self, seconds: float) -> None:
        self._end = time.monotonic() + seconds

    def remaining(self) -> float:
        return self._end - time.monotonic()

    def check(self) -> None:
        if self.remaining() <= 0:
            raise OutOfTime("the trial did not finish in time; raise timeout_s if it is only slow")
