"""One rank of a contestant in distributed.py. Usage: rank.py MODEL ddp|fsdp|by_hand|accelerate

For each number on its standard input, rank 0 has all ranks take that many steps, and prints the
seconds for a step and the highest peak of resident memory in MiB.
"""

import os
import resource
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

GPU = torch.cuda.is_available()
DEVICE = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if GPU else "cpu")


def mlp(width: int, depth: int, batch: int) -> tuple[nn.Module, Tensor]:
    sizes = [(64, width), *[(width, width)] * depth]
    hidden = (layer for size in sizes for layer in (nn.Linear(*size), nn.ReLU()))
    return nn.Sequential(*hidden, nn.Linear(width, 10)), torch.randn(batch, 64)


def cnn() -> tuple[nn.Module, Tensor]:
    stages = (
        layer
        for before, after in ((3, 32), (32, 64), (64, 128))
        for layer in (nn.Conv2d(before, after, 3, 2), nn.BatchNorm2d(after), nn.ReLU())
    )
    head = nn.Flatten(), nn.Linear(128 * 3 * 3, 10)
    return nn.Sequential(*stages, *head), torch.randn(32, 3, 32, 32)


WORKLOADS: dict[str, Callable[[], tuple[nn.Module, Tensor]]] = {
    "mlp": lambda: mlp(256, 1, 64),
    "wide_mlp": lambda: mlp(1024, 4, 64),
    "cnn": cnn,
    "large": lambda: mlp(2048, 48, 8),
}


def spread(
    way: str, model: nn.Module, optimizer: Any
) -> tuple[nn.Module, Any, Callable[..., None]]:
    """The model, the optimizer and the backward pass, as each tool's manual has them."""
    if way == "accelerate":
        from accelerate import Accelerator

        accelerator = Accelerator(cpu=not GPU)
        return *accelerator.prepare(model, optimizer), accelerator.backward
    if way == "by_hand":
        dist.init_process_group("nccl" if GPU else "gloo", device_id=DEVICE if GPU else None)
        return nn.parallel.DistributedDataParallel(model.to(DEVICE)), optimizer, Tensor.backward
    import autotrainer

    prepared = autotrainer.prepare(model, optimizer, optimize=False, fsdp=way == "fsdp")
    return *prepared, Tensor.backward


def highest(value: int) -> int:
    shared = torch.tensor(value, device=DEVICE)
    dist.all_reduce(shared, dist.ReduceOp.MAX)
    return int(shared)


def main(name: str, way: str) -> None:
    torch.manual_seed(0)
    model, inputs = WORKLOADS[name]()
    inputs, targets = inputs.to(DEVICE), torch.randint(10, (len(inputs),), device=DEVICE)
    model, optimizer, backward = spread(way, model, torch.optim.AdamW(model.parameters()))
    is_main = dist.get_rank() == 0
    while steps := highest(int(sys.stdin.readline() or 0) if is_main else 0):
        began = time.perf_counter()
        for _ in range(steps):
            optimizer.zero_grad()
            backward(nn.functional.cross_entropy(model(inputs), targets))
            optimizer.step()
        if GPU:
            torch.cuda.synchronize()
        seconds = (time.perf_counter() - began) / steps
        peak = highest(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
        if is_main:
            print("result", seconds, peak / 1024, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
