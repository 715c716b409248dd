"""Tests each rank's share of the data, for any length, number of ranks and batch size."""

from collections import Counter

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

from autotrainer import _core
from autotrainer._data._split_order import SplitOrder


@st.composite
def jobs(draw):
    rows, size = range(draw(st.integers(1, 150))), draw(st.integers(1, 20))
    batching = BatchSampler(RandomSampler(rows), size, drop_last=draw(st.booleans()))
    if draw(st.booleans()):
        loader = DataLoader(rows, size, shuffle=True, drop_last=batching.drop_last)
    else:
        loader = DataLoader(rows, batch_sampler=batching)
    return loader, draw(st.integers(1, 9)), draw(st.booleans())


def orders(loader, world, may_read_ahead):
    shards = (_core.DataSplit(rank=rank, world=world) for rank in range(world))
    return [SplitOrder(loader, shard, 5, may_read_ahead) for shard in shards]


@settings(max_examples=200)
@given(jobs())
def test_training_shards_have_equal_steps_and_make_up_the_joined_batches(job):
    loader, world, _ = job
    shards = [list(order) for order in orders(*job)]
    assert {len(shard) for shard in shards} == {len(orders(*job)[0])}
    batching = loader.batch_sampler
    joined = DataLoader(
        loader.dataset, batching.batch_size * world, shuffle=True, drop_last=batching.drop_last
    )
    for expected, *batches in zip(orders(joined, 1, False)[0], *shards, strict=True):
        assert all(0 < len(batch) <= batching.batch_size for batch in batches)
        assert set().union(*batches) == set(expected)
        has_enough = len(expected) > (world - 1) * (1 if loader.batch_size else batching.batch_size)
        assert not has_enough or sum(map(len, batches)) == len(expected)


@settings(max_examples=200)
@given(jobs())
def test_evaluation_counts_each_sample_once(job):
    loader = job[0]
    shares = [order.for_evaluation() for order in orders(*job)]
    counts = Counter(
        row for share in shares for rows, repeats in share if not repeats for row in rows
    )
    assert len({len(share) for share in shares}) == 1
    assert set(counts.values()) <= {1}
    assert len(counts) == sum(map(torch.numel, loader))
