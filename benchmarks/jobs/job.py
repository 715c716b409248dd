"""The form that all jobs share."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

Prepare = Callable[..., tuple[Any, Any, Any]]
Losses = Iterator[Tensor | float]


def unchanged(model: Any, loader: Any, optimizer: Any, **_options: Any) -> tuple[Any, Any, Any]:
    """Stands where a script would call `autotrainer.prepare`, and does nothing."""
    return model, loader, optimizer


@dataclass(frozen=True)
class Job:
    """A training script in two parts, since making up its data should not be timed.

    `train(data, prepare)` is a generator. It builds the model, the optimizer and the loader, and
    then yields the loss after each step, for ever.
    """

    make_data: Callable[[], Any]
    train: Callable[..., Losses]
