"""This process's place in its job, and what only one rank should do."""

import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from autotrainer import _core

PathLike = str | os.PathLike[str]


def process_group() -> ModuleType | None:
    """torch.distributed, if it has been started. Never imports torch."""
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None


def current_job() -> _core.Job:
    """As the environment describes it, corrected by a group that the program has made itself."""
    job, group = _core.detect_job(), process_group()
    return _core.job_in_group(job, group.get_rank(), group.get_world_size()) if group else job


def rank() -> int:
    """This process's rank; 0 when it is alone."""
    group = process_group()
    return int(group.get_rank()) if group else _core.detect_job().rank


def world_size() -> int:
    """The number of processes in the job."""
    group = process_group()
    return int(group.get_world_size()) if group else _core.detect_job().world_size


def is_main() -> bool:
    """Whether this is rank 0."""
    return rank() == 0


def print0(*values: Any, **options: Any) -> None:
    """`print`, on rank 0 only."""
    if is_main():
        print(*values, **options)


def require_writable(path: PathLike | None) -> None:
    """Before the work whose result is to go there."""
    if path is None or not is_main():
        return
    target = Path(path).absolute()
    folder = next((parent for parent in target.parents if parent.exists()), target)
    if target.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise ValueError(
            f"No file can be written at {path}. Give a file's path in a writable folder."
        )


def card_file(given: Any, weights: Any, checkpoint: Any = None) -> Path | None:
    """Where a run's card goes, if anywhere. Raises before the run if it cannot."""
    path = _core.card_path(given, weights, checkpoint)
    require_writable(path)
    others = [Path(other).resolve() for other in (weights, checkpoint) if other]
    if path and path.resolve() in others:
        raise ValueError(f"The card would replace {path}. Give it a file of its own.")
    return path
