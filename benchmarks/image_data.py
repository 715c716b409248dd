"""The two image data sets, with the usual training transforms."""

import random
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torchvision import datasets, transforms

from peers import BUILD

PHOTOS = BUILD / "benchmarks/photos"
PHOTO_COUNT = 512
ARRAY_COUNT = 8192
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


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
