"""Runs a forward pass's convolutions in channels_last, in such a way that no other code can tell.

The layout shows in many ways: `view` refuses it, random numbers fall on other elements, and
safetensors cannot save it. So the weights never change their layout, and an activation keeps
channels_last only while it passes from one operator that is blind to layouts to the next. Before
any other operator sees it, and if anything still holds it when the pass ends, the same tensor
object gets plain memory.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from autotrainer._base._native import native


def _named(owner: object, names: str) -> set[Any]:
    return {getattr(owner, name) for name in names.split()}


_CONVOLUTIONS = _named(torch, "conv2d conv_transpose2d")
_ELEMENTWISE = "add sub mul div relu relu_ sigmoid tanh clamp mean"
# These give the same values in either layout, and return no view of an argument.
_BLIND = {
    *_named(torch, f"{_ELEMENTWISE} cat concat prelu"),
    *_named(Tensor, f"{_ELEMENTWISE} add_ sub_ mul_ div_ __rsub__"),
    *_named(functional, "relu relu6 hardtanh leaky_relu elu gelu silu mish softplus"),
    *_named(functional, "hardswish hardsigmoid batch_norm group_norm dropout2d"),
    *_named(functional, "max_pool2d avg_pool2d adaptive_avg_pool2d interpolate pad"),
}
_QUESTIONS = {
    *_named(Tensor, "size dim ndimension numel is_floating_point __len__ __hash__"),
    *(each.__get__ for each in _named(Tensor, "shape ndim dtype device is_cuda requires_grad")),
}
_ROLES = {
    **dict.fromkeys(_QUESTIONS, native.LayoutRole.question),
    **dict.fromkeys(_CONVOLUTIONS, native.LayoutRole.convolution),
    **dict.fromkeys(_BLIND, native.LayoutRole.blind),
    functional.dropout: native.LayoutRole.dropout,
}


class LayoutMode(TorchFunctionMode):
    """Hands every operator of one forward pass to the native code that keeps track of layouts."""

    def __init__(self, only_watches: bool) -> None:
        super().__init__()
        self.layouts = native.LayoutPass(_ROLES, only_watches)
        self.was_traced = False  # The model has called a compiled function.

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        self.layouts.finish()

    def __torch_function__(
        self,
        function: Callable[..., Any],
        _types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if torch.compiler.is_compiling():
            self.was_traced = True
            return function(*args, **(kwargs or {}))
        return self.layouts.run(function, args, kwargs)
