"""The native loaders see the data set as the stock loader does, at every batch."""

import functools
import itertools

import numpy as np
import pytest
import torch
from PIL import Image, UnidentifiedImageError
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchvision import datasets
from torchvision import transforms as v1

import autotrainer
from autotrainer import _core
from autotrainer._data import _image_data
from pictures import cifar, write_photos
from support import next_random_numbers, seed_everything


def compare(make, change, patch, **options):
    """Check two epochs against stock's, with a change after the second batch."""

    def run(wrap):
        seed_everything()
        loader = wrap(DataLoader(make(), 2, **options))
        batches = iter(loader)
        seen = [len(batches), *itertools.islice(batches, 2)]
        with patch.context() as changes:
            change(loader.dataset, changes)
            return [*seen, *batches, *loader], next_random_numbers()

    uses = _core.uses_of("native_loader")
    torch.testing.assert_close(run(autotrainer.fast_loader), run(lambda loader: loader))
    assert _core.uses_of("native_loader") > uses


def assign(owner, name, value):
    return lambda subset, _: setattr(owner(subset), name, value(subset))


def inner(subset):
    return subset.dataset


TENSOR_CHANGES = {
    "edited": lambda subset, _: subset.dataset.tensors[1].add_(5),
    "new tensors": assign(inner, "tensors", lambda s: (s.dataset.tensors[0], torch.ones(12))),
    "new data": assign(lambda s: s.dataset.tensors[1], "data", lambda _: torch.ones(12, 2)),
    "one grows": lambda subset, _: subset.dataset.tensors[1].resize_(20),
    "an array": assign(inner, "tensors", lambda s: (s.dataset.tensors[0], np.ones(12))),
    "a gradient": lambda subset, _: subset.dataset.tensors[0].requires_grad_(),
    "indices edited": lambda subset, _: [subset.indices.__setitem__(i, 0) for i in range(9)],
    "new indices": assign(lambda s: s, "indices", lambda _: np.arange(2, 12)),
    "new data set": assign(lambda s: s, "dataset", lambda _: [(i, -i) for i in range(12)]),
    "patched": lambda _, patch: patch.setattr(TensorDataset, "__getitem__", lambda _, i: (0, 1)),
}


@pytest.mark.parametrize("change", TENSOR_CHANGES)
@pytest.mark.parametrize("kind", [list, torch.tensor, np.array])
def test_tensors_that_change_within_an_epoch(change, kind, monkeypatch):
    def make():
        return Subset(TensorDataset(torch.randn(12, 3), torch.arange(12)), kind(range(1, 11)))

    compare(make, TENSOR_CHANGES[change], monkeypatch, shuffle=True)


def steps(subset):
    return subset.dataset.transform.transforms


IMAGE_CHANGES = {
    "size": assign(lambda s: steps(s)[0], "size", lambda _: (5, 5)),
    "mean": lambda subset, _: steps(subset)[2].mean.__setitem__(0, 0.9),
    "spread": lambda subset, _: steps(subset)[2].std.mul_(2),
    "an array": assign(lambda s: steps(s)[2], "mean", lambda _: np.array([0.2, 0.3, 0.4])),
    "a hook": lambda subset, _: steps(subset)[2].register_forward_hook(lambda *parts: -parts[2]),
    "own method": assign(lambda s: steps(s)[2], "forward", lambda _: torch.neg),
    "one step less": lambda subset, _: steps(subset).pop(),
    "unknown step": lambda subset, _: steps(subset).insert(0, v1.Lambda(v1.Grayscale(3))),
    "new transform": assign(inner, "transform", lambda _: v1.PILToTensor()),
    "patched": lambda _, patch: patch.setattr(v1.Normalize, "forward", lambda _, x: -x),
    "new targets": assign(inner, "targets", lambda _: [7] * 20),
    "target transform": assign(inner, "target_transform", lambda _: float),
    "new images": assign(inner, "data", lambda s: 255 - s.dataset.data),
    "indices": lambda subset, _: subset.indices.reverse(),
}


def cropped():
    normalize = v1.Normalize([0.1] * 3, torch.full([3], 0.5))
    return v1.Compose([v1.CenterCrop(8), v1.ToTensor(), normalize])


@pytest.mark.parametrize("change", IMAGE_CHANGES)
def test_images_that_change_within_an_epoch(change, monkeypatch):
    def make():
        return Subset(cifar(cropped()), list(range(10)))

    compare(make, IMAGE_CHANGES[change], monkeypatch, shuffle=True)


def test_a_folder_that_is_relabelled_and_reordered_within_an_epoch(tmp_path, monkeypatch):
    def change(dataset, _):
        dataset.samples = [(path, label + 1) for path, label in reversed(dataset.samples)]

    root = write_photos(tmp_path)
    compare(lambda: datasets.ImageFolder(root, cropped()), change, monkeypatch)


@pytest.mark.parametrize(("module", "name"), [(datasets.folder, "pil_loader"), (Image, "open")])
def test_a_patched_reader_of_files_is_used(module, name, tmp_path, monkeypatch, capsys):
    def change(_, patch):
        read = getattr(module, name)
        patch.setattr(module, name, functools.wraps(read)(lambda file: read(file).rotate(180)))

    root = write_photos(tmp_path)
    compare(lambda: datasets.ImageFolder(root, cropped()), change, monkeypatch)
    assert f"{name} has been replaced" in capsys.readouterr().err


def test_transforms_that_stay_the_same_are_read_once_an_epoch(monkeypatch):
    loader, reads = autotrainer.fast_loader(DataLoader(cifar(cropped()), 2)), []
    read = _image_data.Reading
    monkeypatch.setattr(_image_data, "Reading", lambda *a: reads.append(a) or read(*a))
    assert len(list(loader)) > len(reads) == 1


def test_giving_way_is_said_once(monkeypatch, capsys):
    compare(lambda: Subset(cifar(cropped()), range(10)), IMAGE_CHANGES["unknown step"], monkeypatch)
    assert capsys.readouterr().err.count("native_loader gives way") == 1


def test_a_bad_file_raises_pillows_error_and_the_pass_goes_on(tmp_path):
    (write_photos(tmp_path) / "class 1/bad.jpg").write_text("This is no image.")

    def run(loader):
        batches, seen = iter(loader), []
        for _ in range(len(loader)):
            try:
                seen.append(next(batches))
            except UnidentifiedImageError:
                seen.append(None)
        return seen

    loader = DataLoader(datasets.ImageFolder(tmp_path, cropped()), 2)
    torch.testing.assert_close(run(autotrainer.fast_loader(loader)), seen := run(loader))
    assert None in seen[:-1]


@pytest.mark.parametrize("device", [None, "meta"])
@pytest.mark.parametrize("make", [lambda: cifar(cropped()), lambda: TensorDataset(torch.ones(20))])
def test_reading_ahead_does_not_advance_the_samplers_generator(make, device):
    def state(wrap):
        chance = torch.Generator().manual_seed(0)
        loader = wrap(DataLoader(make(), 4, shuffle=True, generator=chance))
        assert len(list(itertools.islice(loader, len(loader)))) == 5
        return chance.get_state()

    assert state(lambda loader: autotrainer.fast_loader(loader, device=device)).equal(state(iter))


def test_the_device_feed_raises_at_the_batch_that_is_at_fault():
    loader = DataLoader(TensorDataset(torch.ones(3)), sampler=[0, 9, 2])
    batches = iter(autotrainer.fast_loader(loader, device="meta"))
    assert next(batches)[0].is_meta
    with pytest.raises(IndexError):
        next(batches)
    assert len(list(batches)) == 1
