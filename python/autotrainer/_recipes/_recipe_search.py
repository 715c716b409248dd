"""The search for a torch model's recipe, which `tune` returns and `fit` then trains."""

import functools
import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn

from autotrainer import _core, metrics
from autotrainer._base import _compat
from autotrainer._base._log import make_log
from autotrainer._base._native import native
from autotrainer._data._batch_source import with_spare_sampler
from autotrainer._data._loader import Loader, require_loader
from autotrainer._data._resumable import make_resumable
from autotrainer._data._rewinding import name_single_pass
from autotrainer._data._sampling import BadData, require_finite
from autotrainer._data._splitting import unsplit
from autotrainer._loop._evaluate import evaluate
from autotrainer._model._losses import LossState, copy_with_loss
from autotrainer._model._modules import load_weights, make_room_for, require_module, unwrap
from autotrainer._model._placing._host_inputs import place
from autotrainer._parallel import _group
from autotrainer._recipes import _identity, _state_file
from autotrainer._recipes._hooks import RunHooks
from autotrainer._recipes._learner import Learner
from autotrainer._recipes._recipe_optimizer import fused, make_optimizer
from autotrainer._recipes._trainable import Trainable, fastest, join_job
from autotrainer._study import _space
from autotrainer._study._coordinator import Coordinator
from autotrainer._study._journal import in_memory, open_study, optuna
from autotrainer._study._search import Params, Search

_COPIES = (
    ". Trials train copies, so a loss that reads the model must hold it, as a module or closure"
)


class _Kept(NamedTuple):
    """The best trial so far."""

    number: int
    score: float
    weights: dict[str, Any]
    loss_state: dict[str, Any]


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


def _copies(model: nn.Module, loss: Any) -> tuple[Any, ...]:
    try:
        return copy_with_loss(model, loss)
    except (TypeError, RuntimeError) as error:
        raise TypeError(
            "Each trial needs a copy of the model, and of a loss with parameters, and "
            f"copy.deepcopy fails ({error}). Keep files and locks out of their attributes."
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
        require_module(model)
        self.given_loss = LossState(options.loss, unwrap(model))  # It gets the result's state.
        model, loss = _copies(unwrap(model), options.loss)
        super().__init__(card, model, join_job(model))
        place(_retype(model, nn.SyncBatchNorm, SyncBatchNorm), self.device)
        self.log, self.peers = make_log(), _group.peers()
        self.trainable = Trainable(model, unsplit(train), loss, self.log)
        self.trainable.name_untrained(advice=_COPIES)
        name_single_pass(self.trainable.loader)
        self._loss = LossState(self.trainable.loss_fn, model)
        if self.peers.size > 1:
            _group.broadcast(
                [*model.parameters(), *model.buffers(), *self._loss.tensors().values()]
            )
        self.initial_loss = self._loss.read()
        self.problem, self._given_val = self.trainable.problem(card.lr_scaling), unsplit(val)
        if self._space is not None:
            _core.validate_space(self._space, self.problem)
        if options.sanity:
            self.trainable.check_data(self._given_val)
        self._is_resumable = card.resumable or options.storage is not None
        self._val = self._resumable(fastest(self._given_val, self.device))
        self._kept: _Kept | None = None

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

    def _fresh_parts(self, recipe: _core.Recipe) -> tuple[nn.Module, Any, Any]:
        """Return a copy of the model with its training loss and its validation loss, which has no
        label smoothing. All are in their initial state."""
        self._loss.write(self.initial_loss)
        model, loss_fn = _copies(self.trainable.model, self.trainable.loss_fn)
        smoothing = recipe.label_smoothing
        return model, loss_fn.smoothed(smoothing) if smoothing else loss_fn, loss_fn

    def fresh_parts(self, recipe: _core.Recipe) -> tuple[nn.Module, Any, Any]:
        """Return the same for training on all ranks together."""
        model, *losses = self._fresh_parts(recipe)
        return _retype(model, SyncBatchNorm, nn.SyncBatchNorm), losses[0], losses[1]

    def adopt(self, weights: dict[str, Any], loss_state: dict[str, Any]) -> None:
        """Make `model` a copy with these weights, and give the user's loss this state."""
        self.model, _, self.loss_fn = self.fresh_parts(_core.Recipe())
        if weights:
            load_weights(self.model, weights)
        for state in (LossState(self.loss_fn, self.model), self.given_loss):
            state.write(loss_state)

    def score(self, model: nn.Module, loss_fn: Any, loader: Loader | None = None) -> float:
        """Return the metric on the validation data, with no augmentation."""
        if loader is None:
            loader = self._given_val if callable(self.options.metric) else self._val
        return evaluate(model, loader, self.options.metric, loss_fn=loss_fn)

    def require_finite_data(self) -> None:
        self.trainable.require_finite_data()
        require_finite(self._given_val, "validation")

    def _train(self, params: Params, at_rung: Any, should_stop: Any) -> tuple[Learner, float]:
        recipe = _core.recipe_for(params, self.problem, self.options.epochs_per_trial, 1)
        model, loss_fn, plain_loss = self._fresh_parts(recipe)
        loader = fastest(with_spare_sampler(self.trainable.loader), self.device, recipe.batch_size)
        optimizer = fused(model, make_optimizer(model, recipe, loss_fn))
        parts = model, self._resumable(loader), optimizer, loss_fn
        learner = Learner(*parts, recipe, self.card.seed, is_trial=True)
        learner.score = functools.partial(self.score, loss_fn=plain_loss)
        check = self.require_finite_data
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
        leads = not self._kept or _core.is_better(score, self._kept.score, self.card.direction, 0)
        if keeps_weights and leads:
            learner.keep_best()
            self._kept = _Kept(trial.number, score, learner.best, learner.best_loss)
        return score

    def _standard_params(self) -> Params | None:
        self._loss.write(self.initial_loss)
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
        best = self.study.best_trial
        kept = self._kept if self._kept and self._kept.number == best.number else None
        owners = _group.all_gather(bool(kept)) if self.peers.size > 1 else [bool(kept)]
        weights, loss_state = (kept.weights, kept.loss_state) if kept else ({}, {})
        if not any(owners):
            learner, _ = self._train(best.params, lambda *_: True, None)
            weights, loss_state = learner.model.state_dict(), learner.loss_state.read()
        owner = owners.index(max(owners))
        if self.peers.size > 1:
            loss_state = _group.all_gather(loss_state)[owner]
        self.adopt(weights, loss_state)
        if self.peers.size > 1:
            buffers = _state_file.on_host(dict(self.model.named_buffers()))
            make_room_for(self.model, _group.all_gather(buffers)[owner])
            _group.broadcast([*self.model.parameters(), *self.model.buffers()], owner)
