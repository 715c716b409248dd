"""The hooks through which the core's Run trains a torch model. src/run/hooks.h describes each."""

import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from autotrainer import _core
from autotrainer._base._ranks import PathLike, world_size
from autotrainer._model._modules import load_weights, state_dict, unwrap
from autotrainer._model._random import seeded
from autotrainer._parallel import _group
from autotrainer._recipes import _identity, _state_file
from autotrainer._recipes._learner import Learner
from autotrainer._speed._apply import apply_settings
from autotrainer._speed._live._enable import stop_tuning
from autotrainer._speed._prepare_module import prepare_module
from autotrainer._speed._setup import is_live
from autotrainer._speed._traits import gpu_at


@contextmanager
def reproducible(seed: int, *loaders: object) -> Iterator[None]:
    """Inside, training follows from the seed. Afterwards the random generators are as they were."""
    with seeded(seed, *loaders), torch.enable_grad():
        yield


class RunHooks:
    """What all runs share. A subclass adds `identity`, `make_learner` and `require_finite_data`."""

    learner: Learner

    def __init__(self, card: _core.Card, model: nn.Module, device: torch.device) -> None:
        self.card, self.device = card, device
        self.model: Any = model

    def digest_weights(self) -> str:
        return _identity.of_weights(self.model)

    def environment(self) -> dict[str, str]:
        facts = _core.environment_of(gpu_at(self.device))
        facts.update(python=platform.python_version(), torch=str(torch.__version__))
        for name in ("numpy", "torchvision", "transformers"):
            if version := getattr(sys.modules.get(name), "__version__", None):
                facts[name] = str(version)
        if self.device.type == "cuda":
            facts.update(cuda=str(torch.version.cuda), cudnn=str(torch.backends.cudnn.version()))
        return facts

    def _prepare(self, settings: _core.Settings | None, *parts: Any, **options: Any) -> Any:
        """Call `prepare` on a model, a loader and an optimizer, under `settings` if given."""
        if settings is not None:
            options["autotune"] = (
                "live" if is_live(options.get("autotune")) else self.card.autotuned
            )
        self._optimizer = parts[2] if len(parts) > 2 else None
        with seeded(self.card.seed, parts[1]):
            return prepare_module(*parts, settings=settings, is_our_loop=True, **options)

    def fix_choices(self) -> _core.Settings | None:
        """End the tuning of the learner's run, and keep what rank 0 has chosen so far."""
        if (choices := stop_tuning(model := unwrap(self.learner.model))) is None:
            return None
        choices = _group.all_gather(choices)[0] if world_size() > 1 else choices
        apply_settings(model, self._optimizer, choices, {}, is_checked=True)
        return choices

    def use_best_weights(self) -> None:
        load_weights(unwrap(self.model), self.learner.best)
        self.learner.loss_state.write(self.learner.best_loss)

    def save_weights(self, path: PathLike) -> None:
        _state_file.save_weights(state_dict(self.model), path)
