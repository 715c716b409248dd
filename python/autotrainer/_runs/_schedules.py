"""The learning-rate schedulers that a workload's own step keeps, for its checkpoints."""

import gc
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return _is_plain([*value, *value.values()])
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return type(value) in (type(None), bool, int, float, str, Tensor)


class Schedules:
    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._found: dict[str, LRScheduler] | None = None

    def _by_name(self) -> dict[str, LRScheduler]:
        if self._found is None:
            alive = (each for each in gc.get_objects() if LRScheduler in type(each).__mro__)
            own = (each for each in alive if getattr(each, "optimizer", None) is self._optimizer)
            self._found = {type(each).__name__: each for each in own}
        return self._found

    def state(self) -> dict[str, Any]:
        """Empty without any, so that a workload's edited rate holds after a resume."""
        states = {
            name: {key: value for key, value in each.state_dict().items() if _is_plain(value)}
            for name, each in self._by_name().items()
        }
        rates = [float(group["lr"]) for group in self._optimizer.param_groups]
        return {"schedulers": states, "rates": rates} if states else {}

    def load(self, state: dict[str, Any]) -> list[str]:
        """Returns the names of those that do not exist yet."""
        missing = [name for name in state.get("schedulers", {}) if name not in self._by_name()]
        if missing:
            self._found = None
        elif state:
            for name, saved in state["schedulers"].items():
                self._by_name()[name].load_state_dict(
                    {**self._by_name()[name].state_dict(), **saved}
                )
            for group, rate in zip(self._optimizer.param_groups, state["rates"], strict=False):
                group["lr"] = rate
        return missing
