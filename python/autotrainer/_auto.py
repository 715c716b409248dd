"""`auto`, `find_lr`, and `train` for a torch model: a recipe without a search."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader, TensorDataset

from autotrainer import _core, _group
from autotrainer._built import length_of
from autotrainer._course import Course, fastest, join_job, place
from autotrainer._ddp import wrapper_of
from autotrainer._learner import Learner
from autotrainer._loader import Loader
from autotrainer._log import make_log
from autotrainer._modules import is_spread, require_module, state_dict, train_mode, unwrap
from autotrainer._monitors import TrainingMonitor
from autotrainer._native import native
from autotrainer._prepare import prepare
from autotrainer._ranks import save0, world_size
from autotrainer._recipe_optimizer import fused, make_optimizer
from autotrainer._streams import seeded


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
    course = Course(unwrap(model), dataloader, loss_fn, make_log(False))
    lr = course.find_lr(recipe, next_seed(), (min_lr, max_lr, num_iters)).lr
    return float(_group.all_gather(lr)[0]) if is_spread(wrapper_of(model)) else lr


def _choose_optimizer(
    course: Course, recipe: _core.Recipe, given: Any, lr: float | None
) -> Optimizer:
    log = course.log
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
        found = course.find_lr(recipe, next_seed())
        choice = found.lr, found.reason
        lr, why = _group.all_gather(choice)[0] if world_size() > 1 else choice
    else:
        why = "it was asked for"
    recipe.lr = lr
    log.info(f"learning rate: {lr:.3g} ({why})")
    return make_optimizer(course.model, recipe)


def _set_up(
    model: nn.Module,
    loader: Loader,
    loss: Any,
    recipe: _core.Recipe,
    optimizer: Any,
    lr: float | None,
    sanity: bool = True,
) -> tuple[Course, Optimizer]:
    _core.LoopOptions(recipe=recipe).validate()
    device, had_state = join_job(model), isinstance(optimizer, Optimizer) and optimizer.state
    course = Course(place(model, device), loader, loss, make_log())
    if had_state:
        optimizer.load_state_dict(optimizer.state_dict())  # Moves it to the parameters.
    if sanity:
        course.check_data()
    return course, _choose_optimizer(course, recipe, optimizer, lr)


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
    course, chosen = _set_up(model, dataloader, loss, recipe, optimizer, lr, sanity)
    model, loader, chosen = prepare(model, dataloader, chosen, **course.preparing())
    steps = epochs * length_of(loader) if schedule else 0
    if steps:
        course.log.info(f"schedule: 5% warm-up, then a cosine, over {steps} steps")
    else:
        course.log.info(
            f"schedule: none ({'the loader has no length' if schedule else 'as asked'})"
        )
    scheduler = LambdaLR(chosen, lambda step: recipe.lr_factor(step, steps)) if steps else None
    return model, loader, chosen, course.loss_fn, scheduler


def _as_tensor(values: Any) -> Tensor:
    tensor = torch.as_tensor(values.to_numpy(copy=True) if hasattr(values, "to_numpy") else values)
    return tensor.to(torch.get_default_dtype()) if tensor.dtype == torch.float64 else tensor


def _loader_of(data: Any, y: Any) -> Loader:
    if isinstance(data, DataLoader) and y is None:
        return data
    if isinstance(data, torch.utils.data.Dataset) and y is None:
        return DataLoader(data, 32, not isinstance(data, torch.utils.data.IterableDataset))
    if y is None or data is None or isinstance(data, DataLoader):
        raise TypeError("train needs a DataLoader, or inputs and y. Pass one or the other.")
    if len(data) != len(y):
        raise ValueError(f"There are {len(data)} inputs and {len(y)} targets. Give one for each.")
    # Batch norm cannot train on a last batch of one.
    return DataLoader(
        TensorDataset(*map(_as_tensor, (data, y))), 32, True, drop_last=len(y) % 32 == 1 < len(y)
    )


def train_module(
    model: nn.Module,
    data: Any,
    y: Any,
    loop: _core.LoopOptions,
    lr: float | None,
    loss: Any,
    optimizer: Any,
    save_path: Any,
) -> nn.Module:
    """After an error the model has the last sound epoch's weights, or those it began with."""
    recipe = _core.standard_recipe()
    recipe.epochs = loop.recipe.epochs
    course, chosen = _set_up(model, _loader_of(data, y), loss, recipe, optimizer, lr)
    course.log.info("schedule: 5% warm-up, then a cosine")
    prepared, loader, chosen = prepare(
        model, fastest(course.loader, course.device), chosen, **course.preparing()
    )
    if chosen is not optimizer:
        fused(prepared, chosen)
    seed = int(torch.empty((), dtype=torch.int64).random_())
    learner = Learner(prepared, loader, chosen, course.loss_fn, recipe, seed)
    learner.monitor = TrainingMonitor()
    learner.keep_best()
    loop.recipe, loop.progress_bar = recipe, True
    with seeded(seed, loader), train_mode(model), torch.enable_grad():
        loop.steps_per_epoch = learner.steps_per_epoch()
        try:
            _core.run_epochs(learner, loop, None, _core.Position(), _group.peers(), course.log)
        except _core.NotFinite as error:
            unwrap(model).load_state_dict(learner.best)
            raise course.explain(error, recipe.lr) from None
        finally:
            learner.set_rates(1)
    unwrap(model).load_state_dict(learner.best)
    if save_path is not None:
        save0(state_dict(model), save_path)
    return model
