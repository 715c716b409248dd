"""Finds the native equivalent of a loader, and brings its batches to the device."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, default_collate

from autotrainer._base._native import native
from autotrainer._data._image_data import ImageData, holds_images
from autotrainer._data._indices import NotNative, has_stock_order, read_ahead
from autotrainer._data._tensor_data import TensorData
from autotrainer._model._batches import map_tensors, tensors_in


def native_source(loader: DataLoader[Any]) -> TensorData | ImageData:
    """Return a native source of the loader's batches. Raise NotNative if they might differ."""
    source = ImageData(loader) if holds_images(loader.dataset) else TensorData(loader)
    if loader.batch_sampler is None:
        raise NotNative("the loader does not batch")
    if loader.collate_fn is not default_collate:
        raise NotNative("the loader has its own collate_fn")
    if loader.num_workers and loader.worker_init_fn is not None:
        raise NotNative("the loader has a worker_init_fn")
    if loader.num_workers and not has_stock_order(loader):
        raise NotNative("workers read ahead of a custom sampler")
    return source


def bound_for(loader: DataLoader[Any], device: torch.device | None) -> torch.device:
    """Return the GPU for which the batches are pinned, or the CPU if they are not pinned."""
    if device is not None and device.type == "cuda":
        return device
    if loader.pin_memory and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def uploaded(batches: Iterator[Any], device: torch.device, ahead: bool) -> Iterator[Any]:
    uploads = ((batch, native.Upload(tensors_in(batch), device)) for batch in batches)
    for batch, upload in read_ahead(uploads, int(ahead)):
        yield _with_tensors(batch, iter(upload.finish()))


def _with_tensors(batch: Any, tensors: Iterator[torch.Tensor]) -> Any:
    return map_tensors(lambda _: next(tensors), batch)
