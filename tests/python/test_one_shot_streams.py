"""The checks and the range test read a stream before training does, which must lose nothing."""

import queue

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import ChainDataset, DataLoader, IterableDataset

import autotrainer
from autotrainer import sanity

COUNT = 160


def sample(number):
    return torch.full((2,), number / COUNT), number % 2


def samples():
    return (sample(number) for number in range(COUNT))


class Held(IterableDataset):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        yield from self.source


class Closing(Held):
    def __iter__(self):
        try:
            yield from self.source
        finally:
            self.source.close()


class Counting(IterableDataset):
    position = 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.position == COUNT:
            raise StopIteration
        self.position += 1
        return sample(self.position - 1)


class WithItsOwnGenerator(Held):
    def __init__(self):
        self.position = 0
        super().__init__(self.generate())

    def generate(self):
        while self.position < COUNT:
            yield sample(self.position)
            self.position += 1


class InPlace(Held):
    """Its source reuses one buffer, which it then changes."""

    def __init__(self):
        buffer = np.zeros(2, np.float32)
        super().__init__((buffer.fill(n) or buffer, n % 2) for n in range(COUNT))

    def __iter__(self):
        for values, label in self.source:
            values /= COUNT
            yield torch.tensor(values), label


class Restarting(Held):
    def __iter__(self):
        self.source = samples()
        return self.source


def in_a_closure():
    source = samples()

    class Enclosing(IterableDataset):
        def __iter__(self):
            return source

    return Enclosing()


STREAMS = {
    "a generator": lambda: Held(samples()),
    "a map": lambda: Held(map(sample, range(COUNT))),
    "one that closes its source": lambda: Closing(samples()),
    "a counter": Counting,
    "its own generator": WithItsOwnGenerator,
    "a reused buffer": InPlace,
    "a closure": in_a_closure,
    "a chain": lambda: ChainDataset([Held(iter([sample(0)])), Held(map(sample, range(1, COUNT)))]),
    "one that restarts": lambda: Restarting(samples()),
}
LOADERS = {name: lambda make=make: DataLoader(make(), 8) for name, make in STREAMS.items()}
ROWS = list(samples())
LOADERS["a sampler"] = lambda: DataLoader(ROWS, 8, sampler=(n for n in range(COUNT)))
LOADERS["a batch sampler"] = lambda: DataLoader(ROWS, batch_sampler=([n] for n in range(COUNT)))


def numbers_in(inputs):
    return (torch.cat(inputs)[:, 0] * COUNT).round().long().tolist()


@pytest.mark.parametrize("name", LOADERS)
def test_the_programs_own_loop_gets_every_sample_once(name, capsys):
    loader, model = LOADERS[name](), nn.Linear(2, 2)
    autotrainer.find_lr(model, loader, "cross_entropy", num_iters=30)
    sanity.overlap(loader, DataLoader(ROWS[:9]))
    _, loader, *_ = autotrainer.auto(model, loader)
    assert numbers_in([x for x, _ in loader]) == list(range(COUNT))
    assert "cannot start again" not in capsys.readouterr().err


def test_train_steps_on_every_sample():
    model, seen = nn.Linear(2, 2), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model.register_forward_pre_hook(lambda m, x: seen.append(x[0]) if m.training else None)
    autotrainer.train(model, LOADERS["a generator"](), epochs=1, optimizer=optimizer)
    assert numbers_in(seen)[-COUNT:] == list(range(COUNT))


def test_a_source_that_cannot_be_given_anything_back_is_named_once(capsys):
    class Queued(Held):
        def __iter__(self):
            while not self.source.empty():
                yield self.source.get()

    loader = DataLoader(Queued(queue.Queue()), 8)
    for number in range(50_000):
        loader.dataset.source.put(sample(number))
    for _ in range(2):
        autotrainer.find_lr(nn.Linear(2, 2), loader, "cross_entropy", num_iters=10)
    assert capsys.readouterr().err.count("Queued.source cannot start again") == 1


def test_a_search_says_that_its_trials_use_the_stream_up(capsys):
    with pytest.raises((ValueError, RuntimeError)):
        autotrainer.fit(nn.Linear(2, 2), LOADERS["a generator"](), DataLoader(ROWS, 8), trials=2)
    assert "Held.source cannot start again: what a trial reads" in capsys.readouterr().err
