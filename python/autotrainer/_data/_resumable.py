"""Adapts a loader's workers to a run that SIGTERM may stop and a checkpoint may resume."""

import os
import signal
import threading
from collections.abc import Callable

from autotrainer._data._loader import Loader, PreparedLoader, is_native_whole


def _await_the_parents_term() -> None:
    while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
        pass
    os._exit(0)


class _SurvivesTerm:
    """A worker_init_fn that ignores a scheduler's SIGTERM, so that the run can save first."""

    def __init__(self, own: Callable[[int], None] | None) -> None:
        self._own = own

    def __call__(self, worker: int) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=_await_the_parents_term, daemon=True).start()
        if self._own is not None:
            self._own(worker)


def make_resumable(loader: Loader) -> Loader:
    """Make workers survive SIGTERM and restart each epoch. Persistent workers keep random generator
    states that no checkpoint can reach."""
    if isinstance(loader, PreparedLoader):
        vars(loader).update(persistent_workers=False, _seeds_once=False)
        if loader._adds_workers:
            loader._starts_worker = _SurvivesTerm(None)
        elif loader.num_workers and not (loader._native and is_native_whole(loader)):
            loader.worker_init_fn = _SurvivesTerm(loader.worker_init_fn)
    return loader
