"""A run's training card: begun before it trains, and filled in as it does."""

import platform
import sys
from typing import Any

import torch
from torch import nn

from autotrainer import _core
from autotrainer._base._ranks import is_main, world_size
from autotrainer._model._random import seeded
from autotrainer._parallel import _group
from autotrainer._recipes import _identity
from autotrainer._speed._prepare_module import prepare_module
from autotrainer._speed._setup import gpu_at


def _environment(device: torch.device) -> dict[str, str]:
    facts = _core.environment_of(gpu_at(device))
    facts.update(python=platform.python_version(), torch=str(torch.__version__))
    for name in ("numpy", "torchvision", "transformers"):
        if version := getattr(sys.modules.get(name), "__version__", None):
            facts[name] = str(version)
    if device.type == "cuda":
        facts.update(cuda=str(torch.version.cuda), cudnn=str(torch.backends.cudnn.version()))
    return facts


def name_or_function(given: Any) -> str:
    return "" if given is None else given if isinstance(given, str) else _core.A_FUNCTION


class Recorder:
    """With an `original`, the run is a replay of it."""

    def __init__(self, card: _core.Card, original: _core.Card | None = None) -> None:
        self.card, self._original = card, original

    def describe(self, model: nn.Module, device: torch.device, identity: dict[str, str]) -> None:
        """While the model has its initial weights."""
        digest = _identity.of_weights(model)
        if world_size() > 1:  # All ranks get rank 0's weights.
            digest = _group.all_gather(digest)[0]
        kept = {name: text for name, text in identity.items() if name != "search"}
        self.card.identity = {**kept, "set of initial weights": digest}
        self.card.environment, self.card.ranks = _environment(device), world_size()

    def prepare(self, model: nn.Module, loader: Any, optimizer: Any, **options: Any) -> Any:
        """A replay never searches. It takes the card's settings, if they are for this device."""
        original, settings = self._original, None
        if original and original.has_same_device(self.card.environment):
            settings, options["autotune"] = original.settings, original.autotuned
        with seeded(self.card.seed, loader):
            parts = prepare_module(model, loader, optimizer, settings=settings, **options)
        self.card.settings = _core.prepared_settings()
        self.card.autotuned = bool(options.get("autotune"))
        return parts

    def follow(self, loop: _core.LoopOptions, start: _core.Position) -> None:
        self.card.set_curve(start)
        loop.after_epoch = self.card.set_curve

    def write(self, path: Any, log: _core.Log) -> None:
        if path is not None and is_main():
            self.card.write(path, log)


def loop_of(card: _core.Card) -> _core.LoopOptions:
    """Raises for options that are out of range."""
    loop = _core.LoopOptions(
        recipe=_core.Recipe(epochs=card.epochs), patience=card.patience, min_delta=card.min_delta
    )
    loop.validate()
    return loop
