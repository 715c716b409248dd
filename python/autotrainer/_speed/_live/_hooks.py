"""The hooks by which the tuner sees a script that was not written for it, and their removal."""

import functools
from collections.abc import Callable
from typing import Any

from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from autotrainer._speed._fused_step import OWN_HOOK


class Patch:
    """Puts `around(stock, *args, **kwargs)` in the place of a library's function."""

    def __init__(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        self._owner, self._name, self._around = owner, name, around
        self._ours: Any = None
        self._is_on = False

    def switch(self, on: bool) -> None:
        self._is_on = on
        if on and self._ours is None:
            stock = self._stock = getattr(self._owner, self._name)

            @functools.wraps(stock)
            def patched(*args: Any, **kwargs: Any) -> Any:
                return (
                    self._around(stock, *args, **kwargs) if self._is_on else stock(*args, **kwargs)
                )

            self._ours = patched
            setattr(self._owner, self._name, patched)
        # If other code has wrapped ours since, that must stay, and ours only passes calls on.
        elif not on and self._ours is not None and getattr(self._owner, self._name) is self._ours:
            setattr(self._owner, self._name, self._stock)
            self._ours = None


def hook_all_optimizers(before: Callable[..., Any], after: Callable[..., Any]) -> list[Any]:
    """Have two functions run around the step of every optimizer, and return their handles."""
    for hook in (before, after):
        vars(hook)[OWN_HOOK] = True
    return [
        register_optimizer_step_pre_hook(before),
        register_optimizer_step_post_hook(after),
    ]
