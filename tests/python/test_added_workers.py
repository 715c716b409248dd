"""Workers that we add see the data set as a loader without workers does."""

import collections
import contextlib
import functools
import importlib
import io
import itertools
import logging
import mmap
import multiprocessing
import os
import random
import select
import signal
import sqlite3
import subprocess
import sys
import threading
import time
import types
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils import data
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, default_collate

import autotrainer
from autotrainer import _core
from autotrainer._data import _added_workers
from autotrainer._data._batch_source import BatchSource
from autotrainer._data._workers import _batch_maker, _large_tables
from autotrainer._model._random import Generators
from support import next_random_numbers, python, seed_everything, started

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


def test_the_run_says_that_a_loader_built_with_the_added_count_has_plain_workers(capsys):
    assert prepared(DataLoader(Rows(), 4)).num_workers > 0
    assert "this one's num_workers has plain workers" in capsys.readouterr().out


GARBAGE_AT_EACH_FORK = """
import gc, os, torch, autotrainer

class Garbage:
    def __del__(self):
        if os.getpid() != program:
            print("finalized in a worker", flush=True)

def litter():
    gc.collect()
    garbage = Garbage()
    garbage.cycle = garbage

program = os.getpid()
os.register_at_fork(before=litter, after_in_child=lambda: [[] for _ in range(5000)])
loader = autotrainer.prepare(torch.nn.Identity(), torch.utils.data.DataLoader(range(24), 4))[1]
print(len(list(loader)), autotrainer._core.uses_of("workers"), gc.isenabled())
"""


def test_no_worker_finalizes_the_programs_garbage():
    """A GPU's tensor among it would abort the worker."""
    result = python("-c", GARBAGE_AT_EACH_FORK, variables={"AUTOTRAINER_ONLY": "workers"})
    assert result.stdout.endswith("6 5 True\n"), result.stderr
    assert "finalized in a worker" not in result.stdout


def test_the_time_of_a_batch_counts_only_if_workers_would_draw_no_other_numbers():
    slow, noisy = Rows(lambda *_: time.sleep(0.01) or 0), Rows(lambda *_: random.random())
    seed_everything()
    expected = next_random_numbers()
    seed_everything()
    assert BatchSource(DataLoader(slow, 4, shuffle=True)).batch_seconds() >= 0.04
    assert BatchSource(DataLoader(noisy, 4)).batch_seconds() is None
    assert next_random_numbers() == expected


def test_a_daemon_which_may_have_no_children_makes_the_batches_itself(monkeypatch, capsys):
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)
    assert compare(lambda wrap: listed(wrap(DataLoader(Rows(), 4)))) == 0
    assert "daemonic" in capsys.readouterr().err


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


TABLES = {
    "tensor": lambda: torch.ones(6, 2),
    "reversed array": lambda: np.ones((6, 2))[::-1],
    "some columns": lambda: np.ones((6, 20))[:, :2],
}


@pytest.mark.parametrize("table", TABLES)
def test_edits_of_a_batch_reach_the_data_set_where_they_would_in_stock(table, capsys):
    def script(wrap):
        loader = wrap(DataLoader(Rows(lambda s, i: s.x[5 - i], 6, x=TABLES[table]()), None))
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


def test_workers_that_hang_are_given_up_for_good(monkeypatch, capsys):
    def script(wrap):
        loader = wrap(DataLoader(Rows(lambda _, i: logging.threads.submit(abs, i).result()), 4))
        return listed(loader), forks.clear(), listed(loader)

    forks, fork, others = [], os.fork, set(multiprocessing.active_children())
    monkeypatch.setattr(os, "fork", lambda: forks.append(1) or fork())
    monkeypatch.setattr(_added_workers, "_LEAST_PATIENCE", 0.2)
    with ThreadPoolExecutor(1) as threads:  # A library's globals are not searched.
        monkeypatch.setattr(logging, "threads", threads, raising=False)
        assert compare(script) == 0
    assert capsys.readouterr().err.count("they timed out") == 1
    assert not forks
    assert set(multiprocessing.active_children()) <= others


@contextlib.contextmanager
def handling(number, handler):
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1", "SIGINT"])
def test_a_signal_to_the_whole_job_runs_the_handler_in_the_program_alone(name, tmp_path, capsys):
    def script(wrap):
        seen = []
        for step, batch in enumerate(wrap(DataLoader(Rows(), 2))):
            if step == 2:
                for worker in set(multiprocessing.active_children()) - others:
                    os.kill(worker.pid, number)
                    worker.join(60)
                signal.raise_signal(number)
            seen.append(batch.tolist())
        return seen

    number, others = getattr(signal, name), set(multiprocessing.active_children())
    with handling(number, lambda *_: (tmp_path / f"saved by {os.getpid()}").touch()):
        assert compare(script) >= 8
    assert [path.name for path in tmp_path.glob("saved*")] == [f"saved by {os.getpid()}"]
    assert "ended, by a signal" in capsys.readouterr().err


def test_an_error_from_the_scripts_handler_is_not_taken_for_the_workers():
    def read(self, index):
        if index == 12:
            os.read(self.gate, 1)
            time.sleep(0.2)
            os.kill(self.program, signal.SIGUSR1)
            time.sleep(0.2)
        return index

    def stop(*_):
        raise TimeoutError("preempted")

    gate, opener = os.pipe()
    batches = iter(with_workers(DataLoader(Rows(read, gate=gate, program=os.getpid()), 4)))
    with handling(signal.SIGUSR1, stop):
        assert len(listed(itertools.islice(batches, 3))) == 3
        with pytest.raises(TimeoutError, match="preempted"):
            os.write(opener, b".") and next(batches)
    os.close(gate)
    os.close(opener)


HANGING_PROGRAM = """
import os, signal, sys, time, torch, autotrainer
signal.signal(signal.SIGTERM, signal.SIG_IGN)
def collate(rows):
    if rows[0]:
        os.write(1, b"hangs\\n")
        time.sleep(600)
loader = torch.utils.data.DataLoader(range(2), collate_fn=collate)
batches = iter(autotrainer.prepare(torch.nn.Identity(), loader)[1])
next(batches)
time.sleep(600)
"""


@pytest.mark.parametrize("name", ["SIGKILL", "SIGINT"])
def test_a_worker_that_hangs_ends_with_the_program(name):
    only = {"AUTOTRAINER_ONLY": "workers"}
    with started(sys.executable, "-c", HANGING_PROGRAM, variables=only) as program:
        assert "hangs\n" in iter(program.stdout.readline, "")
        program.send_signal(getattr(signal, name))
        assert select.select([program.stdout], [], [], 60)[0]  # The worker holds the pipe too.
        assert program.stdout.read() == ""


def test_kept_batches_are_ordinary_tensors_that_hold_no_descriptors():
    def script(wrap):
        before = len(list(Path("/proc/self/fd").iterdir()))
        kept = list(wrap(DataLoader(Rows(), 1)))
        assert len(list(Path("/proc/self/fd").iterdir())) <= before
        return [(y.is_shared(), y.resize_(9)[0].item()) for y in kept]

    assert compare(script) == 23


class Boxes(torch.Tensor):
    pass


def with_attribute(tensor, rows):
    tensor.rows, tensor.itself = rows, tensor
    return tensor


def described(part):
    if isinstance(part, np.ndarray):
        return part.tolist(), part.dtype, part.strides, part.flags.writeable
    layout = (part.stride(), part.is_conj()) if part.layout == torch.strided else part.layout
    facts = type(part), part.dtype, layout, part.requires_grad, getattr(part, "rows", None)
    return part.to_dense().tolist(), facts


PARTS = {
    "views": lambda a: (t := torch.tensor(a), t, t[1:], t.view(2, 2).T, t.view(torch.int32)),
    "arrays": lambda a: (a, a[1:], a[::-2], np.broadcast_to(a, (2, 4)), a.copy(), a[:0]),
    "both": lambda a: (torch.from_numpy(a[1:]), torch.from_numpy(a[:-1]), a[2:]),
    "attributes": lambda a: (
        with_attribute(t := torch.tensor(a), a.tolist()),
        with_attribute(t.as_subclass(Boxes), a.tolist()),
    ),
    "unusual": lambda a: (
        *(t := torch.tensor(a).bfloat16(), t[:0], t[0].expand(3), torch.empty(0), t.to_sparse()),
        *(t.float().requires_grad_(), nn.Parameter(t), a.astype(object), a.astype("U4")),
    ),
}


@pytest.mark.parametrize("kind", PARTS)
def test_a_batch_keeps_its_aliases_and_attributes(kind):
    def script(wrap):
        loader, seen = DataLoader(Rows(), 4, collate_fn=lambda r: PARTS[kind](np.array(r))), []
        for batch in wrap(loader):
            batch[0][1:] += 100
            seen.append(list(map(described, batch)))
        return seen

    assert compare(script) == 5


@pytest.mark.parametrize("change", [lambda t: t.requires_grad_() * 2, lambda t: (t * 1j).conj()])
def test_a_tensor_that_would_not_arrive_whole_is_made_here(change, capsys):
    def script(wrap):
        loader = DataLoader(Rows(), 4, collate_fn=lambda rows: change(torch.tensor(rows) / 1))
        return [(b.is_leaf, b.is_conj(), b.resolve_conj().tolist()) for b in wrap(loader)]

    assert compare(script) == 0
    assert "a batch holds" in capsys.readouterr().err


def test_batches_are_pinned_beside_the_loop(monkeypatch):
    def pin_memory(tensor):
        threads.append(threading.current_thread())
        return -tensor

    threads = []
    for name, answer in ("is_available", True), ("current_device_index", 0):
        monkeypatch.setattr(torch.accelerator, name, lambda answer=answer: answer)
    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda _: None)
    monkeypatch.setattr(torch.Tensor, "pin_memory", pin_memory)
    settings = _core.LoaderSettings(workers=2, prefetch=2, pin_memory=True)
    loader = BatchSource(DataLoader(Rows(), 4)).prepared(settings, torch.device("cpu"))
    assert torch.cat(list(loader)).tolist() == list(range(0, -24, -1))
    assert (len(threads), threads.count(threading.current_thread())) == (6, 1)


COUNTERS = {
    "words": lambda: (collections.Counter({f"w{k}": 0 for k in range(30_000)}), "w{}".format),
    "list": lambda: ([0.0] * 30_000, int),
    "array": lambda: (np.zeros(200_000), lambda key: key + 150_000),
    "nested": lambda: ([[0] * 10 for _ in range(30_000)], None),
}


def counting(kind, first):
    """Return a data set that counts far from its rows, and a function that returns the total."""
    table, key_of = COUNTERS[kind]()

    def count(self, index):
        if index >= first and kind == "nested":
            self.table[20_000 + index][0] += 1
        elif index >= first:
            self.table[self.key_of(20_000 + index)] += 1
        return index

    dataset = Rows(count, table=table, key_of=key_of)
    return dataset, lambda: table.total() if kind == "words" else np.sum(table)


@pytest.mark.parametrize("kind", COUNTERS)
def test_what_getitem_writes_anywhere_in_a_large_table_reaches_the_program(kind, capsys):
    dataset, total = counting(kind, 0)
    assert len(listed(with_workers(DataLoader(dataset, 4)))) == 6
    assert total() == 24
    assert "making a batch changes Rows.table" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["words", "array"])  # The array's written part comes due.
def test_writes_that_begin_late_are_named_and_end_the_workers(kind, monkeypatch, capsys):
    monkeypatch.setattr(_batch_maker, "_WORK_PER_READING", 1e9)
    dataset, total = counting(kind, 4)
    dataset.count = 24 if kind == "words" else 48
    loader, uses = with_workers(DataLoader(dataset, 4), 1), _core.uses_of("workers")
    assert torch.cat(list(loader)).tolist() == list(range(dataset.count))
    assert _core.uses_of("workers") == uses + 4
    assert "Rows.table, which is too large to compare each time" in capsys.readouterr().err
    before = total()
    list(loader)
    assert total() - before == dataset.count - 4


def test_a_table_that_is_too_large_to_read_is_named(monkeypatch, capsys):
    monkeypatch.setattr(_large_tables, "_ROOM", 1 << 20)
    dataset = Rows(small=np.zeros(50_000), large=np.zeros(200_000))
    assert compare(lambda wrap: listed(wrap(DataLoader(dataset, 4)))) == 5
    assert "items of Rows.large, that is lost" in capsys.readouterr().out


def test_a_file_is_written_once_for_each_sample_that_is_taken(tmp_path, capsys):
    def read(self, index):
        if index >= 12:
            with contextlib.suppress(Exception), self.log.open("a") as file:
                file.write(f"{index} ")
        return index

    def script(wrap):
        (log := tmp_path / "log").write_text("")
        batches = itertools.islice(wrap(DataLoader(Rows(read, log=log), 2)), 9)
        return [(batch.tolist(), log.read_text()) for batch in batches]

    assert compare(script) == 5
    assert "writes to a file" in capsys.readouterr().err


def test_a_data_set_may_read_through_a_subprocess():
    def read(_, index):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        return int(subprocess.run(["cat"], input=b"%d" % index, **pipes).stdout)

    assert compare(lambda wrap: listed(wrap(DataLoader(Rows(read, 6), 2)))) == 2


@pytest.mark.parametrize("action", ["always", "default", "ignore"])
def test_prints_warnings_and_logs_arrive_with_their_batch(action, caplog):
    def read(_, index):
        print("out", index)
        print("err", index, file=sys.stderr)
        warnings.warn(f"sample {index // 8}", stacklevel=1)
        logging.getLogger("samples").warning("read %d", index)
        return index

    def script(wrap):
        loader, out, err = wrap(DataLoader(Rows(read), 4)), io.StringIO(), io.StringIO()
        caplog.clear()
        with (
            contextlib.redirect_stdout(out),
            contextlib.redirect_stderr(err),
            warnings.catch_warnings(record=True) as caught,
        ):
            warnings.simplefilter("ignore")
            warnings.filterwarnings(action, "sample", module=__name__)
            seen = [(out.getvalue(), err.getvalue()) for _ in itertools.islice(loader, 5)]
        return seen, [(str(w.message), w.lineno) for w in caught], caplog.messages

    assert compare(script) == 4


def test_a_warning_that_is_an_error_is_raised_inside_the_data_set():
    def read(_, index):
        try:
            warnings.warn("a damaged sample", stacklevel=1)
        except UserWarning:
            return -index

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "a damaged")
        assert compare(lambda wrap: listed(wrap(DataLoader(Rows(read), 4)))) == 5
