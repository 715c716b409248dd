"""Where batches and inputs go when the model is on a device. `meta` stands in for the absent GPU:
it computes no values, but refuses tensors from the host as a GPU does."""

import copy
import gc
import io
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint_sequential
from torch.utils.data import DataLoader, TensorDataset

from autotrainer._data._loader import derive, move_only_if_needed
from autotrainer._model._batches import to_device
from autotrainer._model._placing._host_inputs import place
from support import force

META = torch.device("meta")
ROWS, LABELS = torch.arange(24.0).view(6, 4), torch.arange(6)


@pytest.fixture
def loader():
    prepared = derive(DataLoader(TensorDataset(ROWS, LABELS), 2), device=META)
    move_only_if_needed(prepared)
    return prepared


@pytest.fixture
def weight():
    return torch.ones(4, device=META)


def kinds(batch):
    return {(type(each), each.device.type) for each in batch}


def test_a_script_that_moves_its_batches_gets_them_on_the_host(loader, weight, capsys):
    for _ in range(2):
        seen, labels = [], []
        for x, y in loader:
            assert ((x / 2).to(META) * weight).is_meta
            seen += [x, y]
            labels += y.numpy().tolist()
        assert (kinds(seen), labels) == ({(torch.Tensor, "cpu")}, LABELS.tolist())
    assert capsys.readouterr().out == ""


def test_a_script_that_does_not_gets_them_on_the_device(loader, weight, capsys):
    batches = iter(loader)
    x, y = next(batches)
    halved = y / 2
    assert (x.flatten(1) * weight).is_meta
    assert halved.is_meta
    assert kinds([*next(batches), *next(iter(loader))]) == {(torch.Tensor, "meta")}
    assert capsys.readouterr().out.count("so the loader puts") == 1


def test_moving_only_a_part_of_the_batch_leaves_the_rest_to_the_loader(loader, weight):
    assert all((x.to(META) * weight + y[:, None]).is_meta for x, y in loader)


def test_what_the_script_has_asked_for_on_the_host_stays_there(loader, weight):
    x, y = next(iter(loader))
    kept = y.cpu(), y.to("cpu"), y.to(device=torch.device("cpu"), dtype=torch.int32)
    assert (x * weight).is_meta
    assert [each.tolist() for each in kept] == [[0, 1]] * 3


def test_the_data_sets_own_tensor_is_left_alone_even_if_sparse():
    loader = derive(DataLoader([ROWS.to_sparse()], None), device=META)
    move_only_if_needed(loader)
    assert torch.equal(next(iter(loader)).to_dense(), ROWS)
    assert type(loader.dataset[0]) is torch.Tensor


class Moving(nn.Module):
    def forward(self, x):
        return x.to(META).sum(1)


@pytest.mark.parametrize("model", [Moving(), lambda x: torch.ones(24, device=META)[x[:, 0].long()]])
def test_a_model_that_takes_host_inputs_shows_nothing_of_the_script(loader, model):
    outputs, labels = zip(*((model(x), y) for x, y in loader), strict=True)
    assert (torch.cat(outputs) - torch.cat(labels)).is_meta


def test_a_checkpointed_model_takes_a_first_batch(loader):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1)).to(META)
    for x, _ in loader:
        checkpoint_sequential(model, 2, x, use_reentrant=False).sum().backward()
    assert model[0].weight.grad.is_meta


def test_a_subclass_that_cannot_be_watched_is_moved():
    marked = ROWS.as_subclass(type("Marked", (torch.Tensor,), {}))
    loader = derive(DataLoader([marked], None), device=META)
    move_only_if_needed(loader)
    assert next(iter(loader)).is_meta


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("moves", [False, True])
def test_compiled_code_takes_a_first_batch(loader, weight, moves, fullgraph, monkeypatch):
    def step(x, y):
        x, y = (x.to(META), y.to(META)) if moves else (x, y)
        return (x.flatten(1) * weight + torch.ones(4, device=x.device)).sum(1) - torch.cat([y])

    torch.compiler.reset()
    # Compiling turns off the checks of distributions, which other tests count on.
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)
    compiled = torch.compile(step, backend="aot_eager", fullgraph=fullgraph)
    assert all(compiled(x, y).is_meta for _ in range(2) for x, y in loader)


def test_each_pass_is_judged_anew(loader, weight):
    assert all((x.to(META) * weight).is_meta for x, _ in loader)
    assert all((x * weight).is_meta for x, _ in loader)


def test_a_script_that_asks_for_the_device_is_told_the_models(loader, weight, capsys):
    assert all((torch.ones(4, device=x.device) * weight + x).is_meta for x, _ in loader)
    assert capsys.readouterr().out.count("asks for a batch's device") == 1


def test_asking_moves_nothing_of_a_script_that_moves_its_own(loader):
    told = [(x.device.type, (x / 2).numpy(), x.to(META))[0] for _ in range(2) for x, _ in loader]
    assert told == ["meta"] + ["cpu"] * 5


def test_torchs_own_helpers_see_a_first_batch_on_the_host(loader):
    normalize = pytest.importorskip("torchvision.transforms.functional").normalize
    for x, y in loader:
        assert (
            nn.utils.rnn.pack_padded_sequence(x, (y % 2 + 1).flip(0), True).data.numpy().ndim == 1
        )
        assert normalize(x.view(2, 1, 2, 2), [1], [2]).numpy().shape == (2, 1, 2, 2)
        assert x.to(META).is_meta


def test_a_recurrent_layer_makes_its_state_beside_its_weights(loader):
    layer = nn.GRU(4, 2).to(META)
    assert all(layer(x)[1].is_meta for x, _ in loader)


def test_the_gradient_of_a_batch_that_was_moved_late_is_kept(loader, weight):
    x, _ = next(iter(loader))
    product = x.requires_grad_() * weight
    (gradient,) = torch.autograd.grad(product.sum(), x)
    assert (gradient.shape, gradient.is_meta) == (x.shape, True)


def test_a_first_batch_prints_saves_and_fails_like_a_plain_one(loader):
    x, y = next(iter(loader))
    assert (repr(x), f"{y[1]}", x.add_(1) is x) == (repr(ROWS[:2]), "1", True)
    torch.save({"x": x}, file := io.BytesIO())
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)["x"]
    assert type(saved) is torch.Tensor
    assert torch.equal(saved, ROWS[:2] + 1)
    assert torch.equal(copy.deepcopy(x), x.max(0, keepdim=True).values.minimum(x))
    with pytest.raises(RuntimeError, match="must match"):
        x + torch.ones(3)
    assert x.numpy().shape == (2, 4)


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.factor = nn.Parameter(torch.ones(4))

    def forward(self, x, offset=0, lengths=None):
        return x * self.factor + offset + (0 if lengths is None else sum(lengths.tolist()))


def moved_model():
    model = place(Scale(), META)
    force(model)
    return model


def test_a_model_that_we_moved_takes_inputs_from_the_host(weight, capsys):
    model = moved_model()
    assert model(weight, lengths=LABELS).is_meta
    assert capsys.readouterr().out == ""
    assert all(model(weight, offset=ROWS).is_meta for _ in range(2))
    assert capsys.readouterr().out.count("host memory") == 1
    assert model(weight, weight, LABELS).is_meta


def test_a_model_that_the_script_moved_refuses_them_as_in_stock_pytorch():
    model = place(Scale().to(META), META)
    force(model)
    with pytest.raises(RuntimeError, match="device"):
        model(ROWS)


def test_a_model_that_we_moved_is_freed_at_once():
    gc.disable()
    try:
        reference = weakref.ref(moved_model())
        assert reference() is None
    finally:
        gc.enable()


class Graph:
    def __init__(self):
        self.nodes = ROWS

    def to(self, device):
        self.nodes = self.nodes.to(device)


class Length:
    def to(self, unit):
        raise AssertionError(unit)


def test_an_object_in_a_batch_is_moved_by_its_own_method():
    batch = {"graphs": [Graph()], "length": Length(), "name": "a"}
    moved = to_device(batch, META)
    assert (moved["graphs"][0].nodes.is_meta, batch["graphs"][0].nodes.is_cpu) == (True, True)
    assert moved["length"] is batch["length"]
