"""`prepare`, the product's main call. It loads only the framework that the model belongs to."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypedDict, TypeVar, overload

from autotrainer._base._frameworks import is_estimator, is_keras, is_torch, unrecognized

if TYPE_CHECKING:
    from torch.optim import Optimizer
    from torch.utils.data import DataLoader
    from typing_extensions import Unpack

M = TypeVar("M")
L = TypeVar("L", bound="DataLoader[Any]")
T = TypeVar("T", bound="Optimizer")


class Options(TypedDict, total=False):
    optimize: bool
    amp: bool | None
    auto_bs: bool
    loss_fn: Callable[..., Any] | None
    max_bs: int
    compile: bool
    compile_mode: str
    fsdp: bool
    cpu_offload: bool
    static_graph: bool
    find_unused_parameters: bool
    auto_launch: bool
    autotune: bool | str | float
    gradient_checkpointing: bool
    activation_offload: bool
    step: Callable[[Any], Any] | None
    cache: bool | str


@overload
def prepare(model: M, **options: Unpack[Options]) -> M: ...
@overload
def prepare(model: M, dataloader: L, **options: Unpack[Options]) -> tuple[M, L]: ...
@overload
def prepare(model: M, dataloader: T, **options: Unpack[Options]) -> tuple[M, T]: ...
@overload
def prepare(model: M, *, optimizer: T, **options: Unpack[Options]) -> tuple[M, T]: ...
@overload
def prepare(model: M, dataloader: L, optimizer: T, **rest: Unpack[Options]) -> tuple[M, L, T]: ...
@overload
def prepare(model: Any, dataloader: Any, optimizer: Any = None, **rest: Unpack[Options]) -> Any: ...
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
    step: Callable[[Any], Any] | None = None,
    cache: bool | str = True,
) -> Any:
    """Make a training loop faster without changing its recipe, and say what was done.

    Returns what it was given, in order: a bare model, or a tuple. The optimizer is the same object,
    and in one process so is the model. In a job of several ranks the model comes back under DDP,
    and the loader yields this rank's share. An estimator gets this process's cores as `n_jobs`.

    Args:
        autotune: Measure which settings are fastest: with "live" on the run's own steps, or now for
            True or "fast" (2 minutes), "balanced", "max" or a number of seconds. `last_report()`
            has every trial. Without it, fixed rules apply on a GPU and nothing changes on a CPU.
        step: Your whole training step, as a function of one batch, for trials to run now.
        cache: Whether to use what an earlier run has measured, or "refresh".
        loss_fn: The function of (output, target) for trials; by default it is inferred.
        optimize, amp: Allow the GPU's rules, and lower precision (by default as `optimize`).
        compile, compile_mode: Use torch.compile in this mode; with `autotune`, only if faster.
        auto_bs, max_bs: Grow the batch to fill the GPU's memory, up to this size.
        fsdp, cpu_offload: Shard the model over the ranks, and keep the shards in host memory.
        static_graph, find_unused_parameters: The options of DistributedDataParallel.
        gradient_checkpointing, activation_offload: Recompute activations in the backward pass,
            or keep them in host memory.
        auto_launch: With several GPUs and no job, rerun the script once for each, and not return.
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
