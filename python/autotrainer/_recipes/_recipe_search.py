"""The search for a torch model's recipe, which `tune` returns and `fit` then trains."""

import copy
import functools
import warnings
from dataclasses import dataclass
from typing import Any

from torch import nn

from autotrainer import _core, metrics
from autotrainer._base import _compat
from autotrainer._base._log import make_log
from autotrainer._base._native import native
from autotrainer._data._batch_source import with_spare_sampler
from autotrainer._data._loader import Loader, require_loader
from autotrainer._data._resumable import make_resumable
from autotrainer._data._sampling import BadData
from autotrainer._data._splitting import unsplit
from autotrainer._loop._evaluate import evaluate
from autotrainer._model._modules import unwrap
from autotrainer._parallel import _group
from autotrainer._recipes import _identity
from autotrainer._recipes._learner import Learner
from autotrainer._recipes._recipe_optimizer import fused, make_optimizer
from autotrainer._recipes._trainable import Trainable, fastest, join_job
from autotrainer._speed._setup import place
from autotrainer._study import _space
from autotrainer._study._coordinator import Coordinator
from autotrainer._study._journal import in_memory, open_study, optuna, quiet_optuna
from autotrainer._study._search import Params, Search


@dataclass
class SearchOptions:
    trials: int
    epochs_per_trial: int
    space: Any
    loss: Any
    seed: int
    verbose: bool
    lr_scaling: str
    metric: metrics.Metric
    direction: str
    sanity: bool


def _copy_of(model: nn.Module) -> nn.Module:
    try:
        return copy.deepcopy(model)
    except (TypeError, RuntimeError) as error:
        raise TypeError(
            f"Each trial needs a copy of the model, and copy.deepcopy fails on it ({error}). Keep "
            "files, locks and computed tensors out of its attributes."
        ) from error


class SyncBatchNorm(_compat.LocalBatchNorm):
    """Stands for torch's in trials, where each rank trains another model."""


def _retype(model: nn.Module, old: type, new: type) -> nn.Module:
    for module in model.modules():
        if type(module) is old:
            module.__class__ = new
    return model


class Halving(optuna.pruners.BasePruner):
    """Optuna's own notes each verdict in the journal, and so judges a rerun trial otherwise."""

    def prune(self, study: optuna.Study, trial: optuna.trial.FrozenTrial) -> bool:
        if (rung := trial.last_step) is None or rung == _core.RUNGS:
            return False
        others = (
            t.intermediate_values for t in study.get_trials(False) if t.number != trial.number
        )
        rivals = [scores[rung] for scores in others if rung in scores]
        return not _core.is_in_best_third(
            trial.intermediate_values[rung], rivals, study.direction.name
        )


class RecipeSearch:
    def __init__(
        self, model: nn.Module, train: Loader, val: Loader, options: SearchOptions
    ) -> None:
        _core.check_search(options.trials, options.epochs_per_trial)
        require_loader(train)
        require_loader(val)
        self.options, self.seed = options, int(options.seed) % 2**64
        self.direction = metrics.resolve(options.metric, options.direction)
        scales = _core.choose("lr_scaling", str(options.lr_scaling), ["auto", "none"]) == "auto"
        self._space = None if options.space is None else _space.recipe_space(options.space)
        model = model if not isinstance(model, nn.Module) else _copy_of(unwrap(model))
        self.device = join_job(model)
        _retype(model, nn.SyncBatchNorm, SyncBatchNorm)
        self.log, self.peers = make_log(options.verbose), _group.peers()
        self.trainable = Trainable(
            place(model, self.device), unsplit(train), options.loss, self.log
        )
        if self.peers.size > 1:
            _group.broadcast([*model.parameters(), *model.buffers()])
        self.problem, self._given_val = self.trainable.problem(scales), unsplit(val)
        if self._space is not None:
            _core.validate_space(self._space, self.problem)
        if options.sanity:
            self.trainable.check_data(self._given_val)
        self._val = fastest(self._given_val, self.device)
        self._is_exact = False
        self._kept: tuple[int, float, dict[str, Any]] | None = None

    @functools.cached_property
    def identity(self) -> dict[str, str]:
        options, space = self.options, self._space
        search = f"{options.epochs_per_trial} epochs a trial\nlr_scaling {self.problem.scales_lr}\n"
        return {
            **_identity.of_training(
                self.trainable.model, self.trainable.loader, self.trainable.loss_fn
            ),
            "validation data set": _identity.of_data(self._given_val),
            "metric": f"{_identity.of_function(options.metric).lower()}, to {self.direction}",
            "seed": str(self.seed),
            "search": search + (_core.space_text(space) if space else "the default space"),
        }

    def make_exact(self) -> None:
        """So that a run that is stopped and resumed equals one that is not."""
        self._is_exact = True
        make_resumable(self._val)

    def fresh_model(self) -> nn.Module:
        return _retype(_copy_of(self.trainable.model), SyncBatchNorm, nn.SyncBatchNorm)

    def score(self, model: nn.Module, loader: Loader | None = None) -> float:
        """With the plain loss, on data that no recipe has touched."""
        if loader is None:
            loader = self._given_val if callable(self.options.metric) else self._val
        return evaluate(model, loader, self.options.metric, loss_fn=self.trainable.loss_fn)

    def learn(self, learner: Learner, loop: _core.LoopOptions, *where: Any) -> _core.Position:
        learner.score = self.score
        loop.steps_per_epoch = learner.batches_per_epoch()
        loop.metric, loop.direction = metrics.name_of(self.options.metric), self.direction
        try:
            return _core.run_epochs(learner, loop, *where)
        except _core.NotFinite as error:
            raise self.trainable.explain(error, loop.recipe.lr, self._given_val) from None

    def _train(self, params: Params, **hooks: Any) -> tuple[Learner, float]:
        recipe = _core.recipe_from(params, self.problem, 1)
        recipe.epochs = recipe.epochs or self.options.epochs_per_trial
        model, loader = (
            _copy_of(self.trainable.model),
            fastest(with_spare_sampler(self.trainable.loader), self.device, recipe.batch_size),
        )
        if self._is_exact:
            make_resumable(loader)
        optimizer = fused(model, make_optimizer(model, recipe))
        learner = Learner(
            model, loader, optimizer, self.trainable.training_loss(recipe), recipe, self.seed
        )
        learner.autocast = False
        loop = _core.LoopOptions(recipe=recipe, **hooks)
        alone = None, _core.Position(), _core.Peers(), make_log(False)
        return learner, self.learn(learner, loop, *alone).scores[-1]

    def _objective(self, coordinator: Coordinator, keeps: bool, trial: optuna.Trial) -> float:
        is_plain, pruned = self._space is None and trial.number == 0, False

        def at_rung(rung: int, score: float) -> bool:
            nonlocal pruned
            with warnings.catch_warnings():  # That a trial which was cut off reports again.
                warnings.simplefilter("ignore")
                trial.report(score, rung)
            pruned = rung < _core.RUNGS and trial.should_prune() and not is_plain
            return not pruned

        try:
            learner, score = self._train(
                trial.params, at_rung=at_rung, should_stop=coordinator.is_stopped
            )
        finally:
            native.release_cached_memory(self.device)
        if pruned:
            raise optuna.TrialPruned
        if keeps and (not self._kept or metrics.is_better(score, self._kept[1], self.direction)):
            learner.keep_best()
            self._kept = trial.number, score, learner.best
        return score

    def _standard_params(self) -> Params | None:
        try:
            found = self.trainable.find_lr(_core.standard_recipe(), self.seed)
        except BadData:
            raise
        except Exception:  # Whatever failed is then a trial's to report.
            return None
        return _core.standard_params(self.problem, found.lr)

    def _space_around(self, params: Params) -> _space.Distributions:
        return _space.of_recipes(
            self._space or _core.widened(_core.default_space(self.problem), params)
        )

    def run(
        self, storage: Any, name: str | None, resume: bool, pruner: Any, *, keeps: bool, trials: int
    ) -> optuna.Study:
        coordinator = Coordinator(self.peers)
        coordinator.watches = storage is not None
        if storage is not None:
            self.make_exact()
        pruner = pruner or Halving()
        identity = self.identity if storage is not None else {}
        with quiet_optuna():
            study = open_study(
                storage,
                name,
                identity,
                resume,
                coordinator,
                direction=self.direction,
                pruner=pruner,
            )
            if trials:
                search = Search(study, trials, self.seed, coordinator, self.log)
                search.space_around, search.fatal = self._space_around, (BadData,)
                if self._space is None:
                    search.firsts = lambda: _core.plain_params(self.problem), self._standard_params
                search.run(functools.partial(self._objective, coordinator, keeps))
                name = metrics.name_of(self.options.metric)
                self.log.info(
                    f"best {name} {study.best_value:.4g}: {_core.params_text(study.best_params)}"
                )
            return in_memory(study) if coordinator.store is not None and storage is None else study

    def best_model(self, study: optuna.Study) -> nn.Module:
        """A trial of an earlier run is trained again, to the same end."""
        model, kept = self.fresh_model(), self._kept
        weights = kept[2] if kept and kept[0] == study.best_trial.number else None
        owners = _group.all_gather(bool(weights)) if self.peers.size > 1 else [bool(weights)]
        if not any(owners):
            weights = self._train(study.best_params, at_rung=lambda *_: True)[0].model.state_dict()
        if weights:
            model.load_state_dict(weights)
        if self.peers.size > 1:
            _group.broadcast([*model.parameters(), *model.buffers()], owners.index(max(owners)))
        return model
