"""Makes the batches and ranks of a step count as one joined batch, in our own loops."""

import weakref
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from autotrainer._base._log import make_log
from autotrainer._base._native import native
from autotrainer._base._ranks import process_group
from autotrainer._data._sampling import rows_in
from autotrainer._model._modules import is_spread, parameters_of, unwrap
from autotrainer._parallel import _group

_watches: "weakref.WeakKeyDictionary[nn.Module, native.BackwardWatch]" = weakref.WeakKeyDictionary()


def mean_over_ranks(value: float, wrapper: Any = None) -> float:
    """Return the mean of a number over all ranks, or over those of a DDP wrapper's own group."""
    total = torch.tensor([value], dtype=torch.float64, device="cpu")
    group = None if wrapper is None else wrapper.process_group
    if group is None or group is dist.group.WORLD:
        _group.all_reduce(total)
    else:
        dist.all_reduce(total := total.to(wrapper.device), group=group)
    return float(total) / dist.get_world_size(group)


def _average(parameters: list[Tensor]) -> None:
    native.average_gradients(parameters, dist.get_world_size(), _group.all_reduce)


def average_in_backward(loss_fn: nn.Module, parameters: list[Tensor]) -> None:
    """Treat a loss's parameters as DDP treats the model's, in a loop that the user writes."""
    _group.broadcast(parameters)
    _watches[loss_fn] = native.BackwardWatch(
        parameters, lambda accumulates: _average(parameters) if accumulates else None
    )


def _counted_labels(model: nn.Module, batch: Any) -> int | None:
    """Return how many labels a HuggingFace model's own loss counts, or None for another model."""
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    if not isinstance(labels, Tensor) or labels.is_floating_point():
        return None
    kinds = [type(m).__name__ for m in model.modules() if hasattr(m, "save_pretrained")]
    shifts = any(kind.endswith(("CausalLM", "LMHeadModel")) for kind in kinds)
    return int((labels[..., int(shifts) :] != -100).sum()) if kinds else None


class Joiner:
    """Weighs each loss of a run by the targets that it counts, over a step's batches and the ranks.

    `outside` holds the parameters that the optimizer trains beside the model's, such as a loss's.
    No wrapper of the model averages those.
    """

    def __init__(self, model: nn.Module, optimizer: Optimizer, is_joined: bool = False) -> None:
        """`is_joined` says that the ranks train the model together, though it is not wrapped."""
        is_joined = bool(process_group()) and (is_joined or is_spread(model))
        self.ranks = dist.get_world_size() if is_joined else 1
        inside = set(model.parameters())
        self.outside = [p for p in parameters_of(optimizer) if p.requires_grad and p not in inside]
        if self.ranks > 1:
            _group.broadcast(self.outside)
        self._model, self._counter = unwrap(model), native.TargetCounter()
        self._said: set[str] = set()
        self.begin_step()

    def begin_step(self) -> None:
        self._weighing = native.Weighing()

    def _is_news(self, message: str) -> bool:
        is_news = message not in self._said
        self._said.add(message)
        return is_news

    def _contribution(self, loss: Tensor, batch: Any) -> native.Contribution:
        found = self._counter.count(loss, rows_in(batch))
        # A compiled model hides the graph of its own loss.
        if not found.is_known and (labels := _counted_labels(self._model, batch)) is not None:
            return self._counter.count(loss, labels)
        if found.doubt and self._is_news(found.doubt):
            make_log().warn(found.doubt)
        if found.note and self._is_news(found.note):
            make_log().info(found.note)
        return found

    def factors(
        self, loss: Tensor, batch: Any, is_repeat: bool, progress: float = 1, averages: bool = True
    ) -> native.Factors:
        """Return the factors for the step's earlier gradients and for this loss.

        Args:
            loss, batch: A loss before its backward pass, and its batch.
            is_repeat: Whether another rank counts that batch already.
            progress: The fraction of the step that is done after this batch.
            averages: Whether this backward pass averages gradients over the ranks.
        """
        part = native.Contribution() if is_repeat else self._contribution(loss, batch)
        mean = mean_over_ranks if averages and self.ranks > 1 else None
        return self._weighing.join(part, progress, mean, self.ranks)

    def average_outside(self) -> None:
        if self.ranks > 1 and self.outside:
            _average(self.outside)


def share_of(loss: Tensor, factor: float) -> Tensor:
    """Return a loss's share of the joined loss. A batch without targets has none, and not NaN."""
    return loss.detach() * factor if factor else torch.zeros_like(loss)
