"""Opens the storage of an Optuna study, so that it survives kill -9 and all ranks see it."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from autotrainer import _core
from autotrainer._study._coordinator import Coordinator

try:
    import optuna
except ImportError as error:
    raise ImportError("The search needs Optuna. Run pip install 'optuna>=4'.") from error
from optuna.storages import journal

__all__ = ["in_memory", "open_study", "optuna", "quiet_optuna"]

_FORMAT = _core.JOURNAL_FORMAT
_ATTRIBUTE = "autotrainer"


class _KernelLock:
    """Locks a journal with flock, and removes the half line that a killed process may have left.
    Optuna's own lock is a file, which such a process would leave behind."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def acquire(self) -> bool:
        self._file = self._path.open("r+b")
        with suppress(OSError):  # Some cluster file systems have no locks; then appends must do.
            fcntl.flock(self._file, fcntl.LOCK_EX)
            self._file.seek(max(0, self._file.seek(0, os.SEEK_END) - 1))
            if self._file.read(1) not in (b"", b"\n"):
                self._file.truncate(self._path.read_bytes().rfind(b"\n") + 1)
        return True

    def release(self) -> None:
        self._file.close()
        del self._file


class _StoreJournal(journal.BaseJournalBackend):
    """A journal in the process group's store, for ranks that were given no file."""

    def __init__(self, store: Any) -> None:
        self._store = store

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        for log in logs:
            self._store.set(f"log/{self._store.add('logs', 1) - 1}", json.dumps(log))

    def read_logs(self, log_number_from: int) -> list[dict[str, Any]]:
        numbers = range(log_number_from, self._store.add("logs", 0))
        return [json.loads(self._store.get(f"log/{number}")) for number in numbers]


def _file_storage(path: Path) -> Any:
    path.parent.mkdir(parents=True, exist_ok=True)
    start = b'{"op_code"'
    with path.open("a+b") as file:
        file.seek(0)
        is_journal = start.startswith(file.read(len(start)))
    try:
        if is_journal:
            lock: Any = _KernelLock(path)
            return journal.JournalStorage(journal.JournalFileBackend(str(path), lock))
    except (ValueError, KeyError, AssertionError):
        pass
    raise ValueError(
        f"{path} is damaged, or is no Optuna journal. Give another path, or remove it."
    )


def _storage_of(storage: Any, coordinator: Coordinator) -> Any:
    if storage is None and coordinator.store is not None:
        return journal.JournalStorage(_StoreJournal(coordinator.store))
    if isinstance(storage, os.PathLike) or (isinstance(storage, str) and "://" not in storage):
        return _file_storage(Path(storage).expanduser().absolute())
    return storage


@contextmanager
def quiet_optuna() -> Iterator[None]:
    before = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(max(before, optuna.logging.WARNING))
    try:
        yield
    finally:
        optuna.logging.set_verbosity(before)


def _check(study: optuna.Study, identity: dict[str, str], resume: bool, place: str) -> None:
    stored = study.user_attrs.get(_ATTRIBUTE, {})
    _core.check_journal(place, stored.get("format", 0), study.study_name, len(study.trials), resume)
    if stored and study.trials:
        _core.require_same(stored["identity"], identity, place)
    elif identity:
        study.set_user_attr(_ATTRIBUTE, {"format": _FORMAT, "identity": identity})


def _forget_if_all_failed(storage: Any, name: str) -> None:
    """Delete a study whose trials all failed, since their cause may have been put right."""
    if storage is not None and name in optuna.get_all_study_names(storage):
        study = optuna.load_study(study_name=name, storage=storage)
        states = {trial.state.name for trial in study.trials}
        if states == {"FAIL"} and study.user_attrs.get(_ATTRIBUTE, {}).get("format") == _FORMAT:
            optuna.delete_study(study_name=name, storage=storage)


@quiet_optuna()
def open_study(
    storage: Any,
    name: str | None,
    identity: dict[str, str],
    resume: bool,
    coordinator: Coordinator,
    **options: Any,
) -> optuna.Study:
    """Return the study, which rank 0 makes or checks before the other ranks open it."""
    opened: list[optuna.Study] = []
    place = "The storage" if "://" in str(storage) else str(storage)  # A URL may hold a password.
    name = options["study_name"] = name or "autotrainer"

    def create() -> int:
        if coordinator.peers.rank == 0:
            kept = _storage_of(storage, coordinator)
            _forget_if_all_failed(kept, name)
            study = optuna.create_study(storage=kept, load_if_exists=True, **options)
            _check(study, identity, bool(resume), place)
            opened.append(study)
        return 0

    def load() -> int:
        if not opened:
            kept = _storage_of(storage, coordinator)
            if name not in optuna.get_all_study_names(kept):
                raise ValueError(f"Not every rank sees {place}. Put it on a shared file system.")
            study = optuna.load_study(study_name=name, storage=kept, pruner=options["pruner"])
            opened.append(study)
        return 0

    _core.least_of(coordinator.peers, create)
    _core.least_of(coordinator.peers, load)
    return opened[0]


@quiet_optuna()
def in_memory(study: optuna.Study) -> optuna.Study:
    """Return a copy of the study that outlives the process group."""
    kept = optuna.create_study(study_name=study.study_name, direction=study.direction)
    kept.add_trials(study.trials)
    return kept
