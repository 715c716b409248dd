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
from autotrainer._data._sampling import BadData, require_finite
from autotrainer._data._splitting import unsplit
from autotrainer._loop._evaluate import evaluate
from autotrainer._model._modules import unwrap
from autotrainer._parallel import _group
from autotrainer._recipes import _identity
from autotrainer._recipes._hooks import RunHooks
from autotrainer._recipes._learner import Learner
from autotrainer._recipes._recipe_optimizer import fused, make_optimizer
from autotrainer._recipes._trainable import Trainable, fastest, join_job
from autotrainer._speed._setup import place
from autotrainer._study import _space
from autotrainer._study._coordinator import Coordinator
from autotrainer._study._journal import in_memory, open_study, optuna
from autotrainer._study._search import Params, Search


@dataclass
class SearchOptions:
    """The arguments of `tune` and `fit` that a card does not hold. The defaults are a replay's."""

    loss: Any
    metric: metrics.Metric
    trials: int = 1
    epochs_per_trial: int = 1
    space: Any = None
    sanity: bool = False
    storage: Any = None
    autotune: bool | str | float = False


def search_card(options: SearchOptions, seed: int, direction: str, lr_scaling: str) -> _core.Card:
    """Return the card of a search. Raises for an argument that is out of range."""
    _core.check_search(options.trials, options.epochs_per_trial)
    return _core.Card(
        seed=int(seed) % 2**64,
        loss=options.loss,
        metric=options.metric,
        direction=metrics.resolve(options.metric, direction),
        lr_scaling=_core.choose("lr_scaling", str(lr_scaling), ["auto", "none"]) == "auto",
    )


def _copy_of(model: nn.Module) -> nn.Module:
    try:
        return copy.deepcopy(model)
    except (TypeError, RuntimeError) as error:
        raise TypeError(
            f"Each trial needs a copy of the model, and copy.deepcopy fails on it ({error}). Keep "
            "files, locks and computed tensors out of its attributes."
        ) from error


class SyncBatchNorm(_compat.LocalBatchNorm):
    """Replaces torch's SyncBatchNorm in trials, where each rank trains a model of its own."""


def _retype(model: nn.Module, old: type, new: type) -> nn.Module:
    for module in model.modules():
        if type(module) is old:
            module.__class__ = new
    return model


class Halving(optuna.pruners.BasePruner):
    """Prunes a trial that is not in the best third at a rung. Optuna's own halving records each
    verdict in the journal, and so would judge a trial differently when it is run again."""

    def prune(self, study: optuna.Study, trial: optuna.trial.FrozenTrial) -> bool:
        if (rung := trial.last_step) is None or rung == _core.RUNGS:
            return False
        scores = {t.number: t.intermediate_values.get(rung) for t in study.get_trials(False)}
        rivals = [s for number, s in scores.items() if number != trial.number and s is not None]
        score = trial.intermediate_values[rung]
        return not _core.is_in_best_third(score, rivals, study.direction.name)


class RecipeSearch(RunHooks):
    """Trains copies of a model under the recipes that an Optuna study proposes."""

    def __init__(
        self, card: _core.Card, model: Any, train: Loader, val: Loader, options: SearchOptions
    ) -> None:
        require_loader(train)
        require_loader(val)
        self.options, self.metric_name = options, metrics.name_of(options.metric)
        self._space = None if options.space is None else _space.recipe_space(options.space)
        model = model if not isinstance(model, nn.Module) else _copy_of(unwrap(model))
        super().__init__(card, model, join_job(model))
        place(_retype(model, nn.SyncBatchNorm, SyncBatchNorm), self.device)
        self.log, self.peers = make_log(), _group.peers()
        self.trainable = Trainable(model, unsplit(train), options.loss, self.log)
        if self.peers.size > 1:
            _group.broadcast([*model.parameters(), *model.buffers()])
        self.problem, self._given_val = self.trainable.problem(card.lr_scaling), unsplit(val)
        if self._space is not None:
            _core.validate_space(self._space, self.problem)
        if options.sanity:
            self.trainable.check_data(self._given_val)
        self._is_resumable = card.resumable or options.storage is not None
        self._val = self._resumable(fastest(self._given_val, self.device))
        self._kept: tuple[int, float, dict[str, Any]] | None = None  # A trial, score and weights.

    @functools.cached_property
    def identity(self) -> dict[str, str]:
        options, space = self.options, self._space
        search = f"{options.epochs_per_trial} epochs a trial\nlr_scaling {self.problem.scales_lr}\n"
        return {
            **_identity.of_training(self.model, self.trainable.loader, self.trainable.loss_fn),
            "validation data set": _identity.of_data(self._given_val),
            "metric": f"{_identity.of_function(options.metric).lower()}, to {self.card.direction}",
            "seed": str(self.card.seed),
            "search": search + (_core.space_text(space) if space else "the default space"),
        }

    def _resumable(self, loader: Loader) -> Loader:
        return make_resumable(loader) if self._is_resumable else loader

    def fresh_model(self) -> nn.Module:
        return _retype(_copy_of(self.trainable.model), SyncBatchNorm, nn.SyncBatchNorm)

    def score(self, model: nn.Module, loader: Loader | None = None) -> float:
        """Return the metric on the validation data, with no label smoothing or augmentation."""
        if loader is None:
            loader = self._given_val if callable(self.options.metric) else self._val
        return evaluate(model, loader, self.options.metric, loss_fn=self.trainable.loss_fn)

    def require_finite_data(self) -> None:
        self.trainable.require_finite_data()
        require_finite(self._given_val, "validation")

    def _train(self, params: Params, at_rung: Any, should_stop: Any) -> tuple[Learner, float]:
        recipe = _core.recipe_for(params, self.problem, self.options.epochs_per_trial, 1)
        model, loss_fn = _copy_of(self.model), self.trainable.training_loss(recipe)
        loader = fastest(with_spare_sampler(self.trainable.loader), self.device, recipe.batch_size)
        parts = model, self._resumable(loader), fused(model, make_optimizer(model, recipe)), loss_fn
        learner = Learner(*parts, recipe, self.card.seed, is_trial=True)
        learner.score, check = self.score, self.require_finite_data
        return learner, _core.train_trial(learner, recipe, at_rung, should_stop, check)

    def _objective(self, keeps_weights: bool, trial: optuna.Trial) -> float:
        is_plain, pruned = self._space is None and trial.number == 0, False

        def at_rung(rung: int, score: float) -> bool:
            nonlocal pruned
            with warnings.catch_warnings():  # Optuna warns when an interrupted trial reports again.
                warnings.simplefilter("ignore")
                trial.report(score, rung)
            pruned = rung < _core.RUNGS and trial.should_prune() and not is_plain
            return not pruned

        try:
            learner, score = self._train(trial.params, at_rung, self._coordinator.is_stopped)
        finally:
            native.release_cached_memory(self.device)
        if pruned:
            raise optuna.TrialPruned
        leads = not self._kept or _core.is_better(score, self._kept[1], self.card.direction, 0)
        if keeps_weights and leads:
            learner.keep_best()
            self._kept = trial.number, score, learner.best
        return score

    def _standard_params(self) -> Params | None:
        try:
            found = self.trainable.find_lr(_core.standard_recipe(), self.card.seed)
        except BadData:
            raise
        except Exception:  # A trial will meet the same error, and report it.
            return None
        return _core.standard_params(self.problem, found.lr)

    def _space_around(self, params: Params) -> _space.Distributions:
        space = self._space or _core.widened(_core.default_space(self.problem), params)
        return _space.of_recipes(space)

    def open(self, storage: Any, name: Any = None, resume: bool = True, pruner: Any = None) -> None:
        """Open `study`. The arguments are as `tune` takes them."""
        self._coordinator = Coordinator(self.peers, stops_on_signal=storage is not None)
        self._is_in_store = storage is None and self.peers.size > 1
        identity = {} if storage is None else self.identity
        options = {"direction": self.card.direction, "pruner": pruner or Halving()}
        self.study: optuna.Study = open_study(
            storage, name, identity, resume, self._coordinator, **options
        )

    def _detach_study(self) -> None:
        self.study = in_memory(self.study) if self._is_in_store else self.study

    def run(self, keeps_weights: bool) -> Params:
        """Run the trials that the study still lacks, and return the best parameters."""
        search = Search(
            self.study, self.options.trials, self.card.seed, self._coordinator, self.log
        )
        search.space_around, search.fatal = self._space_around, (BadData,)
        if self._space is None:
            search.firsts = lambda: _core.plain_params(self.problem), self._standard_params
        search.run(functools.partial(self._objective, keeps_weights))
        self._detach_study()
        _core.announce_best(
            self.metric_name, self.study.best_value, self.study.best_params, self.log
        )
        return self.study.best_params

    def use_best_trial(self) -> None:
        """Make `model` the best trial's. A trial of an earlier run is trained again for that."""
        model, kept = self.fresh_model(), self._kept
        weights = kept[2] if kept and kept[0] == self.study.best_trial.number else None
        owners = _group.all_gather(bool(weights)) if self.peers.size > 1 else [bool(weights)]
        if not any(owners):
            learner, _ = self._train(self.study.best_params, lambda *_: True, None)
            weights = learner.model.state_dict()
        if weights:
            model.load_state_dict(weights)
        if self.peers.size > 1:
            _group.broadcast([*model.parameters(), *model.buffers()], owners.index(max(owners)))
        self.model = model
