"""An optimizer of a tuned run: its site, the check of a faster update, and the switch to it."""

import copy
import weakref
from collections import OrderedDict, defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autotrainer import _core
from autotrainer._base import _compat
from autotrainer._base._native import native
from autotrainer._base._ranks import world_size
from autotrainer._loop._optimizers import is_fused
from autotrainer._model._modules import local_part, parameters_of
from autotrainer._speed import _fused_step, _registry
from autotrainer._speed._apply import install_update
from autotrainer._speed._live._context import Context, key_of

_MOST_TENSORS, _MOST_VALUES = 8, 1 << 14  # So much of each group is checked.
ALONE = "without a torch.distributed group, the ranks could not all switch at the same step"


def _sample_of(value: Any, parameter: Tensor) -> Any:
    if not isinstance(value, Tensor):
        return value
    is_elementwise = value.shape == parameter.shape
    part = local_part(value).detach()
    return (part.flatten()[:_MOST_VALUES] if is_elementwise else part).clone()


def _twin_of(optimizer: Optimizer) -> Optimizer:
    """Return an optimizer of the same kind on a sample of the gradients and the state.

    Each copy starts from its own gradient and moves at a high rate. A real step is often so small
    that a wrong one would hide in the rounding of the weights.
    """
    twin = object.__new__(type(optimizer))
    hooks: Any = {name: OrderedDict() for name in vars(optimizer) if _compat.is_hook_table(name)}
    vars(twin).update(hooks, defaults=optimizer.defaults, state=defaultdict(dict), param_groups=[])
    for group in optimizer.param_groups:
        dense = [p for p in group["params"] if p.grad is not None and not p.grad.is_sparse]
        copies = []
        for parameter in dense[:_MOST_TENSORS]:
            copies.append(own := _sample_of(parameter.grad, parameter))
            own.grad = own.clone()
            state = optimizer.state.get(parameter, {})
            twin.state[own] = {name: _sample_of(each, parameter) for name, each in state.items()}
        twin.param_groups.append({**copy.copy(group), "params": copies, "lr": 0.5})
    return twin


def _probe_update(optimizer: Optimizer, settings: _core.Settings) -> _core.Fingerprint:
    twin = _twin_of(optimizer)
    install_update(twin, settings)
    # Hooks are the script's, and must not see these steps.
    _fused_step.update_of(twin)(twin)
    values = [(f"the update of parameter {n}", p) for n, p in enumerate(parameters_of(twin))]
    return native.fingerprint_of([], values, False)


class Countdown:
    """The steps of a site that are only counted. Optimizers that share a site share this too."""

    def __init__(self) -> None:
        self.left = self.granted = self.length = 0

    def take_skipped(self) -> int:
        skipped, self.granted = self.granted - self.left, self.left
        return skipped


class CountedOptimizer:
    """An optimizer whose steps only mark time, as a script may make too many to tune them all."""

    def __init__(self, site: int) -> None:
        self.site, self.countdown = site, Countdown()
        self.is_stepping = False
        self.needs_models = False  # Its parameters' models have yet to be looked for,
        self.has_doubts = False  # and to be confirmed.
        self.is_checked = True

    def follow_orders(self) -> None:
        pass

    def apply(self, settings: _core.Settings) -> None:
        pass

    def check(self, optimizer: Optimizer) -> None:
        pass


class TunedOptimizer(CountedOptimizer):
    def __init__(self, optimizer: Optimizer, context: Context) -> None:
        self._optimizer, self._context = weakref.ref(optimizer), context
        name, traits = type(optimizer).__name__, self._traits(optimizer)
        key = key_of(name, parameters_of(optimizer))
        super().__init__(context.add_site(_core.SiteKind.optimizer, name, key, traits))
        self.needs_models = self.has_doubts = True
        self._was_fused = is_fused(optimizer)
        self._applied = _core.Settings()

    def _traits(self, optimizer: Optimizer) -> _core.Traits:
        device = local_part(parameters_of(optimizer)[0]).device
        traits = native.inspect([], torch.device("cpu"))
        traits.current.fused_optimizer = is_fused(optimizer)
        is_alone = world_size() > 1 and not self._context.has_joined
        keys = _registry.keys_serving("optimizer")
        found = {key: _registry.obstacles[key](nn.Module(), optimizer, device) for key in keys}
        traits.obstacles = {
            key: why or ALONE * is_alone for key, why in found.items() if why is not None
        }
        return traits

    def follow_orders(self) -> None:
        orders = self._context.run.orders(self.site)
        self.is_checked = orders.check is None
        self.apply(_core.only_of(_core.SiteKind.optimizer, orders.settings))

    def apply(self, settings: _core.Settings) -> None:
        optimizer = self._optimizer()
        if optimizer is not None and settings != self._applied and not self._was_fused:
            self._applied = settings
            _fused_step.unfuse(optimizer)
            install_update(optimizer, settings)

    def check(self, optimizer: Optimizer) -> None:
        """Check the update that the orders name, on the gradients that the optimizer now has."""
        with self._context.contained(self.site):
            run = self._context.run
            run.check(self.site, lambda settings, *_: _probe_update(optimizer, settings), None)
