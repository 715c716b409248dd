"""A tuned run changes how a script's own DataLoader makes batches, at any batch of an epoch."""

import gc
import itertools
import multiprocessing
import time

import pytest
import torch
from PIL import ImageOps
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset
from torchvision import transforms

import autotrainer
from autotrainer import _core
from autotrainer._data._parts._hooks import current
from habits.live import switch_in_turns
from live_runs import eagerly, report, row_of
from pictures import cifar, picture
from support import next_random_numbers, seed_everything

pytestmark = pytest.mark.usefixtures("alone")


class Rows(Dataset):
    def __init__(self, pause=0.0):
        self.pause = pause

    def __len__(self):
        return 120

    def __getitem__(self, row):
        time.sleep(self.pause)
        return torch.full((3,), float(row)), row


class Augmented(Rows):
    steps = transforms.RandomResizedCrop(8), transforms.RandAugment(), transforms.ToTensor()
    transform, image = transforms.Compose(steps), picture(30, 20)

    def __getitem__(self, row):
        return self.transform(self.image), row


def tensors():
    return TensorDataset(torch.arange(360.0).view(120, 3), torch.arange(120))


def batches_of(make_data, lengths=(None, 7, None), **options):
    """Trains for some whole and broken epochs, and returns all batches and what is drawn next."""
    seed_everything()
    model, loader = nn.Linear(1, 1), DataLoader(make_data(), 4, **{"shuffle": True, **options})
    optimizer, seen = torch.optim.SGD(model.parameters(), 0), []
    for length in lengths:
        for batch in itertools.islice(loader, length):
            model(batch[0].view(-1, 1)).sum().backward()
            optimizer.step()
            seen.append((*batch, torch.rand(())))
    return seen, next_random_numbers()


CASES = {
    "tensors": ("native_loader", tensors, {}),
    "own workers": ("native_loader", tensors, {"num_workers": 1, "prefetch_factor": 1}),
    "persistent": (
        "native_loader",
        tensors,
        {"num_workers": 1, "prefetch_factor": 1, "persistent_workers": True},
    ),
    "images": ("native_loader", lambda: cifar(transforms.ToTensor(), 120, (8, 8)), {}),
    "added workers": ("workers", Rows, {}),
    "own code": ("native_loader", Augmented, {}),
    "own code in workers": ("native_loader", Augmented, {"num_workers": 1}),
    "own code, persistent": (
        "native_loader",
        Augmented,
        {"num_workers": 1, "persistent_workers": True},
    ),
    "own code, added workers": ("native_loader,workers", Rows, {}),
}


@pytest.mark.parametrize("in_turns", [True, False], ids=["switching", "settled"])
@pytest.mark.parametrize(("key", "make_data", "options"), CASES.values(), ids=CASES)
def test_the_batches_and_the_random_numbers_are_stocks(
    key, make_data, options, in_turns, monkeypatch
):
    stock = batches_of(make_data, **options)
    before = {each: _core.uses_of(each) for each in key.split(",")}
    monkeypatch.setenv("AUTOTRAINER_ONLY", key)
    if in_turns:
        switch_in_turns(patch=monkeypatch.setattr)
    with autotrainer.enable():
        ours = batches_of(make_data, **options)
    torch.testing.assert_close(ours, stock, rtol=0, atol=1e-6)
    assert all(_core.uses_of(each) > uses for each, uses in before.items())


class Telling(Augmented):
    """Its label says whether its transforms run natively."""

    def __getitem__(self, row):
        return super().__getitem__(row)[0], current.handler is not None


@pytest.mark.parametrize("persistent", [False, True])
def test_the_scripts_workers_follow_the_tuner_and_go_back_to_stock(persistent, monkeypatch):
    monkeypatch.setenv("AUTOTRAINER_ONLY", "native_loader")
    loader = DataLoader(Telling(), 8, num_workers=1, persistent_workers=persistent)
    with autotrainer.enable():
        assert all(are_native.all() for _, are_native in loader)
    assert not any(are_native.any() for _, are_native in loader)


def test_the_summary_names_what_is_not_native(monkeypatch):
    class Mirrored(Augmented):
        transform = transforms.Compose([ImageOps.mirror, Augmented.transform])

    monkeypatch.setenv("AUTOTRAINER_ONLY", "native_loader")
    with autotrainer.enable():
        batches_of(Mirrored, [None])
    assert any("mirror (" in advice for advice in report()["run"]["advice"])


def test_a_loader_with_workers_is_measured_within_its_first_epoch(search_among):
    search_among("native_loader")
    stock, before = batches_of(tensors, [None], num_workers=1), _core.uses_of("native_loader")
    with eagerly():
        ours = batches_of(tensors, [None], num_workers=1)
    torch.testing.assert_close(ours, stock, rtol=0, atol=0)
    assert _core.uses_of("native_loader") > before


def test_a_slow_data_set_gets_workers_tried(search_among, capsys):
    search_among("workers")
    before = _core.uses_of("workers")
    with eagerly():
        seen, _ = batches_of(lambda: Rows(pause=0.005), [None])
    assert sorted(torch.cat([rows for _, rows, _ in seen]).tolist()) == list(range(120))
    assert _core.uses_of("workers") > before
    assert "read up to" in capsys.readouterr().out


def test_persistent_workers_are_whole_after_tuning_ends_in_a_broken_epoch(monkeypatch):
    monkeypatch.setenv("AUTOTRAINER_ONLY", "native_loader")
    loader = DataLoader(tensors(), 4, num_workers=1, persistent_workers=True)
    with autotrainer.enable():
        assert len(list(itertools.islice(loader, 9))) == 9
    assert torch.cat([rows for _, rows in loader]).tolist() == list(range(120))


@pytest.mark.parametrize("in_turns", [True, False], ids=["switching", "settled"])
@pytest.mark.parametrize("persistent", [True, False])
def test_a_samplers_generator_is_drawn_from_as_workers_would(persistent, in_turns, monkeypatch):
    def batches():
        options = {"num_workers": 1, "persistent_workers": persistent}
        return batches_of(tensors, [30, 29, 28, 27, 3], generator=torch.Generator(), **options)

    stock = batches()
    monkeypatch.setenv("AUTOTRAINER_ONLY", "native_loader")
    if in_turns:
        switch_in_turns(patch=monkeypatch.setattr)
    with autotrainer.enable():
        torch.testing.assert_close(batches(), stock, rtol=0, atol=0)


def test_persistent_workers_end_with_their_loader():
    others = set(multiprocessing.active_children())
    gc.disable()
    try:
        with eagerly():
            batches_of(tensors, [5], num_workers=1, persistent_workers=True)
            assert set(multiprocessing.active_children()) <= others
    finally:
        gc.enable()


def test_random_augmentation_differs_between_batches_and_epochs(monkeypatch):
    monkeypatch.setenv("AUTOTRAINER_ONLY", "native_loader")
    switch_in_turns(patch=monkeypatch.setattr)
    crop = transforms.Compose([transforms.RandomCrop(4), transforms.ToTensor()])

    def same_images():
        data = cifar(crop, 36)
        data.data[:] = data.data[0]
        return data

    with autotrainer.enable():
        seen, _ = batches_of(same_images, [None] * 3, shuffle=False)
    assert len({tuple(images.flatten().tolist()) for images, *_ in seen}) == 27


def test_a_stream_is_timed_and_gets_no_workers():
    class Stream(IterableDataset):
        def __iter__(self):
            return map(Rows(pause=0.001).__getitem__, range(80))

    with eagerly():
        batches_of(Stream, [None], shuffle=False)
    assert "IterableDataset" in row_of("workers")["reason"]
    assert any("waits for the Stream loader" in advice for advice in report()["run"]["advice"])
