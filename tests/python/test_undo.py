"""The undo guard restores all state that a model leads to, or names what it cannot restore."""

import array
import collections
import dataclasses
import functools
import hashlib
import io
import itertools
import logging
import multiprocessing
import queue
import random
import threading
import types
import weakref

import numpy as np
import pandas
import pytest
import torch
from PIL import Image
from torch import nn
from torch.jit._script import script  # Newer releases have no public name for it.
from torch.utils.data import DataLoader, Dataset, TensorDataset

import autotrainer
from autotrainer._model._undo import Undo
from support import plain_step

pytestmark = pytest.mark.usefixtures("no_compiler")


class Slotted:
    __slots__ = ("__hidden", "count", "late")

    def __init__(self):
        self.count, self.__hidden = 0, []

    def step(self):
        self.count, self.late = self.count + 1, True
        self.__hidden.append(1)

    def read(self):
        return self.count, hasattr(self, "late"), list(self.__hidden)


@dataclasses.dataclass(frozen=True)
class Frozen:
    rows: list


class Picky(dict):
    """A dict that refuses the usual ways of emptying and filling it, as some libraries' do."""

    clear = update = pop = __delitem__ = None


def in_closure():
    count = 0

    def counter(step):
        nonlocal count
        count += step
        return count

    return counter


def in_class():
    class Counted:
        seen, total = [], 0

        @classmethod
        def step(cls):
            cls.seen.append(1)
            cls.total += 1

    return type("Child", (Counted,), {})()


def in_default():
    return lambda step, seen=[]: (seen.extend([1] * step), len(seen))[1]


def far_down():
    chain = []
    for _ in range(3000):
        chain = (types.SimpleNamespace(next=chain),)
    return chain


def end_of(chain):
    while isinstance(chain, tuple):
        chain = chain[0].next
    return chain


def with_lock():
    return types.SimpleNamespace(lock=threading.Lock(), log=logging.getLogger("x"), rows=[])


def flags_of(tensor):
    return tensor.tolist(), tensor.requires_grad, tensor.is_leaf


WEIGHT, HELD = torch.ones(2, requires_grad=True), Frozen([])
# Each kind of state has a function to make it, one to change it, and one to read it.
STATES = {
    "deque": (lambda: collections.deque([1], 3), lambda s: s.append(2), list),
    "array": (lambda: np.zeros((2, 3)).T, lambda s: s.__iadd__(1), np.ndarray.tolist),
    "object array": (lambda: np.array([[], 1], object), lambda s: s[0].append(1), repr),
    "masked array": (lambda: np.ma.array([1, 2], mask=[0, 0]), lambda s: s.mask.fill(1), repr),
    "bytes": (lambda: bytearray(b"a"), lambda s: s.extend(b"b"), bytes),
    "typed array": (lambda: array.array("d", [1]), lambda s: s.append(2), list),
    "nested": (lambda: {"a": ([{1}],)}, lambda s: s["a"][0][0].add(2), repr),
    "counter": (lambda: collections.Counter("ab"), lambda s: s.update("bc"), repr),
    "order": (lambda: collections.OrderedDict(a=1, b=2), lambda s: s.move_to_end("a"), repr),
    "defaults": (lambda: collections.defaultdict(list), lambda s: s["b"], repr),
    "picky": (lambda: Picky(a=1), lambda s: s.setdefault("b"), repr),
    "slots": (Slotted, Slotted.step, Slotted.read),
    "frozen": (lambda: Frozen([]), lambda s: s.rows.append(1), repr),
    "deep": (far_down, lambda s: end_of(s).append(1), lambda s: list(end_of(s))),
    "locked": (with_lock, lambda s: s.rows.append(1), lambda s: list(s.rows)),
    "thread-local": (threading.local, lambda s: setattr(s, "a", 1), lambda s: dict(vars(s))),
    "closure": (in_closure, lambda s: s(1), lambda s: s(0)),
    "decorated": (lambda: torch.no_grad()(in_closure()), lambda s: s(1), lambda s: s(0)),
    "partial": (lambda: functools.partial(in_closure()), lambda s: s(1), lambda s: s(0)),
    "default": (in_default, lambda s: s(1), lambda s: s(0)),
    "bound": (lambda: Slotted().step, lambda s: s(), lambda s: s.__self__.read()),
    "built-in bound": (lambda: [].append, lambda s: s(1), lambda s: list(s.__self__)),
    "class": (in_class, lambda s: s.step(), lambda s: (list(s.seen), s.total)),
    "tensors": (lambda: [torch.zeros(2)], lambda s: s[0].add_(1), lambda s: s[0].tolist()),
    "non-leaf": (lambda: WEIGHT * 2, lambda s: s.data.add_(1), flags_of),
    "joins a graph": (lambda: torch.zeros(2), lambda s: s.add_(WEIGHT), flags_of),
    "unfrozen": (lambda: torch.zeros(2), torch.Tensor.requires_grad_, flags_of),
    "sparse": (lambda: torch.eye(2).to_sparse(), lambda s: s.mul_(2), repr),
    "hidden module": (
        lambda: [nn.BatchNorm1d(2)],
        lambda s: s[0](torch.rand(3, 2)).sum().backward(),
        lambda s: repr((s[0].state_dict(), s[0].bias.grad)),
    ),
    "scripted": (
        lambda: script(nn.BatchNorm1d(2)),
        lambda s: (s(torch.rand(3, 2)), s.eval()),
        lambda s: repr((s.state_dict(), s.training)),
    ),
    "generator": (lambda: [random.Random(0)], lambda s: s[0].random(), lambda s: s[0].getstate()),
    "bit generator": (lambda: np.random.PCG64(0), lambda s: s.random_raw(), lambda s: s.state),
    "read-only view": (
        lambda: types.MappingProxyType({"a": []}), lambda s: s["a"].append(1), repr
    ),
    "proxy": (lambda: weakref.proxy(HELD), lambda s: s.rows.append(1), lambda s: list(s.rows)),
    "memo": (lambda: functools.cache(lambda n: n), lambda s: s(1), lambda s: s.cache_info()),
    "text": (io.StringIO, lambda s: s.write("a"), lambda s: (s.getvalue(), s.tell())),
}  # fmt: skip


@pytest.mark.parametrize("kind", STATES)
def test_every_kind_of_state_is_restored_in_place(kind, capsys):
    make, change, read = STATES[kind]
    model = nn.Linear(2, 2)
    model.state = state = make()
    before, undo = read(state), Undo(model)
    for end in (undo.restore, undo.finish):
        change(state)
        assert read(state) != before
        end()
        assert model.state is state
        assert read(state) == before
    assert capsys.readouterr() == ("", "")


class Running(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.recent, self.histogram = collections.deque(maxlen=1000), np.zeros(3)

    def forward(self, x):
        output = super().forward(x)
        self.recent.append(len(x))
        self.histogram += np.bincount(output.argmax(1), minlength=3)
        return output


class Curriculum(Dataset):
    def __init__(self):
        self.reads, self.visits = 0, np.zeros(16)

    def __len__(self):
        return 16

    def __getitem__(self, index):
        self.reads += 1
        self.visits[index] += 1
        return torch.full((4,), index / self.reads), index % 3


def test_a_searched_script_ends_with_the_state_of_a_stock_one(capsys, monkeypatch):
    monkeypatch.setenv("AUTOTRAINER_WITHOUT", "workers")

    def run(prepare):
        torch.manual_seed(0)
        model, loader, norms, losses = Running(), DataLoader(Curriculum(), 4), [], Slotted()
        model.register_forward_hook(lambda *_: norms.append("forward"))
        model.weight.register_hook(lambda grad: norms.append("backward"))

        def loss_fn(output, target):
            losses.step()
            return nn.functional.cross_entropy(output, target)

        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for x, y in prepare(model, loader, optimizer, loss_fn):
            plain_step(model, optimizer, x, y)
        data = loader.dataset.reads, loader.dataset.visits.tolist()
        return list(model.recent), model.histogram.tolist(), norms, losses.read(), data

    def searched(*parts):
        return autotrainer.prepare(*parts[:3], loss_fn=parts[3], autotune=3, amp=False)[1]

    assert run(searched) == run(lambda _, loader, *__: loader)
    assert autotrainer.last_report().trials[0].ms_per_step > 0
    assert capsys.readouterr().err == ""


SEEN, TEACHER, AVERAGE = [], nn.BatchNorm1d(2), torch.zeros(2)


def started(generator):
    next(generator)
    return generator


@pytest.mark.parametrize(
    ("make", "change", "words"),
    [
        (lambda path: path.open("w"), lambda s: s.write("a"), "have changed model.state,"),
        (lambda _: itertools.count(), next, "have changed model.state,"),
        (lambda _: {"a": [iter([1, 2])]}, lambda s: next(s["a"][0]), "model.state['a'][0],"),
        (lambda _: (i for i in range(3)), next, "have changed model.state,"),
        (lambda _: started(i for i in range(3)), next, "model.state can be neither checked"),
        (lambda _: itertools.cycle("ab"), next, "model.state can be neither checked"),
        (lambda _: hashlib.md5(), lambda s: s.update(b"a"), "model.state can be neither checked"),
        (lambda _: np.random.SeedSequence(0), lambda s: s.spawn(1), "have changed model.state,"),
        (lambda _: queue.Queue(), lambda s: s.put(1), "have changed model.state"),
        (lambda _: lambda: SEEN.append(1), lambda s: s(), "have changed the global SEEN,"),
        (lambda _: lambda: AVERAGE.data.add_(1), lambda s: s(), "have changed the global AVERAGE,"),
        (lambda _: WEIGHT * 2, lambda s: s.add_(WEIGHT), "have changed model.state,"),
        (lambda path: np.memmap(path, "u1", "w+", shape=4), lambda s: s.fill(1), "model.state,"),
        (lambda _: [torch.empty(2**26)], lambda s: s[0][0].fill_(1), "changed model.state[0],"),
    ],
    ids=[
        *("file", "count", "iterator", "new generator", "generator", "cycle", "opaque", "foreign"),
        *("queue", "global", "global tensor", "graph", "mapped", "huge"),
    ],
)
def test_what_cannot_be_restored_is_named_once(make, change, words, tmp_path, capsys):
    model = nn.Linear(2, 2)
    model.state = make(tmp_path / "file")
    undo = Undo(model)
    with undo:
        pass
    quiet = capsys.readouterr().err
    with undo:
        change(model.state)
    undo.finish()
    assert "have changed" not in quiet
    assert (quiet + capsys.readouterr().err).count(words) == 1
    getattr(model.state, "close", int)()


def test_a_search_stops_on_a_step_that_does_not_repeat(tmp_path, capsys):
    model, steps = nn.Linear(4, 3), itertools.count(1)
    model.register_forward_hook(lambda _, __, output: output * next(steps))
    report = autotrainer.autotune(model, (torch.rand(8, 4), torch.arange(8) % 3), budget=5).report
    assert {trial.status for trial in report.trials[1:]} == {"skipped"}
    warnings = capsys.readouterr().err
    assert "does not repeat its result" in warnings
    assert "have changed <lambda>().steps" in warnings
    assert not (tmp_path / "cache").exists()


def test_a_global_module_a_weak_reference_and_a_new_gradient_hook_are_undone():
    model, meter = nn.Linear(2, 2), Frozen([])
    model.meter = weakref.ref(meter)
    with Undo(model, lambda output: TEACHER(output)):
        model.weight.register_hook(lambda grad: grad * 0)
        TEACHER(model(torch.rand(3, 2))).sum().backward()
        meter.rows.append(1)
    assert (TEACHER.num_batches_tracked, TEACHER.bias.grad, meter.rows) == (0, None, [])
    model(torch.ones(2)).sum().backward()
    assert model.weight.grad.equal(torch.ones(2, 2))


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_files_that_are_only_read_keep_working(tmp_path, capsys):
    np.save(tmp_path / "a.npy", np.array([1, np.nan]))
    np.savez(tmp_path / "a.npz", x=np.ones(2))
    Image.new("L", (2, 2), 7).save(tmp_path / "a.png")
    (tmp_path / "a.txt").write_text("one\ntwo\n")
    model, data = nn.Linear(2, 2), TensorDataset()
    model.table = torch.from_numpy(np.load(tmp_path / "a.npy", "r"))
    data.archive, data.image = np.load(tmp_path / "a.npz"), Image.open(tmp_path / "a.png")
    with (tmp_path / "a.txt").open() as model.lines, data.archive:
        for _ in range(2):
            with Undo(model, data=DataLoader(data)):
                assert model.lines.readline() == "one\n"
                assert (data.archive["x"].sum(), np.array(data.image).sum()) == (2, 28)
    output = capsys.readouterr()
    assert output.err == ""
    assert "data.dataset.image" in output.out
    assert "probably a library's cache" in output.out


def count_in_table(table):
    table.loc[0, "seen"] += 1


@pytest.mark.parametrize("holder", ["model", "data"])
@pytest.mark.parametrize(
    ("make", "change"),
    [
        (lambda: multiprocessing.Value("i"), lambda s: setattr(s, "value", 1)),
        (lambda: pandas.DataFrame({"seen": [0, 0], "path": ["a", "b"]}), count_in_table),
    ],
    ids=["shared value", "table"],
)
def test_a_change_inside_compiled_objects_is_named(make, change, holder, capsys):
    parts = {"model": nn.Linear(2, 2), "data": TensorDataset()}
    parts[holder].state = make()
    with Undo(**parts):
        pass
    assert capsys.readouterr() == ("", "")
    with Undo(**parts):
        change(parts[holder].state)
    assert f"trial steps have changed {holder}.state" in capsys.readouterr().err


OPTIMIZERS = {}


def test_global_hooks_and_optimizers_that_step_in_the_backward_pass_are_undone(monkeypatch, capsys):
    model, calls = nn.Linear(2, 2), []
    monkeypatch.setitem(OPTIMIZERS, "bias", torch.optim.Adam([model.bias]))
    model.bias.register_post_accumulate_grad_hook(lambda _: OPTIMIZERS["bias"].step())
    with nn.modules.module.register_module_forward_hook(lambda *_: calls.append(1)), Undo(model):
        model(torch.ones(2)).sum().backward()
        assert (len(calls), len(OPTIMIZERS["bias"].state)) == (1, 1)
    assert (calls, OPTIMIZERS["bias"].state) == ([], {})
    assert capsys.readouterr() == ("", "")


def test_a_look_at_the_first_batch_leaves_the_data_set_as_it_was(monkeypatch):
    monkeypatch.setenv("AUTOTRAINER_ONLY", "memory_pool")
    _, loader = autotrainer.prepare(Running(), DataLoader(Curriculum(), 4), autotune=True)
    assert (loader.dataset.reads, loader.dataset.visits.sum()) == (0, 0)


def test_an_object_that_a_thread_works_on_is_not_rolled_back(capsys):
    model = nn.Linear(2, 2)
    model.writer = types.SimpleNamespace(thread=threading.current_thread(), pending=[1])
    with Undo(model):
        model.writer.pending.pop()
    assert model.writer.pending == []
    assert "model.writer.pending" in capsys.readouterr().err


def test_a_model_may_refer_to_its_trainer_and_a_large_data_set(capsys):
    model, data = Running(), TensorDataset(torch.empty(2**28))
    data.samples = [(str(i), i) for i in range(200_000)]
    data.records = [{"label": i} for i in range(110_000)]
    model.trainer = types.SimpleNamespace(model=model, loader=DataLoader(data), steps=[])
    with Undo(model):
        model(torch.ones(1, 4))
        model.trainer.steps.append(1)
    assert (list(model.recent), model.trainer.steps) == ([], [])
    output = capsys.readouterr()
    assert output.err == ""
    assert "not checked for changes by trial steps: model.trainer.loader.dataset.rec" in output.out
