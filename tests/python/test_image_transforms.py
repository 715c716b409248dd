"""Each native transform against its library. Inside a data set's own code both draw the same random
numbers, so every image is compared. The loader of whole batches has numbers of its own."""

import numpy as np
import pytest
import timm.data
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from torch.utils.data import DataLoader
from torchvision import datasets, models, tv_tensors
from torchvision import transforms as v1
from torchvision.transforms import v2

import autotrainer
from autotrainer._data._loader import is_native_whole
from pictures import (
    assert_as_stock,
    epoch,
    in_memory,
    native_parts,
    picture,
    seeded_epochs,
    stock_parts,
)

Mode = v1.InterpolationMode
PICTURES = [picture(45 + number % 2 * 3, 36, number) for number in range(4)]


class InMemory:
    def __init__(self, transform, convert=lambda image: image, count=30):
        self.transform, self.images, self.count = transform, list(map(convert, PICTURES)), count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.transform(self.images[index % len(self.images)])


# Each transform comes with the levels by which it may differ on a Pillow image.
TRANSFORMS = {
    "resized crop": (lambda p: p.RandomResizedCrop(20), 0),
    "crop": (lambda p: p.RandomCrop(36, 3, padding_mode="reflect"), 0),
    "crop of the whole height": (lambda p: p.RandomCrop(36), 0),
    "pad": (lambda p: p.Pad((2, 3), fill=1), 0),
    "brightness": (lambda p: p.ColorJitter(brightness=0.6), 0),
    "contrast": (lambda p: p.ColorJitter(contrast=0.6), 0),
    "saturation": (lambda p: p.ColorJitter(saturation=0.6), 0),
    "hue": (lambda p: p.ColorJitter(hue=0.5), 0),
    "jitter": (lambda p: p.ColorJitter(0.3, 0.3, 0.3, 0.1), 0),
    "grey": (lambda p: p.Grayscale(), 0),
    "grey in three channels": (lambda p: p.Grayscale(3), 0),
    "random grey": (lambda p: p.RandomGrayscale(0.5), 0),
    "invert": (lambda p: p.RandomInvert(), 0),
    "posterize": (lambda p: p.RandomPosterize(3), 0),
    "solarize": (lambda p: p.RandomSolarize(0.5), 0),
    "sharpness": (lambda p: p.RandomAdjustSharpness(1.7), 0),
    "autocontrast": (lambda p: p.RandomAutocontrast(), 0),
    "equalize": (lambda p: p.RandomEqualize(), 0),
    "blur": (lambda p: p.GaussianBlur((5, 9)), 1),
    "erasing": (lambda p: p.RandomErasing(value=1), 0),
    "rotation": (lambda p: p.RandomRotation(30, center=(9, 20)), 0),
    "right angle": (lambda p: p.RandomRotation((180, 180), expand=True), 0),
    "growing rotation": (lambda p: p.RandomRotation(180, Mode.BILINEAR, expand=True, fill=1), 1),
    "affine": (lambda p: p.RandomAffine(20, (0.1, 0.2), (0.8, 1.2), (-5, 5, -8, 8)), 0),
    "scaling": (lambda p: p.RandomAffine(0, (0.1, 0.2), (0.5, 2)), 0),
    "smooth affine": (lambda p: p.RandomAffine(20, shear=9, interpolation=Mode.BILINEAR), 1),
    "bicubic affine": (lambda p: p.RandomAffine(20, interpolation=Mode.BICUBIC), 1),
    "perspective": (lambda p: p.RandomPerspective(), 1),
    "RandAugment": (lambda p: p.RandAugment(3), 0),
    "TrivialAugmentWide": (lambda p: p.TrivialAugmentWide(fill=1), 0),
    "AutoAugment": (lambda p: p.AutoAugment(), 0),
    "AutoAugment for SVHN": (lambda p: p.AutoAugment(p.AutoAugmentPolicy.SVHN), 0),
    "apply": (lambda p: p.RandomApply([p.ColorJitter(0.3), p.RandomInvert()], 0.4), 0),
    "choice": (lambda p: p.RandomChoice([p.RandomInvert(), p.Pad(1)], [0.3, 0.7]), 0),
    "order": (lambda p: p.RandomOrder([p.RandomInvert(), p.ColorJitter(0.3), p.Pad(1)]), 0),
}
HOLDERS = {
    "pillow": lambda image: image,
    "grey": lambda image: image.convert("L"),
    "bytes": v1.PILToTensor(),
    "floats": v1.ToTensor(),
    "grey floats": lambda image: v1.ToTensor()(image.convert("L")),
}


def stock_refuses(name, holder, package):
    needs_levels = name in ("posterize", "equalize") or "Augment" in name
    if needs_levels and "floats" in holder and package is v1:
        return True
    is_pillow = holder in ("pillow", "grey")
    return (name == "erasing" and package is v1) if is_pillow else name == "bicubic affine"


@pytest.mark.parametrize("package", [v1, v2], ids=["v1", "v2"])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_each_transform_gives_torchvisions_images_from_the_same_numbers(name, package):
    make, levels = TRANSFORMS[name]
    for holder, convert in HOLDERS.items():
        if stock_refuses(name, holder, package):
            continue
        is_pillow = holder in ("pillow", "grey")
        steps = [make(package), *([package.PILToTensor()] if is_pillow else [])]
        stock = DataLoader(InMemory(package.Compose(steps), convert, 60 if "Aug" in name else 16))
        ours = autotrainer.fast_loader(stock)
        (images, draws), (expected, stocks_draws) = seeded_epochs(ours), seeded_epochs(stock)
        assert (repr(draws), stock_parts(ours)) == (repr(stocks_draws), {})
        assert [(x.shape, x.dtype) for x in images] == [(x.shape, x.dtype) for x in expected]
        pairs = zip(images, expected, strict=True)
        errors = torch.cat([(a.float() - b.float()).abs().flatten() for a, b in pairs])
        errors *= 255 if "floats" in holder else 1
        if is_pillow:
            assert errors.max() <= levels, holder
        else:  # A tie between two nearest pixels, or a threshold, may fall the other way.
            assert (errors > (1 if holder == "bytes" else 0.05)).float().mean() < 0.01, holder


def test_every_colour_gets_pillows_hue():
    levels = np.arange(0, 256, 3, dtype=np.uint8)
    colours = np.stack(np.meshgrid(levels, levels, levels), -1).reshape(86, -1, 3)
    image = v1.ToPILImage()(colours)
    assert_as_stock(
        InMemory(v1.Compose([v1.ColorJitter(hue=0.5), v1.PILToTensor()]), lambda _: image, 3)
    )


@pytest.mark.parametrize("package", [v1, v2], ids=["v1", "v2"])
@settings(max_examples=40)
@given(
    st.lists(
        st.sampled_from([n for n, (_, e) in TRANSFORMS.items() if not e and n != "erasing"]),
        max_size=4,
    )
)
def test_any_chain_on_pillow_images_is_exact(package, names):
    steps = [TRANSFORMS[name][0](package) for name in names]
    ending = [v1.ToTensor(), v1.Normalize([0.4], [0.3]), package.RandomErasing(value="random")]
    chain = package.Compose([package.Resize(40), *steps, *ending])
    try:
        seeded_epochs(DataLoader(InMemory(chain, count=4)))
    except ValueError:  # A crop has made the image too small for another.
        with pytest.raises(ValueError, match="crop size"):
            seeded_epochs(autotrainer.fast_loader(DataLoader(InMemory(chain, count=4))))
    else:
        assert stock_parts(assert_as_stock(InMemory(chain, count=4), 1)) == {}


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({}, 0),
        ({"crop_mode": "squash", "use_prefetcher": True}, 0),
        ({"is_training": True}, 0),
        ({"is_training": True, "color_jitter_prob": 0.5, "grayscale_prob": 0.3, "vflip": 0.5}, 0),
        ({"is_training": True, "re_prob": 0.7, "re_mode": "pixel", "re_count": 3}, 0),
        ({"is_training": True, "re_prob": 0.7, "re_mode": "rand", "interpolation": "random"}, 0),
        *(
            ({"is_training": True, "auto_augment": policy}, 1)
            for policy in ("rand-m9-mstd0.5-inc1", "rand-m7-n3-mstd101", "original", "v0")
        ),
    ],
)
def test_timms_pipelines(options, tolerance):
    stock = DataLoader(InMemory(timm.data.create_transform(24, **options), count=120), 8)
    ours = autotrainer.fast_loader(stock)
    (images, draws), (expected, stocks_draws) = seeded_epochs(ours), seeded_epochs(stock)
    assert (repr(draws), stock_parts(ours)) == (repr(stocks_draws), {})
    errors = (torch.cat(images).float() - torch.cat(expected).float()).abs() * 255 * 0.224
    assert (errors > 1.01 * tolerance).float().mean() <= 0.001 * tolerance


@pytest.mark.parametrize("holder", ["pillow", "bytes"])
def test_the_preset_of_a_models_weights(holder):
    preset = models.ResNet50_Weights.DEFAULT.transforms(crop_size=20, resize_size=24)
    tolerance = 0 if holder == "pillow" else 1.01 / 255 / 0.224
    loader = assert_as_stock(InMemory(preset, HOLDERS[holder]), tolerance=tolerance)
    assert "ImageClassification" in native_parts(loader)


@pytest.mark.parametrize(
    "steps",
    [
        [v1.ToPILImage(), v1.RandomCrop(20), v1.ToTensor()],
        [v1.ToTensor(), v1.CenterCrop(20), v1.ToPILImage(), v1.RandomRotation(9), v1.ToTensor()],
        [v2.ToImage(), v2.RandomCrop(20), v2.RGB(), v2.ToDtype(torch.float32)],
    ],
)
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_arrays_are_converted_as_torchvision_does(steps, mode):
    data = InMemory(v1.Compose(steps), lambda image: np.array(image.convert(mode)))
    assert stock_parts(assert_as_stock(data)) == {}


@pytest.mark.parametrize(
    ("steps", "tolerance"),
    [
        ([v1.CenterCrop(30), v1.ToPILImage(), v1.Resize(9), v1.ToTensor()], 0),
        ([v1.Normalize(0.45, 0.22), v1.ColorJitter(hue=0.4)], 1e-4),
        ([v1.Normalize(0, 1 / 255), v2.ColorJitter(hue=0.4)], 1e-3),
        ([v1.Normalize(0.45, 0.22), v2.RandomEqualize(1)], 1e-6),
    ],
)
def test_floats_beyond_their_range_and_back_to_pillow(steps, tolerance):
    data = InMemory(v1.Compose(steps), lambda image: v1.ToTensor()(image.resize((40, 36))))
    assert stock_parts(assert_as_stock(data, tolerance=tolerance)) == {}


def test_a_resized_mask_of_floats_keeps_its_faint_values():
    mask = lambda image: image.convert("L").point(lambda level: level > 128)  # noqa: E731
    assert_as_stock(
        InMemory(v1.Compose([v1.ToTensor(), v1.Resize((80, 80))]), mask), tolerance=1e-7
    )


def test_a_perspective_with_corners_in_a_line_is_drawn_anew():
    steps = v1.Compose([v1.RandomPerspective(1, p=1), v1.ToTensor()])
    digits = in_memory(datasets.MNIST, torch.ones(3000, 8, 8, dtype=torch.uint8), [0] * 3000, steps)
    assert len(epoch(whole_batches(digits))[0]) == 3000


def test_the_types_of_images_are_kept():
    seen = []

    def note(image):
        seen.append((type(image), getattr(image, "mode", None) == "L"))
        return image

    steps = [v2.Grayscale(), note, v2.ToImage(), v2.Pad(1), note, v2.ToPureTensor(), note]
    assert_as_stock(InMemory(v2.Compose(steps), count=2), 1)
    assert seen[:6] == seen[6:]
    assert seen[4][0] is tv_tensors.Image


def features(transform, loader):
    """Return numbers of each image that together tell the transform's parameters."""
    rows, columns = np.indices((20, 24))
    image = np.dstack([60 + 6 * rows, 40 + 7 * columns, 200 - 3 * (rows + columns)]).astype(
        np.uint8
    )
    pixels = np.broadcast_to(image, (1500, *image.shape))
    steps = transform if isinstance(transform, list) else [transform, v1.ToTensor()]
    torch.manual_seed(0)
    images = epoch(loader(in_memory(datasets.CIFAR10, pixels, [0] * 1500, v1.Compose(steps))))[0]
    probes = torch.randn(5, images[0].numel(), generator=torch.Generator().manual_seed(0))
    found = [*images.mean((2, 3)).T, images.std((1, 2, 3)), *(probes @ images.flatten(1).T)]
    return [values.mul(500).round() for values in found]


def whole_batches(dataset):
    loader = DataLoader(dataset, 100)
    assert is_native_whole(loader)
    return autotrainer.fast_loader(loader)


@pytest.mark.parametrize(
    "transform",
    [
        v1.ColorJitter(0.4, 0.4, 0.4, 0.1),
        v2.RandomRotation((-10, 50)),
        v1.RandomAffine(20, (0.1, 0.2), (0.8, 1.2), (-5, 5, -8, 8)),
        v1.RandomPerspective(interpolation=Mode.NEAREST),
        v1.RandAugment(),
        v2.TrivialAugmentWide(),
        v1.AutoAugment(),
        v2.RandomChoice([v2.RandomInvert(1), v2.RandomGrayscale(0.3)], [1, 3]),
        v1.RandomOrder([v1.RandomSolarize(128, 1), v1.RandomApply([v1.RandomInvert(1)], 0.7)]),
        [v1.ToTensor(), v1.GaussianBlur(7)],
        [v1.ToTensor(), v1.RandomErasing(0.8)],
        [v1.ToTensor(), v1.RandomErasing(1, value="random")],
    ],
    ids=lambda transform: type(transform[-1] if type(transform) is list else transform).__name__,
)
def test_whole_batches_have_torchvisions_distributions(transform):
    stocks = features(transform, lambda dataset: DataLoader(dataset, 100))
    for ours, stock in zip(features(transform, whole_batches), stocks, strict=True):
        assert stats.ks_2samp(ours, stock, method="asymp").pvalue > 1e-4


def test_that_comparison_tells_another_distribution():
    ours, stock = (features(v1.RandomRotation(degrees), whole_batches) for degrees in (30, 40))
    assert (
        min(stats.ks_2samp(a, b, method="asymp").pvalue for a, b in zip(ours, stock, strict=True))
        < 1e-6
    )
