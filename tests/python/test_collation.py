"""Native collation and gathering give default_collate's batches, down to types and errors."""

from collections import OrderedDict, namedtuple

import datasets
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, DataLoader, StackDataset, Subset, TensorDataset

import autotrainer
from autotrainer._base import _compat
from autotrainer._data._parts import _collation
from pictures import native_parts

Pair = namedtuple("Pair", "first second")


def described(value):
    if isinstance(value, torch.Tensor):
        facts = value.dtype, value.shape, value.requires_grad, value.is_contiguous()
        return type(value), facts, repr(value.tolist())
    if isinstance(value, dict):
        return type(value), [(key, described(part)) for key, part in value.items()]
    return (type(value), list(map(described, value))) if isinstance(value, list | tuple) else value


def outcome(loader):
    torch.manual_seed(0)
    try:
        return described(list(loader))
    except Exception as error:
        return type(error), str(error)


def assert_same(dataset, batch_size=3, **options):
    stock = DataLoader(dataset, batch_size, **options)
    ours = autotrainer.fast_loader(stock)
    assert outcome(ours) == outcome(stock)
    return ours


class Own:
    def __init__(self, samples):
        self.samples = samples

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return self.samples[index]


PLAIN = [
    lambda n: n,
    lambda n: n / 3,
    lambda n: n % 2 == 0,
    *(
        lambda n, kind=kind: kind(n)
        for kind in (np.float32, np.float64, np.int64, np.uint8, np.bool_)
    ),
    *(
        lambda n, kind=kind: np.full((2, 3), n, kind)
        for kind in ("f2", "f4", "f8", "i1", "i4", "q", "?")
    ),
    lambda n: np.array(n),
    lambda n: np.arange(12.0).reshape(3, 4)[:, n % 4],
    lambda n: torch.tensor(n),
    lambda n: torch.full((2, 3), n, dtype=torch.bfloat16),
    lambda n: torch.full((40_000,), float(n)),
]
UNUSUAL = [
    str,
    lambda n: None,
    lambda n: 2**62 * n,
    lambda n: n if n % 2 else n / 2,
    lambda n: n if n % 2 else True,
    lambda n: np.full(2, n, ">f4"),
    lambda n: np.full(2, n, "u2"),
    lambda n: np.full(2, n, "c8"),
    lambda n: np.full(2, n, "M8[s]"),
    lambda n: np.array([str(n)]),
    lambda n: np.zeros(n),
    lambda n: np.zeros((0, 2)),
    lambda n: np.arange(3)[::-1],
    lambda n: np.arange(6).reshape(2, 3).T,
    lambda n: np.full(2, n, "f4" if n % 2 else "f8"),
    lambda n: torch.zeros(n),
    lambda n: torch.arange(6).view(2, 3).T,
    lambda n: torch.ones(2, requires_grad=True),
    lambda n: torch.ones(2, dtype=torch.float32 if n % 2 else torch.int64),
    lambda n: torch.full((2,), 1j).conj(),
    lambda n: torch.ones(1, 2, 3, 3).contiguous(memory_format=torch.channels_last),
    lambda n: [0] * n,
]


def structures(leaves):
    def joined(make):
        return lambda parts: lambda n: make([part(n) for part in parts])

    makers = tuple, list, lambda p: dict(enumerate(p)), lambda p: OrderedDict(enumerate(p))
    return st.recursive(
        st.sampled_from(leaves),
        lambda inner: st.one_of(
            *(st.lists(inner, max_size=3).map(joined(make)) for make in makers),
            st.tuples(inner, inner).map(joined(lambda parts: Pair(*parts))),
        ),
        max_leaves=5,
    )


@settings(max_examples=300)
@given(structures([*PLAIN[:-1], *UNUSUAL, lambda n: {str(n % 2): 0}]))
def test_any_sample_gives_torchs_batch_or_torchs_error(make):
    assert_same(Own([make(n) for n in range(5)]))


@pytest.mark.parametrize("make", PLAIN + UNUSUAL)
def test_each_kind_of_part_and_whether_it_is_native(make, monkeypatch):
    left_to_torch, stock = [], _collation.stock_collate
    monkeypatch.setattr(_collation, "stock_collate", lambda c: left_to_torch.append(c) or stock(c))
    assert_same(Own([(make(n), {"key": [make(n)]}) for n in range(5)]))
    assert bool(left_to_torch) == (make in UNUSUAL)


def test_a_rule_of_the_programs_own_applies(monkeypatch):
    monkeypatch.setitem(_compat.COLLATING.default_collate_fn_map, float, lambda batch, **_: "mine")
    assert next(iter(assert_same([(1, 2.0)] * 3)))[1] == "mine"


def test_large_batches_that_are_kept_stay_as_they_are():
    rows = Own([torch.full((50_000,), float(n)) for n in range(40)])
    kept = [batch[0] for batch in autotrainer.fast_loader(DataLoader(rows, 2))]
    assert [row[-1].item() for row in kept] == list(range(0, 40, 2))


def tensors(count, dtype=torch.float32):
    return TensorDataset(torch.randn(count, 2).to(dtype), torch.arange(count))


def table(kind):
    rows = {"x": np.arange(40.0).reshape(20, 2), "y": range(20), "name": list("ab" * 10)}
    return datasets.Dataset.from_dict(rows).with_format(kind)


GATHERED = {
    "list": lambda: [(torch.ones(2) * n, n, str(n)) for n in range(20)],
    "array": lambda: np.arange(60).reshape(20, 3),
    "joined": lambda: ConcatDataset([tensors(9), Subset(tensors(20), range(3, 14))]),
    "joined tables": lambda: ConcatDataset([table("torch").remove_columns("name")] * 2),
    "stacked": lambda: StackDataset(torch.randn(20), tensors(20), list("ab" * 10)),
    "stacked by name": lambda: StackDataset(x=np.arange(20.0), name=list("ab" * 10)),
    "a part of a stack": lambda: Subset(StackDataset(torch.randn(30), tensors(30)), range(5, 25)),
    **{f"a table as {kind}": lambda kind=kind: table(kind) for kind in (None, "torch", "numpy")},
    "a shuffled table": lambda: table("torch").shuffle(seed=0),
}


@pytest.mark.parametrize("name", GATHERED)
def test_whole_batches_are_gathered(name):
    loader = assert_same(GATHERED[name](), 10, shuffle=True)
    assert native_parts(loader) == ["gathering whole batches"]


@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (ConcatDataset([tensors(10), tensors(10, torch.float64)]), {}),
        (ConcatDataset([tensors(10), TensorDataset(torch.ones(10, 3), torch.ones(10))]), {}),
        (ConcatDataset([tensors(10), Own([(torch.ones(2), torch.tensor(1))] * 10)]), {}),
        (ConcatDataset([tensors(10), tensors(10)]), {"sampler": [-1, 3, 25]}),
        (StackDataset(torch.ones(20), Own(range(20))), {}),
        (table(None).with_transform(lambda rows: {"z": [2 * y for y in rows["y"]]}), {}),
        ([1, 2], {"sampler": [5]}),
    ],
)
def test_what_cannot_be_gathered_is_made_by_samples(dataset, options):
    assert_same(dataset, 10, **(options or {"shuffle": True}))


def test_a_list_that_changes_is_followed():
    rows = list(range(6))
    batches = iter(autotrainer.fast_loader(DataLoader(rows, 2)))
    next(batches)
    rows[2] = 9
    assert next(batches).tolist() == [9, 3]
