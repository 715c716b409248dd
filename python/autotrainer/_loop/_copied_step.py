"""Notices a wrapper that takes over an optimizer's `__dict__`, and with it the fused `step`, which
then hides the wrapper's own."""

import gc
from collections.abc import Callable, Iterator
from types import SimpleNamespace

from torch.optim import Optimizer

from autotrainer._base._log import warn_here
from autotrainer._base._native import native
from autotrainer._loop._optimizers import fused_by_us

TOKEN = "_autotrainer_token"


def shares_attributes(optimizer: Optimizer) -> bool:
    """Return whether another object has this optimizer's very `__dict__`."""
    alone = native.count_holders(SimpleNamespace(), TOKEN)
    if native.count_holders(optimizer, TOKEN) == alone:
        return False
    attributes = vars(optimizer)
    others = (each for each in gc.get_referrers(attributes) if each is not optimizer)
    return any(getattr(each, "__dict__", None) is attributes for each in others)


class CopyWatch:
    """Leaves a token among an optimizer's attributes. Nothing else refers to it, so its reference
    count shows a copy of them, and the heap is searched only then."""

    step: Callable[[], object]  # This is a weak reference to the fused step.

    def __init__(self, optimizer: Optimizer) -> None:
        vars(optimizer)[TOKEN] = object()
        self._holders = native.count_holders(optimizer, TOKEN)

    def uncover_wrappers(self, optimizer: Optimizer) -> None:
        """Give their own `step` back to the wrappers that have taken the fused one."""
        before, self._holders = self._holders, native.count_holders(optimizer, TOKEN)
        if self._holders <= before or (step := self.step()) is None:
            return
        for wrapper in _wrappers(optimizer, step):
            del vars(wrapper)["step"]
            name = type(wrapper).__name__
            warn_here(
                f"{name} took the fused step along with the optimizer's __dict__, so this one step "
                f"may have skipped {name}.step. Later ones will not. To avoid that, wrap the "
                "optimizer before prepare"
            )
        if "step" not in vars(optimizer):  # A wrapper shares the dict.
            fused_by_us.discard(optimizer)


def _wrappers(optimizer: Optimizer, step: object) -> Iterator[object]:
    """Yield the objects that have the token and `step`, though their class has another."""
    plain = type(optimizer).step
    # An object refers to its attributes directly or through a dict, by Python's version.
    holders = gc.get_referrers(step)
    for each in (*holders, *gc.get_referrers(*holders)):
        if getattr(type(each), "step", plain) is not plain:
            attributes = getattr(each, "__dict__", {})
            if TOKEN in attributes and attributes.get("step") is step:
                yield each
