"""What a loader needs in a run that a signal may stop."""

import os
import signal
import threading
from collections.abc import Callable

from autotrainer._data._loader import Loader, PreparedLoader


def _await_the_parents_term() -> None:
    while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
        pass
    os._exit(0)


class _SurvivesTerm:
    """A scheduler's SIGTERM reaches the workers too, and the run needs them until it has saved."""

    def __init__(self, own: Callable[[int], None] | None) -> None:
        self._own = own

    def __call__(self, worker: int) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=_await_the_parents_term, daemon=True).start()
        if self._own is not None:
            self._own(worker)


def make_resumable(loader: Loader) -> Loader:
    """Persistent workers carry their random streams on, where no checkpoint can reach them."""
    if isinstance(loader, PreparedLoader):
        vars(loader).update(persistent_workers=False, _seeds_once=False)
        if loader.num_workers and not loader._native:
            loader.worker_init_fn = _SurvivesTerm(loader.worker_init_fn)
    return loader
