"""`prepare`: the one line."""

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from autotrainer import _core, _launch
from autotrainer._batch_size import with_grown_batch
from autotrainer._batches import LossFn
from autotrainer._loader import Loader, require_loader
from autotrainer._native import native
from autotrainer._ranks import world_size
from autotrainer._setup import Setup, make_request, parse_budget
from autotrainer._sharding import split_for_training, whole_of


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


def _may_spread_by_itself(model: object) -> bool:
    """Not one that the script has split over GPUs, or has put on one of its choice."""
    if not isinstance(model, nn.Module) or isinstance(model, nn.DataParallel):
        return False
    return all(p.is_cpu or p.device == torch.device("cuda", 0) for p in model.parameters())


def _apply_rules(setup: Setup, settings: _core.Settings) -> nn.Module:
    """Rules leave lower precision to `train_step` and `autocast_context`, which have a scaler."""
    precision, settings.precision = settings.precision, "fp32"
    native.set_prepared_precision(precision)
    return setup.apply(settings)


def prepare(
    model: nn.Module,
    dataloader: Loader | None = None,
    optimizer: Optimizer | None = None,
    *,
    optimize: bool = True,
    amp: bool | None = None,
    auto_bs: bool = False,
    loss_fn: LossFn | None = None,
    max_bs: int = 4096,
    compile: bool = False,
    compile_mode: str = "default",
    fsdp: bool = False,
    cpu_offload: bool = False,
    static_graph: bool = False,
    find_unused_parameters: bool = False,
    auto_launch: bool = True,
    autotune: bool | str | float = False,
    gradient_checkpointing: bool = False,
    activation_offload: bool = False,
) -> Any:
    """Make a training loop faster without changing its recipe, and say what was done.

    Returns what it was given, in order: a bare model, or a tuple. The optimizer is the same
    object, and in one process so is the model. With `autotune` (True, "fast", "balanced", "max" or
    seconds) it measures which settings are fastest, and `last_report()` has every trial. Otherwise
    fixed rules apply on a GPU, and nothing changes on a CPU.

    In a job of several ranks, the model comes back under DDP or, with `fsdp`, sharded, and the
    loader yields this rank's share of each epoch. With several GPUs and no job, `auto_launch`
    reruns the script once for each, and this call does not return.
    """
    if isinstance(dataloader, Optimizer) and optimizer is None:
        dataloader, optimizer = None, dataloader
    measures = autotune is not False and autotune is not None
    budget = parse_budget(autotune if measures and autotune is not True else "fast")
    request = make_request(
        optimize=optimize,
        amp=amp,
        compile=compile,
        compile_mode=compile_mode,
        auto_bs=auto_bs,
        fsdp=fsdp,
        cpu_offload=cpu_offload,
        static_graph=static_graph,
        find_unused_parameters=find_unused_parameters,
        gradient_checkpointing=gradient_checkpointing,
        activation_offload=activation_offload,
        autotune=measures,
    )
    _check_arguments(dataloader, optimizer, measures)
    if auto_launch and _may_spread_by_itself(model):
        _launch.auto_launch(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    setup = Setup(model, loss_fn, request)
    setup.add_optimizer(optimizer)
    feed = None if dataloader is None else setup.add_loader(whole_of(dataloader))
    plan = setup.plan()
    if feed and plan.grow_batch:
        grown = with_grown_batch(model, feed, loss_fn, max_bs, setup.log)
        feed = setup.add_loader(grown)
        plan = setup.plan()  # Larger batches fit fewer workers.
    _core.announce(plan, setup.log)
    settings = plan.settings
    if feed and measures:
        settings = setup.search(feed.example, feed, budget, cache=True).config
        model = setup.apply(settings)
        native.set_prepared_precision(settings.precision if setup.device.type == "cuda" else "fp32")
    else:
        model = _apply_rules(setup, settings)
    loader = feed.prepared(settings.loader, setup.device) if feed else None
    if loader is not None and world_size() > 1:
        loader = split_for_training(loader, setup.log)
    given = tuple(part for part in (model, loader, optimizer) if part is not None)
    return given if len(given) > 1 else model
