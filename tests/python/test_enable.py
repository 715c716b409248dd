"""`enable`: its options, its report, and how it lives with the rest of a program."""

import ctypes
import gc
import os
import pickle
import threading
import time
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim import optimizer as optimizers
from torch.utils.data import DataLoader

import autotrainer
from autotrainer import _core
from autotrainer._base import _compat
from autotrainer._base._native import native
from autotrainer._speed._live import _discovery, _models, _optimizers, _process
from live_runs import assert_same_ending, eagerly, ending_of, report, row_of, train
from support import ROOT, conv_net, eventually, image_loader, images, plain_step, python, script

pytestmark = pytest.mark.usefixtures("alone")


def uses(*keys):
    return [_core.uses_of(key) for key in keys]


def patched_parts():
    hooks = optimizers._global_optimizer_pre_hooks, optimizers._global_optimizer_post_hooks
    functions = DataLoader.__iter__, torch.autograd.backward, torch.optim.Optimizer.__init__
    return list(map(len, hooks)), functions, native.current_backend()


@pytest.mark.usefixtures("without_threads")
def test_every_kind_of_technique_gets_its_turn_and_the_run_ends_as_stock(capsys):
    keys = "native_loader", "fused_optimizer", "channels_last"
    stock, before = ending_of(steps=40)[1], uses(*keys)
    with eagerly():
        ours = ending_of(steps=40)[1]
    assert_same_ending(ours, stock)
    assert all(now > then for now, then in zip(uses(*keys), before, strict=True))
    run = report()["run"]
    assert run["steps"] == 40
    assert list(run["step_seconds"]) == ["data", "forward", "backward", "optimizer", "other"]
    assert all(seconds > 0 for seconds in run["step_seconds"].values())
    said = capsys.readouterr()
    assert "40 steps in" in said.out
    assert said.err == ""
    assert pickle.loads(pickle.dumps(autotrainer.last_report())).to_json().count('"run"') == 1


def test_disable_restores_stock_in_the_middle_of_an_epoch(monkeypatch):
    keys = "native_loader", "fused_optimizer", "channels_last", "small_conv", "memory_pool"
    monkeypatch.setenv("AUTOTRAINER_ONLY", ",".join(keys))
    stock = patched_parts()
    model, loader = conv_net(), image_loader(64)
    optimizer = torch.optim.AdamW(model.parameters())
    attributes = set(vars(model)), set(vars(optimizer))
    tuning, before = autotrainer.enable(), uses(*keys)
    batches = iter(loader)
    for _ in range(4):
        plain_step(model, optimizer, *next(batches))
    assert all(now > then for now, then in zip(uses(*keys[:4]), before, strict=False))
    tuning.disable()
    before = uses(*keys)
    assert len([plain_step(model, optimizer, *batch) for batch in batches]) == 4
    assert uses(*keys) == before
    assert patched_parts() == stock
    assert (set(vars(model)), set(vars(optimizer)) - {_compat.STEP_CALLED}) == attributes


def test_a_scheduler_that_is_made_while_the_update_is_fused_outlives_that(monkeypatch, recwarn):
    monkeypatch.setenv("AUTOTRAINER_ONLY", "fused_optimizer")
    with autotrainer.enable():
        model = conv_net()
        optimizer = torch.optim.AdamW(model.parameters())
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    before = uses("fused_optimizer")
    plain_step(model, optimizer, *images(4))
    scheduler.step()
    assert uses("fused_optimizer") == before
    assert not recwarn.list


def test_a_second_call_replaces_the_options(capsys):
    stock = patched_parts()
    with eagerly() as first:
        ending_of(steps=4)
        assert eagerly(loaders=False, verbose=False) is first
        capsys.readouterr()
        before = uses("native_loader")
        ending_of()
        assert report()["run"]["steps"] == 12
    assert uses("native_loader") == before
    assert capsys.readouterr().out == ""
    assert patched_parts() == stock


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"amp": "bf16"}, TypeError, "True or False"),
        ({"expected_steps": 0}, ValueError, "number of steps"),
        ({"expected_steps": 1.5}, TypeError, "whole number"),
        ({"cache": "yes"}, ValueError, "'refresh'"),
        ({"plan": 3}, TypeError, "file's path"),
        ({"plan": __file__}, ValueError, "test_enable.py cannot be used as a plan"),
        ({"plan": Path(__file__).parent}, ValueError, "python"),
        ({"plan": Path(__file__) / "plan.json"}, ValueError, "plan.json"),
    ],
)
def test_a_bad_option_names_the_remedy_and_changes_nothing(options, error, message):
    stock = patched_parts()
    with pytest.raises(error, match=message):
        autotrainer.enable(**options)
    assert patched_parts() == stock


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (_models, "roots_holding"),
        (_models, "traits_of"),
        (_models.TunedCall, "apply"),
        (_optimizers, "_twin_of"),
        (_optimizers, "install_update"),
        (_process.TunedProcess, "follow_orders"),
    ],
)
def test_an_error_of_ours_is_named_and_ends_nothing(owner, name, monkeypatch, capsys):
    stock = ending_of()[1]

    def fail(*_, **__):
        raise ZeroDivisionError("our fault")

    monkeypatch.setattr(owner, name, fail)
    with eagerly():
        ours = ending_of()[1]
    assert_same_ending(ours, stock)
    assert "our fault" in capsys.readouterr().err


def test_deterministic_mode_ends_with_stocks_bits():
    torch.use_deterministic_algorithms(True)
    try:
        make = lambda: conv_net(dropout=0.2)  # noqa: E731
        stock, before = ending_of(make, 30)[1], uses("native_loader")
        with eagerly(amp=None):
            ours = ending_of(make, 30)[1]
    finally:
        torch.use_deterministic_algorithms(False)
    assert_same_ending(ours, stock, tolerance=0)
    assert uses("native_loader") > before
    assert "deterministic" in row_of("fused optimizer")["reason"]


def test_deterministic_mode_that_begins_in_a_settled_run_holds_from_the_next_step(monkeypatch):
    monkeypatch.setenv("AUTOTRAINER_ONLY", "fused_optimizer")
    model, loader = conv_net(), image_loader()
    optimizer = torch.optim.AdamW(model.parameters())
    with autotrainer.enable():
        before = uses("fused_optimizer")
        train(model, optimizer, loader, 200)
        torch.use_deterministic_algorithms(True)
        try:
            train(model, optimizer, loader, 1)
            fused = uses("fused_optimizer")
            train(model, optimizer, loader, 5)
        finally:
            torch.use_deterministic_algorithms(False)
    assert before < fused == uses("fused_optimizer")


def test_a_plan_repeats_a_run_bit_for_bit_from_its_first_step(tmp_path, monkeypatch):
    plan, keys = tmp_path / "plans/plan.json", ("fused_optimizer", "small_conv", "native_loader")
    with monkeypatch.context() as patch:  # No measuring is sure to choose these.
        patch.setenv("AUTOTRAINER_ONLY", ",".join(keys))
        with autotrainer.enable(plan=plan):
            first = ending_of()[1]
    text = plan.read_bytes()
    for saved in (text, b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n")):
        plan.write_bytes(saved)
        before = uses(*keys)
        with autotrainer.enable(plan=str(plan)):
            ending_of(steps=1)
            assert uses(*keys[1:]) > before[1:]
            assert_same_ending(ending_of()[1], first, tolerance=0)
        assert uses(*keys)[0] == before[0] + 11  # SGD's first step makes its state.
        assert plan.read_bytes() == saved
    assert "plan" in report()["run"]["chosen_by"]


def test_models_and_optimizers_are_freed_and_many_of_them_share_one_trial():
    with eagerly():
        held = [weakref.ref(ending_of(steps=steps)[0]) for steps in (2, 4, 7, 30)]
        gc.collect()
        assert [model() for model in held] == [None] * 4
    assert sum("channels_last" in row["label"] for row in report()["trials"]) == 1


def test_a_script_with_an_optimizer_for_each_step_or_shape_still_settles():
    with autotrainer.enable(cache=False):
        for width in range(1, 601):
            model = nn.Linear(2, width)
            model(torch.ones(2)).sum().backward()
            torch.optim.SGD(model.parameters()).step()
        assert report()["run"]["steps"] == 600
        assert sum("fused" in row["label"] for row in report()["trials"]) < 30
        train(model := conv_net(), torch.optim.AdamW(model.parameters()), image_loader(), 200)
    assert row_of("AdamW: fused")["speedup"] is not None


def test_threads_that_are_on_trial_end_with_the_steps(search_among, monkeypatch):
    search_among("threads")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    torch.set_num_threads(threads := os.cpu_count() + 1)
    model = conv_net()
    optimizer = torch.optim.SGD(model.parameters())
    with eagerly():
        for _ in range(200):
            plain_step(model, optimizer, *images(4))
            if torch.get_num_threads() != threads:
                break
        assert torch.get_num_threads() != threads
        assert eventually(
            lambda: model(images(2)[0]) is not None and torch.get_num_threads() == threads
        )


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="torch is built without MKL")
@pytest.mark.parametrize("is_dynamic", [0, 1])
def test_a_switch_of_threads_leaves_mkl_its_own_choice_for_small_products(is_dynamic):
    mkl = ctypes.CDLL(str(Path(torch.__file__).parent / "lib/libtorch_cpu.so"))
    mkl.mkl_serv_set_dynamic(is_dynamic)
    backend = native.current_backend()
    backend.threads += 1
    native.apply_backend(backend)
    assert (torch.get_num_threads(), mkl.mkl_serv_get_dynamic()) == (backend.threads, is_dynamic)


@pytest.mark.usefixtures("without_threads")
def test_a_model_that_the_script_calls_by_its_parts_is_found():
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.parts = nn.ModuleList([conv_net()])

    pair, before = Pair(), uses("channels_last")
    with eagerly():
        train(pair.parts[0], torch.optim.AdamW(pair.parameters()), image_loader(), 40)
    assert row_of("channels_last")["label"] == "Sequential: channels_last"
    assert uses("channels_last") > before


def test_a_model_is_found_after_the_script_freezes_the_collector(capsys):
    model, freeze, before = conv_net(), gc.freeze, uses("channels_last")
    with eagerly():
        gc.freeze()
        train(model, torch.optim.AdamW(model.parameters()), image_loader(), 40)
    assert not any(each is model for each in gc.get_objects())
    assert gc.freeze is freeze
    assert uses("channels_last") > before
    assert "gc.freeze()" not in capsys.readouterr().out


def test_a_model_that_an_earlier_freeze_hides_is_named(capsys):
    model = conv_net()
    gc.freeze()
    with autotrainer.enable():
        train(model, torch.optim.AdamW(model.parameters()), image_loader(), 4)
    assert capsys.readouterr().out.count("call enable() before it") == 1


def watch_searches(monkeypatch, action):
    search = _discovery.instances_of
    monkeypatch.setattr(_discovery, "instances_of", lambda *kinds: action() or search(*kinds))


def test_one_search_finds_the_models_of_a_gan_and_a_later_model_gets_another(monkeypatch):
    def train_in_turns(models):
        pairs = [(model, torch.optim.Adam(model.parameters())) for model in models]
        for model, optimizer in pairs * 6:
            for _ in range(2):
                model(torch.ones(2, model.in_features)).sum().backward()
            optimizer.step()

    searches = []
    watch_searches(monkeypatch, lambda: searches.append(1))
    with eagerly():
        train_in_turns([nn.Linear(2, 2), nn.Linear(3, 3)])
        assert len(searches) == 1
        train_in_turns([nn.Linear(4, 4)])
    assert len(searches) == 2
    sites = {trial["label"].split(":")[0] for trial in report()["trials"]}
    assert sites >= {"Linear", "Linear #2", "Linear #3"}


def test_a_plans_searches_end_in_a_script_that_makes_models_for_ever(monkeypatch, capsys):
    searches = []
    watch_searches(monkeypatch, lambda: searches.append(1))
    monkeypatch.setattr(_discovery, "_MOST_SEARCHES_FOR_A_PLAN", 3)
    with autotrainer.enable(plan=ROOT / "tests/fixtures/format-1/plan.json"):
        for _ in range(6):
            model = nn.Linear(2, 2)
            torch.optim.AdamW(model.parameters())
    assert len(searches) == 3
    assert capsys.readouterr().out.count("some may not be tuned") == 1


def test_a_plan_reaches_a_model_however_long_the_search_for_others_took(monkeypatch):
    before, other = uses("channels_last"), nn.Linear(2, 2)
    watch_searches(monkeypatch, lambda: time.sleep(0.6))
    with autotrainer.enable(plan=ROOT / "tests/fixtures/format-1/plan.json"):
        torch.optim.AdamW(other.parameters())
        ending_of()
    assert uses("channels_last") > before


def test_a_second_thread_trains_in_stock_and_the_run_says_so(capsys):
    def work():
        model = conv_net()
        train(model, torch.optim.AdamW(model.parameters()), image_loader(), 10)

    with eagerly():
        ending_of(steps=5)
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
    assert report()["run"]["steps"] == 5
    assert capsys.readouterr().out.count("a second thread trains") == 1


def test_a_run_on_one_thread_after_another_is_tuned():
    with eagerly():
        for _ in range(2):
            thread = threading.Thread(target=ending_of)
            thread.start()
            thread.join()
    assert report()["run"]["steps"] == 24


def test_a_forked_child_trains_and_leaves_the_reporting_to_its_parent(tmp_path):
    code = """
        import os, sys, torch, autotrainer
        torch.set_num_threads(1)
        autotrainer.enable(plan="plan.json", expected_steps=10**9, compile=False)
        model = torch.nn.Conv2d(3, 4, 3)
        optimizer = torch.optim.AdamW(model.parameters())
        def train(steps):
            for _ in range(steps):
                model(torch.ones(2, 3, 5, 5)).sum().backward()
                optimizer.step()
        train(4)
        if not (child := os.fork()):
            train(30)
            sys.exit()
        assert os.waitpid(child, 0)[1] == 0 and not os.path.exists("plan.json")
        train(3)
        raise KeyboardInterrupt
    """
    result = python(script(tmp_path, code), cwd=tmp_path)
    assert result.stdout.count(" steps in ") == result.stdout.count("7 steps in ") == 1
    assert result.stderr.splitlines()[-1] == "KeyboardInterrupt"
    assert not (tmp_path / "plan.json").exists()  # The trials had not ended.


@pytest.mark.parametrize("part", ["model", "function"])
def test_code_that_the_script_compiles_is_not_compiled_again(part, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    torch.set_num_threads(os.cpu_count() + 1)
    graphs = []
    model = conv_net()
    optimizer = torch.optim.AdamW(model.parameters())
    with eagerly():
        target = model if part == "model" else lambda x: model(x)
        compiled = torch.compile(target, backend=lambda graph, _: graphs.append(graph) or graph)
        train(compiled, optimizer, image_loader(32), 60)
    assert len(graphs) == 1
    assert "compile again" in row_of("threads=")["reason"]
    assert row_of("fused optimizer")["speedup"] is not None


def test_an_optimizer_that_calls_its_base_steps_once():
    class Clipping(torch.optim.SGD):
        def step(self):
            nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 1)
            super().step()

    model = conv_net()
    torch.optim.SGD(model.parameters())  # This puts torch's hooks around the base's step too.
    with eagerly():
        train(model, Clipping(model.parameters(), 0.1), image_loader(), 50)
    assert report()["run"]["steps"] == 50
    assert "not Clipping" in row_of("fused optimizer")["reason"]


def test_a_search_before_the_run_is_no_part_of_it(no_compiler):
    with eagerly():
        model = conv_net()
        autotrainer.autotune(model, images(8), budget=1)
        assert "run" not in report()
        ending_of()
    assert report()["run"]["steps"] == 12
