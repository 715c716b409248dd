"""`fit`: the hooks by which the core's Run searches for a recipe and trains the winner."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from torch import nn

from autotrainer import _core
from autotrainer._base._log import quiet_unless
from autotrainer._base._ranks import PathLike
from autotrainer._data._loader import Loader, require_loader
from autotrainer._data._resumable import make_resumable
from autotrainer._loop._optimizers import is_fused
from autotrainer._model._batches import LossFn
from autotrainer._model._modules import has_batch_norm, load_weights, unwrap
from autotrainer._model._undo import Undo
from autotrainer._recipes import _state_file
from autotrainer._recipes._hooks import reproducible
from autotrainer._recipes._learner import Learner
from autotrainer._recipes._recipe_optimizer import fused, make_optimizer
from autotrainer._recipes._recipe_search import RecipeSearch, SearchOptions, search_card
from autotrainer._recipes._start import start_run
from autotrainer._recipes._trainable import fastest, name_shortcuts
from autotrainer._speed._live._enable import stop_tuning
from autotrainer._speed._setup import budget_of, is_live
from autotrainer._study._journal import optuna

Model = TypeVar("Model", bound=nn.Module)


class FitHooks(RecipeSearch):
    """A search whose winner is then trained. `model` ends as a copy with the best weights."""

    def collect_initial_weights(self, shards: Path) -> Callable[[Path], None]:
        state = {"model": self.model.state_dict(), "loss": self.initial_loss}
        return _state_file.writer_of(state, shards)

    def load_initial_weights(self, saved: _core.Saved) -> None:
        state = _state_file.read(saved)
        load_weights(self.model, state["model"])
        self.initial_loss.update(state.get("loss", {}))

    def search(self, journal: Path | None) -> dict[str, Any]:
        self._open_journal(journal)
        return self.run(keeps_weights=False)

    def load_search(self, journal: Path | None) -> None:
        self._open_journal(journal)
        self._detach_study()

    def _open_journal(self, default: Path | None) -> None:
        takes_default = self.options.storage is None and _core.is_checkpoint_folder_shared()
        self.open(default if takes_default else self.options.storage)

    def _training_loader(self, size: int) -> Loader:
        loader, samples = self.trainable.loader, self.problem.samples
        may_drop = self.problem.resizable and has_batch_norm(self.model) and not loader.drop_last
        if may_drop and _core.must_drop_last(samples, size, self.peers.size, self.log):
            return fastest(loader, self.device, size, drop_last=True)
        return fastest(loader, self.device, size)

    def make_learner(self, recipe: _core.Recipe, settings: _core.Settings | None) -> Learner:
        (model, loss_fn, plain_loss), card = self.fresh_parts(recipe), self.card
        loader = self._training_loader(recipe.batch_size or self.problem.batch_size)
        options = self.trainable.prepare_options()
        options["loss_fn"] = plain_loss
        options.update(autotune=self.options.autotune or card.autotuned, fsdp=card.config.fsdp)
        optimizer = make_optimizer(model, recipe, loss_fn)
        model, loader, optimizer = self._prepare(settings, model, loader, optimizer, **options)
        loader = make_resumable(loader) if card.resumable else loader
        self.learner = Learner(model, loader, fused(model, optimizer), loss_fn, recipe, card.seed)
        self.learner.score = functools.partial(self.score, loss_fn=plain_loss)
        name_shortcuts(self.trainable.loader, loader, is_fused(optimizer), self.log)
        return self.learner

    def use_best_weights(self) -> None:
        self.adopt(self.learner.best, self.learner.best_loss)

    def score_on_test(self, loader: Loader) -> None:
        score = self.score(self.model, self.loss_fn, loader)
        for key in ("test_score", "test_loss") if self.metric_name == "loss" else ("test_score",):
            self.study.set_user_attr(key, score)
        self.log.info(f"test {self.metric_name}: {score:.4g}")


def fit(
    model: Model,
    train_loader: Loader,
    val_loader: Loader,
    *,
    test_loader: Loader | None = None,
    trials: int = 20,
    epochs: int = 20,
    epochs_per_trial: int = 3,
    space: dict[str, Any] | None = None,
    loss: str | LossFn | None = None,
    patience: int | None = 5,
    min_delta: float = 0.0,
    save_path: PathLike | None = None,
    checkpoint: PathLike | None = None,
    study_storage: PathLike | optuna.storages.BaseStorage | None = None,
    seed: int = 0,
    verbose: bool = True,
    lr_scaling: str = "auto",
    metric: str | Callable[..., float] = "loss",
    direction: str = "auto",
    sanity: bool = True,
    autotune: bool | str | float = False,
    fsdp: bool = False,
    card: PathLike | None = None,
) -> tuple[Model, dict[str, Any], optuna.Study]:
    """Search for a recipe as `tune` does, and train the winner from the model's present weights.

    Returns a copy of the model with the best epoch's weights, the winning parameters and the study.
    A `loss` with parameters of its own is left with that epoch's values.

    Args:
        model, train_loader, val_loader: The model, which is left alone, and its data.
        test_loader: Data to score the result on, into `study.user_attrs["test_score"]`.
        epochs: The most epochs that the winner trains for.
        patience, min_delta: Stop after `patience` epochs without a gain of more than `min_delta`.
        save_path: A file for the result's state dict.
        checkpoint: A file that the same call resumes from, after a crash or a signal. SIGUSR1,
            SIGUSR2 and SIGTERM then save the run and raise Preempted.
        study_storage: `tune`'s `storage`, always resumed. By default it is beside the checkpoint.
        card: A file for the card that `replay` reads. By default it is beside one of those files.
        autotune, fsdp: As for `prepare`, in the winner's training. "live" tunes until the
            first checkpoint, which carries the choices.
        trials, epochs_per_trial, space, loss, metric, direction: As for `tune`.
        seed, verbose, lr_scaling, sanity: As for `tune`.
    """
    options = SearchOptions(loss, metric, trials, epochs_per_trial, space, sanity, study_storage)
    options.autotune = autotune
    described = search_card(options, seed, direction, lr_scaling)
    described.epochs, described.patience, described.min_delta = epochs, patience, min_delta
    described.autotuned = budget_of(autotune) is not None or is_live(autotune)
    described.config.fsdp = bool(fsdp)
    if test_loader is not None:
        require_loader(test_loader)
    stored = Path(checkpoint) if checkpoint else None
    paths = {"save_path": save_path, "checkpoint": stored, "card": card or None}
    with (
        quiet_unless(verbose),
        start_run(described, study_storage, **paths) as run,
        reproducible(run.card.seed, train_loader, val_loader, test_loader),
    ):
        hooks = FitHooks(run.card, model, train_loader, val_loader, options)
        with Undo():  # The process-wide settings would make the next search round differently.
            try:
                run.fit(hooks, hooks.peers)
            finally:
                if hasattr(hooks, "learner"):
                    stop_tuning(unwrap(hooks.learner.model))
        if test_loader is not None:
            hooks.score_on_test(test_loader)
    return hooks.model, run.card.recipe, hooks.study
