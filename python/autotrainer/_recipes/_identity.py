"""Describes a model, data and loss in lines that stay the same when a run is merely started again:
with other initial weights, on another machine, or after an upgrade."""

import functools
import itertools
from typing import Any

import torch
from torch import nn

from autotrainer import _core
from autotrainer._base._native import native
from autotrainer._data._indices import length_of
from autotrainer._data._loader import Loader
from autotrainer._data._sampling import sample_batches
from autotrainer._model._batches import OwnLoss, tensors_in
from autotrainer._model._losses import InferredLoss, Reshaping
from autotrainer._recipes._data_sums import sum_lines

_SETTINGS = ("p", "stride", "padding", "dilation", "kernel_size", "negative_slope", "num_heads")
_LOSS_SETTINGS = (
    "reduction",
    "label_smoothing",
    "ignore_index",
    "alpha",
    "beta",
    "gamma",
    "delta",
    "margin",
)
_LIBRARIES = ("torch", "torchvision", "transformers", "timm")


def _operators(function: Any) -> list[str]:
    """Return the operators that a function calls by name. Its other code may be edited freely."""
    names = getattr(getattr(function, "__code__", None), "co_names", ())
    return [n for n in names if n != "torch" and callable(getattr(nn.functional, n, None))]


def _settings(module: nn.Module, keys: tuple[str, ...], kinds: Any) -> list[str]:
    """Return a module's known settings. Other attributes may be counters, or new in an upgrade."""
    own = vars(module)
    return [f"{key}={own[key]}" for key in keys if isinstance(own.get(key), kinds)]


def _layer(name: str, module: nn.Module) -> str:
    kind, own = type(module), vars(module)
    settings = _settings(module, _SETTINGS, int | float | tuple)
    functions = [v.__name__ for k, v in own.items() if k[0] != "_" and hasattr(v, "__name__")]
    if kind.__module__.split(".")[0] not in _LIBRARIES:
        functions += _operators(kind.forward)
    shapes = [
        f"{key}{list(parameter.shape)}{'' if parameter.requires_grad else ' frozen'}"
        for key, parameter in module.named_parameters(recurse=False)
    ]
    return " ".join([name or "model", kind.__name__, *settings, *functions, *shapes])


def of_model(model: nn.Module) -> str:
    return "\n".join(itertools.starmap(_layer, model.named_modules()))


def of_weights(model: nn.Module) -> str:
    """Return a digest of the first values of each parameter."""
    starts = (p.detach().flatten()[:256] for p in model.parameters() if not nn.parameter.is_lazy(p))
    return _core.digest("".join(map(native.describe_values, starts)))


def _columns(loader: Loader, seed: int) -> list[str]:
    batches = map(tensors_in, sample_batches(loader, 64, seed))
    columns = itertools.zip_longest(*batches, fillvalue=torch.empty(0))
    return [_core.digest("".join(map(native.describe_values, column))) for column in columns]


def of_data(loader: Loader) -> str:
    """Describe the data by its size and its values, without what random transforms change. Files
    of release 0.1.0 have only the lines on 64 rows."""
    pairs = enumerate(zip(_columns(loader, 0), _columns(loader, 1), strict=False))
    values = [f"values {a if a == b else 'that vary'} in tensor {i}" for i, (a, b) in pairs]
    size = f"{length_of(loader.dataset)} samples in {length_of(loader)} batches"
    return "\n".join([size, *values, *sum_lines(loader)])


def of_function(function: Any) -> str:
    if isinstance(function, Reshaping):
        return of_function(function.loss_fn)
    if isinstance(function, OwnLoss) and function.otherwise:  # Release 0.1.0 chose that one.
        return of_function(function.otherwise)
    if isinstance(function, InferredLoss):
        return function.objective.name
    if isinstance(function, functools.partial):
        given = [*function.args, *function.keywords.values()]
        plain = [repr(value) for value in given if isinstance(value, str | int | float)]
        return " ".join([of_function(function.func), *plain])
    if isinstance(function, nn.Module):
        weights = (native.describe_values(buffer) for buffer in function.buffers())
        parts = type(function).__name__, *_settings(function, _LOSS_SETTINGS, int | float | str)
        return " ".join([*parts, *(f"weights {_core.digest(w)}" for w in weights)])
    name = getattr(function, "__name__", type(function).__name__)
    if name == "<lambda>" and (code := getattr(function, "__code__", None)):
        # Python versions differ in their bytecode, and in which whole numbers are constants.
        constants = (repr(each) for each in code.co_consts if isinstance(each, str | float))
        return " ".join([name, *sorted({*code.co_names, *constants})])
    return function if isinstance(function, str) else str(name)


def of_training(model: nn.Module, loader: Loader, loss_fn: Any, **more: str) -> dict[str, str]:
    return {
        "language": "Python",
        "model": of_model(model),
        "training data set": of_data(loader),
        "loss": of_function(loss_fn),
        **more,
    }
