"""Tests the callbacks for Lightning and HuggingFace, with real trainers."""

import copy
import csv
import importlib
import pickle
from pathlib import Path

import lightning.pytorch
import pytest
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import autotrainer.huggingface
import autotrainer.lightning
from autotrainer import _core
from autotrainer._speed._live._enable import Tuning, current
from autotrainer._workloads import _trainer_run
from support import (
    assert_same_weights,
    next_random_numbers,
    python,
    script,
    seed_everything,
)

CALLBACKS = [autotrainer.lightning.Callback, autotrainer.huggingface.Callback]
RATE, FINDINGS = "autotrainer/samples_per_sec", "autotrainer/health_findings"


@pytest.fixture(autouse=True)
def fused_only(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("AUTOTRAINER_ONLY", "fused_optimizer")
    torch.set_num_threads(1)  # On a busy machine, these tiny steps would mostly wait for threads.
    yield
    autotrainer.disable()


@pytest.fixture
def lengths(monkeypatch):
    """Collects the run lengths that tunings are told."""
    told, tell = [], Tuning.expect_steps
    monkeypatch.setattr(Tuning, "expect_steps", lambda self, n: (told.append(n), tell(self, n)))
    return told


@pytest.fixture
def ownership(monkeypatch):
    """Collects the functions by which callbacks say which loaders are their trainer's."""
    tests, enable_for = [], _trainer_run.enable_for

    def spy(model, owns_loader, **options):
        tests.append(owns_loader)
        return enable_for(model, owns_loader, **options)

    monkeypatch.setattr(_trainer_run, "enable_for", spy)
    return tests


def fused_steps():
    return _core.uses_of("fused_optimizer")


def rows(count=48):
    return DataLoader(TensorDataset(torch.randn(count, 4), torch.randn(count, 1)), 4, shuffle=True)


def module_of(package, scale_at=lambda step: 1):
    class Regression(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.1), nn.Linear(8, 1))

        def training_step(self, batch):
            loss = nn.functional.mse_loss(self.net(batch[0]), batch[1])
            self.log("loss", loss)
            return loss * scale_at(self.global_step)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 1e-2)

    return Regression()


def lightning_trainer(callbacks, package=lightning.pytorch, **options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    given = {**quiet, "enable_checkpointing": False, "max_epochs": 4, **options}
    return package.Trainer(accelerator="cpu", callbacks=callbacks, **given)


def fit_lightning(callbacks, package=lightning.pytorch, scale_at=lambda step: 1, **options):
    seed_everything()
    trainer = lightning_trainer(callbacks, package, **options)
    trainer.fit(module_of(package, scale_at), rows())
    return trainer


def logged_by(trainer, key):
    with Path(trainer.logger.log_dir, "metrics.csv").open() as file:
        return {int(row["step"]): float(row[key]) for row in csv.DictReader(file) if row[key]}


@pytest.mark.parametrize("name", ["lightning.pytorch", "pytorch_lightning"])
def test_lightning_is_tuned_trains_as_stock_and_logs_at_its_interval(name, lengths):
    package = importlib.import_module(name)
    stock = fit_lightning([], package, accumulate_grad_batches=2)
    numbers, before = next_random_numbers(), fused_steps()
    options = {"logger": package.loggers.CSVLogger("."), "log_every_n_steps": 6}
    callback = autotrainer.lightning.Callback()
    tuned = fit_lightning(callback, package, accumulate_grad_batches=2, **options)
    assert next_random_numbers() == numbers
    assert_same_weights(tuned.lightning_module, stock.lightning_module, 1e-5)
    assert fused_steps() > before
    assert (lengths, current()) == ([24], None)
    assert logged_by(tuned, FINDINGS) == dict.fromkeys(logged_by(tuned, "loss"), 0)
    assert list(logged_by(tuned, RATE)) == [11, 17, 23]


def test_lightning_owns_only_its_own_loaders(ownership):
    first, second = rows(), rows()
    module = module_of(lightning.pytorch)
    module.training_step = lambda batch: module.net(batch["a"][0]).sum()
    trainer = lightning_trainer(autotrainer.lightning.Callback(), max_epochs=1)
    trainer.fit(module, {"a": first, "b": [second]})
    assert list(map(ownership[0], (first, second, rows()))) == [True, True, False]


def test_a_resumed_lightning_run_is_told_what_remains(lengths):
    fit_lightning([], max_epochs=1).save_checkpoint("first.ckpt")
    trainer = lightning_trainer(autotrainer.lightning.Callback(), max_steps=20)
    trainer.fit(module_of(lightning.pytorch), rows(), ckpt_path="first.ckpt")
    assert lengths == [8]


def test_manual_optimization_with_two_optimizers_is_tuned_and_logged(lengths):
    class Pair(lightning.pytorch.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.nets = nn.ModuleList([nn.Linear(4, 1), nn.Linear(4, 1)])

        def training_step(self, batch):
            for net, optimizer in zip(self.nets, self.optimizers(), strict=True):
                self.manual_backward(nn.functional.mse_loss(net(batch[0]), batch[1]))
                optimizer.step()
                optimizer.zero_grad()

        def configure_optimizers(self):
            return [torch.optim.AdamW(net.parameters()) for net in self.nets]

    options = {"logger": lightning.pytorch.loggers.CSVLogger("."), "log_every_n_steps": 12}
    trainer = lightning_trainer(autotrainer.lightning.Callback(), max_epochs=2, **options)
    before = fused_steps()
    trainer.fit(Pair(), rows())
    assert fused_steps() > before
    assert lengths == [24]
    assert list(logged_by(trainer, RATE)) == [11, 23]


def test_lightnings_loggers_hear_of_a_nan(capsys):
    trainer = fit_lightning(
        autotrainer.lightning.Callback(),
        scale_at=lambda step: torch.nan if step == 8 else 1,
        logger=lightning.pytorch.loggers.CSVLogger("."),
        log_every_n_steps=6,
        max_epochs=1,
    )
    assert logged_by(trainer, FINDINGS) == {5: 0, 11: 1}
    assert "loss is NaN" in capsys.readouterr().err


def test_lightning_ends_the_tuning_when_training_raises():
    def fail(step):
        assert current() is not None
        return 1 / (3 - step)

    with pytest.raises(ZeroDivisionError):
        fit_lightning(autotrainer.lightning.Callback(), scale_at=fail)
    assert current() is None


def test_a_monitor_that_fails_does_not_end_the_run(monkeypatch, capsys):
    monkeypatch.setattr(_trainer_run, "tensors_in", lambda batch: 1 / 0)
    assert fit_lightning(autotrainer.lightning.Callback(), max_epochs=1).global_step == 12
    assert capsys.readouterr().err.count("logs no more health or throughput") == 1


def test_lightning_takes_the_callback_to_spawned_ranks():
    code = """
        import lightning, torch, autotrainer.lightning
        from autotrainer._core import uses_of

        class Module(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = torch.nn.Linear(4, 1)
            def training_step(self, batch):
                return self.net(batch).square().mean()
            def configure_optimizers(self):
                return torch.optim.AdamW(self.parameters())
            def on_train_end(self):
                print(f"fused: {uses_of('fused_optimizer') > 0}", flush=True)

        torch.set_num_threads(1)
        if __name__ == "__main__":
            lightning.Trainer(
                accelerator="cpu", devices=2, strategy="ddp_spawn", max_epochs=1, logger=False,
                enable_progress_bar=False, callbacks=[autotrainer.lightning.Callback()],
            ).fit(Module(), torch.utils.data.DataLoader(torch.randn(96, 4), batch_size=4))
    """
    assert python(script(Path(), code), check=True).stdout.count("fused: True") == 2


class Recorder(transformers.TrainerCallback):
    """Stands where a Trainer's loggers do, which is before the callback."""

    def __init__(self):
        self.logs = {}

    def on_log(self, args, state, control, logs, **_):
        self.logs[state.global_step] = {**self.logs.get(state.global_step, {}), **logs}


def hf_trainer(callbacks, **options):
    seed_everything()
    config = transformers.GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=1)
    data = [{"input_ids": row, "labels": row} for row in torch.randint(32, (48, 8))]
    given = {"num_train_epochs": 2, "logging_steps": 6, "save_strategy": "no", **options}
    arguments = transformers.TrainingArguments(
        "out",
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        optim="adamw_torch",
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
        **given,
    )
    model = transformers.GPT2LMHeadModel(config)
    return transformers.Trainer(model, arguments, train_dataset=data, callbacks=callbacks)


def losses_of(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def test_huggingface_is_tuned_trains_as_stock_and_logs_at_its_interval(lengths):
    (stock := hf_trainer([])).train()
    numbers, before, logger = next_random_numbers(), fused_steps(), Recorder()
    (tuned := hf_trainer([logger, autotrainer.huggingface.Callback()])).train()
    assert next_random_numbers() == numbers
    assert losses_of(tuned) == pytest.approx(losses_of(stock), abs=1e-4)
    assert fused_steps() > before
    assert (lengths, current()) == ([24], None)
    assert [logs[FINDINGS] for logs in logger.logs.values()] == [0] * 4
    assert [step for step, logs in logger.logs.items() if RATE in logs] == [12, 18, 24]
    assert [entry["step"] for entry in tuned.state.log_history if RATE in entry] == [12, 18, 24]
    assert "training_step" not in vars(tuned)


def test_a_resumed_huggingface_run_is_told_what_remains_and_owns_its_loader(lengths, ownership):
    hf_trainer([], save_strategy="steps", save_steps=15).train()
    trainer = hf_trainer([autotrainer.huggingface.Callback()])
    trainer.train(resume_from_checkpoint="out/checkpoint-15")
    assert lengths == [9]
    assert list(map(ownership[0], (trainer.get_train_dataloader(), rows()))) == [True, False]


def test_huggingface_hears_of_a_nan_that_its_own_logs_filter_out():
    trainer = hf_trainer([autotrainer.huggingface.Callback()], max_steps=6)
    nn.init.constant_(trainer.model.transformer.ln_f.bias, torch.nan)
    trainer.train()
    assert trainer.state.log_history[0][FINDINGS] == 1


def test_huggingface_ends_the_tuning_when_training_raises():
    class Failure(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            assert current() is not None
            assert len(pickle.dumps(callback)) < 1000  # It leaves the trainer and the run behind.
            raise KeyboardInterrupt

    callback = autotrainer.huggingface.Callback()
    with pytest.raises(KeyboardInterrupt):
        hf_trainer([callback, Failure()]).train()
    assert current() is None


def test_a_process_that_is_tuned_already_stays_so(lengths, capsys):
    tuning = autotrainer.enable()
    fit_lightning(autotrainer.lightning.Callback(compile=False), max_epochs=1)
    hf_trainer([autotrainer.huggingface.Callback(expected_steps=5)], max_steps=2).train()
    assert current() is tuning
    assert lengths == [12, 5]
    assert capsys.readouterr().err.count("ignored: compile (the process is being tuned") == 1


@pytest.mark.parametrize("kind", CALLBACKS, ids=["lightning", "huggingface"])
def test_options_are_checked_at_once_and_survive_a_copy(kind):
    with pytest.raises(TypeError, match="compiel"):
        kind(compiel=False)
    callback = kind(compile=False)
    for twin in (copy.deepcopy(callback), pickle.loads(pickle.dumps(callback))):
        assert (type(twin), twin._run._options) == (kind, {"compile": False})


def test_without_the_frameworks_the_modules_load_and_the_callbacks_name_the_remedy():
    code = """if True:
        import sys
        sys.modules.update(lightning=None, pytorch_lightning=None, transformers=None)
        from autotrainer.lightning import *
        import autotrainer.huggingface
        for kind in (Callback, autotrainer.huggingface.Callback):
            try:
                kind()
            except ImportError as error:
                print(error)
    """
    output = python("-c", code, check=True).stdout
    assert "pip install lightning" in output
    assert "pip install transformers accelerate" in output
