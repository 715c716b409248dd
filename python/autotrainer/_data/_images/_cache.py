"""Finds the file in which decoded images are kept, and shares it among a node's ranks."""

import os
import shutil
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch.utils.data import get_worker_info

from autotrainer import _core
from autotrainer._base._log import warn_here
from autotrainer._base._native import native
from autotrainer._base._ranks import world_size

MEMORY = "memory"
_NAME = "autotrainer-cache"
_folders_in_use: set[Path] = set()
_JOB_VARIABLES = (
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
    "TORCHELASTIC_RUN_ID",
    "MASTER_ADDR",
    "MASTER_PORT",
)


def _name_of_job() -> str:
    facts = [os.environ.get(name) for name in _JOB_VARIABLES] if world_size() > 1 else os.getpid()
    return f"{_NAME}-{os.getuid()}-{_core.digest(repr(facts))}"


def _release(descriptor: int, link: Path, owner: int) -> None:
    os.close(descriptor)
    with suppress(OSError):
        if owner == os.getpid() and link.readlink() == Path(f"/proc/{owner}/fd/{descriptor}"):
            link.unlink()


def _leads_to_a_cache(link: Path) -> bool:
    try:
        return link.readlink().readlink().name.startswith(f"memfd:{_NAME}")
    except OSError:
        return False


class SampleCache:
    """Where the cache is, and its size. A copy or a worker opens the same one."""

    def __init__(self, place: str | os.PathLike[str], size: int | None) -> None:
        if not isinstance(place, str | os.PathLike) or place == "":
            raise TypeError(f'cache is {place!r}. Give "memory" or the path of a folder.')
        if size is not None and (type(size) is not int or not 0 < size < 2**62):
            raise ValueError(f"cache_size is {size!r}. Give a whole number of bytes above 0.")
        self._folder = None if place == MEMORY else Path(place).expanduser().absolute()
        self._job, self.size = _name_of_job(), size or 0
        self._opened: native.SampleCache | None = None
        self._has_warned = False
        # What an earlier loader of this program has put in a folder is not from another run.
        self._may_be_stale = self._folder is not None and self._folder not in _folders_in_use
        _folders_in_use.update([self._folder] if self._folder else [])
        self.opened()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_opened": None, "_may_be_stale": False}

    def __str__(self) -> str:
        where = "memory" if self._folder is None else self._folder
        return f"up to {self.size / 2**20:,.0f} MiB in {where}"

    def opened(self) -> "native.SampleCache":
        if self._opened is None:
            file = self._in_memory() if self._folder is None else self._in_folder(self._folder)
            self._opened = native.SampleCache(file, self.size, self._may_be_stale)
        return self._opened

    def _in_folder(self, folder: Path) -> Path:
        file = folder / f"{_NAME}-1.bin"  # The number is that of the file's layout.
        try:
            folder.mkdir(parents=True, exist_ok=True)
            room = shutil.disk_usage(folder).free + (file.stat().st_size if file.exists() else 0)
        except OSError as error:
            raise ValueError(
                f"Cannot keep a cache in {folder}: {error.strerror}. Give a folder that you can "
                "write to."
            ) from None
        self.size = self.size or max(1, room // 2)
        return file

    def _in_memory(self) -> Path:
        """The memory has no name, so that it is freed even if the job is killed. The first process
        to ask for it leaves a link to its descriptor for the others."""
        self.size = self.size or _core.detect().memory_bytes // 4
        link, descriptor = Path(tempfile.gettempdir(), self._job), os.memfd_create(_NAME)
        weakref.finalize(self, _release, descriptor, link, os.getpid())
        own = Path(f"/proc/{os.getpid()}/fd/{descriptor}")
        with suppress(OSError):
            if link.is_symlink() and not _leads_to_a_cache(link):
                link.unlink()
            if get_worker_info() is None:  # A worker ends without removing it.
                link.symlink_to(own)
        return link.readlink() if _leads_to_a_cache(link) else own

    def warn_of_errors(self) -> None:
        if self._opened and self._opened.write_error and not self._has_warned:
            self._has_warned, cause = True, os.strerror(self._opened.write_error)
            warn_here(
                f"the cache ({self}) cannot be written: {cause}. Images are decoded from their "
                "files instead. Make room, or give a smaller cache_size"
            )
