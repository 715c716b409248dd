"""`train` for a torch model: the hooks by which the core's Run trains it in place."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, TensorDataset

from autotrainer import _core
from autotrainer._base._log import make_log
from autotrainer._base._ranks import world_size
from autotrainer._data._loader import Loader
from autotrainer._loop._optimizers import is_fused
from autotrainer._model._modules import has_batch_norm, modes_kept, require_module
from autotrainer._parallel import _group
from autotrainer._recipes import _identity
from autotrainer._recipes._auto import set_up
from autotrainer._recipes._hooks import RunHooks, reproducible
from autotrainer._recipes._learner import Learner
from autotrainer._recipes._recipe_optimizer import fused
from autotrainer._recipes._trainable import Trainable, fastest, name_shortcuts


def _as_tensor(values: Any, model: nn.Module) -> Tensor:
    """Return the values as a tensor. They are in float64 only for a model that is."""
    values = values.to_numpy(copy=True) if hasattr(values, "to_numpy") else values
    if isinstance(values, np.ndarray) and min(values.strides, default=0) < 0:
        values = values.copy()  # A tensor cannot view a reversed array.
    tensor = torch.as_tensor(values)
    types = {parameter.dtype for parameter in model.parameters() if parameter.is_floating_point()}
    if types == {torch.float64} and tensor.is_floating_point():
        return torch.as_tensor(values, dtype=torch.float64)
    return tensor.to(torch.get_default_dtype()) if tensor.dtype == torch.float64 else tensor


def loader_of(model: nn.Module, data: Any, y: Any) -> Loader:
    """Return a loader for a loader, a data set, or inputs with their targets `y`."""
    if isinstance(data, DataLoader) and y is None:
        return data
    if isinstance(data, torch.utils.data.Dataset) and y is None:
        return DataLoader(data, 32, not isinstance(data, torch.utils.data.IterableDataset))
    if y is None or data is None or isinstance(data, DataLoader):
        raise TypeError("train needs a DataLoader, or inputs and y. Pass one or the other.")
    if len(data) != len(y):
        raise ValueError(f"There are {len(data)} inputs and {len(y)} targets. Give one for each.")
    require_module(model)
    drops = has_batch_norm(model) and _core.must_drop_last(len(y), 32, world_size(), make_log())
    return DataLoader(
        TensorDataset(_as_tensor(data, model), _as_tensor(y, model)), 32, True, drop_last=drops
    )


class _TrainHooks(RunHooks):
    def __init__(self, card: _core.Card, trainable: Trainable, optimizer: Optimizer) -> None:
        super().__init__(card, trainable.model, trainable.device)
        self._trainable, self._optimizer = trainable, optimizer
        self.require_finite_data = trainable.require_finite_data

    @functools.cached_property
    def identity(self) -> dict[str, str]:
        parts = self.model, self._trainable.loader, self._trainable.loss_fn
        return _identity.of_training(*parts, optimizer=type(self._optimizer).__name__)

    def make_learner(self, recipe: _core.Recipe, settings: _core.Settings | None) -> Learner:
        trainable, is_ours = self._trainable, self.card.recipe["optimizer"] != _core.A_FUNCTION
        parts = self.model, fastest(trainable.loader, self.device), self._optimizer
        model, loader, optimizer = self._prepare(settings, *parts, **trainable.prepare_options())
        is_fused_by_us = is_ours and is_fused(fused(model, optimizer))
        name_shortcuts(trainable.loader, loader, is_fused_by_us, trainable.log)
        self.learner = Learner(model, loader, optimizer, trainable.loss_fn, recipe, self.card.seed)
        return self.learner


def train_module(
    run: _core.Run, model: nn.Module, loader: Loader, lr: Any, loss: Any, optimizer: Any
) -> None:
    """Train the model in place. `lr`, `loss` and `optimizer` are as `train` takes them."""
    card, is_own = run.card, isinstance(optimizer, Optimizer)
    request = _core.AutoRequest(epochs=card.epochs, lr=lr)
    trainable, chosen, recipe = set_up(model, loader, loss, optimizer, request)
    if not card.recipe:  # A replayed card has its seed and recipe.
        seed = int(torch.empty((), dtype=torch.int64).random_())
        card.seed = _group.all_gather(seed)[0] if world_size() > 1 else seed
        rate = {} if is_own and lr is None else {"lr": recipe.lr}
        card.recipe = {"optimizer": _core.A_FUNCTION if is_own else recipe.optimizer, **rate}
        card.loss = loss
    hooks = _TrainHooks(card, trainable, chosen)
    try:
        with reproducible(card.seed, loader), modes_kept(model):
            run.train(hooks, recipe, _group.peers())
    finally:
        if hasattr(hooks, "learner"):
            hooks.learner.set_rates(1)
