"""The native pipeline against torchvision: pixels, distributions and accuracy."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy import stats
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, Subset
from torchvision import datasets
from torchvision import transforms as v1
from torchvision.transforms import v2

import autotrainer
from pictures import cifar, epoch, in_memory, picture, write_photos
from support import plain_step

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
Mode = v1.InterpolationMode


def native(dataset, batch_size=5, **options):
    loader = DataLoader(dataset, batch_size, **options)
    fast = autotrainer.fast_loader(loader)
    assert fast is not loader
    return fast


def assert_same(dataset, tolerance=0.0, batch_size=5):
    ours, stock = list(native(dataset, batch_size)), list(DataLoader(dataset, batch_size))
    torch.testing.assert_close(ours, stock, rtol=0, atol=tolerance)


sides = st.integers(1, 90)
filters = st.sampled_from([Mode.NEAREST, Mode.BILINEAR, Mode.BICUBIC, Mode.LANCZOS])


def fixed_transforms(package):
    return st.one_of(
        st.builds(package.Resize, st.tuples(sides, sides) | st.integers(8, 90), filters),
        st.builds(package.CenterCrop, st.tuples(sides, sides) | sides),
        st.builds(package.RandomHorizontalFlip, st.sampled_from([0, 1])),
        st.builds(package.RandomVerticalFlip, st.sampled_from([0, 1])),
        # No crop is this large, so each is the central one that is left after ten tries.
        st.builds(package.RandomResizedCrop, sides, st.just((2, 3)), st.just((0.8, 1.3)), filters),
    )


@pytest.mark.skipif(int(Image.__version__.split(".")[0]) < 13, reason="it resizes in another order")
@pytest.mark.parametrize("package", [v1, v2])
@settings(max_examples=150)
@given(data=st.data(), size=st.tuples(st.integers(8, 70), st.integers(8, 70)))
def test_fixed_transforms_give_torchvisions_bytes(package, data, size):
    steps = data.draw(st.lists(fixed_transforms(package), max_size=3))
    assert_same(cifar(package.Compose([*steps, package.PILToTensor()]), 1, size))


@pytest.mark.parametrize("package", [v1, v2])
@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric"])
@pytest.mark.parametrize(
    ("padding", "size"), [(3, (15, 17)), ((1, 20), (49, 13)), ([1, 2, 3, 4], (15, 15))]
)
def test_padding_is_torchvisions(package, mode, padding, size):
    whole = package.RandomCrop(size, padding, fill=(9, 99, 199), padding_mode=mode)
    assert_same(cifar(package.Compose([whole, package.PILToTensor()]), 2, (11, 9)))


@pytest.mark.parametrize("resize", [v1.Resize(40, max_size=50), v2.Resize(None, max_size=50)])
def test_the_longest_side_is_kept_to(tmp_path, resize):
    transform = v1.Compose([resize, v1.PILToTensor()])
    assert_same(datasets.ImageFolder(write_photos(tmp_path), transform), batch_size=1)


CROP = v1.Resize(48), v1.CenterCrop(40)
V2_CROP = v2.Resize(48), v2.CenterCrop(40)
TO_FLOAT = v2.ToDtype(torch.float32, scale=True)
LEVEL = 1 / 255 / min(STD)


@pytest.mark.parametrize(
    ("steps", "tolerance"),
    [
        ([*CROP, v1.ToTensor(), v1.Normalize(MEAN, STD)], 1e-6),
        ([*CROP, v1.PILToTensor(), v1.ConvertImageDtype(torch.float), v1.Normalize(0.5, 2)], 1e-6),
        ([*V2_CROP, v2.ToImage(), v2.ToDtype(torch.float32), v2.ToPureTensor()], 0),
        ([nn.Sequential(*CROP), v1.Compose([v1.ToTensor(), v1.RandomHorizontalFlip(1)])], 1e-6),
        # On tensors, torchvision itself rounds otherwise than on Pillow's images.
        ([v2.ToImage(), *V2_CROP, TO_FLOAT, v2.Normalize(MEAN, STD)], 2.01 * LEVEL),
        ([v1.ToTensor(), *CROP, v1.Normalize(MEAN, STD)], 1.01 * LEVEL),
    ],
)
def test_photos_match_within_the_stated_tolerance(tmp_path, steps, tolerance):
    assert_same(datasets.ImageFolder(write_photos(tmp_path), v1.Compose(steps)), tolerance)


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("L", {"format": "JPEG"}),
        ("CMYK", {"format": "JPEG"}),
        ("RGB", {"format": "JPEG", "progressive": True}),
        ("RGB", {"format": "JPEG", "subsampling": 0}),
        ("RGB", {"format": "JPEG", "subsampling": 1, "restart_marker_blocks": 3}),
        *((mode, {"format": "PNG"}) for mode in ("RGB", "RGBA", "L", "LA", "P", "1", "I;16")),
        ("P", {"format": "PNG", "transparency": 3, "bits": 4}),
        *(("RGB", {"format": kind}) for kind in ("BMP", "WEBP", "TIFF", "GIF")),
    ],
)
def test_every_kind_of_file_named_jpg_has_torchvisions_pixels(tmp_path, mode, options):
    image = picture(97, 61)
    if mode in ("CMYK", "RGBA"):  # With a fourth channel that is not constant.
        image = Image.merge(mode, (*image.split(), picture(97, 61, 1).split()[0]))
    (tmp_path / "class").mkdir()
    image.convert("L" if mode == "I;16" else mode).convert(mode).save(
        tmp_path / "class/image.jpg", **options
    )
    transform = v1.Compose([v1.CenterCrop((30, 41)), v1.PILToTensor()])
    assert_same(datasets.ImageFolder(tmp_path, transform))


@pytest.mark.parametrize(
    ("kind", "shape", "convert"),
    [
        (datasets.CIFAR100, (9, 8, 10, 3), np.asarray),
        (datasets.FashionMNIST, (9, 8, 10), torch.as_tensor),
        (datasets.USPS, (9, 8, 10), np.asarray),
        (datasets.SVHN, (9, 3, 8, 10), np.asarray),
        (datasets.STL10, (9, 3, 8, 10), np.asarray),
    ],
)
def test_data_sets_in_memory_match_also_through_subsets(kind, shape, convert):
    pixels = convert(np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8))
    transform = v1.Compose([v1.Resize(12), v1.ToTensor(), v1.Normalize((0.1,), (0.3,))])
    dataset = in_memory(kind, pixels, convert(range(9)), transform, lambda label: label / 2)
    assert_same(Subset(Subset(dataset, [8, 1, -3, 4, 0]), range(1, 5)), 1e-6, batch_size=3)


def corners(transform, loader):
    """Each pixel holds its own position, so a crop's corners tell its parameters."""
    rows, columns = np.indices((48, 64), dtype=np.uint8) + 1
    pixels = np.broadcast_to(np.dstack([rows, columns, rows]), (3000, 48, 64, 3))
    dataset = in_memory(
        datasets.CIFAR10, pixels, [0] * 3000, v1.Compose([transform, v1.PILToTensor()])
    )
    images = epoch(loader(dataset, 100))[0].long()
    first, last = images[:, :2, 0, 0], images[:, :2, -1, -1]
    extent = last - first + 1
    return [*first.T, *last.T, extent.prod(1), extent[:, 0] / (extent[:, 1] + 0.1), first.prod(1)]


@pytest.mark.parametrize(
    "transform",
    [
        v1.RandomResizedCrop(64, interpolation=Mode.NEAREST),
        v2.RandomResizedCrop(64, (0.6, 1), (0.5, 1), Mode.NEAREST),
        v1.RandomCrop((44, 60), 4),
        v2.RandomCrop((52, 62), pad_if_needed=True),
        v1.Compose([v1.RandomHorizontalFlip(0.3), v1.RandomVerticalFlip()]),
    ],
)
def test_random_parameters_have_torchvisions_distributions(transform):
    for ours, stock in zip(corners(transform, native), corners(transform, DataLoader), strict=True):
        assert stats.ks_2samp(ours, stock, method="asymp").pvalue > 1e-3


def test_a_small_cnn_reaches_the_same_accuracy():
    digits = load_digits()
    pixels, labels = (
        torch.tensor(digits.images * 15, dtype=torch.uint8),
        torch.tensor(digits.target),
    )
    ending = v1.ToTensor(), v1.Normalize((0.3,), (0.35,))
    augmented = v1.Compose([v1.RandomResizedCrop(12, (0.7, 1)), v1.RandomCrop(12, 1), *ending])
    train = in_memory(datasets.MNIST, pixels[::2], labels[::2], augmented)
    test = in_memory(
        datasets.MNIST, pixels[1::2], labels[1::2], v1.Compose([v1.Resize(12), *ending])
    )

    def accuracy(loader, seed):
        torch.manual_seed(seed)
        layers = nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.ReLU(), nn.MaxPool2d(2)
        model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 16, 10))
        optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
        for _ in range(10):
            for x, y in loader(train, 32, shuffle=True):
                plain_step(model, optimizer, x, y)
        return autotrainer.evaluate(model, loader(test, 128), "accuracy")

    ours, stock = (np.mean([accuracy(kind, s) for s in range(3)]) for kind in (native, DataLoader))
    print(f"accuracy: native {ours:.3f}, stock {stock:.3f}")
    assert ours > 0.9
    assert ours == pytest.approx(stock, abs=0.015)
