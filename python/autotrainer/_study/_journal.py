"""Opens the storage of an Optuna study, so that it survives kill -9 and all ranks see it."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from autotrainer import _core
from autotrainer._base._log import make_log
from autotrainer._study._coordinator import Coordinator

try:
    import optuna
except ImportError as error:
    raise ImportError("The search needs Optuna. Run pip install 'optuna>=4'.") from error
from optuna.storages import journal

from autotrainer._study._journal_file import _KernelLock, file_storage, mend_journal

# Pickled studies refer to _KernelLock as a name of this module.
__all__ = ["_KernelLock", "hold_study", "in_memory", "open_study", "optuna", "quiet_optuna"]

_FORMAT = _core.JOURNAL_FORMAT
_ATTRIBUTE = _DEFAULT_NAME = "autotrainer"
_SQLITE = "sqlite:///"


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


def journal_path(storage: Any) -> Path | None:
    """Return the path if `storage` names a journal file, and else None."""
    is_path = isinstance(storage, os.PathLike) or (
        isinstance(storage, str) and "://" not in storage
    )
    return Path(storage).expanduser().absolute() if is_path else None


def storage_path(storage: Any) -> Path | None:
    """Return the file of a journal or of an SQLite database, or None for any other storage."""
    if isinstance(storage, str) and storage.startswith(_SQLITE):
        name = storage.removeprefix(_SQLITE).partition("?")[0]
        return Path(name) if name and not name.startswith((":memory:", "file:")) else None
    return journal_path(storage)


def hold_study(storage: Any, name: str | None, peers: _core.Peers) -> _core.RunLock:
    """Return a context in which no other job can search this study, if its storage is a file."""
    study = "" if name in (None, _DEFAULT_NAME) else str(name)
    return _core.RunLock(storage_path(storage), peers, make_log(), study)


def _storage_of(storage: Any, coordinator: Coordinator) -> Any:
    if storage is None and coordinator.store is not None:
        return journal.JournalStorage(_StoreJournal(coordinator.store))
    return file_storage(path) if (path := journal_path(storage)) else storage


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
    name = options["study_name"] = name or _DEFAULT_NAME

    def create() -> int:
        if coordinator.peers.rank == 0:
            if path := journal_path(storage):
                mend_journal(path, name, options["direction"])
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
