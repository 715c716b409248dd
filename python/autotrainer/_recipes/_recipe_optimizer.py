"""Makes the optimizer that a recipe calls for."""

from typing import Any

from torch import nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from autotrainer import _core
from autotrainer._model._modules import is_sharded
from autotrainer._speed._techniques import _fused_optimizer


def make_optimizer(model: nn.Module, recipe: _core.Recipe) -> Optimizer:
    """Return the optimizer. Norms and biases, the parameters of one dimension, get no decay."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not trained:
        raise ValueError("The model has nothing to train. Let a parameter require a gradient.")
    groups: list[dict[str, Any]] = [
        {"params": [p for p in trained if p.dim() > 1], "weight_decay": recipe.weight_decay},
        {"params": [p for p in trained if p.dim() <= 1], "weight_decay": 0.0},
    ]
    groups = [group for group in groups if group["params"]]
    if recipe.optimizer == "sgd":
        return SGD(groups, recipe.lr, _core.SGD_MOMENTUM)
    return (Adam if recipe.optimizer == "adam" else AdamW)(groups, recipe.lr)


def fused(model: nn.Module, optimizer: Optimizer) -> Optimizer:
    """Fuse the optimizer if it can. Nothing is measured, so a rerun computes the same bits."""
    if not is_sharded(model) and not _fused_optimizer.obstacle(model, optimizer):
        _fused_optimizer.fuse(optimizer)
    return optimizer
