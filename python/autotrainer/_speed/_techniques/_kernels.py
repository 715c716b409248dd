"""The techniques that replace torch's operators, such as "small_conv". The core lists them, and
they all act through one scope around the model's call."""

import functools
from typing import Any

import torch

from autotrainer._base._log import warn_here
from autotrainer._base._native import native
from autotrainer._model._forward import Call
from autotrainer._speed._registry import Target, give_way, register

_KEYS = tuple(native.replaced_operators())


def _in_scope(kernels: native.Kernels, keys: tuple[str, ...], inner: Call) -> Call:
    def call(*args: Any, **kwargs: Any) -> Any:
        # A graph holds only operators, so one that is traced from outside cannot enter the scope.
        if torch.compiler.is_dynamo_compiling():
            for key in keys:
                give_way(key, "the script's own torch.compile has traced the model's call")
            return inner(*args, **kwargs)
        return kernels.run(inner, args, kwargs)

    return call


def _install(key: str, target: Target) -> None:
    keys = tuple(each for each in _KEYS if each in target.settings)
    if key == keys[0]:
        kernels = native.Kernels(target.settings, target.is_trial)
        target.wrappers.append(functools.partial(_in_scope, kernels, keys))
    else:  # The first one's scope serves this technique too, which is still named if it gives way.
        target.wrappers.append(lambda inner: inner)


native.set_kernel_warner(warn_here)
for _key in _KEYS:
    register(_key, functools.partial(_install, _key))
