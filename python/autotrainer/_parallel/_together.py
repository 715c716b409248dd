"""`barrier` and `save0`, which all ranks call together. Both import torch only when needed."""

import sys
from pathlib import Path

from autotrainer import _core
from autotrainer._base._ranks import PathLike, is_main, process_group, world_size


def barrier() -> None:
    """Wait for every rank, also before `prepare`. A process that is alone does not wait."""
    if world_size() > 1:
        from autotrainer._parallel import _group

        _group.join()
        _group.count_ranks(True)


def save0(obj: object, path: PathLike) -> None:
    """Save `obj` to `path` with `torch.save`, on rank 0 only, replacing the file atomically.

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
