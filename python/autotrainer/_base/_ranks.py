"""Tells this process's rank and the size of its job, without loading torch."""

import os
import sys
from types import ModuleType
from typing import Any

from autotrainer import _core

PathLike = str | os.PathLike[str]


def process_group() -> ModuleType | None:
    """Return torch.distributed if it has been started, and else None."""
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None


def current_job() -> _core.Job:
    """Return the job that the environment describes, corrected by the program's own group."""
    job, group = _core.detect_job(), process_group()
    return _core.job_in_group(job, group.get_rank(), group.get_world_size()) if group else job


def rank() -> int:
    """Return this process's rank, which is 0 when it is alone."""
    group = process_group()
    return int(group.get_rank()) if group else _core.detect_job().rank


def world_size() -> int:
    """Return the number of processes in the job."""
    group = process_group()
    return int(group.get_world_size()) if group else _core.detect_job().world_size


def is_main() -> bool:
    """Return whether this process is rank 0."""
    return rank() == 0


def print0(*values: Any, **options: Any) -> None:
    """Call `print` with these arguments, on rank 0 only."""
    if is_main():
        print(*values, **options)
