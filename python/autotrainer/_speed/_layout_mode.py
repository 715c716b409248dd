"""Runs a forward pass's convolutions in channels_last, in such a way that no other code can tell.

The layout shows in many ways: `view` refuses it, random numbers fall on other elements, and
safetensors cannot save it. So the weights never change their layout, and an activation keeps
channels_last only while it passes from one operator that is blind to layouts to the next. Before
any other operator sees it, and if anything still holds it when the pass ends, the same tensor
object gets plain memory.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from autotrainer._base import _compat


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


def _tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors_in(value)
        elif isinstance(value, dict):
            yield from _tensors_in(value.values())


def _is_plain(tensor: Tensor) -> bool:
    """Return whether a tensor has the strides with which torch's operators stay in plain layout."""
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
        return False
    is_image = tensor.dim() == 4
    return tensor.is_contiguous() and (
        not is_image or tensor.stride(1) == tensor.size(2) * tensor.size(3)
    )


def _has_one_layout(tensor: Tensor) -> bool:
    return _is_plain(tensor) and (tensor.dim() < 2 or tensor.shape[-2:] == (1, 1))


def _with_plain_gradient(tensor: Tensor) -> Tensor:
    """Return a view of a tensor, whose backward pass gives the gradient the plain layout."""
    return tensor.view(-1).view(tensor.shape)


def _in_channels_last(image: Tensor) -> Tensor:
    """Return a copy that shares the image's version counter, so that autograd notices if the image
    is changed in place before the backward pass."""
    relaid = image.detach().to(memory_format=torch.channels_last)
    if not torch.is_grad_enabled() or image.is_inference():
        return relaid
    alias = _with_plain_gradient(image)
    alias.data = relaid
    return alias


def _restore(tensor: Tensor) -> None:
    if not _is_plain(tensor):
        with torch.inference_mode(tensor.is_inference()):
            tensor.data = tensor.detach().clone(memory_format=torch.contiguous_format)


@torch.utils.hooks.unserializable_hook  # type: ignore[untyped-decorator]
def _plain_gradient(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else gradient.contiguous()


def _is_idle_dropout(function: Any, kwargs: dict[str, Any]) -> bool:
    return function is functional.dropout and not (kwargs["training"] and kwargs["p"])


class LayoutMode(TorchFunctionMode):
    """Watches every operator of one forward pass."""

    def __init__(self, only_watches: bool) -> None:
        super().__init__()
        self._only_watches = only_watches
        self._relaid: dict[int, Tensor] = {}  # These are the activations that stock has as plain.
        self._needs_gradients = torch.is_grad_enabled()
        self.has_served = False
        self._used: set[int] = set()  # These will get their gradients in channels_last.
        self._next_node = _compat.number_of_next_node()
        # This says whether the model has called a compiled or scripted function, or an extension.
        self.has_unseen_code = False
        self.reason = ""  # This says why a convolution kept the plain layout.

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        self._note_unseen_operators()
        self._forget_unreachable()
        for tensor in list(self._relaid.values()):
            self._release(tensor)

    def _note_unseen_operators(self) -> None:
        """An operator that bypasses the mode still makes an autograd node. So does a custom
        function, whose own operators then come with gradients off."""
        has_new_node = _compat.number_of_next_node() != self._next_node
        self.has_unseen_code |= has_new_node and torch.is_grad_enabled()

    def _release(self, tensor: Tensor) -> None:
        """Give an activation, and later its gradient, the plain layout."""
        if self._relaid.pop(id(tensor), None) is not None:
            _restore(tensor)
            if id(tensor) in self._used and tensor.requires_grad and tensor.dim() == 4:
                tensor.register_hook(_plain_gradient)

    def _forget_unreachable(self) -> None:
        for key in _compat.keys_held_nowhere_else(self._relaid):
            del self._relaid[key]
            self._used.discard(key)

    def __torch_function__(
        self,
        function: Callable[..., Any],
        _types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            self.has_unseen_code = True
            return function(*args, **kwargs)
        self._note_unseen_operators()
        try:
            return self._run(function, args, kwargs)
        finally:
            self._next_node = _compat.number_of_next_node()

    def _run(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if function in _QUESTIONS or self._only_watches:
            return function(*args, **kwargs)
        if function in _CONVOLUTIONS and self._suits_convolution(*args[:2]):
            image, weight, *rest = args
            relaid = image if id(image) in self._relaid else _in_channels_last(image)
            self._used.update({id(image)} & self._relaid.keys())
            self.has_served = True
            return self._kept(function(relaid, _with_plain_gradient(weight), *rest, **kwargs))
        operands = list(_tensors_in((args, kwargs))) if self._relaid else []
        if relaid_operands := [each for each in operands if id(each) in self._relaid]:
            if self._is_blind(function, operands, kwargs):
                self._used.update(map(id, relaid_operands))
                return self._kept(function(*args, **kwargs))
            for each in relaid_operands:
                self._release(each)
        return function(*args, **kwargs)

    def _kept(self, output: Any) -> Any:
        self._forget_unreachable()
        self._relaid.update((id(each), each) for each in _tensors_in((output,)))
        return output

    def _may_run_unwatched(self) -> bool:
        """Return whether this may be code that a backward pass reruns or continues outside the
        mode, as with checkpointing and custom autograd functions."""
        return torch.is_grad_enabled() != self._needs_gradients or _compat.has_saved_tensor_hooks()

    def _suits_convolution(self, image: Any = None, weight: Any = None) -> bool:
        self.reason = self._convolution_obstacle(image, weight)
        return not self.reason

    def _convolution_obstacle(self, image: Any, weight: Any) -> str:
        if self._may_run_unwatched():
            return "its convolutions are recomputed, offloaded or run in another gradient mode"
        is_plain = id(image) in self._relaid or _is_plain(image)
        if not (is_plain and _is_plain(weight) and image.dim() == weight.dim() == 4):
            return "the script has chosen the layout of its images or weights"
        # The weights are rearranged at each call, which the activations must repay. Those of one
        # pixel are the same in both layouts.
        is_free = id(image) in self._relaid and weight.shape[2:] == (1, 1)
        is_dear = image.is_cpu and image.numel() < weight.numel() and not is_free
        if image.size(2) * image.size(3) < 2 or is_dear:
            return "its feature maps are smaller than its weights"
        return ""

    def _is_blind(self, function: Any, operands: list[Tensor], kwargs: dict[str, Any]) -> bool:
        if function not in _BLIND and not _is_idle_dropout(function, kwargs):
            return False
        if "out" in kwargs or self._may_run_unwatched():
            return False
        # A plain image among the operands could get its gradient in channels_last.
        return all(id(each) in self._relaid or _has_one_layout(each) for each in operands)
