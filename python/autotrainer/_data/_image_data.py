"""Recognises torchvision's image data sets, and makes their batches with the native pipeline."""

import copy
import os
import sys
import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Subset, default_collate

from autotrainer import _core
from autotrainer._base._log import fall_back
from autotrainer._base._native import native
from autotrainer._data._images._cache import SampleCache
from autotrainer._data._images._forms import Form, pixel_limit
from autotrainer._data._images._identity import TransformWatch, name_of, steps_of
from autotrainer._data._images._reading import Reading
from autotrainer._data._indices import (
    NotNative,
    Order,
    as_rows,
    behaves_as,
    innermost,
    stock_fetcher,
    unwrap_subsets,
)

# Each in-memory data set's attribute of targets, and whether its channels come first.
_IN_MEMORY = {
    "CIFAR10": ("targets", False),
    "MNIST": ("targets", False),
    "USPS": ("targets", False),
    "SVHN": ("labels", True),
    "STL10": ("labels", True),
}
_FOLDER = "DatasetFolder"


def _kind_of(dataset: object, likely: str = "") -> str:
    """Return the name of the torchvision class whose `__getitem__` the data set uses, or ""."""
    datasets = sys.modules.get("torchvision.datasets")
    for name in (likely, _FOLDER, *_IN_MEMORY) if datasets else ():
        if name and behaves_as(dataset, getattr(datasets, name)):
            return name
    return ""


def holds_images(dataset: Any) -> bool:
    while behaves_as(dataset, Subset):
        dataset = dataset.dataset
    return bool(_kind_of(dataset))


def _fixed(transform: Any) -> list[Any]:
    """Return transforms that give an image of the same shape without random numbers."""
    name, package = name_of(transform), sys.modules[type(transform).__module__]
    if name == "RandomCrop":
        return [package.CenterCrop(transform.size)]
    if name == "RandomResizedCrop":
        return [package.Resize(transform.size, transform.interpolation, None, transform.antialias)]
    if name.endswith("Flip"):
        return [type(transform)(p=1)]
    if name in ("RandomChoice", "RandomOrder"):
        parts = transform.transforms[: 1 if name == "RandomChoice" else None]
        return [_fixed_version(part) for part in parts]
    is_random = name.startswith("Rand") or "Augment" in name
    return [] if is_random or name in ("ColorJitter", "GaussianBlur") else [transform]


def _fixed_version(transform: Any) -> Any:
    steps = [fixed for step in steps_of(transform) for fixed in _fixed(step)]
    return sys.modules["torchvision.transforms"].Compose(steps)


def without_randomness(dataset: Any) -> Any:
    """Return a copy of an image data set without random transforms, on which two loaders can be
    compared. Return any other data set as it is."""
    twin = copy.copy(dataset) if holds_images(dataset) else dataset
    if twin is not dataset and behaves_as(dataset, Subset):
        twin.dataset = without_randomness(dataset.dataset)
    elif twin is not dataset:
        with suppress(NotNative):
            ImageData(DataLoader(dataset))
            twin.transform = _fixed_version(dataset.transform)
    return twin


def _decode_with_pillow(path: bytes) -> tuple[int, int, bytes]:
    name = os.fsdecode(path)
    try:
        image = sys.modules["torchvision.datasets.folder"].pil_loader(name)
    except Exception as error:
        cause = str(error).rstrip(".") or type(error).__name__
        raise RuntimeError(f"Cannot load {name}: {cause}. Replace or remove it.") from error
    return image.height, image.width, image.tobytes()


def _raise_as_pillow_would(error: RuntimeError, files: list[Any]) -> None:
    """If Pillow refuses a file, give our error its type too, which is what a script catches."""
    try:
        for file in files:
            sys.modules["torchvision.datasets.folder"].pil_loader(file)
    except Exception as cause:
        bases = dict.fromkeys([type(cause), RuntimeError])
        raise type(type(cause).__name__, tuple(bases), {})(str(error)) from cause


def _check_decoder(dataset: Any) -> None:
    folder = sys.modules["torchvision.datasets.folder"]
    if dataset.loader not in (folder.default_loader, folder.pil_loader):
        raise NotNative("the data set reads its files with a loader of its own")
    for module, name in (folder, "default_loader"), (folder, "pil_loader"), (folder.Image, "open"):
        # `functools.wraps` copies a function's names, but its globals tell where it was written.
        if getattr(getattr(module, name), "__globals__", None) is not vars(module):
            raise NotNative(f"{module.__name__}.{name} has been replaced")
    if sys.modules["torchvision"].get_image_backend() != "PIL":
        raise NotNative("torchvision's image back end is not Pillow")


def _check_files(dataset: Any) -> None:
    some = [dataset.samples[i][0] for i in range(0, len(dataset), 1 + len(dataset) // 64)]
    if not all(isinstance(path, str | bytes | os.PathLike) for path in some):
        raise NotNative("the data set's samples are not paths")
    endings = ".jpg", ".jpeg", ".png", *([".webp"] if native.decodes_webp() else [])
    known = [os.fsdecode(path).lower().endswith(endings) for path in some]
    if 2 * sum(known) < len(known):  # Pillow would read them one by one.
        raise NotNative("most of the files are neither JPEG nor PNG nor WebP")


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


def _reading_of(transform: Any, channels: int) -> Reading:
    steps = [] if transform is None else list(steps_of(transform))
    reading = Reading(steps, Form("pillow", channels))
    if reading.obstacle:
        raise NotNative(f"the transform {name_of(steps[reading.count])} {reading.obstacle}")
    if reading.calls is None:
        raise NotNative("timm draws its transforms' parameters in Python")
    if not reading.form.is_tensor:
        raise NotNative("the transforms do not convert the image to a tensor")
    return reading


def _options_for(pixels: Tensor | None, reading: Reading) -> "native.ImageOptions":
    options = native.ImageOptions(reading.native_steps(), pixel_limit(), _decode_with_pillow)
    try:
        native.validate_images(pixels, options)
    except ValueError as error:
        raise NotNative(f"the images do not suit the native pipeline ({error})") from None
    return options


def _targets_of(dataset: Any, kind: str, rows: list[int]) -> list[Any]:
    """Return the targets of these rows, as the data set's `__getitem__` reads them."""
    if kind == _FOLDER:
        return [dataset.samples[row][1] for row in rows]
    targets = getattr(dataset, _IN_MEMORY[kind][0])
    if kind == "CIFAR10":
        return [targets[row] for row in rows]
    if isinstance(targets, Tensor):  # Indexing per sample would cost more than the image.
        return [int(target) for target in targets[rows].reshape(len(rows)).tolist()]
    return [int(targets[row]) for row in rows]


class ImageData:
    """How the native pipeline makes a data set's images. `refresh` brings it up to date."""

    @property
    def method(self) -> str:
        return (
            f"images are decoded and transformed natively ({', '.join(self.names)}), on threads "
            "that read about two batches ahead; random transforms draw other numbers from the same "
            "distributions, so later shuffles and dropout masks differ too; warps, blurs and "
            "transforms of tensors may round differently"
        )

    @property
    def reads_files(self) -> bool:
        return self.kind == _FOLDER

    def __init__(self, loader: DataLoader[Any], cache: SampleCache | None = None) -> None:
        self.loader, self.cache = loader, cache
        self.pixels: Tensor | None = None
        self.kind = ""
        self._array: object = None
        self._watch: TransformWatch | None = None
        self._settings: object = None
        self._facts: object = None
        dataset, _ = unwrap_subsets(loader.dataset)
        self.refresh(dataset)
        if self.kind == _FOLDER:
            _check_files(dataset)

    def refresh(self, dataset: Any) -> bool:
        """Read the data set as it is now, and return whether its images come out differently."""
        array, settings = self._array_of(dataset), (pixel_limit(), torch.get_default_dtype())
        is_known = array is self._array and settings == self._settings
        if is_known and self._watch and self._watch.holds_for(dataset.transform):
            return False
        pixels = None if self.kind == _FOLDER else _pixels_of(dataset, _IN_MEMORY[self.kind][1])
        is_grey = pixels is not None and pixels.dim() == 3
        reading = _reading_of(dataset.transform, 1 if is_grey else 3)
        self.options = _options_for(pixels, reading)
        self.names = [name_of(step) for step in steps_of(dataset.transform)]
        self._array, self.pixels, self._settings = array, pixels, settings
        self._watch, before = TransformWatch(dataset.transform), self._facts
        self._facts = id(array), reading.calls, settings
        return self._facts != before

    def _array_of(self, dataset: Any) -> Any:
        """Check the data set's kind, and return its array of images, or None for a folder."""
        self.kind = _kind_of(dataset, self.kind)
        if not self.kind:
            raise NotNative(f"{type(dataset).__name__} is not one of torchvision's data sets")
        if self.kind == _FOLDER:
            _check_decoder(dataset)
            return None
        if getattr(dataset, _IN_MEMORY[self.kind][0]) is None:
            raise NotNative("the data set has no labels")
        return dataset.data

    def batches(
        self,
        order: Iterator[Any],
        seed: int,
        bound_for: torch.device,
        foreseen: Iterable[Any] = (),
    ) -> Iterator[Any]:
        return _ImagePass(self, Order(order, iter(foreseen)), seed, bound_for)


class _Request(NamedTuple):
    """The images of one batch: their rows, and for a folder their files."""

    rows: list[int]
    files: list[Any]


class _ImagePass(Iterator[Any]):
    """One pass over images. The threads work ahead on the batches that are foreseen, and their work
    is dropped if the rows, files or transforms differ by the time that a batch is taken."""

    def __init__(self, data: ImageData, order: Order, seed: int, bound_for: torch.device) -> None:
        self._data, self._order, self._seed, self._bound_for = data, order, seed, bound_for
        self._stock = stock_fetcher(data.loader, bound_for.type != "cpu")
        self._queue: native.ImageQueue | None = None
        self._queued: deque[_Request] = deque()

    def __next__(self) -> Any:
        try:
            indices = next(self._order)
        except StopIteration:
            self._queue = None  # This ends the threads.
            raise
        try:
            dataset, rows = self._rows(indices)
            queue, request = self._begin(dataset, rows)
        except (NotNative, LookupError) as cause:  # The stock loader reports a bad index.
            self._queue = None
            batch = self._stock(indices)
            fall_back("native_loader", str(cause))
            return batch
        self._fill(queue)
        try:
            images = queue.take()
        except RuntimeError as error:
            _raise_as_pillow_would(error, request.files)
            raise
        self._fill(queue)
        if self._data.cache:
            self._data.cache.warn_of_errors()
        return [images, self._targets(dataset, rows)]

    def _begin(self, dataset: Any, rows: list[int]) -> "tuple[native.ImageQueue, _Request]":
        """Return a queue whose next batch is that of these rows, and the batch's request."""
        has_changed = self._data.refresh(dataset)
        request = self._request(dataset, rows)
        if self._queue is None or has_changed or (self._queued and self._queued[0] != request):
            self._queue = self._new_queue()
        if self._queued:
            self._queued.popleft()
        else:
            self._queue.submit(*request)
        return self._queue, request

    def _rows(self, indices: Any) -> tuple[Any, list[int]]:
        if not (rows := as_rows(indices)):
            raise NotNative("the sampler's indices are not plain integers")
        return innermost(self._data.loader.dataset, rows)

    def _request(self, dataset: Any, rows: list[int]) -> _Request:
        if self._data.pixels is not None:
            return _Request(rows, [])
        files = [path for path, _ in map(dataset.samples.__getitem__, rows)]
        if not all(isinstance(path, str | bytes | os.PathLike) for path in files):
            raise NotNative("the data set's samples are not paths")
        return _Request(rows, files)

    def _new_queue(self) -> "native.ImageQueue":
        self._queued.clear()
        number = self._order.taken - 1  # A queue that starts late must not repeat earlier draws.
        seed = _core.epoch_seed(~self._seed % 2**63, number) if number else self._seed
        data = self._data
        cache = data.cache.opened() if data.cache else None
        return native.ImageQueue(data.pixels, data.options, seed, self._bound_for, cache)

    def _fill(self, queue: "native.ImageQueue") -> None:
        with suppress(NotNative, LookupError):  # That batch is dealt with when its turn comes.
            while queue.has_room():
                indices = self._order.expected(self._order.taken + len(self._queued))
                request = self._request(*self._rows(indices))
                queue.submit(*request)
                self._queued.append(request)

    def _targets(self, dataset: Any, rows: list[int]) -> Any:
        targets, change = _targets_of(dataset, self._data.kind, rows), dataset.target_transform
        batch = default_collate(targets if change is None else list(map(change, targets)))
        is_pinned = self._bound_for.type != "cpu" and isinstance(batch, Tensor)
        return batch.pin_memory() if is_pinned else batch
