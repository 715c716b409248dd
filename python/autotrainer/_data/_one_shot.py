"""Reads the first batch of a loader that may not repeat itself, and keeps it for the next pass."""

import itertools
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import IterableDataset

from autotrainer._base._log import make_log
from autotrainer._data._loader import Loader, is_foreign
from autotrainer._model._random import Generators
from autotrainer._model._undo import SavedData

_RESTARTED = (
    "the stream starts again, since it or a random generator has changed after its first batch was "
    "read for measuring. A source that cannot repeat itself, such as a socket, has lost that batch"
)
_STALE = (
    "the data set has changed after its first epoch was begun for measuring, and that epoch cannot "
    "start again, so it may miss the change. Make the change before prepare"
)


class BegunEpoch:
    """An epoch whose first batch was read early. Until it resumes, a stream looks unread if it
    can, so that the script may still change it."""

    def __init__(self, loader: Loader) -> None:
        self._generator, self._generators = loader.generator, Generators([loader])
        self._unread_states = self._generators.read()
        unread, threads = SavedData(loader, streams=True), set(threading.enumerate())
        with self._generators.kept():
            self._rest = iter(loader)
            self.first = list(itertools.islice(self._rest, 1))
            self._read_states = self._generators.read()
        self._read = self._as_left = SavedData(loader, streams=True)
        is_stream = isinstance(loader.dataset, IterableDataset) and not is_foreign(loader)
        has_own_thread = not loader.num_workers and not threads.issuperset(threading.enumerate())
        self._can_restart = is_stream and not has_own_thread and self._rolls_back(unread)
        if self._can_restart:
            self._as_left = SavedData(loader, streams=True)

    def _rolls_back(self, unread: SavedData) -> bool:
        unread.put_back()
        if not (is_restored := unread.is_restored()):
            self._read.put_back()
        return is_restored

    def resume(self) -> Iterator[Any] | None:
        """Return the epoch from its first batch, or None if the script has outdated it."""
        has_changed = self._as_left.has_changed()
        has_drawn = not self._generators.are_at(self._unread_states)
        if self._can_restart and (has_changed or has_drawn):
            make_log().info(_RESTARTED)
            return None
        if self._can_restart:
            self._read.put_back()
        elif has_changed:
            make_log().warn(_STALE)
        if has_drawn:  # A DataLoader draws its workers' seed whenever an epoch begins.
            torch.empty((), dtype=torch.int64).random_(generator=self._generator)
        else:  # Act as if the epoch began only now.
            self._generators.write(self._read_states)
        return itertools.chain(self.first, self._rest)
