"""Measuring leaves no trace."""

import copy
import json
import random
import signal
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

import autotrainer
from autotrainer._base._log import make_log
from autotrainer._base._native import native
from autotrainer._data._batch_source import BatchSource
from autotrainer._speed._batch_size import with_grown_batch
from support import (
    assert_same_weights,
    conv_net,
    image_loader,
    images,
    next_random_numbers,
    plain_step,
    seed_everything,
)

pytestmark = pytest.mark.usefixtures("no_compiler")


def test_a_search_followed_by_training_is_as_training_alone(recwarn):
    def run(budget):
        model, loader = conv_net(dropout=0.3), image_loader()
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=12)
        seed_everything()
        prepared = autotrainer.prepare(model, loader, optimizer, autotune=budget, amp=False)
        assert (prepared[0], prepared[2]) == (model, optimizer)
        history = []
        for _ in range(3):
            for x, y in prepared[1]:
                plain_step(model, optimizer, x, y)
                scheduler.step()
                history.append((x.sum().item(), y.tolist(), optimizer.param_groups[0]["lr"]))
        return model, history, next_random_numbers()

    alone, searched = run(False), run(20)
    assert sum(trial.speedup is not None for trial in autotrainer.last_report().trials) >= 5
    assert searched[1:] == alone[1:]
    assert_same_weights(searched[0], alone[0], tolerance=1e-4)
    assert not [warning for warning in recwarn if "lr_scheduler" in str(warning.message)]


class Restless(nn.Module):
    """Changes all that a forward pass can change, and can fail on cue."""

    def __init__(self):
        super().__init__()
        self.net = conv_net(dropout=0.3)
        self.register_buffer("seen", torch.zeros(()))
        self.calls, self.log, self.total = 0, [], torch.zeros(())
        self.generator = np.random.default_rng(0)

    def forward(self, x):
        self.seen = self.seen + 1
        self.calls += 1
        self.total += 1
        self.log.append((random.random(), np.random.rand(), self.generator.random()))
        Restless.on_call(self)
        return self.net(x.mul_(1.5))

    on_call = staticmethod(lambda _: None)


def observe(model, optimizer):
    parameters = list(model.parameters())
    return {
        "weights": {name: value.tolist() for name, value in model.state_dict().items()},
        "gradients": [parameter.grad.tolist() for parameter in parameters],
        "optimizer": [v.tolist() for state in optimizer.state.values() for v in state.values()],
        "memory": [(parameter.data_ptr(), parameter.stride()) for parameter in parameters],
        "modes": [module.training for module in model.modules()],
        "attributes": (model.calls, list(model.log), model.total.item(), sorted(vars(model))),
        "streams": (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[2]),
        "generator": model.generator.bit_generator.state,
        "backend": native.current_backend(),
        "signals": (signal.getsignal(signal.SIGALRM), signal.getitimer(signal.ITIMER_REAL)),
    }


def fail(_):
    raise KeyError("broken")


def in_channels_last(action):
    return lambda model: torch.overrides.has_torch_function((model.total,)) and action()


@pytest.mark.parametrize("optimizer_type", [torch.optim.AdamW, torch.optim.RMSprop])
@pytest.mark.parametrize(
    ("on_call", "raised"),
    [
        (fail, None),
        (in_channels_last(sys.exit), SystemExit),
        (lambda model: model.calls > 2 and signal.raise_signal(signal.SIGINT), None),
    ],
    ids=["error", "exit", "ctrl-c"],
)
def test_everything_is_put_back(on_call, raised, optimizer_type, monkeypatch, ctrl_c, search_among):
    search_among("fused_optimizer", "channels_last")
    model, loader = Restless(), image_loader()
    optimizer = optimizer_type(model.parameters())
    plain_step(model, optimizer, *images(8))
    model.net[1].eval()
    before = observe(model, optimizer)
    monkeypatch.setattr(Restless, "on_call", staticmethod(on_call))
    if raised:
        with pytest.raises(raised):
            autotrainer.prepare(model, loader, optimizer, autotune=120)
    else:
        autotrainer.prepare(model, loader, optimizer, autotune=120)
        report = autotrainer.last_report()
        assert report.search_seconds == 0 if on_call is fail else report.interrupted
        autotrainer.disable()  # A failed search leaves the run's own steps to be tuned.
    assert observe(model, optimizer) == before


@pytest.fixture
def ctrl_c():
    """A background job starts with it ignored."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


def test_ctrl_c_keeps_the_best_so_far_and_caches_nothing(
    monkeypatch, tmp_path, ctrl_c, search_among
):
    search_among("fused_optimizer", "channels_last", "threads")
    interrupt = in_channels_last(lambda: signal.raise_signal(signal.SIGINT))
    monkeypatch.setattr(Restless, "on_call", staticmethod(interrupt))
    report = autotrainer.autotune(Restless(), images(8), budget=120).report
    trials = json.loads(report.to_json())["trials"]
    leaders = [i for i, trial in enumerate(trials) if trial["status"] in ("baseline", "faster")]
    assert report.winner == leaders[-1]
    assert [trial["status"] for trial in trials].count("interrupted") == 1
    assert not (tmp_path / "cache").exists()


def test_the_example_batch_and_a_loss_with_parameters_are_left_alone():
    class Tempered(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.ones(()))

        def forward(self, output, target):
            return nn.functional.cross_entropy(output * self.scale, target)

    model, loss_fn, batch = Restless(), Tempered(), images(8)
    original, kept = copy.deepcopy(model), batch[0].clone()

    def make(parameters):
        return torch.optim.SGD([*parameters, loss_fn.scale], lr=0.1)

    autotrainer.autotune(model, batch, loss_fn=loss_fn, optimizer=make, budget=5)
    assert_same_weights(model, original)
    assert (loss_fn.scale.item(), loss_fn.scale.grad) == (1, None)
    assert torch.equal(batch[0], kept)


class Augmenting(Dataset):
    def __init__(self):
        self.generator = np.random.default_rng(3)

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return torch.full((4,), index + self.generator.random() + random.random()), index % 2


class CountingSampler:
    epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter([(i + self.epoch) % 6 for i in range(6)])

    def __len__(self):
        return 6


class Stream(IterableDataset):
    """Can be read only once."""

    def __init__(self):
        self.samples = ((torch.rand(4), i % 2) for i in range(6))

    def __iter__(self):
        return self.samples


class Shuffling(IterableDataset):
    def __iter__(self):
        return ((torch.ones(4) * i, 0) for i in torch.randperm(6))


class ByEpoch(IterableDataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter([(torch.ones(4) * self.epoch, 0)] * 4)


class Stateful(DataLoader):
    passes = 0

    def __iter__(self):
        self.passes += 1
        return ([x + self.passes, y] for x, y in super().__iter__())


@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(Augmenting(), 2, sampler=CountingSampler()),
        lambda: DataLoader(Augmenting(), 2, sampler=CountingSampler(), generator=torch.Generator()),
        lambda: DataLoader(Augmenting(), batch_sampler=([i, i + 1] for i in range(3))),
        lambda: DataLoader(Stream(), 2),
        lambda: DataLoader(Shuffling(), 2),
        lambda: DataLoader(ByEpoch(), 2),
        lambda: Stateful(Augmenting(), 2, shuffle=True),
    ],
    ids=["sampler", "generator", "one-shot sampler", "stream", "iterable", "set_epoch", "subclass"],
)
def test_no_loader_is_moved_on_and_no_sample_is_lost(make):
    def batches(budget):
        seed_everything()
        _, loader = autotrainer.prepare(nn.Linear(4, 2), make(), autotune=budget)
        assert isinstance(loader, DataLoader)
        getattr(loader.dataset, "set_epoch", print)(7)
        return [x.tolist() for _ in range(2) for x, _ in loader], next_random_numbers()

    assert batches(1) == batches(False)


class Cursor(IterableDataset):
    """Keeps its place and its order on itself."""

    def __init__(self):
        self.order, self.place, self.scale = list(range(8)), 0, torch.ones(())

    def __iter__(self):
        random.shuffle(self.order)
        while self.place < len(self.order):
            self.place += 1
            yield torch.ones(4) * self.order[self.place - 1] * self.scale, 0


class CursorByEpoch(Cursor):
    def set_epoch(self, epoch):
        pass


@pytest.mark.parametrize(
    ("kind", "change", "restarts"),
    [
        (Cursor, lambda _: None, False),
        (Cursor, lambda stream: setattr(stream, "order", list(range(12))), True),
        (Cursor, lambda stream: stream.scale.mul_(2), True),
        (Cursor, lambda _: seed_everything() or torch.rand(1), True),
        (CursorByEpoch, lambda stream: stream.set_epoch(0), False),
    ],
    ids=["nothing", "an attribute", "a tensor", "the seed", "set_epoch"],
)
def test_a_stream_follows_a_change_after_prepare(kind, change, restarts, capsys, search_among):
    def batches(budget):
        seed_everything()
        _, loader = autotrainer.prepare(nn.Linear(4, 2), DataLoader(kind(), 2), autotune=budget)
        assert loader.dataset.place == 0
        change(loader.dataset)
        return [x.tolist() for x, _ in loader], next_random_numbers()

    search_among()
    assert batches(1) == batches(False)
    assert ("the stream starts again" in capsys.readouterr().out) == restarts


def test_a_change_to_a_stream_that_cannot_start_again_is_named(capsys, search_among):
    search_among()
    _, loader = autotrainer.prepare(nn.Linear(4, 2), DataLoader(Stream(), 2), autotune=1)
    loader.dataset.level = 2
    assert sum(len(x) for x, _ in loader) == 6
    assert "may miss the change" in capsys.readouterr().err


def test_what_a_sampler_changes_outside_itself_is_undone(search_among):
    dataset, passes = Augmenting(), []

    class Announcing(CountingSampler):
        def __iter__(self):
            dataset.epoch = self.epoch
            passes.append(self.epoch)
            return super().__iter__()

    search_among()
    autotrainer.prepare(nn.Linear(4, 2), DataLoader(dataset, 2, sampler=Announcing()), autotune=1)
    assert (passes, vars(dataset).get("epoch")) == ([], None)


def test_the_batch_finder_stops_at_real_out_of_memory():
    model, tried = conv_net(dropout=0.3), []

    def try_size(size):
        model(images(size)[0]).sum().backward()
        torch.empty(2**58 if size > 8 else 1)
        tried.append(size)

    streams = torch.get_rng_state()
    assert autotrainer.find_batch_size(model, try_size) == max(tried) == 8
    assert torch.equal(torch.get_rng_state(), streams)
    assert all(parameter.grad is None for parameter in model.parameters())
    assert_same_weights(model, conv_net())
    assert autotrainer.find_batch_size(model, try_size, max_bs=7) == tried[-1] == 7


def test_the_batch_finder_passes_other_errors_on_and_raises_if_nothing_fits():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        autotrainer.find_batch_size(conv_net(), lambda n: torch.ones(n, 3) @ torch.ones(4, 1))
    with pytest.raises(RuntimeError, match="even with a batch of 1"):
        autotrainer.find_batch_size(conv_net(), lambda _: torch.empty(2**58))


@pytest.mark.parametrize("loss_fn", [None, nn.CrossEntropyLoss()])
def test_auto_bs_grows_the_batch_over_the_users_sampler(loss_fn):
    def fill_memory(_, inputs):
        torch.empty(2**58 if len(inputs[0]) > 50 else 1)

    model, loader = conv_net(), image_loader(200, shuffle=False, sampler=range(100))
    model.register_forward_pre_hook(fill_memory)
    grown = with_grown_batch(model, BatchSource(loader), loss_fn, 4096, make_log())
    assert [len(y) for _, y in grown] == [40, 40, 20]
    assert_same_weights(model, conv_net())


@pytest.mark.parametrize("depth", range(6))
def test_a_generator_is_restored_at_any_depth(depth):
    model = inner = nn.Identity()
    inner.generator = random.Random(0)
    for _ in range(depth):
        model = nn.Sequential(model)
    autotrainer.find_batch_size(model, lambda _: inner.generator.random(), max_bs=2)
    assert inner.generator.random() == random.Random(0).random()
