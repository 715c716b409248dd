"""Each rank gets its share of what the user's loader draws."""

import copy
import itertools
import multiprocessing
import pickle
import random
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import data
from torch.utils.data import DataLoader
from torchvision import transforms

import autotrainer
from autotrainer import _core
from autotrainer._base._log import make_log
from autotrainer._data._loader import derive, seeing_data_as
from autotrainer._data._splitting import split_for_training
from autotrainer._parallel._group import all_gather
from pictures import cifar
from support import seed_everything

RANK, WORLD = autotrainer.rank(), autotrainer.world_size()


def prepared(rows, *arguments, **options):
    torch.manual_seed(100 + RANK)  # As in a script that seeds nothing.
    random.seed(RANK)
    np.random.seed(RANK)
    dataset = torch.arange(rows) if isinstance(rows, int) else rows
    return autotrainer.prepare(nn.Linear(1, 1), DataLoader(dataset, *arguments, **options))[1]


def epoch(loader):
    """Every rank's batches."""
    return all_gather([torch.as_tensor(batch).reshape(-1).tolist() for batch in loader])


def samples(shards):
    """In the order in which one process would have met them."""
    flat = [[sample for batch in shard for sample in batch] for shard in shards]
    return [shard[i] for i in range(len(flat[0])) for shard in flat if i < len(shard)]


def test_the_loader_keeps_its_settings_and_its_sampler():
    sampler = data.SubsetRandomSampler(range(80))
    loader = prepared(100, batch_size=7, sampler=sampler)
    assert isinstance(loader, DataLoader)
    assert (loader.sampler, loader.batch_size, len(loader.dataset)) == (sampler, 7, 100)
    shards = epoch(loader)
    assert sorted(samples(shards)) == list(range(80))
    assert {len(shard) for shard in shards} == {len(loader)}


def test_a_weighted_sampler_keeps_its_proportions():
    drawn = samples(epoch(prepared(3, 50, sampler=data.WeightedRandomSampler([1, 0, 3], 3000))))
    assert len(drawn) == 3000
    assert [drawn.count(row) / 3000 for row in range(3)] == pytest.approx([0.25, 0, 0.75], abs=0.03)


def test_a_samplers_order_runs_across_the_shards():
    assert samples(epoch(prepared(10, 2, sampler=range(9, -1, -1)))) == list(range(9, -1, -1))


class Shuffler(data.Sampler):
    def __init__(self, source):
        self.source, self.generator = source, np.random.default_rng()

    def __iter__(self):
        rows = list(range(24))
        {"python": random, "numpy": np.random, "own": self.generator}[self.source].shuffle(rows)
        yield from rows


@pytest.mark.parametrize(
    "options",
    [
        {"shuffle": True},
        {"shuffle": True, "generator": torch.Generator().manual_seed(RANK)},
        {"shuffle": True, "num_workers": 1, "persistent_workers": True},
        {"sampler": Shuffler("python")},
        {"sampler": Shuffler("numpy")},
        {"sampler": Shuffler("own")},
        {"sampler": data.DistributedSampler(range(24), WORLD, RANK)},
    ],
)
def test_epochs_differ_by_themselves_and_set_epoch_wins(options):
    loader = prepared(24, 2, **options)
    epochs = [samples(epoch(loader)) for _ in range(8)]
    assert all(sorted(order) == list(range(24)) for order in epochs)
    assert len(set(map(tuple, epochs))) == 8
    for number in (7, 7, 0):
        autotrainer.set_epoch(loader, number)
        assert samples(epoch(loader)) == epochs[number]


def test_one_ranks_look_at_a_batch_does_not_split_the_ranks():
    loader = prepared(24, 2, shuffle=True)
    for _ in range(2):
        if RANK == 0:
            next(iter(loader))
        assert sorted(samples(epoch(loader))) == list(range(24))
    assert len({tuple(next(iter(loader)).tolist()) for _ in range(8)}) > 4


def test_two_loaders_have_different_orders():
    first, second = (DataLoader(torch.arange(24), 2, shuffle=True) for _ in range(2))
    model = nn.Linear(1, 1)
    assert epoch(autotrainer.prepare(model, first)[1]) != epoch(
        autotrainer.prepare(model, second)[1]
    )


def test_the_programs_random_streams_are_its_own():
    loader = prepared(24, 2, sampler=Shuffler("python"))
    before = random.getstate()
    list(loader)
    assert random.getstate() == before
    assert len(set(all_gather(torch.rand(()).item()))) == WORLD


def test_the_order_follows_the_users_seed():
    def order(seed):
        return epoch(prepared(24, 2, shuffle=True, generator=torch.Generator().manual_seed(seed)))

    assert order(1) == order(1) != order(2)


def test_a_batch_samplers_batches_stay_whole():
    batches = [[0], [1, 2, 3], [4, 5], [6], [7, 8], [9], [10, 11]]
    shards = epoch(prepared(12, batch_sampler=batches))
    assert shards[RANK][:-1] == batches[RANK:6:WORLD]
    assert [shard[-1] for shard in shards] == [[10, 11]] * WORLD


def test_the_native_loader_yields_the_same_share():
    stock, native = prepared(50, 4, shuffle=True), prepared(50, 4, shuffle=True)
    assert epoch(autotrainer.fast_loader(native)) == epoch(stock)


def test_a_loader_that_is_prepared_twice_is_split_once():
    loader = autotrainer.prepare(nn.Linear(1, 1), prepared(24, 2))[1]
    assert samples(epoch(loader)) == list(range(24))


class Stream(data.IterableDataset):
    def __init__(self, values, shuffle=False):
        self.values, self.shuffle = list(values), shuffle

    def __iter__(self):
        return iter(random.sample(self.values, len(self.values)) if self.shuffle else self.values)


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}])
@pytest.mark.parametrize("shuffle", [False, True])
def test_one_stream_is_dealt_out(shuffle, options):
    shards = epoch(prepared(Stream(range(14), shuffle), 2, **options))
    assert {len(shard) for shard in shards} == {-(-7 // WORLD)}
    assert set(samples(shards)) == set(range(14))
    assert len(set(samples([shard[:-1] for shard in shards]))) == 12


def test_streams_of_their_own_end_with_the_shortest(capsys):
    values = range(100 * RANK, 100 * RANK + (6 if RANK == 1 else 10))
    loader = prepared(Stream(values), 2)
    assert torch.cat(list(loader)).tolist() == list(values[:6])
    assert ("one rank's stream ends first" in capsys.readouterr().out) == (RANK == 0)


class Described(DataLoader):
    def describe(self):
        return "mine"


class Doubling(Described):
    def __iter__(self):
        return (2 * batch for batch in super().__iter__())


@pytest.mark.parametrize(("kind", "factor"), [(Described, 1), (Doubling, 2)])
def test_a_loader_of_the_users_own_class(kind, factor):
    torch.manual_seed(RANK)
    original = kind(torch.arange(24), 2, shuffle=True)
    loader = autotrainer.prepare(nn.Linear(1, 1), original)[1]
    assert sorted(samples(epoch(loader))) == list(range(0, 24 * factor, factor))
    assert (loader.describe(), len(loader), len(original)) == ("mine", 12 // WORLD, 12)


def test_ranks_with_different_data_are_told(capsys):
    with pytest.raises(ValueError, match="differ in length: 10 on rank 0, 11 on rank 1"):
        prepared(10 + RANK)
    torch.manual_seed(RANK)
    rows = torch.arange(60)
    for own in (data.random_split(rows, [40, 20])[0], data.TensorDataset(torch.randperm(60))):
        assert len(prepared(own)) == -(-len(own) // WORLD)
        assert ("Seed the split alike" in capsys.readouterr().err) == (RANK == 0)
    prepared([object(), torch.eye(2).to_sparse(), np.eye(2)])
    assert capsys.readouterr().err == ""


def test_the_native_image_loader_is_sharded_and_reshuffled():
    steps = transforms.Compose([transforms.RandomCrop(8), transforms.ToTensor()])
    whole = autotrainer.fast_loader(DataLoader(cifar(steps, 6 * WORLD), 3, shuffle=True))
    loader = autotrainer.prepare(nn.Linear(1, 1), whole)[1]
    assert loader._native
    epochs = [
        {int(y): x for batch in loader for x, y in zip(*batch, strict=True)} for _ in range(2)
    ]
    shares = all_gather(list(epochs[0]))
    assert sorted(label for share in shares for label in share) == list(range(6 * WORLD))
    assert list(epochs[0]) != list(epochs[1])


class Strided(data.Sampler):
    """Takes its share, and has no attribute that says so."""

    def __init__(self, count=24):
        self.count, self.passes, self.lock = count, 0, threading.Lock()

    def __len__(self):
        return len(range(RANK, self.count, WORLD))

    def __iter__(self):
        self.passes += 1
        return iter(random.Random(self.passes).sample(range(self.count), self.count)[RANK::WORLD])


class Window(data.Dataset):
    """Takes its share by arithmetic, and adds noise that no seed reaches."""

    def __init__(self):
        self.reads = 0

    def __len__(self):
        return 24 // WORLD

    def __getitem__(self, row):
        self.reads += 1
        return row * WORLD + RANK + random.SystemRandom().random() / 2, row * WORLD + RANK


ROWS = torch.arange(24)
OWN_SHARES = {
    "sampler": lambda: DataLoader(ROWS, 2, sampler=Strided()),
    "inside a batch sampler": lambda: DataLoader(
        ROWS, batch_sampler=data.BatchSampler(Strided(), 2, False)
    ),
    "batches": lambda: DataLoader(ROWS, batch_sampler=ROWS.view(-1, 2)[RANK::WORLD].tolist()),
    "block": lambda: DataLoader(ROWS, 2, sampler=data.SubsetRandomSampler(ROWS.chunk(WORLD)[RANK])),
    "generator": lambda: DataLoader(ROWS, 2, sampler=(row for row in range(RANK, 24, WORLD))),
    "Subset": lambda: DataLoader(data.Subset(ROWS, range(RANK, 24, WORLD)), 2, shuffle=True),
    "slice": lambda: DataLoader(ROWS[RANK::WORLD], 2, shuffle=True),
    "data set": lambda: DataLoader(Window(), 2, collate_fn=lambda rows: [row for _, row in rows]),
}


@pytest.mark.parametrize("kind", OWN_SHARES)
def test_what_takes_its_own_share_is_not_split_again(kind, capsys):
    loader = autotrainer.prepare(nn.Linear(1, 1), OWN_SHARES[kind]())[1]
    assert sorted(samples(epoch(loader))) == list(range(24))
    out, err = capsys.readouterr()
    assert ("splits the data itself" in out or "all of its own" in out) == (RANK == 0)
    assert err == ""


def test_looking_at_a_loader_uses_nothing_up(tmp_path):
    class Lines(data.Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, _):
            return int(file.readline())

    (tmp_path / "lines").write_text("".join(f"{4 * RANK + row}\n" for row in range(4)))
    sampler, window, model = Strided(), Window(), nn.Linear(1, 1)
    before = torch.get_rng_state(), random.getstate()
    with (tmp_path / "lines").open() as file:
        loaders = DataLoader(ROWS, sampler=sampler), DataLoader(window), DataLoader(Lines())
        *_, lines = (autotrainer.prepare(model, loader)[1] for loader in loaders)
        assert torch.get_rng_state().equal(before[0])
        assert (sampler.passes, window.reads, random.getstate()) == (0, 0, before[1])
        assert sorted(samples(epoch(lines))) == list(range(4 * WORLD))


def test_looking_at_a_data_set_leaves_its_shared_memory_alone(capsys):
    class Counted(Window):
        def __getitem__(self, row):
            with reads.get_lock():
                reads.value += 1
            seen.add_(1)
            return super().__getitem__(row)

    reads, seen = multiprocessing.Value("i"), torch.zeros(1).share_memory_()
    assert len(prepared(Counted())) == len(Window())
    assert (reads.value, seen.item()) == (0, 0)


def test_a_data_set_that_cannot_be_compared_is_named(tmp_path, capsys):
    class Caching(data.Dataset):
        def __len__(self):
            return 12

        def __getitem__(self, row):
            (tmp_path / str(row)).write_text("cached")
            return row

    assert sorted(samples(epoch(prepared(Caching())))) == list(range(12))
    assert ("could not be compared" in capsys.readouterr().err) == (RANK == 0)


@pytest.mark.parametrize(("rows", "layer"), [(12, nn.Identity()), (13, nn.BatchNorm1d(1))])
def test_what_differs_from_one_process_is_named(rows, layer, capsys):
    autotrainer.prepare(nn.Sequential(nn.Linear(1, 1), layer), DataLoader(torch.arange(rows), 2))
    said, is_named = capsys.readouterr().out, rows == 13 and RANK == 0
    assert ("does not divide among" in said, "own statistics" in said) == (is_named, is_named)


@pytest.mark.parametrize(("seed", "steps"), [(RANK, 60 // WORLD), (0, -(-60 // WORLD**2))])
def test_a_shares_worth_of_draws_is_kept_if_its_generator_differs_by_rank(seed, steps):
    generator = torch.Generator().manual_seed(seed)
    sampler = data.WeightedRandomSampler([1] * 60, 60 // WORLD, generator=generator)
    assert len(list(prepared(60, sampler=sampler))) == steps


class Tagged(data.Dataset):
    """The same samples on every rank, with fields that differ."""

    def __len__(self):
        return 24

    def __getitem__(self, row):
        return torch.tensor([row, RANK, random.SystemRandom().randrange(10**9)])


def test_what_only_seems_to_take_a_share_is_split(capsys):
    sampler = data.SequentialSampler(ROWS)
    sampler.num_replicas, sampler.rank = WORLD, RANK
    assert samples(epoch(prepared(24, 2, sampler=sampler))) == list(range(24))
    assert samples(epoch(batch[:, 0] for batch in prepared(Tagged(), 2))) == list(range(24))
    assert capsys.readouterr().err == ""
    assert len(prepared(24, 2, sampler=random.Random(RANK).sample(range(24), 24))) == 12 // WORLD
    assert ("repeats some samples and misses others" in capsys.readouterr().err) == (RANK == 0)


def test_a_sampler_that_gives_each_rank_a_copy_of_one_share_is_kept():
    """Repeated augmentation does so, when there are as many ranks as repeats."""
    sampler = data.SequentialSampler(range(24 // WORLD))
    sampler.num_replicas = WORLD
    assert torch.cat(list(prepared(24, 2, sampler=sampler))).tolist() == list(sampler)


def test_an_endless_sampler_may_take_its_share():
    class Endless(data.Sampler):
        def __iter__(self):
            return itertools.islice(itertools.cycle(range(24)), RANK, None, WORLD)

    batches = itertools.islice(prepared(24, 2, sampler=Endless()), 12 // WORLD)
    assert samples(epoch(batches)) == list(range(24))


@pytest.mark.parametrize("part", ["sampler", "data set"])
def test_uneven_shares_take_equal_steps_and_lose_nothing(part, capsys):
    rows = torch.arange(25)
    loader = (
        prepared(25, 2, sampler=Strided(25))
        if part == "sampler"
        else prepared(rows[RANK::WORLD], 2)
    )
    shards = epoch(loader)
    assert {len(shard) for shard in shards} == {len(loader)}
    assert {row for shard in shards for batch in shard for row in batch} == set(range(25))
    assert ("repeats its first batches" in capsys.readouterr().err) == (RANK == 0)
    if part == "sampler":
        loader.sampler.count = 12
        assert sorted(samples(epoch(loader))) == list(range(12))


class Noisy(data.Dataset):
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __len__(self):
        return 12

    def __getitem__(self, _):
        seeded = random.Random(data.get_worker_info().seed + self.generator.integers(2**40).item())
        draws = torch.rand(()).item(), random.random(), np.random.rand(), self.generator.random()
        return torch.tensor([*draws, seeded.random()], dtype=torch.float64)


class NoisyShare(data.IterableDataset):
    def __iter__(self):
        return ((row, torch.rand(5, dtype=torch.float64)) for row in range(RANK, 12, WORLD))


class NoisyRange(data.IterableDataset):
    """Its worker is told which rows to read."""

    def __iter__(self):
        return ((row, torch.rand(5, dtype=torch.float64)) for row in self.rows)

    @staticmethod
    def start(_):
        data.get_worker_info().dataset.rows = range(RANK, 12, WORLD)


NOISY = {
    "own stream by worker_init_fn": lambda: DataLoader(
        NoisyRange(), 2, num_workers=1, worker_init_fn=NoisyRange.start
    ),
    "plain": lambda: DataLoader(Noisy(), 2, num_workers=1),
    "a fixed seed": lambda: DataLoader(Noisy(), 2, num_workers=1, worker_init_fn=np.random.seed),
    "own class": lambda: Described(Noisy(), 2, num_workers=1, persistent_workers=True),
    "own share": lambda: DataLoader(Noisy(), 2, sampler=Strided(12), num_workers=1),
    "own stream": lambda: DataLoader(NoisyShare(), 2, num_workers=1),
}


@pytest.mark.parametrize("kind", NOISY)
def test_workers_of_ranks_that_were_seeded_alike_draw_apart_and_reproducibly(kind):
    def draws():
        seed_everything(0)
        loader = autotrainer.prepare(nn.Linear(1, 1), NOISY[kind]())[1]
        return samples(epoch(batch[1] if "stream" in kind else batch for batch in loader))

    first = draws()
    assert len(set(first)) == 12 * 5
    assert draws() == first


def test_added_workers_of_ranks_that_were_seeded_alike_draw_apart_and_reproducibly():
    class Drawn(list):
        def __getitem__(self, _):
            draws = torch.rand((), dtype=torch.float64), random.random(), np.random.rand()
            return torch.tensor(draws, dtype=torch.float64)

    def draws():
        seed_everything(0)
        # prepare adds no workers to a rank that has one core.
        plain = DataLoader(Drawn(range(24)), 2)
        added = seeing_data_as(plain, derive(plain, _core.LoaderSettings(workers=1, prefetch=2)))
        loader = split_for_training(added, make_log())
        return samples(epoch(loader)) + samples(epoch(loader))

    first = draws()
    assert len(set(first)) == 2 * 24 * 3
    assert draws() == first


def in_files(shuffle):
    files = torch.arange(24).view(WORLD, -1).tolist()
    shuffle(files)
    return files[RANK]


SHUFFLES = {
    "rows": lambda: torch.randperm(24)[RANK::WORLD],
    "files": lambda: in_files(random.shuffle),
    "files by NumPy": lambda: in_files(np.random.shuffle),
    "the worker's seed": lambda: in_files(random.Random(data.get_worker_info().seed).shuffle),
}


@pytest.mark.parametrize("kind", SHUFFLES)
def test_a_stream_that_shuffles_before_it_splits_keeps_its_shared_seed(kind, capsys):
    class Shuffled(data.IterableDataset):
        def __iter__(self):
            return iter(SHUFFLES[kind]())

    assert sorted(samples(epoch(prepared(Shuffled(), 2, num_workers=1)))) == list(range(24))
    assert ("draw the same random numbers" in capsys.readouterr().out) == (RANK == 0)


def test_a_stream_that_only_splits_draws_from_the_programs_generators():
    loader = prepared(NoisyShare(), 2)
    with torch.random.fork_rng():
        expected = [noise.tolist() for _, noise in DataLoader(NoisyShare(), 2)]
    assert [noise.tolist() for _, noise in loader] == expected


@pytest.mark.parametrize("fsdp", [False, True])
@pytest.mark.parametrize("seeds_again", [False, True])
def test_shared_dropout_masks_are_left_alone_and_named(fsdp, seeds_again, capsys):
    torch.manual_seed(0)
    model = autotrainer.prepare(nn.Sequential(nn.Linear(1, 64), nn.Dropout()), fsdp=fsdp)
    if seeds_again:
        torch.manual_seed(RANK)
    with torch.random.fork_rng():
        expected = nn.functional.dropout(torch.ones(1, 64)) == 0
    (output := model(torch.ones(1, 1))).sum().backward()
    assert (output == 0).equal(expected)
    is_named = "share a random seed (torch)" in capsys.readouterr().out
    assert is_named == (RANK == 0 and not seeds_again)


class Curriculum(data.Sampler):
    limit, epoch = 6, "the user's"

    def __iter__(self):
        return ([row] for row in range(self.limit))


@pytest.mark.parametrize("name", ["batch_sampler", "sampler"])
def test_a_split_order_stands_for_the_users_sampler(name):
    own = Curriculum()
    loader = prepared(24, **{name: own}, batch_size=None if name == "sampler" else 1)
    order = getattr(loader, name)
    for order.limit in (6, 12, 24):
        assert samples(epoch(loader)) == list(range(own.limit))
    assert (isinstance(order, Curriculum), own.limit, order.epoch) == (True, 24, "the user's")
    order.epoch = 7
    for twin in (copy.deepcopy(loader), pickle.loads(pickle.dumps(loader))):
        assert epoch(twin) == epoch(loader)
    del order.limit
    assert (own.epoch, own.limit) == (7, 6)


def test_an_epoch_may_be_assigned_to_a_stock_batch_sampler():
    loader = prepared(24, 2, shuffle=True)
    first = epoch(loader)
    assert loader.batch_sampler.epoch == 1
    loader.batch_sampler.epoch = 0
    assert epoch(loader) == first


def test_a_shuffled_batch_may_grow_within_an_epoch():
    loader = prepared(12 * WORLD, 2, shuffle=True)
    batches = iter(loader)
    first = next(batches)
    loader.batch_sampler.batch_size = 5
    shards = epoch([first, *batches])
    assert list(map(len, shards[RANK])) == [2, 5, 5]
    assert sorted(samples(shards)) == list(range(12 * WORLD))


class Encoded(data.Dataset):
    """Holds a share, with sorted labels and row numbers that agree on all ranks."""

    def __init__(self, hold):
        self.encodings = hold(list(range(24))[RANK::WORLD])
        self.labels, self.rows = ([0] * 12 + [1] * 12)[RANK::WORLD], np.arange(24 // WORLD)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, row):
        return (
            self.encodings["ids"][row] if isinstance(self.encodings, dict) else self.encodings(row)
        )


@pytest.mark.parametrize("hold", [lambda ids: {"ids": ids}, lambda ids: ids.__getitem__])
def test_a_share_is_found_behind_columns_that_agree(hold):
    assert sorted(samples(epoch(prepared(Encoded(hold), 2)))) == list(range(24))


@pytest.mark.parametrize(
    "options",
    [
        {"shuffle": True},
        {"shuffle": True, "num_workers": 1},
        {"sampler": data.DistributedSampler(range(24), WORLD, RANK)},
    ],
)
def test_two_passes_at_once_are_two_epochs(options, capsys):
    loader = prepared(24, 2, **options)
    expected = [epoch(loader) for _ in range(3)]
    unread = iter(loader)
    autotrainer.set_epoch(loader, 0)
    assert len(unread) == len(loader)
    first, second = zip(*zip(loader, loader, strict=True), strict=True)
    assert [epoch(first), epoch(second), epoch(loader)] == expected
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("shuffle", [False, True])
def test_passes_that_repeat_a_peeks_order_are_named(shuffle, capsys):
    loader = prepared(24, 2, shuffle=shuffle)
    for _ in range(4):
        next(iter(loader))
    for _ in range(2):
        list(zip(loader, itertools.chain.from_iterable([loader]), strict=True))
    out, err = capsys.readouterr()
    said = out.count("gave the same batch"), err.count("have the same order")
    assert said == (shuffle and RANK == 0,) * 2


def test_a_pass_goes_on_after_a_bad_sample():
    batches = iter(prepared(24, 1, sampler=[*range(WORLD), *[24] * WORLD, *range(WORLD)]))
    next(batches)
    with pytest.raises(IndexError):
        next(batches)
    assert [batch.item() for batch in batches] == [RANK]


@pytest.mark.parametrize(
    ("habit", "shuffle", "is_named"),
    [
        ("reseeds", True, True),
        ("restores", True, True),
        ("resumes", True, True),
        ("draws", True, False),
        ("sets the epoch", True, False),
        ("reseeds", False, False),
    ],
)
@pytest.mark.parametrize("is_own", [False, True])
def test_seeding_that_cannot_reach_the_order_is_named(habit, shuffle, is_named, is_own, capsys):
    generator = torch.Generator() if is_own else torch.default_generator
    loader = prepared(24, 2, shuffle=shuffle, generator=generator if is_own else None)
    state = generator.get_state()
    if habit in ("resumes", "sets the epoch"):
        generator.set_state(torch.Generator().manual_seed(5).get_state())
    for number in range(3):
        if habit == "reseeds":
            generator.manual_seed(1)
        elif habit == "restores":
            generator.set_state(state)
        elif habit == "sets the epoch":
            autotrainer.set_epoch(loader, number)
        for _ in loader:
            torch.rand(1, generator=generator)
    assert "".join(capsys.readouterr()).count("call autotrainer.set_epoch") == (
        is_named and not RANK
    )
