"""`auto` and `find_lr`: a recipe without a search."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from autotrainer import _core
from autotrainer._base._log import make_log
from autotrainer._base._native import native
from autotrainer._base._ranks import world_size
from autotrainer._data._indices import length_of
from autotrainer._data._loader import Loader
from autotrainer._loop._optimizers import follow_parameters
from autotrainer._model._modules import is_spread, require_module, unwrap
from autotrainer._parallel import _group
from autotrainer._parallel._ddp import wrapper_of
from autotrainer._recipes._recipe_optimizer import make_optimizer
from autotrainer._recipes._trainable import Trainable, join_job
from autotrainer._speed._prepare import prepare
from autotrainer._speed._setup import place


def augment_batch(x: Any, strength: float) -> Any:
    """With s = min(strength, 0.5): mirror each image with probability s, and zero one square of it
    whose side is s of the shorter one. `x` itself if s <= 0, or if it is no 4-D float tensor."""
    return native.augment_batch(x, strength) if isinstance(x, Tensor) else x


def next_seed() -> int:
    """It follows the user's seed, without drawing from their stream."""
    with torch.random.fork_rng([]):
        return int(torch.empty((), dtype=torch.int64).random_())


def find_lr(
    model: nn.Module,
    dataloader: Loader,
    loss_fn: Any,
    *,
    optimizer_name: str = "adamw",
    min_lr: float = 1e-7,
    max_lr: float = 1.0,
    num_iters: int = 100,
) -> float:
    """Train at ever higher rates, and return a fifth of the one where the loss bottomed out. The
    model and the random streams are left as they were. Under DDP all ranks get rank 0's."""
    require_module(model)
    recipe = _core.Recipe(optimizer=str(optimizer_name))
    trainable = Trainable(unwrap(model), dataloader, loss_fn, make_log(False))
    lr = trainable.find_lr(recipe, next_seed(), (min_lr, max_lr, num_iters)).lr
    return float(_group.all_gather(lr)[0]) if is_spread(wrapper_of(model)) else lr


def _choose_optimizer(
    trainable: Trainable, recipe: _core.Recipe, given: Any, lr: float | None
) -> Optimizer:
    log = trainable.log
    if lr is not None and not 0 < lr < math.inf:
        raise ValueError(f"lr is {lr}. Give a positive number, or None to find one.")
    if isinstance(given, Optimizer):
        for group in given.param_groups if lr else ():
            group["lr"] = lr
        recipe.lr = float(given.param_groups[0]["lr"])
        log.info(f"optimizer: your {type(given).__name__}, at a rate of {recipe.lr:.3g}")
        return given
    recipe.optimizer = "adamw" if given is None else str(given)
    why = "it suits most models untuned" if given is None else "it was asked for"
    log.info(f"optimizer: {recipe.optimizer} ({why}), with no decay on norms and biases")
    if lr is None:
        found = trainable.find_lr(recipe, next_seed())
        choice = found.lr, found.reason
        lr, why = _group.all_gather(choice)[0] if world_size() > 1 else choice
    else:
        why = "it was asked for"
    recipe.lr = lr
    log.info(f"learning rate: {lr:.3g} ({why})")
    return make_optimizer(trainable.model, recipe)


def set_up(
    model: nn.Module,
    loader: Loader,
    loss: Any,
    recipe: _core.Recipe,
    optimizer: Any,
    lr: float | None,
    sanity: bool = True,
) -> tuple[Trainable, Optimizer]:
    _core.LoopOptions(recipe=recipe).validate()
    trainable = Trainable(place(model, join_job(model)), loader, loss, make_log())
    if isinstance(optimizer, Optimizer):
        follow_parameters(optimizer)
    if sanity:
        trainable.check_data()
    return trainable, _choose_optimizer(trainable, recipe, optimizer, lr)


def auto(
    model: nn.Module,
    dataloader: Loader,
    *,
    loss: Any = None,
    optimizer: str | Optimizer | None = None,
    lr: float | None = None,
    weight_decay: float = 0.01,
    schedule: bool = True,
    epochs: int = 10,
    sanity: bool = True,
) -> tuple[nn.Module, Loader, Optimizer, Any, LambdaLR | None]:
    """Choose the loss, optimizer, rate and schedule, say why, and `prepare` them.

    Returns (model, loader, optimizer, loss function, scheduler). Step the scheduler after each
    batch: it warms up over 5% of `epochs`, and then follows a cosine.
    """
    if not weight_decay >= 0:
        raise ValueError(f"weight_decay is {weight_decay}. Give 0 or more.")
    recipe = _core.standard_recipe()
    recipe.epochs, recipe.weight_decay = epochs, weight_decay
    trainable, chosen = set_up(model, dataloader, loss, recipe, optimizer, lr, sanity)
    if isinstance(optimizer, Optimizer) and weight_decay != _core.standard_recipe().weight_decay:
        trainable.log.warn("weight_decay is ignored: your optimizer has its own")
    model, loader, chosen = prepare(model, dataloader, chosen, **trainable.preparing())
    steps = epochs * length_of(loader) if schedule else 0
    if steps:
        trainable.log.info(f"schedule: 5% warm-up, then a cosine, over {steps} steps")
    else:
        trainable.log.info(
            f"schedule: none ({'the loader has no length' if schedule else 'as asked'})"
        )
    scheduler = LambdaLR(chosen, lambda step: recipe.lr_factor(step, steps)) if steps else None
    return model, loader, chosen, trainable.loss_fn, scheduler
