"""`prepare` and `fit` with autotune="live", and a search on the step that the user gives."""

import json

import pytest
import torch
from torch import nn

import autotrainer
from autotrainer import _core
from autotrainer._speed._live import _enable
from courses import Tripwire, stoppable_fit
from live_runs import assert_same_ending, ending_of, report, row_of, train
from support import assert_same_weights, conv_net, image_loader, images, plain_step, trial_with

pytestmark = pytest.mark.usefixtures("no_compiler")


def test_live_returns_at_once_and_tunes_only_what_it_was_given():
    model, loader = conv_net(), image_loader(32)
    optimizer = torch.optim.AdamW(model.parameters())
    calls = []
    hook = model.register_forward_hook(lambda *_: calls.append(1))
    assert autotrainer.prepare(model, loader, optimizer, autotune="live") == (
        model,
        loader,
        optimizer,
    )
    hook.remove()
    assert calls == []
    keys = "fused_optimizer", "native_loader", "small_conv"
    train(model, optimizer, loader, 20)
    assert row_of("fused optimizer")["speedup"] is not None
    assert row_of("native loader")["speedup"] is not None
    assert row_of("small conv")["speedup"] is not None
    before = list(map(_core.uses_of, keys))
    ending_of()
    assert list(map(_core.uses_of, keys)) == before
    assert report()["run"]["steps"] == 20


def test_a_second_prepare_joins_the_first():
    models = [autotrainer.prepare(conv_net(), autotune="live") for _ in range(2)]
    for model in models:
        train(model, torch.optim.AdamW(model.parameters()), image_loader(), 5)
    assert report()["run"]["steps"] == 10


def test_a_step_that_cannot_be_guessed_is_tuned_live(capsys):
    class Odd(nn.Linear):
        def forward(self, x, *, scale):
            return super().forward(x.flatten(1)) * scale

    model = Odd(108, 5)
    optimizer = torch.optim.AdamW(model.parameters())
    _, loader, _ = autotrainer.prepare(model, image_loader(), optimizer, autotune=True)
    assert "own steps are tuned instead: the model fails" in capsys.readouterr().err
    train(lambda x: model(x, scale=2), optimizer, loader, 12)
    assert row_of("fused optimizer")["speedup"] is not None


@pytest.mark.parametrize("through", ["prepare", "autotune"])
def test_a_search_on_the_users_step_leaves_no_trace(through, search_among):
    search_among("fused_optimizer", "channels_last")

    def ending(searches):
        torch.manual_seed(0)
        model, loader, losses = conv_net(dropout=0.2), image_loader(), []
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)

        def step(batch):
            losses.append(plain_step(model, optimizer, batch[0].flip(3), batch[1]))
            scheduler.step()
            return losses[-1]

        step(example := images(8))
        if searches and through == "prepare":
            autotrainer.prepare(model, loader, optimizer, autotune=900, step=step, cache=False)
        elif searches:
            step = autotrainer.autotune(
                model, example, optimizer=optimizer, step=step, budget=900
            ).step
        for batch in loader:
            step(batch)
        return losses, model.state_dict(), torch.rand(()).item()

    stock, before = ending(False), _core.uses_of("fused_optimizer")
    assert_same_ending(ending(True), stock)
    assert _core.uses_of("fused_optimizer") > before
    assert trial_with(autotrainer.last_report(), "channels_last").speedup is not None


def test_a_step_that_trains_nothing_is_refused():
    with pytest.raises(RuntimeError, match="whole training step"):
        autotrainer.autotune(conv_net(), images(8), step=lambda batch: None)
    with pytest.raises(TypeError, match="function of one batch"):
        autotrainer.prepare(conv_net(), image_loader(), autotune=True, step=3)


def test_prepare_takes_the_cache_option(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOTRAINER_WITHOUT", "all")

    def is_cached(cache):
        autotrainer.prepare(conv_net(), image_loader(), autotune=0.1, cache=cache)
        return autotrainer.last_report().cached

    assert [is_cached(each) for each in (False, True, True, "refresh")] == [
        False,
        False,
        True,
        False,
    ]


def test_a_live_fit_resumes_with_the_choices_of_its_checkpoint(tmp_path, monkeypatch):
    options = {"trials": 1, "epochs_per_trial": 1, "epochs": 4, "autotune": "live"}
    with monkeypatch.context() as patch:  # No measuring is sure to choose the same twice.
        patch.setenv("AUTOTRAINER_ONLY", "fused_optimizer,native_loader,memory_pool")
        expected = stoppable_fit(tmp_path / "whole", **options)[0]
        with pytest.raises(autotrainer.Preempted):
            stoppable_fit(tmp_path / "cut", Tripwire.passes - 12, **options)
    assert _enable.current() is None
    monkeypatch.setattr(_enable, "LiveTuning", None)  # A resumed run must measure nothing.
    assert_same_weights(
        stoppable_fit(tmp_path / "cut", card=tmp_path / "card", **options)[0], expected
    )
    assert json.loads((tmp_path / "card").read_text())["speed_settings"]["memory_pool"]
