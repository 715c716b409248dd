"""A workload's run from a config."""

import importlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from autotrainer import _core, preempt
from autotrainer._base._log import is_verbose, make_log
from autotrainer._base._native import native
from autotrainer._base._ranks import card_file, require_writable
from autotrainer._data._indices import length_of
from autotrainer._data._loader import Loader, derive, settings_of
from autotrainer._data._resumable import make_resumable
from autotrainer._data._sampling import require_finite
from autotrainer._loop._evaluate import evaluate
from autotrainer._loop._monitors import TrainingMonitor
from autotrainer._model._forward import run_in
from autotrainer._model._modules import has_batch_norm, state_dict, unwrap
from autotrainer._model._random import Generators
from autotrainer._parallel import _group
from autotrainer._parallel._together import save0
from autotrainer._recipes import _identity, _state_file
from autotrainer._recipes._cards import Recorder
from autotrainer._recipes._trainable import fastest, name_shortcuts
from autotrainer._runs._updates import LossScale, Updates
from autotrainer._runs._workload_learner import WorkloadLearner
from autotrainer._speed._setup import gpu_at
from autotrainer._workloads._instance import WorkloadInstance
from autotrainer._workloads._workload import load_workload


def resolved(config: _core.TrainConfig, batch_size: int, log: _core.Log) -> _core.TrainConfig:
    job = _core.detect_job()
    config = _core.resolve(config, gpu_at(native.training_device([], job)), job.world_size, log)
    config.batch_size = config.batch_size or batch_size
    return config


class Run:
    """It takes over the process's random streams, so that it follows from the card's seed."""

    def __init__(self, recorder: Recorder) -> None:
        card, self._recorder = recorder.card, recorder
        _group.join(gloo=card.config.gloo)
        self.log, self._peers = make_log(), _group.peers()
        with suppress(ImportError):  # NumPy loads it late, and only what is loaded is seeded.
            importlib.import_module("numpy.random")
        Generators([], native.training_device([], _core.detect_job())).seed(card.seed)
        workload = load_workload(card.workload)
        card.config = self.config = resolved(card.config, workload.default_batch_size, self.log)
        self.instance = WorkloadInstance(workload, moves=False)
        if not isinstance(self.instance.optimizer, Optimizer):
            kind = type(self.instance.optimizer).__name__
            raise TypeError(f"make_optimizer gave {kind}. A config needs one torch optimizer.")
        self.validation: Any = workload.make_val_dataset and workload.make_val_dataset()
        self._plain_loader = self.instance.loader(8, shuffle=False)  # The batch size may change.

    def _identity(self) -> dict[str, str]:
        instance = self.instance
        return {
            **_identity.of_training(instance.model, self._plain_loader, instance.workload.loss_fn),
            "optimizer": type(instance.optimizer).__name__,
            "seed": str(self._recorder.card.seed),
            "search": "none, as it ran from a config",
        }

    def _as_configured(self, loader: Loader) -> Loader:
        """What the config leaves out stays as `prepare` chose it."""
        workers, pins, settings = (
            self.config.num_workers,
            self.config.pin_memory,
            settings_of(loader),
        )
        if workers is not None:
            settings.workers, settings.prefetch, settings.persistent = workers, 2, True
        if pins is not None:
            settings.pin_memory = pins
        settings.native &= not workers and (pins is not False or self.instance.device.type == "cpu")
        return derive(loader, settings, self.instance.device)

    def _training_loader(self) -> Loader:
        instance, size = self.instance, self.config.batch_size or 1
        reason = _core.lone_samples(length_of(instance.dataset), size, self._peers.size)
        drops = bool(reason) and has_batch_norm(instance.model)
        if drops:
            self.log.info(reason)
        return fastest(instance.loader(size, drop_last=drops), instance.device)

    def score(self, model: nn.Module, dataset: Any) -> float:
        loader = self.instance.loader(self.config.batch_size or 1, dataset, shuffle=False)
        loader = self._as_configured(fastest(loader, self.instance.device))
        return evaluate(model, loader, loss_fn=self.instance.workload.loss_fn)

    def _spread(self) -> tuple[nn.Module, Loader, Updates]:
        instance, config = self.instance, self.config
        scale, model, updates = LossScale(config, instance.device), instance.model, None
        if config.deepspeed:
            from autotrainer._runs._deepspeed import ZeroUpdates

            updates = ZeroUpdates(model, instance.optimizer, config, scale, instance.device)
            model = updates.engine
            self.log.info(f"DeepSpeed ZeRO stage 2 on {self._peers.size} ranks")
            if instance.workload.train_step and not config.max_grad_norm:
                self.log.info(
                    "it updates within backward: train_step cannot clip, as max_grad_norm can"
                )
        names = "fsdp", "find_unused_parameters", "gradient_checkpointing", "activation_offload"
        options = {name: getattr(config, name) for name in names}
        options.update(amp=False, auto_launch=False, loss_fn=instance.workload.loss_fn)
        parts = model, self._training_loader(), None if config.deepspeed else instance.optimizer
        model, loader, *_ = self._recorder.prepare(*parts, **options)
        if config.mode != "fp32":
            run_in(unwrap(model), config.mode)
            self.log.info(f"the forward pass runs in {config.mode}")
        instance.model = unwrap(model) if config.deepspeed else model
        return model, loader, updates or Updates(model, instance.optimizer, config, scale)

    def learner(self) -> WorkloadLearner:
        model, loader, updates = self._spread()
        loader, card = self._as_configured(loader), self._recorder.card
        loader = make_resumable(loader) if card.resumable else loader
        name_shortcuts(self._plain_loader, loader, False, self.log)
        learner = WorkloadLearner(self.instance, model, loader, updates, self.config, card.seed)
        learner.monitor = TrainingMonitor()
        if self.validation is not None:
            learner.score = lambda model: self.score(model, self.validation)
        return learner

    def _describe(self, identity: dict[str, str], saved: _core.Saved | None) -> float:
        """Fills in the card. Returns the rate."""
        instance, card = self.instance, self._recorder.card
        identity["workload file"] = _core.digest(card.workload.read_bytes())
        # The epochs before may have run under another config.
        identity["start"] = f"after epoch {saved.position.epoch}" if saved else "the beginning"
        self._recorder.describe(instance.model, instance.device, identity)
        rate = float(instance.optimizer.param_groups[0]["lr"])
        card.recipe = {"optimizer": identity["optimizer"], "lr": rate}
        if (
            self.validation is not None
            and instance.workload.train_step
            and instance.workload.loss_fn is None
        ):
            self.log.warn("the workload has no loss_fn, so validation uses the default loss")
        return rate

    def _learn(self, files: _core.RunFiles, rate: float) -> nn.Module:
        learner, start = self.learner(), files.saved.position if files.saved else _core.Position()
        if files.saved:
            self._resume(learner, files.saved)
        loop = files.loop(learner.batches_per_epoch(), rate)
        loop.progress_bar = is_verbose()
        self._recorder.follow(loop, start)
        try:
            _core.run_epochs(learner, loop, files.checkpoints, start, self._peers, self.log)
        except _core.NotFinite as error:
            require_finite(self._plain_loader, "training")
            raise _core.NotFinite(_core.diverged(str(error), rate)) from None
        return learner.model

    def train(self, card: Path | None = None) -> nn.Module:
        identity = self._identity()
        files = _core.RunFiles(self.config, identity, self._peers, self.log)
        require_writable(files.weights)
        card, saved = card_file(card, None, files.checkpoint), files.saved
        self._recorder.card.resumable |= files.checkpoint is not None
        with preempt._watching(files.checkpoint is not None):
            model = self._learn(files, self._describe(identity, saved))
            if files.weights:
                save0(state_dict(model), files.weights)
                self.log.info(f"wrote the weights to {files.weights}")
            was_done = saved and saved.position.epoch >= self.config.epochs
            if not (was_done and card and card.exists()):
                self._recorder.write(card, self.log)
        return unwrap(model)

    def _resume(self, learner: WorkloadLearner, saved: _core.Saved) -> None:
        state = _state_file.read(saved)
        if not state["optimizer"]:
            self.log.info("the checkpoint has no optimizer state, so that begins afresh")
        learner.resume(state)
