"""The registry of speed techniques: each equals stock, really runs, and undoes itself."""

import copy
import json

import pytest
import torch
from torch import nn

import autotrainer
from all_layers import SequenceBlock
from autotrainer import _core
from autotrainer._base._native import native
from autotrainer._cli._main import main
from autotrainer._loop._optimizers import stand_in
from autotrainer._model._undo import Undo
from autotrainer._speed._apply import apply_settings
from support import NEEDS_A_GPU, image_loader, plain_step, trial_with

TECHNIQUES = {row["key"]: row for row in json.loads(_core.techniques_json())}
TOLERANCES = {"bit for bit": 0, "rounding": 1e-4, "lower precision": 3e-2}
# Only these reasons excuse a technique for the CPU from running.
ABSENT_HARDWARE = ("this CPU has no bf16 instructions", "draws its masks in another way")
OPTIMIZERS = [torch.optim.AdamW, torch.optim.SGD, torch.optim.Adagrad, torch.optim.RMSprop]


class WithEveryKernel(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = layers
        self.images = nn.Sequential(nn.Conv2d(3, 3, 1), nn.GroupNorm(1, 3), nn.MaxPool2d(3, 1, 1))
        self.sequences = SequenceBlock(64, dropout=0.1)

    def forward(self, x):
        logits = self.layers[3:](self.sequences(self.layers[:3](self.images(x))))
        # The loss and the norm are served only inside the model's call.
        loss = nn.functional.cross_entropy(logits, torch.zeros(len(x), dtype=torch.long))
        return logits * loss / torch.linalg.vector_norm(logits)


def job(kind=torch.optim.AdamW, key=None):
    """A model that has something for the technique, with its loader and optimizer."""
    torch.manual_seed(0)
    layers = nn.Dropout(0.1), nn.Conv2d(3, 64, 3), nn.Tanh(), nn.Flatten(), nn.Linear(1024, 5)
    model = nn.Sequential(*layers)
    if key == "fused_layers" or key in native.replaced_operators():
        model = WithEveryKernel(model)
    return model, image_loader(256, batch_size=64), kind(model.parameters(), 1e-3)


def losses_of(model, loader, optimizer):
    return [plain_step(model, optimizer, *batch) for _ in range(2) for batch in loader]


def prepared_where_it_serves(key):
    """Return the first optimizer class for which `prepare` changes something, and the job."""
    for kind in OPTIMIZERS if TECHNIQUES[key]["serves"] == "optimizer" else OPTIMIZERS[:1]:
        parts = autotrainer.prepare(*job(kind, key))
        if key in _core.prepared_settings() or key == "threads":
            return kind, parts
    return None, None


@pytest.mark.parametrize("key", TECHNIQUES)
def test_each_technique_runs_equals_stock_and_undoes_itself(key, monkeypatch, capsys):
    torch.set_num_threads(3)  # No offer has this count, so the technique "threads" changes it.
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setenv("AUTOTRAINER_ONLY", key)
    uses = _core.uses_of(key)
    with Undo():
        kind, parts = prepared_where_it_serves(key)
        if kind is None:
            said = capsys.readouterr().err
            assert f"{key} is ignored" in said
            assert key in NEEDS_A_GPU or any(reason in said for reason in ABSENT_HARDWARE)
            pytest.skip(said)
        settings, losses = _core.prepared_settings(), losses_of(*parts)
    assert _core.uses_of(key) > uses

    model, loader, optimizer = job(kind, key)
    with Undo(model, optimizer=optimizer) as undo:
        apply_settings(model, stand_in(optimizer, undo.modules), settings, {}, trial=True)
    uses = _core.uses_of(key)
    stock = losses_of(model, loader, optimizer)
    assert _core.uses_of(key) == uses
    assert stock == losses_of(*job(kind, key))
    assert losses == pytest.approx(stock, rel=TOLERANCES[TECHNIQUES[key]["exactness"]], abs=0)


def test_only_measures_nothing_and_applies_nothing_else(monkeypatch, capsys):
    monkeypatch.setenv("AUTOTRAINER_ONLY", " Small_Conv, native_loader,workers ")
    last, (model, loader, optimizer) = autotrainer.last_report(), job()
    autotrainer.prepare(model, loader, optimizer, autotune=True)
    expected = native.current_backend()
    expected.loader.native = expected.small_conv = True
    assert _core.prepared_settings() == expected
    assert "workers is ignored: native_loader excludes it" in capsys.readouterr().err
    tuned = autotrainer.autotune(job()[0], next(iter(loader)))
    assert (tuned.report.trials, tuned.config.fused_optimizer) == ([], False)
    assert autotrainer.last_report() is last


def test_without_lists_what_it_rules_out(monkeypatch):
    monkeypatch.setenv("AUTOTRAINER_WITHOUT", "small_conv,compile")
    uses = _core.uses_of("small_conv")
    autotrainer.prepare(*job(), autotune=3)
    for label in ("small conv", "compile"):
        trial = trial_with(autotrainer.last_report(), label)
        assert (trial.status, trial.reason) == ("skipped", "AUTOTRAINER_WITHOUT rules it out")
    assert _core.uses_of("small_conv") == uses


def test_a_run_under_only_is_replayed_without_it(monkeypatch, tmp_path):
    monkeypatch.setenv("AUTOTRAINER_ONLY", "channels_last")
    autotrainer.train(*job()[:2], epochs=1, lr=1e-3, card=tmp_path / "card.json")
    monkeypatch.delenv("AUTOTRAINER_ONLY")
    uses = _core.uses_of("channels_last")
    assert autotrainer.replay(tmp_path / "card.json", *job()[:2]).exact
    assert _core.uses_of("channels_last") > uses


@pytest.mark.parametrize("function", ["train", "fit"])
@pytest.mark.parametrize(
    ("variable", "keys"), [("ONLY", "fast_dropout"), ("WITHOUT", "fused_optimizer,native_loader")]
)
def test_a_replay_leaves_out_what_its_first_run_did(
    function, variable, keys, monkeypatch, tmp_path, capsys
):
    def parts():
        model, loader, _ = job()
        return (model, loader) if function == "train" else (model, loader, loader)

    options = {"lr": 1e-3} if function == "train" else {"trials": 1, "epochs_per_trial": 1}
    monkeypatch.setenv(f"AUTOTRAINER_{variable}", keys)
    getattr(autotrainer, function)(*parts(), epochs=1, card=tmp_path / "card.json", **options)
    monkeypatch.delenv(f"AUTOTRAINER_{variable}")
    assert autotrainer.replay(tmp_path / "card.json", *parts()).exact
    assert "the training loop uses" not in capsys.readouterr().out
    autotrainer.train(*job()[:2], epochs=1, lr=1e-3)
    assert "a fused optimizer" in capsys.readouterr().out


def test_without_all_is_stock_everywhere(monkeypatch, tmp_path):
    def train():
        model, loader, _ = job()
        autotrainer.train(model, loader, epochs=1, lr=1e-3, card=tmp_path / "card.json")

    monkeypatch.setenv("AUTOTRAINER_ONLY", "small_conv")
    with Undo():
        train()
    monkeypatch.delenv("AUTOTRAINER_ONLY")
    monkeypatch.setenv("AUTOTRAINER_WITHOUT", "all")
    uses = list(map(_core.uses_of, TECHNIQUES))
    replayed = autotrainer.replay(tmp_path / "card.json", *job()[:2])
    assert "small_conv was true and is false" in replayed.differences
    autotrainer.use_memory_pool()
    assert losses_of(*autotrainer.prepare(*job(), autotune=True)) == losses_of(*job())
    assert autotrainer.fast_loader(loader := job()[1]) is loader
    train()
    assert list(map(_core.uses_of, TECHNIQUES)) == uses


@pytest.mark.parametrize("variable", ["AUTOTRAINER_ONLY", "AUTOTRAINER_WITHOUT"])
def test_a_misspelt_key_is_refused_with_the_known_ones(variable, monkeypatch):
    monkeypatch.setenv(variable, "small_conv,fast_droput")
    with pytest.raises(ValueError, match=f"{variable} 'fast_droput'.*fast_dropout"):
        autotrainer.prepare(*job())


def test_the_users_own_compile_can_trace_a_prepared_model(monkeypatch):
    monkeypatch.setenv("AUTOTRAINER_ONLY", "channels_last")
    model, loader, _ = job()
    inputs, _ = next(iter(loader))
    model = autotrainer.prepare(model).eval()
    compiled = torch.compile(lambda x: model(x), backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(inputs), model(inputs))


def test_the_members_of_settings_are_aliases_of_keys():
    settings = _core.Settings(small_conv=True, precision="bf16", compile="default")
    assert {key for key in TECHNIQUES if key in copy.copy(settings)} == {
        "small_conv",
        "bf16",
        "compile",
    }


def test_info_lists_every_technique(capsys):
    assert main(["info", "--techniques"]) == 0
    text = capsys.readouterr().out
    for key, row in TECHNIQUES.items():
        assert f"{key} ({row['serves']}; {row['exactness']})\n  {row['summary']}" in text
    assert main(["info", "--techniques", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == list(TECHNIQUES.values())


def test_a_python_technique_reaches_the_search_the_report_and_the_cache(no_compiler, monkeypatch):
    monkeypatch.setenv("AUTOTRAINER_WITHOUT", ",".join(TECHNIQUES.keys() - {"fused_adagrad"}))
    for cached in (False, True):
        # The update takes most of this step. A search that noise has drowned would not be cached.
        model = nn.Sequential(nn.Linear(8, 2048), nn.Linear(2048, 2048), nn.Linear(2048, 8))
        optimizer = torch.optim.Adagrad(model.parameters(), 1e-3, lr_decay=0.1, weight_decay=0.1)
        batch = torch.randn(4, 8), torch.randint(8, (4,))
        tuned = autotrainer.autotune(model, batch, optimizer=optimizer, budget=30)
        trial = trial_with(tuned.report, "fused adagrad")
        assert (tuned.report.cached, trial.speedup is not None) == (cached, True)
        assert '"fused_adagrad": true' in tuned.report.to_json()
        uses = _core.uses_of("fused_adagrad")
        tuned.step(batch)
        assert _core.uses_of("fused_adagrad") - uses == ("fused_adagrad" in tuned.config)


def test_an_option_that_another_optimizer_left_in_a_group_is_ignored(monkeypatch):
    def trained(only):
        monkeypatch.setenv("AUTOTRAINER_ONLY", only)
        torch.manual_seed(0)
        model = torch.nn.Linear(4, 4)
        groups = [{"params": list(model.parameters()), "weight_decay": 0.5, "lr": 0.01}]
        torch.optim.AdamW(groups)
        model, optimizer = autotrainer.prepare(model, torch.optim.RMSprop(groups))
        for _ in range(5):
            model(torch.ones(4)).sum().backward()
            optimizer.step()
        return model.weight

    uses = _core.uses_of("one_pass_optimizer")
    torch.testing.assert_close(trained("one_pass_optimizer"), trained("memory_pool"))
    assert _core.uses_of("one_pass_optimizer") == uses + 4


def test_fused_adagrad_hands_a_sparse_gradient_to_the_plain_update(monkeypatch, capsys):
    def trained(only):
        monkeypatch.setenv("AUTOTRAINER_ONLY", only)
        torch.manual_seed(0)
        table = nn.Embedding(9, 4)
        optimizer = torch.optim.Adagrad(table.parameters(), 0.1)
        autotrainer.prepare(table, optimizer)
        for sparse in (False, True, True):
            table.sparse = sparse
            optimizer.zero_grad()
            table(torch.tensor([1, 5])).square().sum().backward()
            optimizer.step()
        return table.weight

    uses = _core.uses_of("fused_adagrad")
    torch.testing.assert_close(trained("fused_adagrad"), trained(""))
    assert _core.uses_of("fused_adagrad") == uses + 1
    assert capsys.readouterr().err.count("fused_adagrad gives way to stock PyTorch") == 1


class Counting:
    """Wraps an optimizer by taking over its attributes."""

    def __init__(self, optimizer, take):
        take(self, vars(optimizer))
        self.inner, self.calls = optimizer, 0

    def step(self):
        self.calls += 1
        self.inner.step()


TAKEOVERS = {
    "copied": lambda wrapper, given: vars(wrapper).update(given),
    "shared": lambda wrapper, given: setattr(wrapper, "__dict__", given),
    "one by one": lambda wrapper, given: [setattr(wrapper, *each) for each in given.items()],
}


def fused_line(monkeypatch):
    monkeypatch.setenv("AUTOTRAINER_ONLY", "fused_optimizer")
    model = nn.Linear(2, 1)
    optimizer = torch.optim.AdamW(model.parameters())
    autotrainer.prepare(model, optimizer)
    model(torch.ones(2)).backward()
    return optimizer


@pytest.mark.parametrize("way", TAKEOVERS)
@pytest.mark.parametrize("steps_before", [0, 2])
def test_a_wrapper_that_takes_the_fused_step_is_named_and_gets_its_own_back(
    way, steps_before, monkeypatch, capsys
):
    optimizer = fused_line(monkeypatch)
    for _ in range(steps_before):
        optimizer.step()
    wrapper = Counting(optimizer, TAKEOVERS[way])
    for _ in range(3):
        wrapper.step()
    assert wrapper.calls == 2
    assert {int(state["step"]) for state in optimizer.state.values()} == {steps_before + 3}
    assert capsys.readouterr().err.count("may have skipped Counting.step") == 1


def test_a_wrapper_that_leaves_out_the_step_is_not_named(monkeypatch, capsys):
    def take(wrapper, given):
        vars(wrapper).update({name: value for name, value in given.items() if name != "step"})

    optimizer, uses = fused_line(monkeypatch), _core.uses_of("fused_optimizer")
    wrapper, snapshot = Counting(optimizer, take), dict(vars(optimizer))
    for _ in range(3):
        wrapper.step()
    assert (wrapper.calls, _core.uses_of("fused_optimizer")) == (3, uses + 3)
    assert "step" in snapshot
    assert "skipped" not in capsys.readouterr().err


def test_plain_training_never_searches_the_heap_for_wrappers(monkeypatch):
    monkeypatch.delattr("gc.get_referrers")
    optimizer, uses = fused_line(monkeypatch), _core.uses_of("fused_optimizer")
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    for closure in (None, lambda: 0, None):
        optimizer.step(closure)
        scheduler.step()
        optimizer.load_state_dict(copy.deepcopy(optimizer).state_dict())
    assert _core.uses_of("fused_optimizer") == uses + 3


@pytest.mark.parametrize("way", TAKEOVERS)
def test_a_wrapper_that_is_made_before_prepare_loses_no_step(way, monkeypatch, capsys):
    monkeypatch.setenv("AUTOTRAINER_ONLY", "fused_optimizer")
    model, uses = nn.Linear(2, 1), _core.uses_of("fused_optimizer")
    wrapper = Counting(torch.optim.AdamW(model.parameters()), TAKEOVERS[way])
    autotrainer.prepare(model, wrapper.inner)
    model(torch.ones(2)).backward()
    for _ in range(3):
        wrapper.step()
    is_shared = way == "shared"
    assert (wrapper.calls, _core.uses_of("fused_optimizer") - uses) == (3, 0 if is_shared else 3)
    assert ("shares the optimizer's __dict__" in capsys.readouterr().err) == is_shared
