"""`autotrainer train`: the hooks by which the core's Run trains a workload from a config."""

import functools
import importlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from autotrainer import _core
from autotrainer._base._log import make_log
from autotrainer._base._native import native
from autotrainer._data._indices import length_of
from autotrainer._data._loader import Loader, derive, settings_of
from autotrainer._data._resumable import make_resumable
from autotrainer._data._sampling import require_finite
from autotrainer._loop._evaluate import evaluate
from autotrainer._loop._optimizers import needs_closure
from autotrainer._model._forward import run_in
from autotrainer._model._losses import own_parameters
from autotrainer._model._modules import has_batch_norm, parameters_of, unwrap
from autotrainer._model._random import Generators
from autotrainer._parallel import _group
from autotrainer._recipes import _identity
from autotrainer._recipes._hooks import RunHooks
from autotrainer._recipes._start import start_run
from autotrainer._recipes._trainable import fastest, name_modes, name_shortcuts
from autotrainer._runs._deepspeed import ZeroUpdates
from autotrainer._runs._updates import LossScale, Updates
from autotrainer._runs._workload_learner import WorkloadLearner
from autotrainer._speed._traits import gpu_at
from autotrainer._workloads._instance import WorkloadInstance
from autotrainer._workloads._workload import load_workload


class ConfigHooks(RunHooks):
    """Seeds the process from the card, builds the card's workload, and resolves its config."""

    def __init__(self, card: _core.Card) -> None:
        job, self.log = _group.join(gloo=card.config.gloo), make_log()
        with suppress(ImportError):  # NumPy loads it late, and only what is loaded is seeded.
            importlib.import_module("numpy.random")
        device = native.training_device([], job)
        Generators([], device).seed(card.seed)
        workload = load_workload(card.workload)
        self.config = _core.resolve(card.config, gpu_at(device), job.world_size, self.log)
        self.config.batch_size = self.config.batch_size or workload.default_batch_size
        card.config, self.batch_size = self.config, self.config.batch_size
        self.instance = WorkloadInstance(workload, moves=False)
        super().__init__(card, self.instance.model, self.instance.device)
        if not isinstance(self.instance.optimizer, Optimizer):
            kind = type(self.instance.optimizer).__name__
            raise TypeError(f"make_optimizer gave {kind}. A config needs one torch optimizer.")
        if workload.train_step is None and needs_closure(self.instance.optimizer):
            kind = type(self.instance.optimizer).__name__
            raise TypeError(f"{kind} needs a closure. Give the workload a train_step with one.")
        self.validation: Any = workload.make_val_dataset and workload.make_val_dataset()
        if self.validation is not None and workload.train_step and workload.loss_fn is None:
            self.log.warn("the workload has no loss_fn, so validation uses the default loss")
        self._plain_loader = self.instance.loader(8, shuffle=False)  # The batch size may change.
        self._name_differences()

    def _name_differences(self) -> None:
        """Say where the run is not what its workload and config may suggest."""
        name_modes(self.model, self.log)
        own = own_parameters(self.instance.workload.loss_fn, self.model)
        if not set(parameters_of(self.instance.optimizer)).issuperset(own):
            self.log.warn(
                "loss_fn has parameters that the optimizer lacks, so they are not trained. Add "
                "them in make_optimizer"
            )
        if self.instance.workload.train_step and _group.peers().size > 1:
            self.log.info("train_step's loss is weighted by each rank's share of the targets")
        if has_batch_norm(self.model):
            self.config.name_accumulated_norms(self.log)

    @functools.cached_property
    def identity(self) -> dict[str, str]:
        parts = self.model, self._plain_loader, self.instance.workload.loss_fn
        return _identity.of_training(*parts, optimizer=type(self.instance.optimizer).__name__)

    def require_finite_data(self) -> None:
        require_finite(self._plain_loader, "training")

    def _as_configured(self, loader: Loader) -> Loader:
        settings = self.config.loader_settings(settings_of(loader), self.device.type != "cpu")
        return derive(loader, settings, self.device)

    def _training_loader(self) -> Loader:
        sizes = length_of(self.instance.dataset), self.batch_size, _group.peers().size
        drops = has_batch_norm(self.model) and _core.must_drop_last(*sizes, self.log)
        return fastest(self.instance.loader(self.batch_size, drop_last=drops), self.device)

    def score(self, model: nn.Module, dataset: Any) -> float:
        loader = fastest(self.instance.loader(self.batch_size, dataset, shuffle=False), self.device)
        return evaluate(model, self._as_configured(loader), loss_fn=self.instance.workload.loss_fn)

    def make_learner(self, recipe: object, settings: _core.Settings | None) -> WorkloadLearner:
        instance, config, scale = self.instance, self.config, LossScale(self.config, self.device)
        zero = ZeroUpdates(instance, config, scale) if config.deepspeed else None
        names = "fsdp", "find_unused_parameters", "gradient_checkpointing", "activation_offload"
        options = {name: getattr(config, name) for name in names}
        options.update(amp=False, auto_launch=False, loss_fn=instance.workload.loss_fn)
        model, optimizer = (zero.model, None) if zero else (self.model, instance.optimizer)
        loader = self._training_loader()
        model, loader, *_ = self._prepare(settings, model, loader, optimizer, **options)
        if config.mode != "fp32":
            run_in(unwrap(model), config.mode)
            self.log.info(f"the forward pass runs in {config.mode}")
        self.model, instance.model = model, unwrap(model) if zero else model
        loader = self._as_configured(loader)
        loader = make_resumable(loader) if self.card.resumable else loader
        name_shortcuts(self._plain_loader, loader, False, self.log)
        updates = zero or Updates(model, instance.optimizer, config, scale)
        learner = WorkloadLearner(instance, loader, updates, self.card)
        learner.optimizer_state = zero or learner.optimizer_state
        if self.validation is not None:
            learner.score = lambda model: self.score(model, self.validation)
        return learner


def train_from_config(run: _core.Run) -> nn.Module:
    """Train the workload that the run's card names, and return the plain model."""
    hooks = ConfigHooks(run.card)
    lr = float(hooks.instance.optimizer.param_groups[0]["lr"])
    run.train_from_config(hooks, lr, _group.peers())
    return unwrap(hooks.model)


def train_workload(file: Path, config: _core.TrainConfig, seed: int, card: Path | None) -> None:
    workload = file.expanduser().resolve()
    described = _core.Card(source="config", workload=workload, config=config, seed=seed % 2**64)
    train_from_config(start_run(described, card=card))
