"""`replay`, which repeats the run that a training card describes, without its search."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from autotrainer import _core
from autotrainer._base._log import make_log, quiet_unless
from autotrainer._base._ranks import PathLike
from autotrainer._model._batches import LossFn
from autotrainer._model._losses import copy_with_loss
from autotrainer._model._modules import require_module, unwrap
from autotrainer._model._undo import Undo
from autotrainer._recipes._hooks import reproducible
from autotrainer._recipes._train import loader_of, train_module
from autotrainer._runs._config_run import train_from_config


@dataclass(frozen=True)
class Replay:
    """The result of `replay`. `exact` says whether each epoch's loss and score are the card's, bit
    for bit. `differences` has a line for each change of environment, settings, model or data."""

    model: nn.Module = field(repr=False)
    exact: bool
    differences: list[str]
    losses: list[float]
    scores: list[float]
    _text: str = field(repr=False)

    def __str__(self) -> str:
        return self._text


def _rerun(run: _core.Run, model: Any, train: Any, val: Any, given: dict[str, Any]) -> Any:
    """Return the trained model. What is not in `given` is as the card names it."""
    card = run.card
    if card.source == "config":
        return train_from_config(run)
    require_module(model)
    loss = given.get("loss", card.loss or None)
    if card.source == "fit":
        from autotrainer._recipes._fit import FitHooks  # Only this kind of card needs Optuna.
        from autotrainer._recipes._recipe_search import SearchOptions

        # `fit` leaves the trained values in the loss that it is given.
        model, loss = copy_with_loss(unwrap(model), loss)
        options = SearchOptions(loss, given.get("metric", card.metric))
        with reproducible(card.seed, train, val):
            hooks = FitHooks(card, model, train, val, options)
            run.fit(hooks, hooks.peers)
        return hooks.model
    optimizer = given.get("optimizer", card.recipe.get("optimizer"))
    trained, loss, optimizer = copy_with_loss(unwrap(model), loss, optimizer)
    train_module(run, trained, loader_of(model, train, val), card.recipe.get("lr"), loss, optimizer)
    return trained


def replay(
    card: PathLike,
    model: nn.Module | None = None,
    train_loader: Any = None,
    val_loader: Any = None,
    *,
    loss: str | LossFn | None = None,
    metric: str | Callable[..., float] | None = None,
    optimizer: str | Optimizer | None = None,
    workload: PathLike | None = None,
    verbose: bool = True,
) -> Replay:
    """Train as the card says, without searching, and say what differs.

    Args:
        card: The file that `fit`, `train` or `autotrainer train` wrote. The last needs no more.
        model: The model with its initial weights. It is left alone.
        train_loader, val_loader: The data as before. After `train`, they may be inputs and targets.
        loss, metric, optimizer: Your own, if the card's run had them.
        workload: The workload's file, if it has moved.
        verbose: Whether to print more than warnings.
    """
    arguments = {"model": model, "loss": loss, "metric": metric, "optimizer": optimizer}
    given = {name: value for name, value in arguments.items() if value is not None}
    stored = _core.read_card(Path(card).expanduser())
    with Undo(), quiet_unless(verbose), reproducible(stored.seed):
        run = _core.Run.replaying(stored, set(given), workload, bool(verbose), make_log())
        trained = _rerun(run, model, train_loader, val_loader, given)
    result, curve = run.compare_with_original(), (run.card.losses, run.card.scores)
    return Replay(trained, result.exact, result.differences, *curve, str(result))
