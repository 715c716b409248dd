"""Image data sets for tests, and the comparison of their batches with stock's."""

import numpy as np
import torch
from PIL import Image
from torchvision import datasets

import autotrainer
from support import next_random_numbers, seed_everything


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


class Photos(torch.utils.data.Dataset):
    """A hand-written data set of files, whose `read` gets the data set and a path."""

    def __init__(self, root, transform, read=None, repeats=1):
        self.paths, self.transform = sorted(root.glob("*/*")) * repeats, transform
        self.read = read or (lambda self, path: self.transform(Image.open(path).convert("RGB")))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.read(self, self.paths[index]), index


def seeded_epochs(loader, count=1):
    """Return the batches, and the random numbers that come after them."""
    seed_everything()
    return [batch for _ in range(count) for batch in loader], next_random_numbers()


def assert_as_stock(dataset, batch_size=3, epochs=1, tolerance=0.0, cache=None, **options):
    """Check the batches and all random generators against stock's, and return our loader."""
    stock = torch.utils.data.DataLoader(dataset, batch_size, **options)
    ours = autotrainer.fast_loader(stock, cache=cache)
    (batches, draws), (expected, stocks_draws) = (seeded_epochs(x, epochs) for x in (ours, stock))
    torch.testing.assert_close(batches, expected, rtol=0, atol=tolerance)
    assert repr(draws) == repr(stocks_draws)
    return ours


def native_parts(loader):
    return list(loader._parts.ledger.native)


def stock_parts(loader):
    """Return the transforms that were not native in the last batch, with the reasons."""
    return {name: reason for name, reason in loader._parts.ledger.stock if reason}
