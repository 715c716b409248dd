"""Each key of a config has its effect, in one process. ranks/test_strategies.py has the rest."""

import json
import os
import re
import sys
from types import SimpleNamespace

import pytest
import torch

import autotrainer
from autotrainer import _core
from autotrainer._base import _log
from autotrainer._cli._main import main
from autotrainer._model import _activations, _random
from autotrainer._recipes import _state_file
from autotrainer._runs import _schedules
from configs import assert_close, distance, outcome, trained, write_job
from support import ROOT, autotrainer_command

STEPS = pytest.mark.parametrize("step", ["", "train_step=own_step"], ids=["ours", "its own"])
NOISY = (
    "make_model=lambda: model(nn.Dropout(0.2)), make_optimizer=adamw, train_step=signalling_step"
)


@pytest.fixture(autouse=True)
def one_thread(sandbox):
    torch.set_num_threads(1)


def state_in(folder):
    saved = _core.Checkpoints(folder / "run.ckpt", {}, _core.Peers(), _log.make_log()).load()
    return saved.position, _state_file.read(saved)


def test_the_example(tmp_path):
    words = ROOT / "examples/digits_workload.py", "--config", ROOT / "examples/config.yaml"
    output = autotrainer_command("train", *words, cwd=tmp_path, check=True).stdout
    assert float(re.search("epoch 10/10: .* validation loss (.*)", output)[1]) < 0.45
    model = autotrainer.load_workload(words[0]).make_model()
    model.load_state_dict(torch.load(tmp_path / "checkpoints/run.weights.pt"))


def test_it_trains_as_a_plain_loop_does(tmp_path):
    result = trained(tmp_path, "make_val_dataset=None", batch_size=96, max_grad_norm=0.05)
    _random.Generators([]).seed(0)
    workload = autotrainer.load_workload(tmp_path / "job.py")
    (x, y), model = workload.make_dataset().tensors, workload.make_model()
    optimizer, losses = workload.make_optimizer(model), []
    for _ in range(3):
        optimizer.zero_grad()
        losses.append(workload.loss_fn(model(x), y))
        losses[-1].backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.05) > 0.05
        optimizer.step()
    assert_close(result["weights"], model.state_dict(), 1e-6)
    assert_close(result["training_loss"], [loss.item() for loss in losses], 1e-6)


@STEPS
def test_accumulation_with_clipping_equals_the_big_batch(tmp_path, step):
    """96 samples: the last step has a batch of 14 and one of 12."""
    big = trained(tmp_path / "big", batch_size=70, max_grad_norm=0.1)
    parts = trained(
        tmp_path / "parts", step, batch_size=14, gradient_accumulation_steps=5, max_grad_norm=0.1
    )
    assert_close(parts, big, 1e-6)
    assert distance(big, trained(tmp_path / "unclipped", batch_size=70)) > 0.01


def test_a_steps_own_clipping_sees_the_whole_unscaled_gradient(tmp_path):
    code = """
        def clipping_step(model, optimizer, batch, device):
            loss = cross_entropy(model(batch[0]), batch[1])
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
            return loss
    """
    keys = {"gradient_accumulation_steps": 2, "mode": "fp16", "initial_scale": 1024}
    own = trained(tmp_path / "own", "train_step=clipping_step", code, **keys)
    assert_close(own, trained(tmp_path / "ours", max_grad_norm=0.1, **keys), 1e-3)


@STEPS
@pytest.mark.parametrize("mode", ["bf16", "fp16"])
def test_lower_precision_is_close_to_fp32_and_not_the_same(tmp_path, mode, step):
    plain = trained(tmp_path / "plain")
    keys = {"initial_scale": 1024} if mode == "fp16" else {}
    lowered = trained(tmp_path / mode, step, mode=mode, **keys)
    assert 1e-5 < distance(lowered, plain) < 0.05
    assert {weight.dtype for weight in lowered["weights"].values()} == {torch.float32}


def test_a_dynamic_scale_backs_off_and_a_static_one_stays(tmp_path, capsys):
    keys = {"mode": "fp16", "initial_scale": 2**24}
    dynamic = trained(tmp_path / "dynamic", **keys)
    assert 2**12 <= state_in(tmp_path / "dynamic")[1]["scaler"]["scale"] < 2**20
    assert dynamic["validation"][-1] < 0.6
    static = trained(tmp_path / "static", loss_scale="static", **keys)
    assert state_in(tmp_path / "static")[1]["scaler"]["scale"] == 2**24
    assert len(set(static["validation"])) == 1  # Every step overflowed, and was skipped.
    assert "fp16 gradient overflow" in capsys.readouterr().err


def test_the_scale_saves_gradients_that_would_flush_to_zero(tmp_path):
    faint = "loss_fn=lambda *a: 1e-7 * cross_entropy(*a), make_optimizer=boosted"
    code = "def boosted(model): return torch.optim.SGD(model.parameters(), 2e6)"

    def last(scale):
        keys = {"mode": "fp16", "loss_scale": "static", "initial_scale": scale}
        return trained(tmp_path / str(scale), faint, code, **keys)["validation"][-1]

    assert last(2**24) < 0.7 * last(1)


@pytest.mark.parametrize("keys", [{}, {"gradient_accumulation_steps": 2, "mode": "fp16"}])
def test_a_signalled_run_resumes_to_the_same_bits(tmp_path, monkeypatch, keys):
    unbroken = trained(tmp_path / "unbroken", NOISY, **keys)
    monkeypatch.setenv("SIGNAL_AT", "15")
    with pytest.raises(autotrainer.Preempted):
        trained(tmp_path, NOISY, **keys)
    assert (state_in(tmp_path)[0].epoch, state_in(tmp_path)[0].step) == (1, 2 if keys else 3)
    monkeypatch.delenv("SIGNAL_AT")
    assert_close(trained(tmp_path, NOISY, **keys), unbroken)


def test_a_steps_own_schedule_goes_on_after_a_resume(tmp_path):
    code = """
        def scheduled(model):
            optimizer = sgd(model)
            optimizer.schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [5, 30], 0.3)
            return optimizer

        def scheduled_step(model, optimizer, *rest):
            loss = own_step(model, optimizer, *rest)
            optimizer.schedule.step()
            return loss
    """
    job = "make_optimizer=scheduled, train_step=scheduled_step", code
    trained(tmp_path, *job, epochs=2)
    assert_close(trained(tmp_path, *job), trained(tmp_path / "unbroken", *job))


def test_two_schedulers_of_one_class_both_go_on_after_a_resume(tmp_path):
    code = """
        def scheduled(model):
            optimizer = sgd(model)
            made = [torch.optim.lr_scheduler.StepLR(optimizer, size, 0.5) for size in (7, 10)]
            optimizer.schedules = made
            return optimizer

        def scheduled_step(model, optimizer, *rest, steps=[]):
            loss = own_step(model, optimizer, *rest)
            steps.append(None)
            for schedule in optimizer.schedules[: 2 - len(steps) % 2]:
                schedule.step()
            return loss
    """
    job = "make_optimizer=scheduled, train_step=scheduled_step", code
    trained(tmp_path, *job, epochs=2)
    assert_close(trained(tmp_path, *job), trained(tmp_path / "unbroken", *job))


@pytest.mark.parametrize("saved", [0, 1])
def test_a_state_that_is_keyed_by_its_class_alone_finds_its_scheduler(saved):
    """The first release kept one state for each class, of whichever scheduler it met last."""
    optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
    schedulers = [torch.optim.lr_scheduler.StepLR(optimizer, size) for size in (7, 10)]
    state = {**schedulers[saved].state_dict(), "last_epoch": 5}
    _schedules.load_state(optimizer, {"schedulers": {"StepLR": state}, "rates": [0.25]})
    assert [each.last_epoch == 5 for each in schedulers] == [saved == 0, saved == 1]
    assert optimizer.param_groups[0]["lr"] == 0.25


def test_schedulers_that_cannot_be_told_apart_are_named(capsys):
    optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
    twins = [torch.optim.lr_scheduler.StepLR(optimizer, 7) for _ in range(2)]
    _schedules.load_state(optimizer, _schedules.state_of(twins, optimizer))
    assert "two StepLR look alike" in capsys.readouterr().err


def test_another_threads_backward_is_left_alone(tmp_path):
    code = """
        from concurrent.futures import ThreadPoolExecutor

        def slope():
            x = torch.ones((), requires_grad=True)
            (3 * x).backward()
            return float(x.grad)

        def threaded_step(*arguments):
            with ThreadPoolExecutor() as pool:
                assert pool.submit(slope).result() == 3
            return own_step(*arguments)
    """
    keys = {"gradient_accumulation_steps": 2, "epochs": 1}
    threaded = trained(tmp_path / "threaded", "train_step=threaded_step", code, **keys)
    assert_close(threaded, trained(tmp_path, **keys))


def test_folders_with_a_dot_in_their_names_keep_their_own_files(tmp_path):
    for name, epochs in (("lr0.1", 1), ("lr0.01", 2)):
        assert main(write_job(tmp_path, save_path=str(tmp_path / name), epochs=epochs)) == 0
    assert [len(outcome(tmp_path / name)["validation"]) for name in ("lr0.1", "lr0.01")] == [1, 2]


def test_resume_from_begins_another_run_and_leaves_the_first(tmp_path, capsys):
    first, second = tmp_path / "first", tmp_path / "second"
    trained(first, epochs=2)
    before = (first / "run.ckpt").read_bytes()
    trained(second, resume_from=str(first), epochs=3)
    longer = trained(second, resume_from=str(first), epochs=4)
    assert capsys.readouterr().out.count("epoch 3/") == 1
    assert_close(longer, trained(tmp_path / "unbroken", epochs=4))
    assert (first / "run.ckpt").read_bytes() == before
    assert main(write_job(first, resume_from=str(second))) == 1
    assert "did not begin from resume_from" in capsys.readouterr().err
    assert main(write_job(tmp_path / "third", resume_from=str(tmp_path / "none.ckpt"))) == 1
    assert "There is no checkpoint at" in capsys.readouterr().err


def test_a_checkpoint_of_another_run_is_refused_and_kept(tmp_path, capsys):
    trained(tmp_path)
    before = (tmp_path / "run.ckpt").read_bytes()
    assert main(write_job(tmp_path, "make_optimizer=adamw")) == 1
    assert "another optimizer: it has 'SGD' where this run has 'AdamW'" in capsys.readouterr().err
    assert (tmp_path / "run.ckpt").read_bytes() == before
    card = (tmp_path / "run.card.json").read_text()
    trained(tmp_path, mode="bf16")
    assert "has 3 epochs done already" in capsys.readouterr().out
    assert (tmp_path / "run.card.json").read_text() == card


def test_save_every_n_epochs(tmp_path):
    trained(tmp_path, epochs=5, save_every_n_epochs=3)
    (tmp_path / "run.ckpt.previous").replace(tmp_path / "run.ckpt")
    assert state_in(tmp_path)[0].epoch == 3


def test_without_the_optimizers_state_it_begins_afresh(tmp_path, capsys):
    trained(tmp_path, epochs=2, save_optimizer_state=False)
    assert state_in(tmp_path)[1]["optimizer"] == {}
    resumed, unbroken = trained(tmp_path), trained(tmp_path / "unbroken")
    assert "no optimizer state" in capsys.readouterr().out
    assert resumed["validation"][:2] == unbroken["validation"][:2]
    assert distance(resumed, unbroken) > 1e-3


def test_the_checkpoint_folder_of_a_cloud_job(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOTRAINER_CHECKPOINT_DIR", str(tmp_path / "bucket"))
    assert main(write_job(tmp_path, save_path=None)) == 0
    assert main(write_job(tmp_path, save_path="mine")) == 0
    assert_close(outcome(tmp_path / "bucket"), outcome(tmp_path / "bucket/mine"))


def test_gradient_checkpointing_recomputes_to_the_same_bits(tmp_path):
    code = """
        class Counted(nn.Identity):
            def forward(self, x):
                os.environ["PASSES"] += "."
                return x * x.sigmoid()
    """

    def passes(on):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PASSES", "")
            changes = "make_model=lambda: model(Counted()), make_val_dataset=None"
            result = trained(tmp_path / str(on), changes, code, gradient_checkpointing=on)
            return result, len(os.environ["PASSES"])

    (plain, once), (checkpointed, twice) = passes(False), passes(True)
    assert_close(checkpointed, plain)
    assert twice == 2 * once > 0


def test_activation_offload_is_applied_where_there_is_a_gpu(tmp_path, monkeypatch):
    """The plan is a GPU's, and the copies go from the host to the host."""
    plan, copies, to_host = _core.plan, [], _activations._to_host

    def with_a_gpu(machine, job, traits, request):
        on_cpu = plan(machine, job, traits, request)
        machine.gpus, traits.gpu = [_core.Gpu(capability=80)], 0
        wrapping, traits.gpu = plan(machine, job, traits, request).wrapping, None
        return SimpleNamespace(settings=on_cpu.settings, wrapping=wrapping, grow_batch=False)

    monkeypatch.setattr(_core, "announce", lambda *_: None)
    monkeypatch.setattr(_core, "plan", with_a_gpu)
    monkeypatch.setattr(_activations, "_to_host", lambda t: copies.append(t.shape) or to_host(t))
    plain = trained(tmp_path / "plain")
    assert not copies
    assert_close(trained(tmp_path, activation_offload=True), plain)
    assert copies


def test_num_workers_load_the_same_batches(tmp_path):
    code = """
        def in_worker(rows):
            assert torch.utils.data.get_worker_info() or not os.environ.get("TRAINING")
            return torch.utils.data.default_collate(rows)

        def first_step(*arguments):
            os.environ["TRAINING"] = os.environ["CHECKS"]
            return own_step(*arguments)
    """
    changes = "collate_fn=in_worker, train_step=first_step"
    with pytest.MonkeyPatch.context() as patch:
        for workers, status in ((1, 0), (0, 1)):
            patch.setenv("TRAINING", "")
            patch.setenv("CHECKS", "yes")
            assert (
                main(write_job(tmp_path / str(workers), changes, code, num_workers=workers))
                == status
            )
    assert_close(outcome(tmp_path / "1"), trained(tmp_path))


def test_num_workers_see_what_the_step_changed_in_the_epoch_before(tmp_path):
    code = """
        SCALE = [1]

        def scaled(rows):
            x, y = torch.utils.data.default_collate(rows)
            return x * SCALE[0], y

        def counting_step(*arguments, steps=[]):
            steps.append(None)
            SCALE[0] = 1 + len(steps) // 12
            return own_step(*arguments)
    """
    job = "collate_fn=scaled, train_step=counting_step", code
    assert_close(*(trained(tmp_path / str(n), *job, num_workers=n) for n in (1, 0)))


def test_each_key_that_can_have_no_effect_is_named(tmp_path, capsys):
    keys = {
        "strategy": "deepspeed",
        "backend": "nccl",
        "find_unused_parameters": True,
        "loss_scale": "static",
        "initial_scale": 8,
        "save_every_n_epochs": 2,
        "save_optimizer_state": False,
        "activation_offload": True,
        "pin_memory": True,
    }
    assert main(write_job(tmp_path, save_path=None, **keys)) == 0
    assert sorted(re.findall(r"(\w+) is ignored: ", capsys.readouterr().err)) == sorted(keys)
    assert not list(tmp_path.glob("run.*"))


@pytest.mark.parametrize(
    ("changes", "code", "message"),
    [
        ("make_dataset=lambda: {}['rows']", "", r"'rows' \(KeyError in .*job.py, line \d+\)"),
        ("train_step=lambda *a: own_step(*a) + own_step(*a)", "", "calls backward once"),
        (
            "train_step=lambda *a: torch.amp.GradScaler('cpu').scale(torch.ones(()))",
            "",
            "GradScaler of its own",
        ),
        ("train_step=lambda *a: None", "", "train_step gave NoneType. Return the loss"),
        ("make_optimizer=lambda m: [sgd(m)], train_step=own_step", "", "needs one torch optimizer"),
        (
            "make_dataset=holed",
            "def holed(): rows = data(96); rows[5][0].fill_(torch.nan); return rows",
            "Sample 5 of the training data has a non-finite input",
        ),
    ],
)
def test_a_faulty_workload_is_explained(tmp_path, capsys, changes, code, message):
    backward = torch.autograd.backward
    assert main(write_job(tmp_path, changes, code, max_grad_norm=1)) == 1
    assert re.search(message, capsys.readouterr().err)
    assert torch.autograd.backward is backward
    assert not list(tmp_path.glob("run.*"))


def test_a_step_without_backward_runs_with_one_warning(tmp_path, capsys):
    assert main(write_job(tmp_path, "train_step=lambda *a: 0.0", max_grad_norm=1)) == 0
    assert capsys.readouterr().err.count("did not call loss.backward()") == 1


def test_two_ranks_under_the_launcher_and_their_replay(tmp_path):
    changes = NOISY + ", make_dataset=lambda: data(90 + __import__('numpy').random.randint(99))"
    words = write_job(tmp_path, changes, strategy="deepspeed", backend="gloo")
    command = "run", "--nproc", 2, sys.executable, "-m", "autotrainer"
    result = autotrainer_command(*command, *words, check=True)
    noise = result.stderr.splitlines()
    if torch.__version__ < "2.10":  # It sometimes warns of a tensor that is being freed.
        noise = [line for line in noise if "Deallocating Tensor" not in line]
    assert ("ZeRO stage 2 on 2 ranks" in result.stdout, noise) == (True, [])
    assert json.loads((tmp_path / "run.card.json").read_text())["run"]["ranks"] == 2
    output = autotrainer_command("replay", tmp_path / "run.card.json", check=True).stdout
    assert output.endswith(
        "are the card's\n[autotrainer] the curve is reproduced exactly, over 3 epochs\n"
    )
