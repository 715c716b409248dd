"""Opens a study's journal file: refuses other files, mends a torn one, and names it in errors."""

import fcntl
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from optuna.storages import journal
from optuna.study import StudyDirection

from autotrainer import _core
from autotrainer._base._log import make_log
from autotrainer._study import _repair

_HEAD_BYTES = 1 << 20


class _KernelLock:
    """Locks a journal with flock for one append, and removes the half line that a killed process
    may have left. Optuna's own lock is a file, which such a process would leave behind."""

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


class _JournalFile(journal.JournalFileBackend):
    def __init__(self, path: Path) -> None:
        lock: Any = _KernelLock(path)
        super().__init__(str(path), lock)
        self._path = path

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        append = super().append_logs
        _core.write_naming(self._path, lambda: append(logs))


class _Records(journal.BaseJournalBackend):
    """A journal in memory, on which Optuna can try records before they are written."""

    def __init__(self, records: list[_repair.Record]) -> None:
        self._records = records

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        self._records += logs

    def read_logs(self, log_number_from: int) -> list[dict[str, Any]]:
        return self._records[log_number_from:]


def _read_journal(path: Path) -> bytes:
    """Return the file's content. Another kind of file is refused by its start, however large."""
    with path.open("a+b") as file:
        with suppress(OSError):  # Another study's job may be appending.
            fcntl.flock(file, fcntl.LOCK_SH)
        file.seek(0)
        head = file.read(_HEAD_BYTES)
        has_begun = _repair.RECORD_START.startswith(head.strip()[: len(_repair.RECORD_START)])
        if not has_begun and not _repair.read_records(head)[0]:
            raise ValueError("It has no record.")
        return head + file.read()


def _mend(path: Path, study: str, direction: str) -> None:
    content = _read_journal(path)
    found, torn = _repair.read_records(content)
    records = _repair.with_lost_studies(found, study, StudyDirection[direction.upper()].value)
    records = _repair.with_lost_trials(records, len(torn) == 1)
    records = _repair.without_doubtful_results(records) if torn else records
    journal.JournalStorage(_Records(records))
    if not torn and len(records) == len(found) == content.count(b"\n") and content[-1:] in b"\n":
        return
    # A kill leaves half a last line, which is routine and holds nothing that was ever read.
    is_routine = not content.endswith(b"\n") and torn == [len(content.splitlines())]
    if (torn and not is_routine) or records != found:
        copy = _core.write_new_file(path.parent, os.fsencode(path.name), ".damaged", content)
        place = f"is damaged in line {torn[0]}" if torn else "has lost lines"
        make_log().warn(f"{path} {place}. Its intact trials are kept, and {copy} is a copy of it")
    lines = (json.dumps(record, separators=(",", ":")) + "\n" for record in records)
    _core.write_file(path, "".join(lines))


def mend_journal(path: Path, study: str, direction: str) -> None:
    """Make the file a journal that Optuna can read, or raise and leave it as it is."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        _mend(path, study, direction)
    except (ValueError, LookupError, TypeError, AttributeError, AssertionError) as error:
        raise ValueError(
            f"{path} is damaged, or is no Optuna journal. Give another path, or remove it."
        ) from error


def file_storage(path: Path) -> journal.JournalStorage:
    path.parent.mkdir(parents=True, exist_ok=True)
    return journal.JournalStorage(_JournalFile(path))
