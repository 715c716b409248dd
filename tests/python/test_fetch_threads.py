"""A slow data set's own code runs on threads only where that is safe, and gives stock's batches."""

import os
import random
import threading
import time

import numpy as np
import pytest
import torch
import yaml
from torch.utils.data import DataLoader, Subset
from torchvision import transforms

import autotrainer
from pictures import Photos, assert_as_stock, seeded_epochs, write_photos

callers = set()


@pytest.fixture(autouse=True)
def _forget_callers(monkeypatch):
    """Notes the threads from outside, since a data set that did so would be refused them."""
    callers.clear()
    start = threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", lambda self: callers.add(self) or start(self))


class Slow:
    def __init__(self, read=lambda _, index: index, **attributes):
        self.read = read
        vars(self).update(attributes)

    def __len__(self):
        return 8 * 12

    def __getitem__(self, index):
        time.sleep(0.004)
        return self.read(self, index)


def test_samples_keep_their_order_and_the_run_says_so(capsys):
    assert_as_stock(Subset(Slow(), range(95, -1, -1)), 8, shuffle=True)
    assert callers
    assert "own code runs on" in capsys.readouterr().out


def test_the_data_set_stays_live():
    dataset, seen = Slow(lambda self, _: self.value, value=0), []
    for number, batch in enumerate(autotrainer.fast_loader(DataLoader(dataset, 8))):
        seen += batch.unique().tolist()
        dataset.value = number + 1
    assert callers
    assert seen == list(range(12))


def test_the_first_samples_error_is_raised_and_the_pass_goes_on():
    failing = Slow(lambda _, index: {}[index] if index in (82, 85) else index)
    batches = iter(autotrainer.fast_loader(DataLoader(failing, 8)))
    for _ in range(10):
        next(batches)
    with pytest.raises(KeyError, match="82"):
        next(batches)
    assert (next(batches)[0], bool(callers)) == (88, True)


def read_from_a_shared_file(self, index):
    self.file.seek(index)
    time.sleep(0.0001)
    return self.file.read(1)[0]


def keep_in_an_attribute(self, index):
    self.current = index
    time.sleep(0.0001)
    found, self.current = self.current, None
    return found


def pass_through_a_file(self, index):
    self.path.write_text(str(index))
    return int(self.path.read_text())


def fill_a_buffer(self, index):
    self.buffer[:] = index
    time.sleep(0.0001)
    return self.buffer.copy()


def use_and_reset_a_buffer(self, index):
    flat = self.buffer.reshape(-1)
    flat[index % 3] = 1
    found = self.buffer.copy()
    flat[index % 3] = 0
    return found


def note_a_rare_failure(self, index):
    if index == 95:
        self.bad.append(index)
    return index


def change_only_its_own(self, index):
    sample = {"row": self.table[index].copy(), "parts": []}
    sample["row"][0] += 1
    sample["parts"].append(np.append(self.table[index], 1))
    return sample


def test_images_without_random_transforms_get_threads(tmp_path):
    steps = transforms.Compose([transforms.Resize((20, 20)), transforms.ToTensor()])
    photos = Photos(write_photos(tmp_path), steps)
    assert_as_stock(Slow(lambda self, index: self.photos[index % 12], photos=photos), 8)
    assert callers


def test_code_may_change_what_it_has_made_itself():
    assert_as_stock(Slow(change_only_its_own, table=np.ones((96, 2))), 8)
    assert callers


UNSAFE = {
    "may write to flat": lambda _: Slow(use_and_reset_a_buffer, buffer=np.zeros(3)),
    "may write to self.bad": lambda _: Slow(note_a_rare_failure, bad=[]),
    "uses lseek": lambda path: Slow(
        lambda self, i: os.lseek(self.fd, i, 0), fd=os.open(path, os.O_RDONLY)
    ),
    "draws random numbers": lambda _: Slow(lambda _, index: random.random()),
    "random generator": lambda _: Slow(
        lambda self, _: self.chance.random(), chance=random.Random(0)
    ),
    "open file": lambda path: Slow(read_from_a_shared_file, file=path.open("rb")),
    "may write to self.current": lambda _: Slow(keep_in_an_attribute, current=None),
    "uses write_text": lambda path: Slow(pass_through_a_file, path=path),
    "changes Slow.buffer": lambda _: Slow(fill_a_buffer, buffer=np.zeros(3)),
    "changes Slow.cache": lambda _: Slow(lambda self, i: self.cache.setdefault(i, i), cache={}),
    "uses yaml": lambda _: Slow(lambda _, index: yaml.safe_load(str(index))),
}


@pytest.mark.parametrize("reason", UNSAFE)
def test_what_threads_would_share_keeps_them_away(reason, tmp_path, capsys):
    (path := tmp_path / "bytes").write_bytes(bytes(range(100)))
    ours = seeded_epochs(autotrainer.fast_loader(DataLoader(UNSAFE[reason](path), 24)))
    assert repr(ours) == repr(seeded_epochs(DataLoader(UNSAFE[reason](path), 24)))
    assert not callers
    assert reason in capsys.readouterr().out.partition("gets no threads")[2]


def test_draws_that_begin_later_come_in_stocks_order(capsys):
    assert_as_stock(Slow(lambda _, i: torch.rand(()) if i >= 80 else torch.zeros(())), 8)
    assert callers
    assert "gets no more threads: it draws random numbers" in capsys.readouterr().err


def test_other_code_is_watched_before_it_gets_threads(capsys):
    dataset, seen = Slow(current=None), []
    for number, batch in enumerate(autotrainer.fast_loader(DataLoader(dataset, 8))):
        seen += batch.tolist()
        dataset.read = keep_in_an_attribute if number >= 8 else dataset.read
    assert seen == list(range(96))
    assert "may write to self.current" in capsys.readouterr().out
