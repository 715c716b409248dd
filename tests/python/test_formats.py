"""What a release stored must open in every later one. Add fixtures, and never replace them."""

import shutil

import pytest
import torch

import autotrainer
from autotrainer import _core
from autotrainer._cli._main import main
from courses import Tripwire, blobs, mlp, stoppable_fit
from live_runs import ending_of
from support import ROOT, run


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(ROOT / "tests/fixtures/format-1", tmp_path / "format-1")


@pytest.mark.parametrize("folder", [".", "sharded"])
def test_a_fit_resumes(stored, folder):
    """Of the run below, stopped in its final training; the second on two ranks under FSDP."""
    options = {"trials": 2, "epochs_per_trial": 1, "epochs": 20}
    model, _, study = stoppable_fit(stored / folder / "run.ckpt", **options)
    assert len(study.trials) == 2
    assert 0 < Tripwire.passes < 200
    assert autotrainer.evaluate(model, blobs()[1], "accuracy") > 0.8


def test_a_fits_card_is_replayed(stored):
    card = stored / "fit.card.json"
    torch.manual_seed(0)
    result = autotrainer.replay(card, mlp(), *blobs())
    assert result.scores == pytest.approx(_core.read_card(card).scores, 1e-3)
    assert "the card is of another" not in str(result)


def test_a_card_keeps_what_its_run_ruled_out(stored, capsys):
    """It is of `train` under AUTOTRAINER_WITHOUT=fused_optimizer."""
    card = stored / "ruled-out.card.json"
    torch.manual_seed(0)
    result = autotrainer.replay(card, mlp(), blobs()[0])
    assert result.losses == pytest.approx(_core.read_card(card).losses, 1e-3)
    said = capsys.readouterr().out
    assert "the card's run ruled techniques out" in said
    assert "a fused optimizer" not in said


def test_a_configs_run_is_replayed_and_goes_on(stored, monkeypatch):
    monkeypatch.chdir(stored / "config-run")
    scores = _core.read_card("run.card.json").scores
    assert autotrainer.replay("run.card.json").scores == pytest.approx(scores, 1e-3)
    assert main(["train", "job.py", "--config", "config.yaml"]) == 0
    assert _core.read_card("run.card.json").scores[:2] == scores


def test_a_plan_applies(stored, alone):
    """It is of `ending_of` under AUTOTRAINER_ONLY."""
    keys = "fused_optimizer", "channels_last", "native_loader", "small_conv"
    before = list(map(_core.uses_of, keys))
    with autotrainer.enable(plan=stored / "plan.json"):
        ending_of()
    assert all(_core.uses_of(key) > uses for key, uses in zip(keys, before, strict=True))


def test_a_cpp_fit_resumes(stored):
    """It was killed with some epochs to go. The card is of the same run, unbroken."""
    folder = stored / "cpp"
    run(ROOT / "build/dev/tests/torch_tests", "[killed]", cwd=folder, check=True)
    assert 0 < int((folder / "result").read_text().split()[0]) < 60
    resumed, whole = (_core.read_card(folder / f"{name}.card.json") for name in ("run", "whole"))
    assert (resumed.recipe, resumed.scores[:4]) == (whole.recipe, whole.scores[:4])
    assert resumed.scores[-1] == pytest.approx(whole.scores[-1], abs=0.1)  # CPUs differ in dropout.
