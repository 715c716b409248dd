"""Image data sets for tests, of torchvision's own classes."""

import numpy as np
import torch
from PIL import Image
from torchvision import datasets


def picture(width, height, seed=0):
    """Smooth colours under noise, so that both a shift and a blur would show."""
    generator = np.random.default_rng(seed)
    coarse = Image.fromarray(generator.integers(256, size=(5, 7, 3), dtype=np.uint8))
    smooth = np.asarray(coarse.resize((width, height), Image.Resampling.BICUBIC))
    noisy = smooth + generator.normal(0, 25, smooth.shape)
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8))


def write_photos(root, count=12, size=(97, 61)):
    for number in range(count):
        folder = root / f"class {number % 3}"
        folder.mkdir(parents=True, exist_ok=True)
        picture(*(size if number % 2 else size[::-1]), number).save(folder / f"{number}.jpg")
    return root


def in_memory(kind, data, targets, transform, target_transform=None):
    """What its constructor would leave after reading the files, which need a download."""
    dataset = kind.__new__(kind)
    datasets.VisionDataset.__init__(dataset, None, None, transform, target_transform)
    dataset.data = data
    setattr(dataset, "labels" if kind in (datasets.SVHN, datasets.STL10) else "targets", targets)
    return dataset


def cifar(transform, count=20, size=(32, 32), **options):
    data = np.stack([picture(*size, number) for number in range(count)])
    return in_memory(datasets.CIFAR10, data, list(range(count)), transform, **options)


def epoch(loader):
    images, targets = zip(*loader, strict=True)
    return torch.cat(images), torch.cat(targets)
