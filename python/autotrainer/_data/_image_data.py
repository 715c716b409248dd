"""Recognises torchvision's image data sets, and makes their batches with the native pipeline."""

import copy
import os
import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Subset, default_collate

from autotrainer._base._native import native
from autotrainer._data._indices import (
    NotNative,
    as_rows,
    behaves_as,
    has_stock_order,
    unwrap_subsets,
)
from autotrainer._data._transforms import TransformSteps, fixed_version

# Each in-memory data set's attribute of targets, and whether its channels come first.
_IN_MEMORY = {
    "CIFAR10": ("targets", False),
    "MNIST": ("targets", False),
    "USPS": ("targets", False),
    "SVHN": ("labels", True),
    "STL10": ("labels", True),
}
_FOLDER = "DatasetFolder"


def _kind_of(dataset: object) -> str:
    """Return the name of the torchvision class whose `__getitem__` the data set uses, or ""."""
    datasets = sys.modules.get("torchvision.datasets")
    names = (_FOLDER, *_IN_MEMORY) if datasets else ()
    return next((name for name in names if behaves_as(dataset, getattr(datasets, name))), "")


def holds_images(dataset: Any) -> bool:
    while behaves_as(dataset, Subset):
        dataset = dataset.dataset
    return bool(_kind_of(dataset))


def without_randomness(dataset: Any) -> Any:
    """Return a copy of an image data set without random transforms, on which two loaders can be
    compared. Return any other data set as it is."""
    twin = copy.copy(dataset) if holds_images(dataset) else dataset
    if twin is not dataset and behaves_as(dataset, Subset):
        twin.dataset = without_randomness(dataset.dataset)
    elif twin is not dataset:
        with suppress(NotNative):
            ImageData(DataLoader(dataset))
            twin.transform = fixed_version(dataset.transform)
    return twin


def _pixel_limit() -> int:
    """Return the pixel count at which Pillow refuses an image: twice that at which it warns."""
    limit = sys.modules["PIL.Image"].MAX_IMAGE_PIXELS
    return sys.maxsize if limit is None else max(1, int(2 * limit))


def _decode_with_pillow(path: bytes) -> tuple[int, int, bytes]:
    name = os.fsdecode(path)
    try:
        image = sys.modules["torchvision.datasets.folder"].pil_loader(name)
    except Exception as error:
        cause = str(error).rstrip(".") or type(error).__name__
        raise RuntimeError(f"Cannot load {name}: {cause}. Replace or remove it.") from error
    return image.height, image.width, image.tobytes()


def _check_folder(dataset: Any) -> None:
    folder = sys.modules["torchvision.datasets.folder"]
    if dataset.loader not in (folder.default_loader, folder.pil_loader):
        raise NotNative("the data set reads its files with a loader of its own")
    if sys.modules["torchvision"].get_image_backend() != "PIL":
        raise NotNative("torchvision's image back end is not Pillow")
    some = [dataset.samples[i][0] for i in range(0, len(dataset), 1 + len(dataset) // 64)]
    if not all(isinstance(path, str | bytes | os.PathLike) for path in some):
        raise NotNative("the data set's samples are not paths")
    known = [os.fsdecode(path).lower().endswith((".jpg", ".jpeg", ".png")) for path in some]
    if 2 * sum(known) < len(known):  # Pillow would read them one by one.
        raise NotNative("most of the files are neither JPEG nor PNG")


def _pixels_of(dataset: Any, channels_first: bool) -> Tensor:
    """Return a view of the data set's images, with the channel last."""
    try:
        with warnings.catch_warnings():  # Torch warns of a read-only array, but it is only read.
            warnings.simplefilter("ignore")
            is_tensor = isinstance(dataset.data, Tensor)
            pixels: Tensor = dataset.data if is_tensor else torch.from_numpy(dataset.data)
    except (TypeError, ValueError):
        raise NotNative("the data set's images are not in one array") from None
    if pixels.dtype != torch.uint8 or pixels.dim() not in (3, 4):
        raise NotNative("the data set's images are not bytes")
    return pixels.movedim(1, -1) if channels_first else pixels


class ImageData:
    method = "images are decoded and transformed natively, on threads"

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loader
        self._dataset, self._subsets = unwrap_subsets(loader.dataset)
        self._kind = _kind_of(self._dataset)
        self._pixels = None
        if self._kind == _FOLDER:
            _check_folder(self._dataset)
        else:
            self._pixels = _pixels_of(self._dataset, _IN_MEMORY[self._kind][1])
        self._targets_at = self._target_reader()
        self.options = self._read_options()

    def _read_options(self) -> "native.ImageOptions":
        is_grey = self._pixels is not None and self._pixels.dim() == 3
        transforms = TransformSteps(self._dataset.transform, 1 if is_grey else 3)
        mean, spread = transforms.normalization or ([0.0], [1.0])
        options = native.ImageOptions(
            transforms.steps, transforms.values, mean, spread, _pixel_limit(), _decode_with_pillow
        )
        try:
            native.validate_images(self._pixels, options)
        except ValueError as error:
            raise NotNative(f"the images or Normalize are unusual ({error})") from None
        return options

    def _target_reader(self) -> Callable[[list[int]], list[Any]]:
        """Return a function that reads targets as the data set's `__getitem__` does."""
        if self._kind == _FOLDER:
            samples = self._dataset.samples
            return lambda rows: [samples[row][1] for row in rows]
        targets = getattr(self._dataset, _IN_MEMORY[self._kind][0])
        if targets is None:
            raise NotNative("the data set has no labels")
        if self._kind == "CIFAR10":
            return lambda rows: [targets[row] for row in rows]
        if isinstance(targets, Tensor):  # Indexing per sample would cost more than the image.
            return lambda rows: [int(target) for target in targets[rows].tolist()]
        return lambda rows: [int(targets[row]) for row in rows]

    def _targets(self, rows: list[int], pinned: bool) -> Any:
        targets, change = self._targets_at(rows), self._dataset.target_transform
        batch = default_collate(targets if change is None else list(map(change, targets)))
        return batch.pin_memory() if pinned and isinstance(batch, Tensor) else batch

    def _rows(self, indices: Any) -> list[int]:
        rows = as_rows(indices)
        if rows is None:
            raise TypeError(f"The sampler gave {indices!r}. An image's index must be an integer.")
        for subset in self._subsets:
            rows = [subset[row] for row in rows]
        return rows

    def batches(self, order: Iterator[Any], seed: int, bound_for: torch.device) -> Iterator[Any]:
        queue = native.ImageQueue(self._pixels, self.options, seed, bound_for)
        queued: deque[list[int]] = deque()
        may_read_ahead = has_stock_order(self._loader)

        def fill() -> None:
            while queue.has_room() and (may_read_ahead or not queued):
                if (indices := next(order, None)) is None:
                    return
                rows = self._rows(indices)
                of_files = rows if self._pixels is None else ()
                queue.submit(rows, [self._dataset.samples[row][0] for row in of_files])
                queued.append(rows)

        fill()
        while queued:
            batch = [queue.take(), self._targets(queued.popleft(), bound_for.type != "cpu")]
            if may_read_ahead:
                fill()
            yield batch
            del batch  # The next batch can then reuse its memory.
            fill()
