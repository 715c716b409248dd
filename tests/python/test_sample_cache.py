"""The cache of decoded images never changes a batch, whatever happens to it or to the files."""

import copy
import gc
import os
import pickle
import tempfile
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset
from torchvision import datasets
from torchvision import transforms as v1

import autotrainer
from autotrainer._data._images import _cache
from pictures import Photos, epoch, picture, seeded_epochs, write_photos
from support import ROOT, python


def steps():
    return v1.Compose([v1.Resize(40), v1.RandomCrop(24), v1.ColorJitter(0.3), v1.ToTensor()])


@pytest.fixture(params=[datasets.ImageFolder, Photos], ids=["whole batches", "own code"])
def dataset(request, tmp_path):
    return request.param(write_photos(tmp_path / "photos"), steps())


def cached(dataset, cache, **options):
    return autotrainer.fast_loader(DataLoader(dataset, 4), cache=cache, **options)


def hits(loader):
    return loader._parts.cache.opened().hits


def assert_unchanged(loader, epochs=2):
    expected = seeded_epochs(cached(loader.dataset, None), epochs)[0]
    torch.testing.assert_close(seeded_epochs(loader, epochs)[0], expected, rtol=0, atol=0)


@pytest.mark.parametrize("place", ["memory", "folder"])
def test_later_epochs_come_from_it_and_are_augmented_anew(dataset, place, tmp_path):
    loader = cached(dataset, place if place == "memory" else tmp_path / "new/cache")
    assert_unchanged(loader, 3)
    assert hits(loader) == 24
    assert not torch.equal(epoch(loader)[0], epoch(loader)[0])


def test_it_keeps_images_after_their_fixed_transforms_and_serves_a_later_run(dataset, tmp_path):
    epoch(cached(dataset, tmp_path / "cache", cache_size=1 << 20))
    (file,) = (tmp_path / "cache").iterdir()
    assert 12 * 40 * 63 * 3 < file.stat().st_size < 12 * 97 * 61 * 3 / 2
    assert_unchanged(later := cached(dataset, tmp_path / "cache", cache_size=1 << 20), 1)
    assert hits(later) == 12


def test_a_changed_file_or_transform_is_followed(dataset, tmp_path):
    epoch(loader := cached(dataset, "memory"))
    path = tmp_path / "photos/class 0/0.jpg"
    before = path.stat()
    picture(61, 97, 99).save(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert_unchanged(loader, 1)
    assert hits(loader) == 11
    dataset.transform.transforms[0].size = 30
    assert_unchanged(loader, 1)
    assert hits(loader) == 11


def test_it_keeps_to_its_size(dataset, tmp_path):
    assert_unchanged(loader := cached(dataset, tmp_path / "cache", cache_size=40_000))
    assert 0 < hits(loader) < 12
    assert sum(file.stat().st_size for file in (tmp_path / "cache").iterdir()) <= 40_000


@pytest.mark.parametrize(
    "damage",
    [
        lambda b: b"",
        lambda b: b[: len(b) // 2],
        lambda b: b[::-1],
        lambda b: b[:-9000] + bytes(9000),
    ],
)
def test_damage_is_harmless_and_is_mended(dataset, damage, tmp_path):
    epoch(loader := cached(dataset, tmp_path / "cache", cache_size=1 << 20))
    (file,) = (tmp_path / "cache").iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert_unchanged(loader)
    assert 12 <= hits(loader) < 24
    assert_unchanged(cached(dataset, tmp_path / "cache", cache_size=1 << 20))


def test_a_full_disk_is_named_and_harmless(dataset, tmp_path, capsys):
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache/autotrainer-cache-1.bin").symlink_to("/dev/full")
    assert_unchanged(cached(dataset, tmp_path / "cache"))
    assert capsys.readouterr().err.count("cannot be written") == 1


def test_a_cache_that_is_full_of_other_images_is_emptied(tmp_path, monkeypatch):
    def loader(size):
        transform = v1.Compose([v1.Resize((size, size)), v1.ToTensor()])
        dataset = Photos(write_photos(tmp_path / "photos"), transform, repeats=30)
        return cached(dataset, tmp_path / "cache", cache_size=20_000)

    epoch(first := loader(30))
    epoch(loader(31))  # A second loader of the same run leaves it alone.
    before = hits(first)
    next(iter(first))
    assert hits(first) > before
    monkeypatch.setattr(_cache, "_folders_in_use", set())
    epoch(other := loader(31))
    assert hits(other) > 0


def test_workers_fill_it_for_each_other(tmp_path):
    dataset = Photos(write_photos(tmp_path), steps())
    epoch(first := autotrainer.fast_loader(DataLoader(dataset, 3, num_workers=2), cache="memory"))
    epoch(second := cached(dataset, "memory"))
    assert (hits(first), hits(second)) == (0, 12)


def test_a_copy_of_the_loader_has_it_and_the_memory_goes_with_the_last(tmp_path):
    def traces():
        gc.collect()
        links = list(Path(tempfile.gettempdir()).glob(f"{name}*"))
        return links + [
            p
            for p in Path("/proc/self/fd").iterdir()
            if "memfd:autotrainer-cache" in str(p.resolve())
        ]

    epoch(loader := cached(datasets.ImageFolder(write_photos(tmp_path), steps()), "memory"))
    name = loader._parts.cache._job
    for twin in copy.deepcopy(loader), pickle.loads(pickle.dumps(loader)):
        epoch(twin)
        assert hits(twin) == 12
    assert traces()
    del loader, twin
    assert not traces()


RANK = """
import sys, pathlib, torch, torch.distributed as dist, autotrainer
from torchvision import transforms
from pictures import Photos
dist.init_process_group("gloo")
steps = transforms.Compose([transforms.RandomCrop(9), transforms.ToTensor()])
data = Photos(pathlib.Path(sys.argv[1]), steps)
halves = [torch.utils.data.DataLoader(data, 3, sampler=range(half, 12, 2)) for half in (0, 1)]
loaders = [autotrainer.fast_loader(half, cache="memory") for half in halves]
for turn in range(2):
    loader = loaders[(dist.get_rank() + turn) % 2]
    list(loader)
    dist.barrier()
    assert loader._parts.cache.opened().hits == 6 * turn
dist.barrier()
print("shared")
"""


def test_the_ranks_of_a_node_share_it(tmp_path, monkeypatch):
    (script := tmp_path / "train.py").write_text(RANK)
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=os.pathsep)
    arguments = "run", "--nproc", 2, script, write_photos(tmp_path / "photos")
    assert "shared" in python("-m", "autotrainer", *arguments, check=True).stdout


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"cache": True}, TypeError, 'Give "memory" or the path'),
        ({"cache": "memory", "cache_size": "2GB"}, ValueError, "whole number of bytes"),
        ({"cache": None, "cache_size": 9}, ValueError, "without a cache"),
        ({"cache": __file__}, ValueError, "Cannot keep a cache in .*test_sample_cache.py"),
    ],
)
def test_bad_options_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        cached([1, 2], **options)


def test_a_cache_that_can_hold_nothing_says_so(capsys):
    cached(TensorDataset(torch.ones(4)), "memory")
    assert "ignored: cache" in capsys.readouterr().err
    list(cached([1] * 8, "memory"))
    assert "the cache stays empty" in capsys.readouterr().out
