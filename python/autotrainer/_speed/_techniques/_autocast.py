"""The techniques "bf16" and "fp16": a model runs under autocast, and its outputs are in fp32."""

from typing import Any

from autotrainer._model._forward import Call, in_precision
from autotrainer._model._modules import device_of
from autotrainer._speed._registry import Target, count_use, register


def _install(target: Target) -> None:
    precision, device_type = target.settings.precision, device_of(target.model).type

    def wrap(inner: Call) -> Call:
        def counted(*args: Any, **kwargs: Any) -> Any:
            count_use(precision)
            return inner(*args, **kwargs)

        return in_precision(counted, precision, device_type)

    target.wrappers.append(wrap)


register("bf16", _install)
register("fp16", _install)
