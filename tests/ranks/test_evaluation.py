"""`evaluate` gives the value of one process."""

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Subset, TensorDataset

import autotrainer
from autotrainer._parallel._group import all_gather
from support import conv_net, images, plain_step

RANK, WORLD = autotrainer.rank(), autotrainer.world_size()
STRATEGIES = pytest.mark.parametrize("fsdp", [False, True], ids=["ddp", "fsdp"])


class Stream(IterableDataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        return (self.dataset[row] for row in range(len(self.dataset)))


def own_part(dataset):
    """Rank 0 has far more than the others."""
    return Subset(dataset, range(RANK, RANK + 1) if RANK else [0, *range(WORLD, len(dataset))])


LOADERS = {
    "plain": lambda data: DataLoader(data, 8, shuffle=True),
    "one batch": lambda data: DataLoader(data, 200),
    "DistributedSampler": lambda data: DataLoader(data, 8, sampler=DistributedSampler(data)),
    "own sampler": lambda data: DataLoader(data, 8, sampler=range(RANK, len(data), WORLD)),
    "stream": lambda data: DataLoader(Stream(data), 8),
    "own streams": lambda data: DataLoader(Stream(own_part(data)), 8),
}


@STRATEGIES
@pytest.mark.parametrize("prepares_loader", [False, True])
@pytest.mark.parametrize("kind", LOADERS)
def test_101_rows_count_once_each(kind, prepares_loader, fsdp):
    data = TensorDataset(*images(101))
    loader = LOADERS[kind](data)
    model, split = autotrainer.prepare(conv_net(), loader, fsdp=fsdp)
    for metric in ("loss", "accuracy", "f1", "auc"):
        alone = autotrainer.evaluate(conv_net(), DataLoader(data, 101), metric)
        value = autotrainer.evaluate(model, split if prepares_loader else loader, metric)
        assert value == pytest.approx(alone, rel=1e-6)
    assert len(set(all_gather(value))) == 1
    assert model.training


def test_data_that_the_user_has_split_is_pooled():
    data = TensorDataset(*images(101))
    value = autotrainer.evaluate(autotrainer.prepare(conv_net()), DataLoader(own_part(data), 8))
    assert value == pytest.approx(autotrainer.evaluate(conv_net(), DataLoader(data, 8)))


@STRATEGIES
def test_it_scores_the_model_that_would_be_saved(fsdp):
    loader, model = DataLoader(TensorDataset(*images(40)), 8), conv_net()
    model, optimizer = autotrainer.prepare(model, torch.optim.Adam(model.parameters()), fsdp=fsdp)
    torch.manual_seed(RANK)
    for _ in range(2):
        plain_step(model, optimizer, *images(4))  # Batch norm's statistics now differ.
        saved = conv_net()
        saved.load_state_dict(all_gather(autotrainer.state_dict(model))[0])
        torch.manual_seed(RANK + 10)
        assert autotrainer.evaluate(model, loader) == pytest.approx(
            autotrainer.evaluate(saved, loader)
        )


def test_a_function_gets_all_the_data():
    model, loader = autotrainer.prepare(conv_net(), DataLoader(TensorDataset(*images(101)), 8))
    assert (
        autotrainer.evaluate(model, loader, lambda _, batches: sum(len(y) for _, y in batches))
        == 101
    )
