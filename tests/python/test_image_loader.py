"""Tests the native image loader against torchvision's data sets and transforms."""

import gc
import os
import re
from pathlib import Path

import pytest
import torch
from PIL import Image, ImageFile
from torch import nn
from torch.utils.data import DataLoader
from torchvision import datasets
from torchvision import transforms as v1
from torchvision.transforms import v2

import autotrainer
from autotrainer._data._image_data import ImageData
from pictures import (
    assert_as_stock,
    cifar,
    epoch,
    picture,
    seeded_epochs,
    stock_parts,
    write_photos,
)
from support import trial_with

AUGMENT = v1.Compose([v1.RandomResizedCrop(16), v1.RandomHorizontalFlip(), v1.ToTensor()])


def fast(dataset, batch_size=4, **options):
    return autotrainer.fast_loader(DataLoader(dataset, batch_size, **options))


class MyCrop(v1.CenterCrop):
    pass


def hooked():
    crop = v1.CenterCrop(8)
    crop.register_forward_hook(lambda *_: None)
    return crop


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        ([v1.AugMix(), v1.ToTensor()], "AugMix has no native"),
        ([MyCrop(8), v1.ToTensor()], "MyCrop has no native"),
        ([v1.ToTensor(), lambda x: x], "<lambda> has no native"),
        ([hooked(), v1.ToTensor()], "CenterCrop has a hook"),
        ([v1.Resize(8, v1.InterpolationMode.BOX), v1.ToTensor()], "Resize interpolates by box"),
        ([v2.ToImage(), v2.Resize(8, antialias=False)], "Resize resizes a tensor"),
        (
            [v1.ToTensor(), v1.RandomCrop(8, 2, fill=0.5)],
            "RandomCrop fills a tensor with a fraction",
        ),
        ([v1.RandomCrop(8, -1), v1.ToTensor()], "RandomCrop has unusual arguments"),
        ([v2.ToImage(), v2.ToDtype(torch.float16)], "ToDtype does not make float32"),
        ([v1.ToTensor(), v1.Normalize((0, 0), (1, 1))], "mean has 2 values"),
        ([v1.Resize(8)], "do not convert the image"),
    ],
)
def test_what_is_not_certain_is_left_to_its_code_and_named(steps, cause, capsys):
    def outcome(loader):
        try:
            return repr(seeded_epochs(loader))
        except (TypeError, RuntimeError) as error:
            return repr(error)

    loader = DataLoader(cifar(v1.Compose(steps), 2), 2)
    assert outcome(autotrainer.fast_loader(loader)) == outcome(loader)
    assert cause in capsys.readouterr().out


def test_data_sets_that_fetch_in_their_own_way_run_their_own_code(tmp_path):
    class WithPaths(datasets.ImageFolder):
        def __getitem__(self, index):
            return *super().__getitem__(index), index

    root = write_photos(tmp_path)
    for dataset in (
        WithPaths(root, AUGMENT),
        datasets.ImageFolder(
            root,
            v1.Compose([v1.RandomCrop(9)]),
            None,
            lambda path: v1.PILToTensor()(Image.open(path)),
        ),
    ):
        assert stock_parts(assert_as_stock(dataset)) == {}


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_epochs_follow_the_seed_and_differ_from_each_other(options):
    def two_epochs(seed):
        torch.manual_seed(seed)
        loader = fast(cifar(AUGMENT), **options)
        return torch.stack([epoch(loader)[0], epoch(loader)[0]])

    first, second = two_epochs(1)
    assert not torch.equal(first, second)
    assert torch.equal(two_epochs(1), torch.stack([first, second]))
    assert not torch.equal(two_epochs(2)[0], first)


def test_the_order_and_torchs_stream_are_those_of_a_loader_with_workers():
    def labels(wrap):
        torch.manual_seed(0)
        loader = wrap(DataLoader(cifar(AUGMENT), 3, shuffle=True, num_workers=1, drop_last=True))
        return [epoch(loader)[1].tolist() for _ in range(2)], torch.rand(()).item()

    assert labels(autotrainer.fast_loader) == labels(lambda loader: loader)


def test_the_output_is_the_same_for_any_number_of_threads(tmp_path):
    source = ImageData(DataLoader(datasets.ImageFolder(write_photos(tmp_path), AUGMENT), 5))

    def images(threads):
        source.options.threads = threads
        return epoch(source.batches(iter([[0, 1, 2], [3, 3], [-1]]), 7, torch.device("cpu")))[0]

    assert torch.equal(images(0), images(5))


def test_a_batch_that_is_kept_stays_as_it_is():
    dataset = cifar(v1.ToTensor(), 60, (8, 8))
    views = [images[0] for images, _ in fast(dataset, 2)]
    torch.testing.assert_close(torch.stack(views), epoch(DataLoader(dataset, 2))[0][::2])


def test_threads_end_with_an_epoch_that_is_left_early():
    loader = fast(cifar(AUGMENT, 60))
    epoch(loader)
    threads = len(list(Path("/proc/self/task").iterdir()))
    for _ in range(20):
        next(iter(loader))
    assert len(list(Path("/proc/self/task").iterdir())) <= threads + 1


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_can_drop_an_epoch_that_is_under_way():
    batches = iter(fast(cifar(AUGMENT, 60)))
    next(batches)
    if (child := os.fork()) == 0:
        del batches
        gc.collect()
        os._exit(7)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    assert len(list(batches)) == 14


def test_a_transform_that_is_changed_between_epochs_is_followed(capsys):
    dataset = cifar(AUGMENT)
    loader = fast(dataset)
    dataset.transform = v1.Compose([v1.Resize(9), v1.ToTensor()])
    assert epoch(loader)[0].shape == (20, 3, 9, 9)
    dataset.transform = v1.Compose([v1.Grayscale(), v1.ToTensor()])
    assert epoch(loader)[0].shape == (20, 1, 32, 32)
    dataset.transform.transforms.append(torch.neg)
    assert epoch(loader)[0].max() < 0
    assert "Not native: " in (said := capsys.readouterr().out)
    assert "neg (" in said


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_a_truncated_file_raises_with_its_path(tmp_path, kind, monkeypatch):
    path = write_photos(tmp_path) / "class 1/cut.jpg"
    picture(200, 200).save(path, kind)
    path.write_bytes(path.read_bytes()[:-900])
    dataset = datasets.ImageFolder(tmp_path, v1.Compose([v1.CenterCrop(8), v1.ToTensor()]))
    with pytest.raises(RuntimeError, match=f"{re.escape(str(path))}.*truncated"):
        epoch(fast(dataset))
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    torch.testing.assert_close(epoch(fast(dataset)), epoch(DataLoader(dataset)))


@pytest.mark.parametrize("kind", ["JPEG", "BMP"])
def test_an_image_past_the_pixel_limit_is_refused_with_its_path(tmp_path, kind, monkeypatch):
    name = os.fsdecode(b"class 1/huge \xff.jpg")
    picture(200, 200).save(write_photos(tmp_path) / name, kind)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10000)
    with pytest.raises(RuntimeError, match=r"class 1/huge .*\.jpg: .*limit .*20000"):
        epoch(fast(datasets.ImageFolder(tmp_path, AUGMENT)))


def test_images_of_different_sizes_are_named(tmp_path):
    with pytest.raises(RuntimeError, match=r"\d.jpg: it comes out as .* with a crop"):
        epoch(fast(datasets.ImageFolder(write_photos(tmp_path), v1.ToTensor())))


def test_batches_arrive_on_the_device():
    loader = autotrainer.fast_loader(DataLoader(cifar(AUGMENT), 4), device="meta")
    assert [tensor.is_meta for tensor in next(iter(loader))] == [True, True]


@pytest.mark.usefixtures("no_compiler")
def test_prepare_tries_it(tmp_path):
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 16 * 16, 3))
    loader = DataLoader(datasets.ImageFolder(write_photos(tmp_path), AUGMENT), 4, shuffle=True)
    _, loader = autotrainer.prepare(model, loader, autotune=10)
    assert trial_with(autotrainer.last_report(), "native loader").speedup is not None
    assert len(epoch(loader)[1]) == 12
