"""Implements `prepare` for a torch model: plan or measure settings, then apply them."""

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from autotrainer import _core
from autotrainer._base._native import native
from autotrainer._base._ranks import world_size
from autotrainer._data._loader import Loader, move_only_if_needed, require_loader
from autotrainer._data._splitting import split_for_training, whole_of
from autotrainer._model._batches import LossFn
from autotrainer._model._modules import require_module
from autotrainer._parallel import _launch
from autotrainer._speed._batch_size import with_grown_batch
from autotrainer._speed._setup import Setup, budget_of, make_request


def _check_arguments(dataloader: object, optimizer: object, measures: bool) -> None:
    if dataloader is not None:
        require_loader(dataloader)
    elif measures:
        raise ValueError(
            "autotune measures on real batches. Pass the dataloader, or call "
            "autotrainer.autotune(model, example_batch)."
        )
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        raise TypeError(f"Expected a torch.optim.Optimizer, not {type(optimizer).__name__}.")


def launch_for(model: nn.Module) -> None:
    """Relaunch on every GPU, unless the script has split the model or chosen its GPU."""
    require_module(model)
    is_unplaced = all(p.is_cpu or p.device == torch.device("cuda", 0) for p in model.parameters())
    if is_unplaced and not isinstance(model, nn.DataParallel):
        _launch.auto_launch(torch.cuda.device_count() if torch.cuda.is_available() else 0)


def prepare_module(
    model: nn.Module,
    dataloader: Loader | None,
    optimizer: Optimizer | None,
    *,
    settings: _core.Settings | None = None,
    is_our_loop: bool = False,
    loss_fn: LossFn | None = None,
    max_bs: int = 4096,
    auto_launch: bool = True,
    autotune: bool | str | float = False,
    **switches: Any,
) -> Any:
    """Do the work of `prepare`. A replay gives the `settings` that an earlier run chose."""
    if isinstance(dataloader, Optimizer) and optimizer is None:
        dataloader, optimizer = None, dataloader
    budget = budget_of(autotune)
    measures = budget is not None
    request = make_request(**switches, autotune=measures, sets_max_bs=max_bs != 4096)
    _check_arguments(dataloader, optimizer, measures)
    if auto_launch:
        launch_for(model)
    setup = Setup(model, loss_fn, request)
    setup.add_optimizer(optimizer, averages_outside=is_our_loop)
    source = None if dataloader is None else setup.add_loader(whole_of(dataloader))
    plan = setup.plan()
    if source and plan.grow_batch:
        grown = with_grown_batch(model, source, loss_fn, max_bs, setup.log)
        source = setup.add_loader(grown)
        plan = setup.plan()  # Larger batches fit fewer workers.
    _core.announce(plan, setup.log)
    if settings is not None:
        settings = setup.restricted(settings)
    elif source and budget:
        settings = setup.search_loop(source, budget).config
    else:
        settings = plan.settings
    # Rules leave lower precision to `train_step` and `autocast_context`, which have a scaler.
    model = setup.apply(settings, with_precision=not request.follows_rules)
    if not setup.keeps_earlier_choice:
        native.set_prepared_precision(settings.precision if setup.device.type == "cuda" else "fp32")
    loader = source.prepared(settings.loader, setup.device) if source else None
    if loader is not None and world_size() > 1:
        loader = split_for_training(loader, setup.log)
    if loader is not None and setup.script_has_placed and not is_our_loop:
        move_only_if_needed(loader)
    given = tuple(part for part in (model, loader, optimizer) if part is not None)
    return given if len(given) > 1 else model
