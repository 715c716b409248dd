"""`fit`: search, then train the winner, and survive being stopped at any point."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from autotrainer import _core, metrics, preempt
from autotrainer._base._log import is_verbose, quiet_unless
from autotrainer._base._ranks import PathLike, card_file, require_writable
from autotrainer._data._loader import Loader, require_loader
from autotrainer._data._resumable import make_resumable
from autotrainer._loop._monitors import TrainingMonitor
from autotrainer._loop._optimizers import is_fused
from autotrainer._model._modules import has_batch_norm, state_dict
from autotrainer._model._random import seeded
from autotrainer._model._undo import Undo
from autotrainer._parallel._together import save0
from autotrainer._recipes import _state_file
from autotrainer._recipes._cards import Recorder, loop_of, name_or_function
from autotrainer._recipes._learner import Learner
from autotrainer._recipes._recipe_optimizer import fused, make_optimizer
from autotrainer._recipes._recipe_search import RecipeSearch, SearchOptions
from autotrainer._recipes._trainable import fastest, name_shortcuts
from autotrainer._speed._setup import budget_of
from autotrainer._study._journal import optuna
from autotrainer._study._search import Params


@contextmanager
def _own_world(seed: int, *loaders: object) -> Iterator[None]:
    """The run follows from its seed alone, and the program's random streams go on afterwards."""
    with seeded(int(seed) % 2**64, *loaders), torch.enable_grad():
        yield


def _training_loader(search: RecipeSearch, recipe: _core.Recipe) -> Loader:
    """Batch norm cannot train on the one sample that a short last round may leave a rank."""
    loader, ranks = search.trainable.loader, search.peers.size
    size = recipe.batch_size or search.problem.batch_size
    reason = search.problem.resizable and _core.lone_samples(search.problem.samples, size, ranks)
    if has_batch_norm(search.trainable.model) and reason and not loader.drop_last:
        search.log.info(reason)
        return fastest(loader, search.device, size, drop_last=True)
    return fastest(loader, search.device, size)


def _final_learner(
    search: RecipeSearch, recipe: _core.Recipe, recorder: Recorder, autotune: Any
) -> Learner:
    model, loss_fn = search.fresh_model(), search.trainable.training_loss(recipe)
    loader, optimizer = _training_loader(search, recipe), make_optimizer(model, recipe)
    options = {
        **search.trainable.preparing(),
        "autotune": autotune,
        "fsdp": recorder.card.config.fsdp,
    }
    with quiet_unless(search.options.verbose):
        model, loader, optimizer = recorder.prepare(model, loader, optimizer, **options)
    loader = make_resumable(loader) if recorder.card.resumable else loader
    learner = Learner(model, loader, fused(model, optimizer), loss_fn, recipe, search.seed)
    name_shortcuts(search.trainable.loader, loader, is_fused(optimizer), search.log)
    learner.monitor = TrainingMonitor()
    return learner


def _open_checkpoints(
    search: RecipeSearch, path: Path
) -> tuple[_core.Checkpoints, _core.Saved | None, _state_file.State]:
    """The first one holds the initial weights, since the script may draw others next time."""
    checkpoints = _core.Checkpoints(path, search.identity, search.peers, search.log)
    model, saved = search.trainable.model, checkpoints.load()
    if saved is None:
        initial = {"model": model.state_dict()}
        checkpoints.save(
            {}, _core.Position(), lambda shards: _state_file.writer_of(initial, shards)
        )
        return checkpoints, None, {}
    state = _state_file.read(saved)
    model.load_state_dict(state["model"])
    return checkpoints, saved if saved.params else None, state


def _train_winner(
    search: RecipeSearch,
    recorder: Recorder,
    autotune: Any = False,
    checkpoints: _core.Checkpoints | None = None,
    saved: _core.Saved | None = None,
    state: _state_file.State | None = None,
) -> nn.Module:
    card, loop = recorder.card, loop_of(recorder.card)
    recipe = _core.recipe_from(card.recipe, search.problem, search.peers.size)
    recipe.epochs = recipe.epochs or card.epochs
    loop.recipe, loop.params, loop.progress_bar = recipe, card.recipe, bool(search.options.verbose)
    search.log.info(
        f"training the winner for up to {recipe.epochs} epochs, at a rate of {recipe.lr:.3g}"
    )
    try:
        learner = _final_learner(search, recipe, recorder, autotune)
        if saved and state:
            learner.resume(state)
            state.clear()
        start = saved.position if saved else _core.Position()
        recorder.follow(loop, start)
        search.learn(learner, loop, checkpoints, start, search.peers, search.log)
    except _core.NotFinite as error:
        if not learner.best:
            raise
        search.log.warn(f"{error} The best epoch before that is returned")
    model = search.fresh_model()
    model.load_state_dict(learner.best)
    return model


def _search_and_train(
    search: RecipeSearch, recorder: Recorder, checkpoint: Path | None, storage: Any, autotune: Any
) -> tuple[nn.Module, optuna.Study]:
    checkpoints, saved, state = (
        _open_checkpoints(search, checkpoint) if checkpoint else (None, None, {})
    )
    if checkpoint:
        search.make_exact()
    trials = 0 if saved else search.options.trials
    study = search.run(storage, None, True, None, keeps=False, trials=trials)
    recorder.card.recipe = saved.params if saved else study.best_params
    with Undo():  # The process-wide settings would make the next search round differently.
        return _train_winner(search, recorder, autotune, checkpoints, saved, state), study


def _card_of(options: SearchOptions, fsdp: bool, **members: Any) -> _core.Card:
    config = _core.TrainConfig()
    config.set("distributed.strategy", "fsdp" if fsdp else "ddp", "fit")
    return _core.Card(
        seed=int(options.seed) % 2**64,
        loss=name_or_function(options.loss),
        metric=name_or_function(options.metric),
        direction=metrics.resolve(options.metric, options.direction),
        lr_scaling=str(options.lr_scaling).lower() != "none",
        config=config,
        **members,
    )


def refit(
    recorder: Recorder, model: nn.Module, train: Loader, val: Loader, loss: Any, metric: Any
) -> nn.Module:
    """What `fit` did after its search."""
    card, scaling = recorder.card, "auto" if recorder.card.lr_scaling else "none"
    options = SearchOptions(
        1, 1, None, loss, card.seed, is_verbose(), scaling, metric, card.direction, False
    )
    with _own_world(card.seed, train, val):
        search = RecipeSearch(model, train, val, options)
        if card.resumable:
            search.make_exact()
        recorder.describe(search.trainable.model, search.device, search.identity)
        return _train_winner(search, recorder)


def _score_on_test(
    search: RecipeSearch, model: nn.Module, loader: Loader, study: optuna.Study
) -> None:
    score, name = search.score(model, loader), metrics.name_of(search.options.metric)
    for key in ("test_score", "test_loss") if name == "loss" else ("test_score",):
        study.set_user_attr(key, score)
    search.log.info(f"test {name}: {score:.4g}")


def fit(
    model: nn.Module,
    train_loader: Loader,
    val_loader: Loader,
    *,
    test_loader: Loader | None = None,
    trials: int = 20,
    epochs: int = 20,
    epochs_per_trial: int = 3,
    space: dict[str, Any] | None = None,
    loss: Any = None,
    patience: int | None = 5,
    min_delta: float = 0.0,
    save_path: PathLike | None = None,
    checkpoint: PathLike | None = None,
    study_storage: Any = None,
    seed: int = 0,
    verbose: bool = True,
    lr_scaling: str = "auto",
    metric: metrics.Metric = "loss",
    direction: str = "auto",
    sanity: bool = True,
    autotune: bool | str | float = False,
    fsdp: bool = False,
    card: PathLike | None = None,
) -> tuple[nn.Module, Params, optuna.Study]:
    """Search for a recipe, train it from the model's present weights, and stop early.

    Returns a copy of the model with the best epoch's weights, the winning parameters and the
    study. With `checkpoint`, SIGUSR1, SIGUSR2 and SIGTERM save the run and raise Preempted; after
    that or a crash, the same call resumes it. The training card, for `replay`, goes to `card`, or
    else beside `save_path` or the checkpoint.
    """
    options = SearchOptions(
        trials, epochs_per_trial, space, loss, seed, verbose, lr_scaling, metric, direction, sanity
    )
    stored = _core.checkpoint_path(Path(checkpoint).expanduser()) if checkpoint else None
    if study_storage is None and stored and _state_file.is_folder_shared():
        study_storage = f"{stored}.study"
    run = {"epochs": epochs, "patience": patience, "min_delta": min_delta}
    recorder = Recorder(_card_of(options, fsdp, **run, resumable=bool(stored)))
    loop_of(recorder.card)  # Bad options are refused now, and not after the search.
    budget_of(autotune)
    if test_loader is not None:
        require_loader(test_loader)
    require_writable(save_path)
    card = card_file(card, save_path, stored)
    with preempt._watching(bool(stored)), _own_world(seed, train_loader, val_loader, test_loader):
        search = RecipeSearch(model, train_loader, val_loader, options)
        if card:
            recorder.describe(search.trainable.model, search.device, search.identity)
        trained, study = _search_and_train(search, recorder, stored, study_storage, autotune)
        if save_path is not None:
            save0(state_dict(trained), save_path)
        recorder.write(card, search.log)
        if test_loader is not None:
            _score_on_test(search, trained, test_loader, study)
    return trained, recorder.card.recipe, study


def tune_module(
    model: nn.Module,
    train: Loader,
    val: Loader,
    options: SearchOptions,
    save_path: PathLike | None,
    storage: Any,
    *journal: Any,
) -> tuple[nn.Module, Params, optuna.Study]:
    with preempt._watching(storage is not None), _own_world(options.seed, train, val):
        search = RecipeSearch(model, train, val, options)
        study = search.run(storage, *journal, keeps=True, trials=options.trials)
        best = search.best_model(study)
    if save_path is not None:
        save0(state_dict(best), save_path)
    return best, study.best_params, study
