"""`train` and `tune`, which load only the framework that the model is of."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, overload

from autotrainer import _core
from autotrainer._base._frameworks import is_estimator, is_keras, is_torch, takes_a_model
from autotrainer._base._log import make_log, name_ignored, quiet_unless
from autotrainer._base._ranks import PathLike, rank
from autotrainer._recipes._start import local_path, start_run

if TYPE_CHECKING:
    from optuna import Study

Model = TypeVar("Model")


class _Unchosen(str):
    """A default that can be told from the same word given by the user."""


_LOSS = _Unchosen("loss")


@overload
def train(
    model: dict[str, Any],
    loader: Any,
    *,
    epochs: int = ...,
    lr: float | None = ...,
    patience: int | None = ...,
    save_path: PathLike | None = ...,
) -> Any: ...
@overload
def train(
    model: Model,
    loader: Any = ...,
    y: Any = ...,
    *,
    epochs: int = ...,
    lr: float | None = ...,
    loss_fn: Any = ...,
    optimizer: Any = ...,
    patience: int | None = ...,
    save_path: PathLike | None = ...,
    card: PathLike | None = ...,
) -> Model: ...
@takes_a_model
def train(
    model: Any,
    loader: Any = None,
    y: Any = None,
    *,
    epochs: int = 10,
    lr: float | None = None,
    loss_fn: Any = None,
    optimizer: Any = None,
    patience: int | None = None,
    save_path: PathLike | None = None,
    card: PathLike | None = None,
) -> Any:
    """Train a model in place, with the recipe that `auto` would choose, and return it.

    Args:
        model: A torch or Keras model, an estimator, or a dict of parameters for a new booster.
        loader, y: A loader or a data set, or inputs with their targets. A booster takes a DMatrix
            or a LightGBM Dataset.
        epochs, patience: Stop after `epochs`, or after `patience` without a lower training loss.
        lr, loss_fn, optimizer: As `auto`'s `lr`, `loss` and `optimizer`. By default each is chosen.
        save_path: A file for the result. A torch model writes its state dict, and any other
            the format that the suffix names.
        card: A file for a torch model's card, which `replay` reads. By default beside `save_path`.
    """
    save_path = local_path(save_path)
    described = _core.Card(source="train", epochs=epochs, patience=patience)
    run = start_run(described, save_path=save_path, card=card if card and is_torch(model) else None)
    chosen = {"loss_fn": loss_fn is not None, "optimizer": optimizer is not None}
    if not is_torch(model):
        name_ignored("only a torch model has one", card=card is not None)
    if is_keras(model):
        from autotrainer._adapters._tensorflow import train_keras

        return train_keras(model, loader, y, epochs, lr, loss_fn, optimizer, patience, save_path)
    if isinstance(model, dict):
        from autotrainer._adapters._boosting import train_booster

        name_ignored("a booster takes them from its parameters", **chosen, y=y is not None)
        return train_booster(model, loader, epochs, lr, patience, save_path)
    if is_estimator(model):
        from autotrainer._adapters._estimators import train_estimator

        chosen.update(epochs=epochs != 10, lr=lr is not None, patience=patience is not None)
        name_ignored("an estimator takes them from its own parameters", **chosen)
        return train_estimator(model, loader, y, save_path)
    from autotrainer._recipes._train import loader_of, train_module

    train_module(run, model, loader_of(model, loader, y), lr, loss_fn, optimizer)
    return model


@takes_a_model
def tune(
    model: Model,
    train: Any,
    val: Any,
    *,
    trials: int = 20,
    epochs_per_trial: int = 3,
    space: dict[str, Any] | None = None,
    loss: Any = None,
    seed: int = 0,
    verbose: bool = True,
    storage: Any = None,
    study_name: str | None = None,
    pruner: Any = None,
    lr_scaling: str = "auto",
    save_path: PathLike | None = None,
    metric: str | Callable[..., float] = _LOSS,
    direction: str = "auto",
    resume: bool = False,
    sanity: bool = True,
    scoring: Any = None,
    n_jobs: int | None = None,
) -> tuple[Model, dict[str, Any], "Study"]:
    """Search for a recipe, or for an estimator's parameters. The model is left alone.

    Returns a new model as the best trial trained it, that trial's parameters, and the Optuna study.

    Args:
        model, train, val: A torch model with two loaders, or an estimator with two pairs (X, y).
        trials, epochs_per_trial: The number of trials, and the length of a torch model's.
        space: {name: ("loguniform" | "uniform" | "int", low, high) | ("categorical", [...])}.
        loss: A name or a function. By default it is inferred from the outputs and the targets.
        metric: What judges a trial: a metric's name, or a function of (model, validation data).
        direction: "minimize" or "maximize". "auto" minimizes the loss, and maximizes all else.
        seed, verbose: The seed of the whole search, and whether to print more than warnings.
        storage, study_name: A journal's path, a database URL or an Optuna storage; and its study.
        resume: Whether to go on with the trials that the storage has.
        pruner: An Optuna pruner. By default a trial goes on while it is in the best third.
        lr_scaling: "auto" scales the rate with the batch size, and "none" does not.
        save_path: A file for the best model. A torch model writes its state dict.
        sanity: Whether to check samples of the data, and warn of what looks wrong.
        scoring, n_jobs: For an estimator, scikit-learn's scoring and the number of cores to use.
    """
    from autotrainer._study._journal import hold_study, storage_path

    save_path = local_path(save_path)
    _core.check_search(trials, epochs_per_trial)
    _core.check_outputs({"storage": storage_path(storage), "saved model": save_path}, {}, rank())
    if resume and storage is None:
        raise ValueError("resume needs the journal to resume from. Pass storage too.")
    if is_estimator(model):
        from autotrainer._adapters._estimator_search import EstimatorSearch

        given = {"loss": loss is not None, "pruner": pruner is not None}
        given.update(epochs_per_trial=epochs_per_trial != 3, lr_scaling=lr_scaling != "auto")
        name_ignored("they are for torch models", **given)
        chosen = None if isinstance(metric, _Unchosen) else metric
        search = EstimatorSearch(model, train, val, space, seed, n_jobs, make_log(verbose))
        search.judge_by(scoring, chosen, direction)
        with hold_study(storage if rank() == 0 else None, study_name, _core.Peers()):
            return search.run(trials, storage, study_name, resume, save_path)
    from autotrainer._recipes._hooks import reproducible
    from autotrainer._recipes._recipe_search import RecipeSearch, SearchOptions, search_card

    name_ignored("they are for estimators", scoring=scoring is not None, n_jobs=n_jobs is not None)
    options = SearchOptions(loss, metric, trials, epochs_per_trial, space, sanity, storage)
    card, watch = search_card(options, seed, direction, lr_scaling), storage is not None
    with quiet_unless(verbose), _core.SignalWatch(watch), reproducible(card.seed, train, val):
        recipes = RecipeSearch(card, model, train, val, options)
        with hold_study(storage, study_name, recipes.peers):
            recipes.open(storage, study_name, resume, pruner)
            params = recipes.run(keeps_weights=True)
        recipes.use_best_trial()
    if save_path is not None:
        recipes.save_weights(save_path)
    return recipes.model, params, recipes.study
