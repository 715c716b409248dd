"""`auto` and `find_lr`, which choose a recipe without a search."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from autotrainer import _core
from autotrainer._base._log import make_log
from autotrainer._base._native import native
from autotrainer._data._indices import length_of
from autotrainer._data._loader import Loader
from autotrainer._loop._joining import average_in_backward
from autotrainer._loop._optimizers import follow_parameters
from autotrainer._model._batches import LossFn
from autotrainer._model._losses import held_parameters
from autotrainer._model._modules import is_spread, parameters_of, require_module, unwrap
from autotrainer._model._placing._host_inputs import place
from autotrainer._parallel import _group
from autotrainer._parallel._ddp import wrapper_of
from autotrainer._recipes._recipe_optimizer import make_optimizer
from autotrainer._recipes._trainable import Trainable, join_job
from autotrainer._speed._prepare import prepare


def augment_batch(x: Any, strength: float) -> Any:
    """Mirror each image of `x` with probability s = min(strength, 0.5), and zero a square whose
    side is s of its shorter one. Returns `x` itself if s <= 0, or if it is no 4-D float tensor."""
    return native.augment_batch(x, strength) if isinstance(x, Tensor) else x


def next_seed() -> int:
    """Return a seed that follows from the user's, without advancing their random generator."""
    with torch.random.fork_rng([]):
        return int(torch.empty((), dtype=torch.int64).random_())


def find_lr(
    model: nn.Module,
    dataloader: Loader,
    loss_fn: str | LossFn | None,
    *,
    optimizer_name: str = "adamw",
    min_lr: float = 1e-7,
    max_lr: float = 1.0,
    num_iters: int = 100,
) -> float:
    """Train at ever higher rates, and return a fifth of the one where the loss was lowest.

    Args:
        model, dataloader: The model, which is left as it was. Under DDP all ranks get one rate.
        loss_fn: A name or a function, or None to infer it.
        optimizer_name: "adamw", "adam" or "sgd".
        min_lr, max_lr, num_iters: The range of rates, and the number of steps that it is cut into.
    """
    require_module(model)
    recipe = _core.Recipe(optimizer=str(optimizer_name))
    trainable = Trainable(unwrap(model), dataloader, loss_fn, make_log(False))
    lr = trainable.find_lr(recipe, next_seed(), min_lr, max_lr, num_iters).lr
    return float(_group.all_gather(lr)[0]) if is_spread(wrapper_of(model)) else lr


def set_up(
    model: nn.Module, loader: Loader, loss: Any, given: Any, request: _core.AutoRequest
) -> tuple[Trainable, Optimizer, _core.Recipe]:
    """Place the model, and choose its loss, optimizer and rate. `given` may be an optimizer."""
    request.validate()
    trainable, log = Trainable(place(model, join_job(model)), loader, loss, make_log()), make_log()
    if request.sanity:
        trainable.check_data()
    trainable.name_untrained(given if isinstance(given, Optimizer) else None)
    if isinstance(given, Optimizer):
        follow_parameters(given)
        for group in given.param_groups if request.lr else ():
            group["lr"] = request.lr
        lr = float(given.param_groups[0]["lr"])
        return trainable, given, request.adopt_optimizer(type(given).__name__, lr, log)
    find = functools.partial(trainable.find_lr, seed=next_seed())
    recipe = request.choose_recipe(None if given is None else str(given), find, _group.peers(), log)
    return trainable, make_optimizer(trainable.model, recipe, trainable.loss_fn), recipe


def auto(
    model: nn.Module,
    dataloader: Loader,
    *,
    loss: str | LossFn | None = None,
    optimizer: str | Optimizer | None = None,
    lr: float | None = None,
    weight_decay: float = 0.01,
    schedule: bool = True,
    epochs: int = 10,
    sanity: bool = True,
) -> tuple[nn.Module, Loader, Optimizer, LossFn, LambdaLR | None]:
    """Choose the loss, optimizer, rate and schedule, say why, and `prepare` them.

    Returns (model, loader, optimizer, loss function, scheduler). Step the scheduler each batch.

    Args:
        model, dataloader: The model and its training data.
        loss: A name or a function. By default it is inferred from the outputs and the targets.
        optimizer, weight_decay: "adamw" (the default), "adam" or "sgd" with its decay, or your own.
        lr: The learning rate. By default `find_lr` finds one, or your optimizer keeps its own.
        schedule, epochs: Whether to warm up over 5% of so many epochs, and then follow a cosine.
        sanity: Whether to check samples of the data, and warn of what looks wrong.
    """
    request = _core.AutoRequest(
        epochs=epochs, lr=lr, weight_decay=weight_decay, sanity=bool(sanity)
    )
    trainable, chosen, recipe = set_up(model, dataloader, loss, optimizer, request)
    model, loader, chosen = prepare(model, dataloader, chosen, **trainable.prepare_options())
    trained = set(parameters_of(chosen))
    own = [each for each in held_parameters(loss, model).values() if each in trained]
    if isinstance(loss, nn.Module) and is_spread(model) and own:
        average_in_backward(loss, own)
    steps = epochs * length_of(loader) if schedule else 0
    _core.announce_schedule(bool(schedule), steps, trainable.log)
    scheduler = LambdaLR(chosen, lambda step: recipe.lr_factor(step, steps)) if steps else None
    return model, loader, chosen, trainable.loss_fn, scheduler
