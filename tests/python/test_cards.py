"""Training cards, and their replay."""

import json

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import autotrainer
from autotrainer._base._native import native
from autotrainer._cli._main import main
from autotrainer._speed import _setup
from configs import trained
from courses import Noisy, Tripwire, blobs, mlp, stoppable_fit
from support import assert_same_weights, next_random_numbers, seed_everything

QUICK = {"trials": 3, "epochs": 4, "verbose": False}


def noisy_task():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Dropout(0.2), nn.Linear(16, 3))
    train, val = blobs()
    return model, DataLoader(Noisy(train.dataset), 12, True), val


def edit(path, change):
    card = json.loads(path.read_text())
    change(card)
    path.write_text(json.dumps(card))


def test_a_fit_is_replayed_exactly_without_a_search(tmp_path, monkeypatch):
    model, train, val = noisy_task()
    options = {**QUICK, "metric": "f1", "seed": -3, "epochs": 40, "patience": 2}
    best, params, _ = autotrainer.fit(model, train, val, save_path=tmp_path / "net.pt", **options)
    card = json.loads((tmp_path / "net.card.json").read_text())
    assert (card["format"], card["recipe"], card["seed"]) == (1, params, str(2**64 - 3))
    assert card["environment"]["torch"] == torch.__version__
    assert max(card["curve"]["validation"]) == autotrainer.evaluate(best, val, "f1")
    assert 2 < len(card["curve"]["validation"]) < 40

    monkeypatch.setattr("autotrainer._recipes._recipe_search.RecipeSearch.run", None)
    seed_everything(5)
    expected = next_random_numbers()
    seed_everything(5)
    result = autotrainer.replay(tmp_path / "net.card.json", model, train, val)
    assert next_random_numbers() == expected
    assert (result.exact, result.differences) == (True, [])
    assert result.scores == card["curve"]["validation"]
    assert_same_weights(result.model, best)
    assert_same_weights(model, noisy_task()[0])


def test_the_measured_settings_are_taken_from_the_card(tmp_path, monkeypatch, capsys):
    def search(*_, **__):
        settings = native.current_backend()
        settings.precision, settings.threads = "bf16", 1
        return type("Report", (), {"config": settings})

    model, train, val = noisy_task()
    monkeypatch.setattr(_setup.Setup, "search_loop", search)  # No real one is sure to choose these.
    autotrainer.fit(model, train, val, autotune=True, card=tmp_path / "card", **QUICK)
    monkeypatch.setattr(_setup.Setup, "search_loop", None)
    threads = torch.get_num_threads()
    assert autotrainer.replay(tmp_path / "card", model, train, val).exact
    assert "keeping the settings that the earlier run chose" in capsys.readouterr().out
    assert torch.get_num_threads() == threads

    edit(tmp_path / "card", lambda card: card["environment"].update(cpu="another"))
    assert 'precision was "bf16"' in str(autotrainer.replay(tmp_path / "card", model, train, val))
    edit(tmp_path / "card", lambda card: card["environment"].update(device="NVIDIA A100"))
    result = autotrainer.replay(tmp_path / "card", model, train, val)
    assert 'device was "NVIDIA A100" and is "CPU"' in result.differences
    assert 'precision was "bf16" and is "fp32"' in result.differences
    assert not result.exact


def test_a_run_that_was_stopped_has_its_whole_curve(tmp_path):
    stoppable_fit(tmp_path / "unbroken.ckpt", trials=2)
    with pytest.raises(autotrainer.Preempted):
        stoppable_fit(tmp_path / "run.ckpt", Tripwire.passes - 25, trials=2)
    stoppable_fit(tmp_path / "run.ckpt", trials=2)
    assert (tmp_path / "run.card.json").read_text() == (tmp_path / "unbroken.card.json").read_text()


def test_other_weights_data_and_versions_are_named(tmp_path, capsys):
    model, card = mlp(), tmp_path / "card.json"
    autotrainer.fit(model, *blobs(), card=card, **QUICK)
    edit(card, lambda card: card["environment"].update(torch="2.9.0"))
    result = autotrainer.replay(card, mlp(), blobs(seed=1)[0], blobs()[1])
    assert not result.exact
    output = capsys.readouterr().out
    for part in ('torch was "2.9.0"', "another set of initial weights", "another training data"):
        assert part in output
    assert len(result.differences) == 3
    assert "the curve differs from epoch 1 on" in str(result)


def test_functions_must_be_given_again(tmp_path):
    def metric(model, loader):
        return autotrainer.evaluate(model, loader, "accuracy")

    model, card, own = mlp(), tmp_path / "card.json", {"loss": nn.MultiMarginLoss()}
    autotrainer.fit(model, *blobs(), card=card, metric=metric, **own, **QUICK)
    with pytest.raises(ValueError, match="Pass it again, as metric="):
        autotrainer.replay(card, model, *blobs(), **own)
    assert autotrainer.replay(card, model, *blobs(), metric=metric, **own).exact


@pytest.mark.parametrize("optimizer", [None, "sgd", torch.optim.RMSprop])
def test_the_card_of_train(tmp_path, optimizer):
    def parts():
        model, train, _ = noisy_task()
        own = {"optimizer": optimizer(model.parameters())} if callable(optimizer) else {}
        return model, train, own

    model, train, own = parts()
    options = {"optimizer": optimizer, **own}
    autotrainer.train(model, train, epochs=3, save_path=tmp_path / "net.pt", **options)
    fresh, train, own = parts()
    result = autotrainer.replay(tmp_path / "net.card.json", fresh, train, **own)
    assert (result.exact, result.differences) == (True, [])
    assert_same_weights(result.model, model)
    assert_same_weights(fresh, parts()[0])


def test_a_workloads_card_is_replayed_after_a_move_and_writes_nothing(tmp_path, capsys):
    changes = "make_model=lambda: model(nn.Dropout(0.2))"
    trained(tmp_path / "old", changes, mode="fp16", gradient_accumulation_steps=2)
    folder = (tmp_path / "old").rename(tmp_path / "new")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert main(["replay", str(folder / "run.card.json")]) == 0
    assert "the card's\n[autotrainer] the curve is reproduced exactly" in capsys.readouterr().out
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
    assert not (tmp_path / "old").exists()

    (tmp_path / "edited.py").write_text((folder / "job.py").read_text().replace("0.05", "0.06"))
    result = autotrainer.replay(folder / "run.card.json", workload=tmp_path / "edited.py")
    assert (result.exact, "another workload file" in str(result)) == (False, True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:200], "no whole training card"),
        (lambda text: "[]", "no whole training card"),
        (lambda text: json.dumps([{}] * 300_000), "it is a JSON array"),
        (lambda text: json.dumps(dict.fromkeys(range(300_000))), "too many keys"),
        (lambda text: json.dumps({"curve": [0] * 2_000_000}), "too many values"),
        (lambda text: text.replace('"ranks"', '"epochs"'), 'the key "epochs" is repeated'),
        (lambda text: text.replace('"ranks": 1', '"ranks": 1.5'), "ranks cannot be 1.5"),
        (lambda text: text.replace('"seed": "', '"seed": "-'), "seed cannot be"),
        (lambda text: "[" * 100_000, "nested too deeply"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "Upgrade autotrainer"),
        (lambda text: text.replace('"curve"', '"curves"'), "key 'curve' not found"),
        (lambda text: text.replace('"ddp"', '"dpp"'), "nearest choice is ddp"),
        (lambda text: text, r"written by fit\(\), and names no workload"),
    ],
)
def test_a_card_that_cannot_be_replayed_is_explained(tmp_path, change, message):
    card = tmp_path / "card.json"
    autotrainer.fit(mlp(), *blobs(), card=card, **{**QUICK, "trials": 1})
    card.write_text(change(card.read_text()))
    with pytest.raises(ValueError, match=message):
        autotrainer.replay(card)


def test_a_card_replaces_no_other_file_of_the_run(tmp_path):
    with pytest.raises(ValueError, match="a file of its own"):
        autotrainer.train(mlp(), blobs()[0], save_path=tmp_path / "x", card=tmp_path / "x")


@pytest.mark.parametrize("source", ["fit", "train"])
def test_a_quiet_replay_names_only_what_it_ignores(tmp_path, source, capfd):
    card, data = tmp_path / "card", blobs()
    if source == "fit":
        autotrainer.fit(mlp(), *data, card=card, **QUICK)
    else:
        autotrainer.train(mlp(), *(data := data[:1]), card=card)
    assert list(json.loads(card.read_text())["config"]) == ["distributed"]
    capfd.readouterr()
    autotrainer.replay(card, mlp(), *data, workload="job.py", verbose=False)
    warning = f"[autotrainer] warning: ignored: workload (a {source} card takes none)\n"
    assert capfd.readouterr() == ("", warning)


def test_a_bad_budget_is_refused_before_the_search():
    with pytest.raises(ValueError, match="balanced"):
        stoppable_fit(None, autotune="quick")
    assert Tripwire.passes == 0
