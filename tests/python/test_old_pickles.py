"""Objects that release 0.1.0 pickled load and work, although their modules have moved."""

import importlib
import pickle

import pytest
import torch
from torch.utils.data import DataLoader

import autotrainer
from autotrainer import _core
from autotrainer._base import _old_names
from support import ROOT, python

FOLDER = ROOT / "tests/fixtures/format-1/pickles"


@pytest.fixture
def pickled(monkeypatch):
    """The script that made them, which defines the user's own classes."""
    monkeypatch.syspath_prepend(FOLDER)
    return importlib.import_module("pickled")


def load(name):
    return torch.load(FOLDER / f"{name}.pt", weights_only=False)


@pytest.mark.parametrize("kind", ["blocks", "chain"])
def test_a_model_with_gradient_checkpointing(pickled, kind):
    stored, plain, calls = load(f"checkpointed_{kind}"), getattr(pickled, kind)(), []
    plain.load_state_dict(stored.state_dict())
    next(m for m in stored.modules() if type(m) is torch.nn.Linear).register_forward_pre_hook(
        lambda *_: calls.append(1)
    )
    for model in (stored, plain):
        model(pickled.data().tensors[0]).square().sum().backward()
    assert len(calls) == 2
    for ours, theirs in zip(stored.parameters(), plain.parameters(), strict=True):
        assert ours.grad.equal(theirs.grad)


def test_the_losses_of_auto():
    output, target = torch.randn(5, 2), torch.tensor([0, 1, 1, 0, 1])
    expected = torch.nn.functional.cross_entropy(output, target)
    assert load("inferred_loss")(output, target) == pytest.approx(expected)
    squares = (output[:, 0] - target).square().mean()
    assert load("reshaping_loss")(output[:, :1], target) == pytest.approx(squares)


def test_the_loaders(pickled):
    uses = _core.uses_of("native_loader")
    torch.testing.assert_close(list(load("fast_loader")), list(DataLoader(pickled.data(), 8)))
    assert _core.uses_of("native_loader") == uses + 1
    share = torch.cat([inputs for inputs, _ in load("split_loader")])
    torch.testing.assert_close(share, pickled.data().tensors[0][::2])


def test_a_scaler_and_the_pins():
    scaler = load("scaler")
    assert type(scaler) is autotrainer.GradScaler
    assert scaler.scale(torch.ones(())) == 1  # It was made where fp16 was not chosen.
    assert load("batch_pin") == autotrainer.BatchPin(16, 1, 16, 1)
    assert type(load("rate_pin")) is autotrainer.LRPin
    assert 0 < load("rate_pin").learning_rate < 1


def test_what_a_program_declares_safe_loads_with_weights_only():
    safe = [autotrainer.BatchPin, autotrainer.LRPin, autotrainer.GradScaler]
    with torch.serialization.safe_globals(safe):
        for name, kind in zip(("batch_pin", "rate_pin", "scaler"), safe, strict=True):
            stored = torch.load(FOLDER / f"{name}.pt", weights_only=True)
            assert type(pickle.loads(pickle.dumps(stored))) is kind


@pytest.mark.parametrize("path", ["_auto.augment_batch", "_evaluate.evaluate", "_ranks.save0"])
def test_a_public_function_by_its_old_module(path):
    module, name = path.split(".")
    assert pickle.loads(f"cautotrainer.{module}\n{name}\n.".encode()) is getattr(autotrainer, name)


def test_a_workload(pickled):
    workload = load("workload")
    assert (type(workload), workload.name) == (autotrainer.Workload, "stored")
    assert autotrainer.profile(workload, steps=3, warmup=1).throughput > 0


def test_a_tuned_step_and_a_study(pickled):
    tuned, batch = load("tuned"), pickled.data().tensors
    assert tuned.step(batch) > tuned.step(batch)
    assert len(pickle.loads(pickle.dumps(load("study"))).trials) == 2


def test_a_program_need_not_import_us_first():
    code = f"import torch; print(torch.load({str(FOLDER / 'batch_pin.pt')!r}, weights_only=False))"
    assert python("-c", code, check=True).stdout.startswith("BatchPin(device_batch=16")


def test_the_table_names_only_what_exists():
    modules = [importlib.import_module(f"autotrainer.{new}") for new in _old_names.MOVED.values()]
    for name in _old_names.RENAMED.values():
        assert any(hasattr(module, name) for module in modules)
