"""`train` and `tune`, which load only the framework that the model is of."""

from typing import Any

from autotrainer import _core, metrics
from autotrainer._base._frameworks import is_estimator, is_keras, is_torch
from autotrainer._base._log import make_log, name_ignored
from autotrainer._base._ranks import PathLike, card_file, require_writable


class _Unchosen(str):
    """A default that can be told from the same word given by the user."""


_LOSS = _Unchosen("loss")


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

    It takes a torch model with a loader or with inputs and `y`; an estimator with inputs and `y`;
    a dict of parameters with a DMatrix or a LightGBM Dataset; or a Keras model. `patience` stops
    it after that many epochs without a lower training loss. A torch model's training card, for
    `replay`, goes to `card` or else beside `save_path`.
    """
    loop = _core.LoopOptions(recipe=_core.Recipe(epochs=epochs), patience=patience)
    loop.validate()
    require_writable(save_path)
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

    recipe, card = (lr, loss_fn, optimizer), card_file(card, save_path)
    return train_module(model, loader_of(model, loader, y), loop, recipe, save_path, card)


def tune(
    model: Any,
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
    metric: metrics.Metric = _LOSS,
    direction: str = "auto",
    resume: bool = False,
    sanity: bool = True,
    scoring: Any = None,
    n_jobs: int | None = None,
) -> tuple[Any, dict[str, Any], Any]:
    """Search for a recipe, or for an estimator's parameters. The model is left alone.

    Returns the best trial's model, its parameters and the Optuna study. A torch model takes two
    loaders. An estimator takes two pairs (X, y), and is judged by `scoring`, `metric` or its own
    `score`, on `n_jobs` cores.
    """
    _core.check_search(trials, epochs_per_trial)
    require_writable(save_path)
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
        return search.run(trials, storage, study_name, resume, save_path)
    from autotrainer._recipes._fit import tune_module
    from autotrainer._recipes._recipe_search import SearchOptions

    name_ignored("they are for estimators", scoring=scoring is not None, n_jobs=n_jobs is not None)
    options = SearchOptions(
        trials, epochs_per_trial, space, loss, seed, verbose, lr_scaling, metric, direction, sanity
    )
    return tune_module(model, train, val, options, save_path, storage, study_name, resume, pruner)
