"""`replay`: a training card's run again, without its search."""

import copy
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from autotrainer import _core
from autotrainer._base._log import make_log, name_ignored, quiet_unless
from autotrainer._model._modules import require_module, unwrap
from autotrainer._model._random import seeded
from autotrainer._model._undo import Undo
from autotrainer._recipes._cards import Recorder

_UNUSED = {
    "config": ("loss", "metric", "optimizer"),
    "fit": ("optimizer", "workload"),
    "train": ("metric", "workload"),
}


@dataclass(frozen=True)
class Replay:
    """`exact` says whether each epoch's loss and score are the card's, bit for bit. `differences`
    has a line for each change of the environment, the settings, the model or the data."""

    model: nn.Module = field(repr=False)
    exact: bool
    differences: list[str]
    losses: list[float]
    scores: list[float]
    _text: str = field(repr=False)

    def __str__(self) -> str:
        return self._text


def _as_before(name: str, stored: Any, given: Any) -> Any:
    if given is None and stored == _core.A_FUNCTION:
        raise ValueError(f"The card's run had its own {name}. Pass it again, as {name}=.")
    return (stored or None) if given is None else given


def _rerun(recorder: Recorder, model: Any, train: Any, val: Any, **given: Any) -> nn.Module:
    card = recorder.card
    if card.source == "config":
        from autotrainer._runs._config_run import Run

        if model is not None:
            raise ValueError("The card is of a workload, which makes its own model. Pass none.")
        card.config = card.config.unsaved()
        return Run(recorder).train()
    if model is None:
        raise ValueError(
            f"The card was written by {card.source}(), and names no workload. In Python, call "
            "autotrainer.replay(card, model, train_loader, val_loader)."
        )
    require_module(model)
    loss = _as_before("loss", card.loss, given["loss"])
    if _core.choose("kind of card", card.source, ["fit", "train", "config"]) == "fit":
        from autotrainer._recipes._fit import refit

        metric = _as_before("metric", card.metric, given["metric"])
        return refit(recorder, model, train, val, loss, metric)
    from autotrainer._recipes._train import loader_of, train_recorded

    optimizer = _as_before("optimizer", card.recipe.get("optimizer"), given["optimizer"])
    lr: Any = card.recipe.get("lr")
    trained, optimizer = copy.deepcopy((unwrap(model), optimizer))
    train_recorded(
        recorder, trained, loader_of(model, train, val), lr, loss, optimizer, describes=True
    )
    return trained


def replay(
    card: str | os.PathLike[str],
    model: nn.Module | None = None,
    train_loader: Any = None,
    val_loader: Any = None,
    *,
    loss: Any = None,
    metric: Any = None,
    optimizer: Any = None,
    workload: str | os.PathLike[str] | None = None,
    verbose: bool = True,
) -> Replay:
    """Train as the card says, without searching, and say what differs. The model is left alone.

    For a card of `fit` or `train`, pass the model with its initial weights, the same data, and
    any loss, metric or optimizer of your own. A workload's card needs nothing, unless the
    `workload` file has moved.
    """
    original, rerun = (_core.read_card(Path(card).expanduser()) for _ in range(2))
    given = {"loss": loss, "metric": metric, "optimizer": optimizer, "workload": workload}
    unused = {name: given[name] is not None for name in _UNUSED.get(original.source, ())}
    name_ignored(f"a {original.source} card takes none", **unused)
    if workload is not None:
        rerun.workload = Path(workload).resolve()
    with Undo(), quiet_unless(verbose), seeded(rerun.seed):
        trained = _rerun(Recorder(rerun, original), model, train_loader, val_loader, **given)
    result = _core.compare(original, rerun)
    for line in str(result).splitlines():
        make_log(verbose).info(line)
    return Replay(
        trained, result.exact, result.differences, rerun.losses, rerun.scores, str(result)
    )
