"""How ranks that each work at their own pace reach one another: through the group's store."""

import itertools
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from autotrainer import _core

_numbers = itertools.count()
_POLL_SECONDS = 0.02


class Coordinator:
    """With one rank it has no store, and waits for no one."""

    def __init__(self, peers: _core.Peers) -> None:
        self.peers = peers
        self.store: Any = None
        self.watches = False  # Whether a signal stops the work.
        self._stopped, self._arrivals = False, 0
        if peers.size > 1:
            from autotrainer._base import _compat  # A search for an estimator needs no torch.

            prefix = f"autotrainer/search/{next(_numbers)}"
            self.store = sys.modules["torch.distributed"].PrefixStore(
                prefix, _compat.default_store()
            )

    def _await(self, key: str, count: int) -> None:
        """No collective, whose time limit a long trial could pass."""
        while self.store is not None and self.store.add(key, 0) < count:
            self.is_stopped()
            time.sleep(_POLL_SECONDS)

    @contextmanager
    def turn(self) -> Iterator[None]:
        if self.store is not None:
            self._await("served", self.store.add("tickets", 1) - 1)
        try:
            yield
        finally:
            if self.store is not None:
                self.store.add("served", 1)

    def stop(self) -> None:
        self._stopped = True
        if self.store is not None:
            self.store.add("stop", 1)

    def is_stopped(self) -> bool:
        if not self._stopped and self.watches and _core.preempted():
            self.stop()
        return self._stopped or (self.store is not None and self.store.add("stop", 0) > 0)

    def gather(self, message: str) -> list[str]:
        """Every rank's message, once all have come."""
        if self.store is None:
            return [message]
        self._arrivals += self.peers.size
        self.store.add("arrived", 1)
        self._await("arrived", self._arrivals)
        messages: list[str] = [""] * self.peers.size
        sys.modules["torch.distributed"].all_gather_object(messages, message)
        return messages
