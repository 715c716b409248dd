"""Saves and loads sharded tensors with torch.distributed.checkpoint, unpickling only safe types."""

import pickle
import warnings
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import filesystem, metadata, state_dict_loader, state_dict_saver

from autotrainer._base import _compat

_HARMLESS = {
    "torch.distributed.checkpoint.metadata": (
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorStorageMetadata",
        "ChunkStorageMetadata",
        "TensorProperties",
    ),
    "torch": ("Size", *(name for name, kind in vars(torch).items() if type(kind) is torch.dtype)),
    "pathlib": ("PosixPath",),
    "pathlib._local": ("PosixPath",),
}


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in (*_HARMLESS.get(module, ()), _compat.INDEX_NAMES.get(module)):
            raise ValueError(
                f"The shards' index refers to {module}.{name}, and is not loaded, as that could "
                "run code. Use a checkpoint that autotrainer wrote."
            )
        return super().find_class(module, name)


class _Reader(filesystem.FileSystemReader):
    def read_metadata(self, *_: Any, **__: Any) -> Any:
        with (Path(self.path) / ".metadata").open("rb") as file:
            return _IndexUnpickler(file).load()


def save(tensors: dict[str, Any], folder: Path) -> None:
    state_dict_saver.save(tensors, checkpoint_id=folder)


def load(folder: Path) -> dict[str, torch.Tensor]:
    """Return the tensors whole, in host memory, so that any number of ranks can shard them."""
    reader = _Reader(folder)
    entries = reader.read_metadata().state_dict_metadata.items()
    tensors = {
        name: torch.empty(entry.size, dtype=entry.properties.dtype)
        for name, entry in entries
        if isinstance(entry, metadata.TensorStorageMetadata)
    }
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*single process")
        state_dict_loader.load(tensors, storage_reader=reader, no_dist=True)
    return tensors
