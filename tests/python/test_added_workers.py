"""Workers that we add see the data set as a loader without workers does."""

import collections
import functools
import importlib
import itertools
import mmap
import multiprocessing
import os
import random
import sqlite3
import sys
import threading
import types

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils import data
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, default_collate

import autotrainer
from autotrainer import _core
from autotrainer._data._batch_source import BatchSource
from autotrainer._model._random import Generators
from support import next_random_numbers, seed_everything

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

LEVEL = 0
CHANCE = None
sample = None


class Rows(Dataset):
    """Each sample is `read(self, index)`."""

    shift = 0

    def __init__(self, read=lambda self, index: index, count=24, **attributes):
        vars(self).update(attributes, read=read, count=count)

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.read(self, index)

    def set_epoch(self, epoch):
        self.epoch = epoch


class Wrapper:
    __slots__ = "inner", "order"

    def __init__(self, inner):
        self.inner, self.order = inner, np.arange(len(inner))[::-1]

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[int(self.order[index])]


def with_workers(loader, count=2):
    settings = _core.LoaderSettings(workers=count, prefetch=2, persistent=True)
    return BatchSource(loader).prepared(settings, torch.device("cpu"))


def prepared(loader):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AUTOTRAINER_ONLY", "workers")
        return autotrainer.prepare(nn.Identity(), loader)[1]


def compare(script, wrap=with_workers):
    """Run `script(wrap)` as stock and with workers, and return how many batches those served."""
    seed_everything()
    expected = script(lambda loader: loader), next_random_numbers()
    seed_everything()
    before = _core.uses_of("workers")
    assert (script(wrap), next_random_numbers()) == expected
    return _core.uses_of("workers") - before


def listed(batches):
    return [batch.tolist() for batch in batches]


def test_a_size_that_changes_between_epochs():
    def script(wrap):
        dataset = Rows(lambda self, _: torch.zeros(self.size), size=8)
        loader = wrap(DataLoader(dataset, 4, shuffle=True))
        return [[batch.shape for batch in loader] for dataset.size in (16, 24, 32)]

    assert compare(script, prepared) == 3 * 5


@pytest.mark.parametrize(
    "hide", [lambda d: data.random_split(d, [20, 4])[0], lambda d: ConcatDataset([d, d]), Wrapper]
)
def test_set_epoch_behind_another_data_set(hide):
    def script(wrap):
        dataset = Rows(lambda self, index: 100 * self.epoch + index, epoch=0)
        loader = wrap(DataLoader(hide(dataset), 4, shuffle=True))
        return [dataset.set_epoch(epoch) or listed(loader) for epoch in range(3)]

    assert compare(script, prepared) >= 3 * 4
    assert not BatchSource(DataLoader(hide(Rows()))).traits().can_persist


def test_a_size_that_the_loop_sets_every_few_batches(capsys):
    def script(wrap):
        dataset, seen = Rows(lambda self, index: torch.full([self.size], index), 60, size=1), []
        for step, batch in enumerate(wrap(DataLoader(dataset, 2, shuffle=True))):
            seen.append(batch.tolist())
            dataset.size = 1 + step // 4
        return seen

    assert compare(script, prepared) > 4
    assert capsys.readouterr().err.count("Rows.size has changed during the epoch") == 1


def in_closure(_):
    level = 0

    def change():
        nonlocal level
        level += 1

    return Rows(lambda _, index: index + level), change


def in_global(patch):
    patch.setitem(globals(), "LEVEL", 0)
    return Rows(lambda _, index: index + LEVEL), lambda: patch.setitem(globals(), "LEVEL", 7)


def in_class(patch):
    patch.setattr(Rows, "shift", 0)
    return Rows(lambda self, index: index + self.shift), lambda: patch.setattr(Rows, "shift", 7)


def in_other_module(patch):
    def read(_, index):
        import live_settings

        return index + live_settings.level

    patch.setitem(sys.modules, "live_settings", module := types.ModuleType("live_settings"))
    module.level = 0
    return Rows(read), lambda: setattr(module, "level", 7)


def in_environment(patch):
    patch.setenv("LEVEL", "0")
    return Rows(lambda _, i: i + int(os.getenv("LEVEL"))), lambda: patch.setenv("LEVEL", "7")


def in_partial(_):
    options = {"level": -1}
    read = functools.partial(lambda _, index, options: index + options["level"], options=options)
    return Rows(read), lambda: options.update(level=-2)


def in_method(patch):
    patch.setattr(Rows, "__getitem__", lambda _, index: index)
    return Rows(), lambda: patch.setattr(Rows, "__getitem__", lambda _, index: -index)


def in_layer(_):
    layer = nn.Threshold(100.0, 0.0)
    return Rows(lambda _, i: layer(torch.tensor(1.0 * i))), lambda: setattr(layer, "value", 7.0)


def in_frame(_):
    frame = pd.DataFrame({"name": list("abcdefgh" * 3), "label": range(24)})

    def change():
        frame.loc[:, "label"] = 7

    return Rows(lambda _, index: frame.iloc[index]["label"]), change


def in_one_of_many(_):
    parts = [Rows(lambda self, _: self.level, 1, level=0) for _ in range(200)]
    return Subset(ConcatDataset(parts), range(176, 200)), lambda: setattr(parts[190], "level", 7)


@pytest.mark.parametrize(
    "make",
    [
        *(in_closure, in_global, in_class, in_other_module, in_environment, in_partial),
        *(in_method, in_layer, in_frame, in_one_of_many),
    ],
)
def test_a_change_within_an_epoch_arrives_with_the_next_batch(make, monkeypatch):
    def script(wrap):
        dataset, change = make(monkeypatch)
        batches = iter(wrap(DataLoader(dataset, 2)))
        first = listed(itertools.islice(batches, 3))
        change()
        return first + listed(batches)

    assert compare(script) >= 8


def test_an_attribute_is_not_taken_for_a_variable_of_the_scripts_loop(monkeypatch):
    def script(wrap):
        loader = wrap(DataLoader(Rows(lambda self, i: self.sample[i], sample=range(24)), 4))
        return [monkeypatch.setitem(globals(), "sample", x) or x.tolist() for x in loader]

    assert compare(script) == 5


def test_a_setting_behind_a_relative_import(tmp_path, monkeypatch):
    (folder := tmp_path / "live_package").mkdir()
    (folder / "__init__.py").write_text(
        "def read(_, index):\n    from .settings import level\n    return index + level"
    )
    (folder / "settings.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    settings = importlib.import_module("live_package.settings")
    del sys.modules["live_package"].settings  # Only the import leads to it now.

    def script(wrap):
        settings.level = 0
        batches = iter(wrap(DataLoader(Rows(sys.modules["live_package"].read), 2)))
        first = listed(itertools.islice(batches, 3))
        settings.level = 7
        return first + listed(batches)

    assert compare(script) >= 8


def test_the_data_set_cannot_tell_that_it_is_in_a_worker():
    dataset = Rows(lambda *_: data.get_worker_info() is None)
    assert compare(lambda wrap: listed(wrap(DataLoader(dataset, 4)))) == 5


def test_a_pass_within_a_pass():
    def script(wrap):
        loader = wrap(DataLoader(Rows(count=9), 3, shuffle=True))
        return [(batch.tolist(), listed(loader)) for batch in loader]

    assert compare(script) == 4 * 2


def test_a_lock_that_is_held_during_the_fork_does_not_hang_the_workers(capsys):
    def read(self, index):
        with self.lock:
            return index

    def take_lock(rows):  # As another thread might, just before the fork.
        if rows[0] == 0:
            dataset.lock.acquire()
        return rows

    dataset = Rows(read, lock=threading.Lock())
    batches = iter(with_workers(DataLoader(dataset, 4, collate_fn=take_lock)))
    first = next(batches)
    dataset.lock.release()
    assert list(itertools.chain(first, *batches)) == list(range(24))
    assert "locks was held" in capsys.readouterr().err


@pytest.mark.parametrize("hold", [np.array, lambda rows: [row.copy() for row in rows]])
def test_a_large_sample_is_replaced_in_place(hold):
    def script(wrap):
        images = hold(np.zeros((20, 3, 200, 200), np.float32))
        batches = iter(wrap(DataLoader(Rows(lambda _, i: images[i].sum(), 20), 2)))
        first = listed(itertools.islice(batches, 3))
        images[9].fill(1)
        return first + listed(batches)

    assert compare(script) >= 6


class Column:
    def __init__(self, frame):
        self.frame = frame

    def __getitem__(self, row):
        return self.frame.iat[row, 1]

    def __setitem__(self, row, label):
        self.frame.iat[row, 1] = label


LABELS = {
    "list": lambda n: [0] * n,
    "array": np.zeros,
    "tensor": torch.zeros,
    "dict": lambda n: dict.fromkeys(range(n), 0),
    "bytearray": bytearray,
    "column": lambda n: Column(pd.DataFrame(np.zeros((n, 2)), columns=["x", "label"])),
}


@pytest.mark.parametrize("kind", LABELS)
def test_one_label_among_very_many_is_edited_in_place(kind):
    def script(wrap):
        labels = LABELS[kind](400_000)
        dataset = Wrapper(Rows(lambda self, i: float(self.labels[i]), 400_000, labels=labels))
        batches = iter(wrap(DataLoader(Subset(dataset, range(20)), 2)))
        first = listed(itertools.islice(batches, 3))
        labels[-8] = 1
        return first + listed(batches)

    assert compare(script) >= 2


def test_an_edit_far_from_the_batchs_rows_arrives_within_the_stated_batches(capsys):
    dataset = Rows(lambda self, _: self.table[-1], table=np.zeros(100_000))
    batches = iter(with_workers(DataLoader(dataset)))
    assert "Rows.table is too large" in (said := capsys.readouterr().out)
    assert "may take 4 batches" in said
    next(batches)
    dataset.table[-1] = 1
    assert listed(batches)[3:] == [[1]] * 20


@pytest.mark.parametrize(
    "make",
    [
        collections.Counter,
        lambda: np.zeros(24),
        lambda: torch.zeros(24).share_memory_(),
        lambda: torch.zeros(24).share_memory_().numpy()[:],
        lambda: np.frombuffer(multiprocessing.RawArray("d", 24)),
        lambda: np.frombuffer(mmap.mmap(-1, 8 * 24)),
        lambda: [0] * 5000,
    ],
)
@pytest.mark.parametrize("first", [0, 13])
def test_what_getitem_changes_reaches_the_program(make, first):
    def count(self, index):
        if index >= first:
            self.counts[index] += 1
        return int(self.counts[index])

    def script(wrap):
        dataset = Rows(count, counts=make())
        loader = wrap(DataLoader(dataset, 4))
        return [(listed(loader), [int(dataset.counts[i]) for i in range(24)]) for _ in range(2)]

    assert compare(script) == 0 or first


def test_a_managers_dictionary_gets_no_workers(capsys):
    def script(wrap):
        shared = manager.dict(level=0)
        loader = wrap(DataLoader(Rows(lambda *_: shared["level"]), 4))
        return [shared.update(level=step) or batch.tolist() for step, batch in enumerate(loader)]

    with multiprocessing.Manager() as manager:
        assert compare(script) == 0
    assert "holds a DictProxy" in capsys.readouterr().err


def in_module(generator):
    globals()["CHANCE"] = generator
    return Rows(lambda *_: CHANCE.random())


def in_slot(generator):
    holder = Wrapper([0])
    holder.order = generator
    return Rows(lambda self, _: self.holder.order.random(), holder=holder)


def deep_inside(generator):
    dataset = Rows(lambda self, _: self.chance.random(), chance=generator)
    return functools.reduce(lambda inner, _: Subset(inner, range(24)), range(12), dataset)


@pytest.mark.parametrize(
    "keep",
    [
        *(in_module, in_slot, deep_inside),
        lambda generator: Rows(lambda *_: generator.random()),
        lambda generator: Rows(lambda *_, draw=generator.random: draw()),
        lambda generator: Rows(lambda self, _: self.all[99].random(), all=[0] * 99 + [generator]),
    ],
)
@pytest.mark.parametrize("make", [random.Random, np.random.default_rng])
def test_a_generator_is_found_wherever_it_is_kept(keep, make, monkeypatch):
    def script(wrap):
        loader = wrap(DataLoader(keep(make(3)), 4))
        return listed(loader), listed(loader)

    monkeypatch.setitem(globals(), "CHANCE", None)
    assert compare(script) == 0
    dataset = keep(make(3))
    with Generators([dataset]).kept():
        first = dataset[0]
    assert dataset[0] == first


@pytest.mark.parametrize(
    ("seed", "draw"),
    [
        (torch.manual_seed, lambda *_: torch.rand((), dtype=torch.float64)),
        (random.seed, lambda *_: random.random()),
        (np.random.seed, lambda *_: np.random.rand()),
    ],
)
def test_augmentation_never_repeats_and_follows_the_seed_of_its_generator(seed, draw, capsys):
    def two_epochs(workers):
        seed(1)
        dataset = Rows(lambda _, index: draw() if index >= 4 else torch.tensor(-1.0 - index), 16)
        loader = with_workers(DataLoader(dataset, 4), workers)
        return torch.cat([*loader, *loader])

    uses, drawn = _core.uses_of("workers"), two_epochs(2)
    assert _core.uses_of("workers") == uses + 6
    assert len(drawn[drawn >= 0].unique()) == 24
    assert drawn.equal(two_epochs(1))
    assert "Random augmentation draws other numbers" in capsys.readouterr().out


def test_a_generator_among_the_globals_of_an_installed_package(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "noisy_library.py").write_text(
        "import random\nchance = random.Random()\ndef read(*_): return chance.random()"
    )
    monkeypatch.syspath_prepend(folder)
    library = importlib.import_module("noisy_library")

    def script(wrap):
        library.chance.seed(0)
        return listed(wrap(DataLoader(Rows(library.read), 4)))

    assert compare(script) == 0


def test_a_data_set_that_holds_an_npz_file(tmp_path, capsys):
    np.savez(tmp_path / "x.npz", x=np.arange(24.0))

    def script(wrap):
        with np.load(tmp_path / "x.npz") as file:
            return listed(wrap(DataLoader(Rows(lambda s, i: s.file["x"][i], file=file), 4, True)))

    assert compare(script, prepared) == 0
    assert "an open file" in capsys.readouterr().err


def test_an_open_file_in_the_last_of_many_joined_data_sets(tmp_path, capsys):
    (tmp_path / "bytes").write_bytes(bytes(range(24)))

    def script(wrap):
        with (tmp_path / "bytes").open("rb", buffering=0) as file:
            last = Rows(lambda self, _: self.file.read(1)[0], file=file)
            return listed(wrap(DataLoader(ConcatDataset([*parts, last]), 8)))

    parts = [Rows(count=1) for _ in range(200)]
    assert compare(script, prepared) == 0
    assert "an open file" in capsys.readouterr().err


def test_a_database_gets_no_workers(capsys):
    def script(wrap):
        base = sqlite3.connect(":memory:")
        dataset = Rows(lambda _, index: base.execute("select 2 * ?", [index]).fetchone()[0])
        return listed(wrap(DataLoader(dataset, 4)))

    assert compare(script) == 0
    assert "holds a sqlite3.Connection" in capsys.readouterr().err


def test_a_descriptor_that_no_search_finds_keeps_its_position(tmp_path):
    def read(self, index):
        os.lseek(self.descriptor, index, os.SEEK_SET)
        return os.read(self.descriptor, 1)[0]

    (tmp_path / "bytes").write_bytes(bytes(range(24)))
    with (tmp_path / "bytes").open("rb") as file:
        loader = with_workers(DataLoader(Rows(read, descriptor=file.fileno()), 4))
        assert torch.cat(list(loader)).tolist() == list(range(24))
        assert os.lseek(file.fileno(), 0, os.SEEK_CUR) == 4  # The first batch is made here.


def test_memory_maps_are_served(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(24))

    def script(wrap):
        dataset = Rows(lambda self, i: self.x[i], x=np.load(tmp_path / "x.npy", mmap_mode="r"))
        return listed(wrap(DataLoader(dataset, 4, shuffle=True)))

    assert compare(script) == 5


def test_errors_are_the_stock_loaders_and_the_pass_goes_on():
    def script(wrap):
        batches, seen = iter(wrap(DataLoader(Rows(lambda _, i: i // (i != 9)), 2))), []
        for _ in range(len(batches)):
            try:
                seen.append(next(batches).tolist())
            except ZeroDivisionError as error:
                seen.append(error.args)
        return seen

    assert compare(script) >= 6


def test_a_batch_that_cannot_be_sent_is_made_here(capsys):
    def script(wrap):
        loader = DataLoader(Rows(), 4, collate_fn=lambda rows: lambda: rows)
        return [batch() for batch in wrap(loader)]

    assert compare(script) == 0
    assert "pickle" in capsys.readouterr().err


def test_edits_of_a_batch_reach_the_data_set_where_they_would_in_stock(capsys):
    def script(wrap):
        loader = wrap(DataLoader(Rows(lambda s, i: s.x[i], 6, x=torch.ones(6, 2)), None))
        return [listed(batch.mul_(2) for batch in loader) for _ in range(2)]

    assert compare(script) == 0
    assert "share memory" in capsys.readouterr().err


@pytest.mark.parametrize(
    "make",
    [
        lambda chance: data.RandomSampler(range(24), generator=chance),
        lambda chance: data.RandomSampler(range(24), True, 10**12, chance),
        lambda _: data.SubsetRandomSampler(torch.arange(24)),
    ],
)
def test_a_sampler_draws_when_it_would_in_stock(make):
    def script(wrap):
        chance = torch.Generator().manual_seed(0)
        loader = wrap(DataLoader(Rows(), 4, sampler=make(chance)))
        passes = (itertools.islice(loader, steps) for steps in (6, 3, 20))
        return [(b.tolist(), torch.rand((), generator=chance)) for b in itertools.chain(*passes)]

    assert compare(script) >= 7


def test_workers_end_with_a_pass_that_is_left_early():
    others = set(multiprocessing.active_children())
    for _ in with_workers(DataLoader(Rows(), 2)):
        assert len(set(multiprocessing.active_children()) - others) == 2
        break
    assert set(multiprocessing.active_children()) <= others


def test_the_users_own_workers_stay_as_they_were():
    def script(wrap):
        dataset = Rows(lambda self, _: self.epoch, epoch=0)
        loader = wrap(DataLoader(dataset, 8, num_workers=1, collate_fn=default_collate))
        seen = []
        for _ in range(2):
            for batch in loader:
                seen.append(batch.tolist())
                dataset.epoch += 1
        return seen

    assert compare(script) == 2
