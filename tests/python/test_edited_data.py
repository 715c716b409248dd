"""A resumed run refuses data that was edited anywhere, and takes data that only rounds apart."""

import time

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from sklearn import dummy
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    Subset,
    TensorDataset,
    WeightedRandomSampler,
)

import autotrainer
from autotrainer import _core
from autotrainer._model._random import Generators
from autotrainer._recipes import _identity
from courses import Noisy, blobs, mlp

SCRIPTS_RNG = np.random.default_rng(0)


class Jittered(TensorDataset):
    def __getitem__(self, index):
        return self.tensors[0][index] + SCRIPTS_RNG.random(), self.tensors[1][index]


class Shuffled(IterableDataset):
    def __iter__(self):
        return (torch.tensor([float(row)]) for row in SCRIPTS_RNG.permutation(200))


class OwnOrder(list):
    def __iter__(self):
        return iter(np.random.permutation(200).tolist())


def test_a_global_generator_does_not_keep_a_checkpoint_of_0_1_0_from_resuming():
    rows = torch.arange(200.0)
    loader = DataLoader(Jittered(rows, rows), 8, sampler=OwnOrder(range(200)))
    stored = "200 samples in 25 batches\nvalues that vary in tensor 0\n"
    stored += "values f1a85455f4a95f35 in tensor 1"
    _core.require_same({"data": stored}, {"data": _identity.of_data(loader)}, "run.ckpt")
    stored = "0 samples in 0 batches\nvalues that vary in tensor 0"
    now = _identity.of_data(DataLoader(Shuffled(), 8))
    _core.require_same({"data": stored}, {"data": now}, "run.ckpt")
    states = Generators([]).save()  # That release did not find the script's own generator.
    expected = np.random.random()
    Generators([loader]).load(states)
    assert np.random.random() == expected


class Rows(Dataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        return self.x[index], self.y[index]


class Stream(IterableDataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __iter__(self):
        return zip(self.x, self.y, strict=True)


def table(count):
    scales = torch.tensor([1e6, 1, 1e-1, 100])
    return torch.randn(count, 4) * scales, torch.randint(3, (count,))


def described(dataset):
    is_shuffled = not isinstance(dataset, IterableDataset)
    return {"data": _identity.of_data(DataLoader(dataset, 64, is_shuffled))}


def test_ten_edited_labels_are_refused_and_the_original_ones_resume(tmp_path):
    def fit(y):
        train, options = DataLoader(TensorDataset(x, y), 256, True), {"trials": 1, "epochs": 1}
        return autotrainer.fit(mlp(), train, blobs()[1], checkpoint=tmp_path / "run", **options)

    x, y = torch.randn(1024, 4), torch.randint(3, (1024,))
    fit(y)
    for _ in range(8):
        edited, rows = y.clone(), torch.randperm(1024)[:10]
        edited[rows] = (y[rows] + 1) % 3
        with pytest.raises(ValueError, match="another training data set"):
            fit(edited)
    assert len(fit(y)[2].trials) == 1


@pytest.mark.parametrize(
    ("kind", "count"),
    [
        (TensorDataset, 100_000),
        (lambda x, y: Subset(TensorDataset(x, y), range(len(y))[::-1]), 5000),
        (Rows, 1024),
        (Rows, 3000),
        (Stream, 1024),
    ],
)
def test_one_edit_anywhere_is_noticed_and_rounding_is_not(kind, count):
    x, y = table(count)
    before = described(kind(x, y))
    for row in torch.randint(count, (2,)).tolist():
        other_x, other_y = x.clone(), y.clone()
        other_x[row, 2] += 0.1
        other_y[row] += 1
        for edited in kind(other_x, y), kind(x, other_y):
            with pytest.raises(ValueError, match="file is of another data"):
                _core.require_same(before, described(edited), "file")
    rounded = torch.nextafter(x, torch.randn_like(x) * 1e9)
    _core.require_same(before, described(kind(rounded, y)), "file")


@pytest.mark.parametrize(
    "options",
    [{"shuffle": True, "drop_last": True}, {"sampler": WeightedRandomSampler([1.0] * 30, 30)}],
    ids=["drop_last", "weighted"],
)
def test_samples_count_that_an_epoch_may_leave_out(options):
    def described_with(y):
        return {"data": _identity.of_data(DataLoader(Rows(x, y), 16, **options))}

    x, y = table(30)
    before = described_with(y)
    _core.require_same(before, described_with(y.clone()), "file")
    for edit in torch.eye(30, dtype=torch.int64):
        with pytest.raises(ValueError, match="another data"):
            _core.require_same(before, described_with(y + edit), "file")


def test_labels_count_under_a_random_transform():
    x, y = table(1024)
    before = described(Noisy(Rows(x, y)))
    _core.require_same(before, described(Noisy(Rows(x, y))), "file")
    y[700] += 1
    with pytest.raises(ValueError, match="another data"):
        _core.require_same(before, described(Noisy(Rows(x, y))), "file")


def test_labels_count_under_mixup_and_what_cannot_count_is_named(capsys):
    def mixed(rows):
        share = torch.rand(())
        return [
            share * t + (1 - share) * t.roll(1, 0) for t in torch.utils.data.default_collate(rows)
        ]

    def of(y):
        return {"data": _identity.of_data(DataLoader(Rows(x, y), 64, True, collate_fn=mixed))}

    x, y = table(256)
    _core.require_same(before := of(y), of(y.clone()), "file")
    assert not capsys.readouterr().out
    y[200] += 1
    with pytest.raises(ValueError, match="tensor 1 of 256 samples before collate_fn"):
        _core.require_same(before, of(y), "file")
    described(Noisy(Rows(x, y)))
    assert "1 of a batch's tensors cannot identify the data" in capsys.readouterr().out


def test_data_that_is_slow_to_read_says_so_and_its_listed_labels_still_count(monkeypatch, capsys):
    dataset = Rows(*table(5000))
    dataset.targets = dataset.y.tolist()
    whole = described(dataset)
    clock = iter(range(0, 10**6, 100))
    monkeypatch.setattr(time, "monotonic", lambda: next(clock))
    _core.require_same(whole, described(dataset), "file")
    # These are 31 batches of 64 and the last one, of 8.
    assert "is identified by 1992 of its samples" in capsys.readouterr().out
    dataset.targets[4321] += 1
    with pytest.raises(ValueError, match="changed in tensor 0 of the data set's labels"):
        _core.require_same(whole, described(dataset), "file")


@pytest.mark.parametrize(
    "form",
    [
        np.array,
        np.ndarray.tolist,
        sparse.csr_matrix,
        lambda x: pd.DataFrame({"size": x[:, 0], "name": x[:, 1].astype(str)}),
        lambda x: [f"word {value}" for value in x[:, 1]],
    ],
    ids=["array", "list", "sparse", "frame", "text"],
)
def test_an_estimators_search_refuses_one_edited_cell(tmp_path, form):
    def tune(x, y):
        options = {"space": {"random_state": ("int", 1, 9)}, "trials": 1, "resume": True}
        data = form(x), y
        autotrainer.tune(dummy.DummyClassifier(), data, data, storage=tmp_path / "j", **options)

    x, y = np.random.default_rng(0).normal(size=(1024, 2)), np.arange(1024) % 2
    tune(x, y)
    tune(x.copy(), y.copy())
    other_x, other_y = x.copy(), y.copy()
    other_x[500, 1], other_y[500] = 3, 1
    for edited, name in ((other_x, y), "X"), ((x, other_y), "y"):
        with pytest.raises(ValueError, match=f"training data set: values have changed in {name}"):
            tune(*edited)
