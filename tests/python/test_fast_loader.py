"""Tests that `fast_loader` yields the same batches of tensors as the DataLoader it replaces."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import data
from torch.utils.data import DataLoader, Subset, TensorDataset

import autotrainer
from autotrainer._data._loader import settings_of
from autotrainer._model._batches import tensors_in
from support import image_loader

SAMPLERS = {
    "sequential": lambda n: {},
    "shuffled": lambda n: {"shuffle": True},
    "own generator": lambda n: {"shuffle": True, "generator": torch.Generator().manual_seed(5)},
    "replacement": lambda n: {"sampler": data.RandomSampler(range(n), True, 40)},
    "weighted": lambda n: {"sampler": data.WeightedRandomSampler(range(1, n + 1), 11)},
    "tensor subset": lambda n: {"sampler": data.SubsetRandomSampler(torch.arange(n)[::2])},
    "numpy": lambda n: {"sampler": np.arange(n)[::-1]},
    "negative": lambda n: {"sampler": [-1, 0, -n]},
    "lazy": lambda n: {"sampler": LazySampler(n)},
    "slices": lambda n: {"sampler": [slice(0, 1)] * 3},
}


class LazySampler:
    """Draws each index when it is asked, so reading ahead would change it."""

    def __init__(self, size):
        self.size = size

    def __iter__(self):
        return (int(torch.randint(self.size, ())) for _ in range(9))

    def __len__(self):
        return 9


def record(loader, epochs=3, steps=None):
    """The batches, and random numbers that are drawn between them as dropout would."""
    torch.manual_seed(1)
    seen = []
    for _ in range(epochs):
        batches = iter(loader)
        seen.append(torch.rand(()))
        for _ in range(len(loader) + 1 if steps is None else steps):
            seen += [next(batches, None), torch.rand(())]
    return seen


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert list(map(type, first)) == list(map(type, second))


@given(
    size=st.integers(1, 30),
    batch_size=st.integers(1, 9),
    drop_last=st.booleans(),
    sampler=st.sampled_from(list(SAMPLERS)),
    subsets=st.integers(0, 2),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.uint8, torch.bool]),
    bare=st.booleans(),
)
def test_it_yields_exactly_the_same_batches(
    size, batch_size, drop_last, sampler, subsets, dtype, bare
):
    def make():
        torch.manual_seed(0)
        x = (torch.rand(size, 2, 3) * 9).to(dtype)
        dataset = x if bare else TensorDataset(x, x.permute(0, 2, 1), torch.arange(size))
        for _ in range(subsets if sampler != "slices" else 0):
            dataset = Subset(dataset, torch.randperm(size))
        return DataLoader(dataset, batch_size, drop_last=drop_last, **SAMPLERS[sampler](size))

    fast = autotrainer.fast_loader(make())
    assert settings_of(fast).native
    assert len(fast) == len(make())
    assert_same(record(fast), record(make()))


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("sampler", ["shuffled", "own generator"])
def test_it_replaces_workers_without_moving_a_random_draw(persistent, sampler):
    def make():
        dataset = TensorDataset(torch.arange(12))
        options = {"num_workers": 1, "persistent_workers": persistent, **SAMPLERS[sampler](12)}
        return DataLoader(dataset, 4, **options)

    assert_same(record(autotrainer.fast_loader(make()), steps=2), record(make(), steps=2))


def test_it_is_a_dataloader_with_the_same_settings():
    loader = image_loader(drop_last=True)
    fast = autotrainer.fast_loader(loader)
    assert isinstance(fast, DataLoader)
    assert fast.dataset is loader.dataset
    assert fast.sampler is loader.sampler
    assert (fast.batch_size, fast.drop_last) == (8, True)


def test_large_batches_and_a_batch_sampler():
    dataset = TensorDataset(torch.randn(9, 100_000))
    loader = DataLoader(dataset, batch_sampler=[[8, 1, 1, 4], torch.tensor([0, 2]), (3,)])
    assert_same(record(autotrainer.fast_loader(loader)), record(loader))


def test_it_sees_data_that_changes_between_epochs_and_hands_out_copies():
    subset = Subset(TensorDataset(torch.arange(4.0)), [0, 1])
    fast = autotrainer.fast_loader(DataLoader(subset, 4))
    next(iter(fast))[0].add_(100)
    subset.indices = [3, 1]
    subset.dataset.tensors = (-subset.dataset.tensors[0],)
    assert next(iter(fast))[0].tolist() == [-3, -1]


def test_an_index_out_of_range_is_an_index_error():
    fast = autotrainer.fast_loader(DataLoader(TensorDataset(torch.ones(3)), sampler=[3]))
    with pytest.raises(IndexError, match="Index 3 is out of range for 3"):
        list(fast)


class Noisy(TensorDataset):
    def __getitem__(self, index):
        return torch.rand(())


class Repeating(DataLoader):
    def __iter__(self):
        return iter([torch.ones(1)] * 2)


ONES = TensorDataset(torch.ones(4))


@pytest.mark.parametrize(
    ("loader", "reason"),
    [
        (DataLoader(Noisy(torch.ones(4))), "Noisy is not a plain TensorDataset"),
        (DataLoader(Subset([1, 2], [0])), "list is not"),
        (DataLoader(Subset(ONES, torch.tensor([True, False]))), "not plain integers"),
        (DataLoader(ONES, collate_fn=list), "collate_fn"),
        (DataLoader(ONES, num_workers=1, worker_init_fn=abs), "worker_init_fn"),
        (DataLoader(ONES, num_workers=1, sampler=LazySampler(4)), "custom sampler"),
        (DataLoader(TensorDataset(torch.ones(4, requires_grad=True))), "requires a gradient"),
        (DataLoader(TensorDataset(torch.eye(4).to_sparse())), "dense"),
    ],
)
def test_where_it_cannot_gather_the_loaders_own_code_runs(loader, reason, capsys):
    def outcome(loader):
        try:
            return repr(record(loader, 1))
        except RuntimeError as error:
            return str(error)

    assert outcome(autotrainer.fast_loader(loader)) == outcome(loader)
    assert reason in capsys.readouterr().out


@pytest.mark.parametrize(
    ("loader", "reason"),
    [
        (DataLoader(ONES, batch_size=None), "does not batch"),
        (Repeating(ONES), "behaviour of its own"),
    ],
)
def test_where_it_is_not_certain_it_keeps_the_loader_and_says_why(loader, reason, capsys):
    assert autotrainer.fast_loader(loader) is loader
    assert reason in capsys.readouterr().out


@pytest.mark.parametrize(
    "loader", [DataLoader(ONES), DataLoader([{"a": [torch.ones(1)]}]), Repeating(ONES)]
)
def test_every_kind_of_loader_yields_on_the_device(loader):
    batches = list(autotrainer.fast_loader(loader, device="meta"))
    assert len(batches) == len(list(loader))
    assert {tensor.device.type for tensor in tensors_in(batches)} == {"meta"}
