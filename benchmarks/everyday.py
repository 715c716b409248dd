"""Seventeen input pipelines as people write them, over a folder of photos in class folders."""

import csv
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils import data
from torchvision import datasets, models, transforms

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class ListedPhotos(data.Dataset):
    """Reads paths and labels from a CSV file."""

    def __init__(self, root: Path, transform: Callable[[Any], Any]) -> None:
        listing = root / "labels.csv"
        if not listing.exists():
            with listing.open("w", newline="") as file:
                samples = datasets.ImageFolder(root).samples
                csv.writer(file).writerows((Path(p).relative_to(root), y) for p, y in samples)
        with listing.open(newline="") as file:
            self.rows = list(csv.reader(file))
        self.root, self.transform = root, transform

    @property
    def samples(self) -> list[tuple[str, int]]:
        return [(str(self.root / name), int(label)) for name, label in self.rows]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        name, label = self.rows[index]
        image = Image.open(self.root / name).convert("RGB")
        return self.transform(image), int(label)


class Rows(data.Dataset):
    def __init__(self, count: int) -> None:
        chance = np.random.default_rng(0)
        self.features = chance.normal(size=(count, 64)).astype(np.float32)
        self.labels = chance.integers(10, size=count)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        return self.features[index], self.labels[index]


class RowsAsTensors(Rows):
    """Makes tensors of each row itself, which takes longer than collating them."""

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        return torch.from_numpy(self.features[index]), torch.tensor(self.labels[index])


def mixup(samples: list[Any]) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, float]:
    images, labels = data.default_collate(samples)
    share, others = float(np.random.beta(0.4, 0.4)), torch.randperm(len(images))
    return images.lerp_(images[others], 1 - share), labels, labels[others], share


def seed_worker(_: int) -> None:
    np.random.seed(torch.initial_seed() % 2**32)
    random.seed(torch.initial_seed())


def augmenting(size: int, *steps: Any, last: Any = None) -> transforms.Compose:
    first = transforms.RandomResizedCrop(size), transforms.RandomHorizontalFlip()
    is_grey = any(isinstance(step, transforms.Grayscale) for step in steps)
    normalize = transforms.Normalize(0.45, 0.22) if is_grey else transforms.Normalize(MEAN, STD)
    ending = transforms.ToTensor(), normalize, *([last] if last else [])
    return transforms.Compose([*first, *steps, *ending])


def timms(size: int, **options: Any) -> Any:
    import timm.data

    return timm.data.create_transform(size, **options)


def pipelines(root: Path, size: int, rows: int) -> dict[str, Callable[[], dict[str, Any]]]:
    """Return for each pipeline a function that makes its DataLoader's own arguments."""

    def folder(transform: Any, **options: Any) -> dict[str, Any]:
        return {"dataset": datasets.ImageFolder(root, transform), **options}

    def tensors(count: int) -> tuple[torch.Tensor, torch.Tensor]:
        return torch.from_numpy(Rows(count).features), torch.arange(count) % 10

    def joined() -> data.Dataset:
        return data.ConcatDataset([data.TensorDataset(*tensors(rows // 2)) for _ in range(2)])

    plain, jitter = augmenting(size), transforms.ColorJitter(0.4, 0.4, 0.4, 0.1)
    weights = models.ResNet50_Weights.DEFAULT
    return {
        "crop, flip, normalize": lambda: folder(plain),
        "RandAugment": lambda: folder(augmenting(size, transforms.RandAugment())),
        "TrivialAugment": lambda: folder(augmenting(size, transforms.TrivialAugmentWide())),
        "ColorJitter": lambda: folder(augmenting(size, jitter)),
        "RandomErasing": lambda: folder(augmenting(size, last=transforms.RandomErasing())),
        "RandomRotation": lambda: folder(augmenting(size, transforms.RandomRotation(15))),
        "Grayscale": lambda: folder(augmenting(size, transforms.Grayscale())),
        "timm, training": lambda: folder(timms(size, is_training=True)),
        "timm, evaluation": lambda: folder(timms(size, interpolation="bicubic")),
        "weights.transforms()": lambda: folder(weights.transforms(crop_size=size)),
        "a CSV of paths": lambda: {"dataset": ListedPhotos(root, plain)},
        "a NumPy data set": lambda: {"dataset": Rows(rows)},
        "ConcatDataset": lambda: {"dataset": joined()},
        "StackDataset": lambda: {"dataset": data.StackDataset(*tensors(rows))},
        "a list": lambda: {"dataset": list(zip(*tensors(rows), strict=True))},
        "a mixup collate": lambda: folder(plain, collate_fn=mixup),
        "a worker_init_fn": lambda: folder(plain, num_workers=1, worker_init_fn=seed_worker),
    }
