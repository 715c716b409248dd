"""This process's place in its job, and what only one rank should do."""

import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from autotrainer import _core


def _process_group() -> ModuleType | None:
    """torch.distributed, if the program has started it. Never imports torch."""
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None


def rank() -> int:
    """This process's rank; 0 when it is alone."""
    group = _process_group()
    return int(group.get_rank()) if group else _core.detect_job().rank


def world_size() -> int:
    """The number of processes in the job."""
    group = _process_group()
    return int(group.get_world_size()) if group else _core.detect_job().world_size


def is_main() -> bool:
    """Whether this is rank 0."""
    return rank() == 0


def barrier() -> None:
    """Wait for every rank. A process that is alone does not wait."""
    if group := _process_group():
        group.barrier()
    elif world_size() > 1:
        raise RuntimeError(
            "barrier() has no process group to wait on. "
            "Call torch.distributed.init_process_group() first."
        )


def print0(*values: Any, **options: Any) -> None:
    """`print`, on rank 0 only."""
    if is_main():
        print(*values, **options)


def save0(obj: Any, path: str | os.PathLike[str]) -> None:
    """`torch.save`, on rank 0 only. The file is replaced whole or not at all."""
    import torch

    def write(temporary: Path) -> None:
        with temporary.open("wb") as file:
            torch.save(obj, file)

    if is_main():
        _core.replace_file(path, write)
