"""The one module that uses torch's private names. tests/python/test_compat.py checks each of them
against the installed torch, so that a release which renames one fails a test."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

BatchNorm = nn.modules.batchnorm._BatchNorm
RunningNorm = nn.modules.batchnorm._NormBase  # Batch norm and instance norm.
Convolution = nn.modules.conv._ConvNd

PLAIN_CALL = "_call_impl"  # The method that runs a module's hooks and its forward pass.
CALL_OVERRIDE = "_compiled_call_impl"  # It replaces that method, and is not copied or pickled.
COMPILED_CHILD = "_orig_mod"  # The name of the plain module in torch.compile's wrapper.
LOADER_ITERATOR = "_iterator"  # A DataLoader keeps its persistent workers here.
SCHEDULER_MARK = "_wrapped_by_lr_sched"  # A scheduler sets this on its wrapper of `step`.
STEP_CALLED = "_opt_called"  # That wrapper sets this on the optimizer.
# The private names that the index of a distributed checkpoint refers to, by their modules.
INDEX_NAMES = {
    "torch.distributed.checkpoint.metadata": "_MEM_FORMAT_ENCODING",
    "torch.distributed.checkpoint.filesystem": "_StorageInfo",
    "torch.serialization": "_get_layout",
}

fused_adam, fused_adamw, add_to_each = torch._fused_adam_, torch._fused_adamw_, torch._foreach_add_


class LocalBatchNorm(BatchNorm):
    """Batch norm for inputs of any rank, over this process's samples alone."""

    def _check_input_dim(self, _: Any) -> None:
        pass


def compiled_child(model: nn.Module) -> nn.Module | None:
    return model._modules.get(COMPILED_CHILD) if COMPILED_CHILD in model._modules else None


def has_forward_hooks(transform: object) -> bool:
    return isinstance(transform, nn.Module) and bool(
        transform._forward_hooks or transform._forward_pre_hooks
    )


def base_of(tensor: Tensor) -> Tensor:
    """Return the tensor that this is a view of, or else the tensor itself."""
    return tensor if tensor._base is None else tensor._base


def index_sampler(loader: Any) -> Any:
    """Return the batch sampler of a DataLoader that batches, or else its sampler."""
    return loader._index_sampler


def fetcher_of(loader: Any) -> Callable[[Any], Any]:
    """Return the function with which a DataLoader makes a batch from its index sampler's item."""
    arguments = loader.dataset, loader._auto_collation, loader.collate_fn, loader.drop_last
    return torch.utils.data._utils.fetch._MapDatasetFetcher(*arguments).fetch


def pinned(batch: Any) -> Any:
    """Return a batch in page-locked memory, as a DataLoader with `pin_memory` does."""
    return torch.utils.data._utils.pin_memory.pin_memory(batch)


def stacks_tensors() -> bool:
    """Return whether default_collate still treats tensors as torch ships it."""
    collate = torch.utils.data._utils.collate
    return collate.default_collate_fn_map.get(Tensor) is collate.collate_tensor_fn


def edits_of(tensor: Tensor) -> int:
    """Return a count that rises when torch changes a tensor in place."""
    return 0 if tensor.is_inference() else tensor._version


def seed_of_workers(loader: Any) -> int | None:
    """Return the seed of a DataLoader's persistent workers, or None before they have started."""
    return None if loader._iterator is None else int(loader._iterator._base_seed)


def stop_workers(loader: Any) -> None:
    if loader._iterator is not None:
        loader._iterator._shutdown_workers()


def step_hooks(optimizer: Optimizer) -> list[Callable[..., Any]]:
    """Return the hooks that run around this optimizer's step, global ones included."""
    own = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    tables = _global_optimizer_pre_hooks, _global_optimizer_post_hooks, *own
    return [hook for table in tables for hook in table.values()]


def is_hook_table(attribute: str) -> bool:
    """Return whether an optimizer's attribute of this name holds hooks."""
    return attribute.startswith("_optimizer_") and attribute.endswith("_hooks")


def is_profiling() -> bool:
    return torch._C._autograd._profiler_enabled()


def scale_on_device(scaler: Any) -> Any:
    """Return a gradient scaler's scale without waiting for the GPU; None before its first use."""
    return getattr(scaler, "_scale", None)


def remove_reducer_hooks(ddp: Any) -> None:
    ddp._remove_autograd_hooks()


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def compile_options(mode: str) -> dict[str, Any]:
    from torch._inductor import list_mode_options  # Loading Inductor takes over a second.

    return dict(list_mode_options(mode))


def run_while_tracing(function: Callable[..., None]) -> None:
    """Have torch.compile call this function when it meets it, and leave it out of the graph. The
    public decorator for that would load the compiler."""
    vars(function)["_dynamo_marked_constant"] = True


def compile_error() -> type[Exception]:
    return torch._dynamo.exc.TorchDynamoException


def backward_compiled_early() -> AbstractContextManager[Any]:
    """Return a context in which a backward pass compiles with its forward pass, from torch 2.10."""
    config, option = torch._functorch.config, "force_non_lazy_backward_lowering"
    context: AbstractContextManager[Any] = config.patch(
        {option: True} if hasattr(config, option) else {}
    )
    return context


def stop_compile_workers() -> None:
    """End Inductor's workers, which hold memory and may still be busy with an abandoned compile."""
    if module := sys.modules.get("torch._inductor.async_compile"):
        module.shutdown_compile_workers()
