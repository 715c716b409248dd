"""The public calls that every rank of a job makes together. Neither loads torch before it must."""

import sys
from pathlib import Path
from typing import Any

from autotrainer import _core
from autotrainer._base._ranks import PathLike, is_main, process_group, world_size


def barrier() -> None:
    """Wait for every rank, also before `prepare`. A process that is alone does not wait."""
    if world_size() > 1:
        from autotrainer._parallel import _group

        _group.join()
        _group.count_ranks(True)


def save0(obj: Any, path: PathLike) -> None:
    """`torch.save`, on rank 0 only. The file is replaced whole or not at all.

    Tensors that FSDP has sharded are gathered first, for which every rank must call this.
    """
    import torch

    if "torch.distributed.tensor" in sys.modules and process_group():
        from autotrainer._model._batches import map_tensors
        from autotrainer._model._modules import gathered

        obj = map_tensors(gathered, obj)

    def write(temporary: Path) -> None:
        with temporary.open("wb") as file:
            torch.save(obj, file)

    if is_main():
        _core.replace_file(path, write)
