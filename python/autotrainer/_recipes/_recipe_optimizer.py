"""Makes the optimizer that a recipe calls for."""

from typing import Any

from torch import nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from autotrainer import _core
from autotrainer._model._losses import own_parameters
from autotrainer._model._modules import is_sharded
from autotrainer._speed._techniques import _fused_optimizer


def make_optimizer(model: nn.Module, recipe: _core.Recipe, loss_fn: Any = None) -> Optimizer:
    """Return the optimizer of the model's parameters and the loss's own. Norms and biases, the
    parameters of one dimension, get no decay."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups: list[dict[str, Any]] = []
    for own in (trained, own_parameters(loss_fn, model)):  # Only the model's may be sharded.
        groups += [
            {"params": [p for p in own if p.dim() > 1], "weight_decay": recipe.weight_decay},
            {"params": [p for p in own if p.dim() <= 1], "weight_decay": 0.0},
        ]
    if not (groups := [group for group in groups if group["params"]]):
        raise ValueError("The model has nothing to train. Let a parameter require a gradient.")
    if recipe.optimizer == "sgd":
        return SGD(groups, recipe.lr, _core.SGD_MOMENTUM)
    return (Adam if recipe.optimizer == "adam" else AdamW)(groups, recipe.lr)


def fused(model: nn.Module, optimizer: Optimizer) -> Optimizer:
    """Fuse the optimizer if it can. Nothing is measured, so a rerun computes the same bits."""
    if not is_sharded(model) and not _fused_optimizer.obstacle(model, optimizer):
        _fused_optimizer.fuse(optimizer)
    return optimizer
