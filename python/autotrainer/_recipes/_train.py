"""`train` for a torch model."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, TensorDataset

from autotrainer import _core
from autotrainer._base._log import is_verbose, make_log
from autotrainer._base._ranks import world_size
from autotrainer._data._loader import Loader
from autotrainer._loop._monitors import TrainingMonitor
from autotrainer._loop._optimizers import is_fused
from autotrainer._model._modules import (
    has_batch_norm,
    require_module,
    state_dict,
    train_mode,
    unwrap,
)
from autotrainer._model._random import seeded
from autotrainer._parallel import _group
from autotrainer._parallel._together import save0
from autotrainer._recipes import _identity
from autotrainer._recipes._auto import set_up
from autotrainer._recipes._cards import Recorder, loop_of, name_or_function
from autotrainer._recipes._learner import Learner
from autotrainer._recipes._recipe_optimizer import fused
from autotrainer._recipes._trainable import Trainable, fastest, name_shortcuts


def _as_tensor(values: Any) -> Tensor:
    tensor = torch.as_tensor(values.to_numpy(copy=True) if hasattr(values, "to_numpy") else values)
    return tensor.to(torch.get_default_dtype()) if tensor.dtype == torch.float64 else tensor


def loader_of(model: nn.Module, data: Any, y: Any) -> Loader:
    if isinstance(data, DataLoader) and y is None:
        return data
    if isinstance(data, torch.utils.data.Dataset) and y is None:
        return DataLoader(data, 32, not isinstance(data, torch.utils.data.IterableDataset))
    if y is None or data is None or isinstance(data, DataLoader):
        raise TypeError("train needs a DataLoader, or inputs and y. Pass one or the other.")
    if len(data) != len(y):
        raise ValueError(f"There are {len(data)} inputs and {len(y)} targets. Give one for each.")
    require_module(model)
    if reason := _core.lone_samples(len(y), 32, world_size()) if has_batch_norm(model) else "":
        make_log().info(reason)
    return DataLoader(TensorDataset(*map(_as_tensor, (data, y))), 32, True, drop_last=bool(reason))


def _learn(trainable: Trainable, learner: Learner, loop: _core.LoopOptions) -> None:
    """After an error the model has the last sound epoch's weights, or those it began with."""
    learner.monitor = TrainingMonitor()
    learner.keep_best()
    loop.steps_per_epoch = learner.batches_per_epoch()
    try:
        _core.run_epochs(learner, loop, None, _core.Position(), _group.peers(), trainable.log)
    except _core.NotFinite as error:
        unwrap(trainable.model).load_state_dict(learner.best)
        raise trainable.explain(error, loop.recipe.lr) from None
    finally:
        learner.set_rates(1)
    unwrap(trainable.model).load_state_dict(learner.best)


def _draw_seed() -> int:
    seed = int(torch.empty((), dtype=torch.int64).random_())
    return _group.all_gather(seed)[0] if world_size() > 1 else seed


def train_recorded(
    recorder: Recorder,
    model: nn.Module,
    loader: Loader,
    lr: float | None,
    loss: Any,
    optimizer: Any,
    describes: bool,
) -> _core.Log:
    card, recipe = recorder.card, _core.standard_recipe()
    recipe.epochs = card.epochs
    trainable, chosen = set_up(model, loader, loss, recipe, optimizer, lr)
    trainable.log.info("schedule: 5% warm-up, then a cosine")
    if not card.recipe:  # A replay has both.
        card.seed = _draw_seed()
        name = _core.A_FUNCTION if isinstance(optimizer, Optimizer) else recipe.optimizer
        rate = {} if isinstance(optimizer, Optimizer) and lr is None else {"lr": recipe.lr}
        card.recipe, card.loss = {"optimizer": name, **rate}, name_or_function(loss)
    if describes:
        identity = _identity.of_training(model, trainable.loader, trainable.loss_fn)
        recorder.describe(model, trainable.device, {**identity, "optimizer": type(chosen).__name__})
    loader = fastest(trainable.loader, trainable.device)
    prepared, loader, chosen = recorder.prepare(model, loader, chosen, **trainable.preparing())
    if chosen is not optimizer:
        fused(prepared, chosen)
    name_shortcuts(
        trainable.loader, loader, chosen is not optimizer and is_fused(chosen), trainable.log
    )
    loop = loop_of(card)
    loop.recipe, loop.progress_bar = recipe, is_verbose()
    recorder.follow(loop, _core.Position())
    with seeded(card.seed, loader), train_mode(model), torch.enable_grad():
        _learn(
            trainable, Learner(prepared, loader, chosen, trainable.loss_fn, recipe, card.seed), loop
        )
    return trainable.log


def train_module(
    model: nn.Module,
    loader: Loader,
    loop: _core.LoopOptions,
    recipe: tuple[float | None, Any, Any],
    save_path: Any,
    card: Any,
) -> nn.Module:
    """`recipe` is the rate, the loss and the optimizer as they were given."""
    recorder = Recorder(
        _core.Card(source="train", epochs=loop.recipe.epochs, patience=loop.patience)
    )
    log = train_recorded(recorder, model, loader, *recipe, describes=card is not None)
    if save_path is not None:
        save0(state_dict(model), save_path)
    recorder.write(card, log)
    return model
