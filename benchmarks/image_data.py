"""The data sets of the loaders' benchmarks, with the usual training transforms."""

import random
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torchvision import datasets, transforms

from everyday import MEAN, STD, ListedPhotos, Rows, RowsAsTensors, augmenting, timms
from peers import BUILD

PHOTOS = BUILD / "benchmarks/photos"
PHOTO_COUNT = 512
ARRAY_COUNT = 8192
ROW_COUNT = 65_536


def write_photos() -> Path:
    """512x384 views of the two photographs that scikit-learn ships, at quality 90."""
    from sklearn.datasets import load_sample_images

    originals, chance = load_sample_images().images, random.Random(0)
    for number in range(PHOTO_COUNT):
        path = PHOTOS / str(number % 2) / f"{number}.jpg"
        left, top = chance.randrange(640 - 512), chance.randrange(427 - 384)
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            view = originals[number % 2][top : top + 384, left : left + 512]
            Image.fromarray(view).save(path, quality=90)
    return PHOTOS


def _normalized(*steps: Any) -> transforms.Compose:
    ending = transforms.ToTensor(), transforms.Normalize(MEAN, STD)
    return transforms.Compose([*steps, transforms.RandomHorizontalFlip(), *ending])


def photos() -> datasets.ImageFolder:
    return datasets.ImageFolder(PHOTOS, _normalized(transforms.RandomResizedCrop(224)))


def listed() -> ListedPhotos:
    return ListedPhotos(PHOTOS, augmenting(224))


def hand_written() -> ListedPhotos:
    steps = transforms.ColorJitter(0.4, 0.4, 0.4, 0.1), transforms.RandomRotation(15)
    return ListedPhotos(PHOTOS, augmenting(224, *steps, last=transforms.RandomErasing()))


def timm_default() -> datasets.ImageFolder:
    return datasets.ImageFolder(PHOTOS, timms(224, is_training=True))


def timm_deit() -> datasets.ImageFolder:
    recipe = {"auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.25, "re_mode": "pixel"}
    return datasets.ImageFolder(
        PHOTOS, timms(224, is_training=True, interpolation="bicubic", **recipe)
    )


def rows() -> Rows:
    return Rows(ROW_COUNT)


def tensor_rows() -> RowsAsTensors:
    return RowsAsTensors(ROW_COUNT)


def arrays(count: int = ARRAY_COUNT, seed: int = 0) -> datasets.CIFAR10:
    """torchvision's class, holding random bytes instead of a download. Class 1 is redder."""
    dataset = datasets.CIFAR10.__new__(datasets.CIFAR10)
    datasets.VisionDataset.__init__(dataset, transform=_normalized(transforms.RandomCrop(32, 4)))
    dataset.data = np.random.default_rng(seed).integers(
        240, size=(count, 32, 32, 3), dtype=np.uint8
    )
    dataset.data[1::2, ..., 0] += 16
    dataset.targets = [number % 2 for number in range(count)]
    return dataset
