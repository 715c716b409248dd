"""`prepare`: the one line. It loads only the framework that the model is of."""

from collections.abc import Callable
from typing import Any

from autotrainer._base._frameworks import is_estimator, is_keras, is_torch, unrecognized


def prepare(
    model: Any,
    dataloader: Any = None,
    optimizer: Any = None,
    *,
    optimize: bool = True,
    amp: bool | None = None,
    auto_bs: bool = False,
    loss_fn: Callable[..., Any] | None = None,
    max_bs: int = 4096,
    compile: bool = False,
    compile_mode: str = "default",
    fsdp: bool = False,
    cpu_offload: bool = False,
    static_graph: bool = False,
    find_unused_parameters: bool = False,
    auto_launch: bool = True,
    autotune: bool | str | float = False,
    gradient_checkpointing: bool = False,
    activation_offload: bool = False,
) -> Any:
    """Make a training loop faster without changing its recipe, and say what was done.

    Returns what it was given, in order: a bare model, or a tuple. The optimizer is the same
    object, and in one process so is the model. With `autotune` (True, "fast", "balanced", "max" or
    seconds) it measures which settings are fastest, and `last_report()` has every trial. Otherwise
    fixed rules apply on a GPU, and nothing changes on a CPU.

    In a job of several ranks, the model comes back under DDP or, with `fsdp`, sharded, and the
    loader yields this rank's share of each epoch. With several GPUs and no job, `auto_launch`
    reruns the script once for each, and this call does not return.

    An estimator comes back with every `n_jobs` set to the cores that this process may use.
    """
    options = {name: value for name, value in locals().items() if name in _DEFAULTS}
    if is_estimator(model):
        from autotrainer._adapters._estimators import prepare_estimator

        given = [name for name in options if options[name] != _DEFAULTS[name]]
        prepare_estimator(model, [name for name in given if name != "auto_launch"])
        parts = tuple(part for part in (model, dataloader, optimizer) if part is not None)
        return parts if len(parts) > 1 else model
    if is_keras(model) or not is_torch(model):
        raise unrecognized(model)
    from autotrainer._speed._prepare_module import prepare_module

    return prepare_module(model, dataloader, optimizer, **options)


_DEFAULTS = prepare.__kwdefaults__ or {}
