"""What the guards cost in a step of the small MLP, with the techniques that win for it. It fails at
1% or more.

Each guard is timed where it runs, with the caches as cold as a real step leaves them.
"""

import os
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

import autotrainer
from autotrainer import _core
from autotrainer._base import _compat
from autotrainer._base._native import native
from autotrainer._data import _native_loader
from autotrainer._speed import _fused_step
from workloads import WORKLOADS

TECHNIQUES = "native_loader", "fused_optimizer"
GUARDS = [
    (_native_loader, "as_rows"),
    (_native_loader, "innermost"),
    (_native_loader, "_columns_of"),
    (_compat, "class_has_own_step"),
    (_compat, "is_profiling"),
    (_compat, "has_step_hooks"),
    (_fused_step, "_group_obstacle"),
    (_fused_step, "_collect"),
    (native.PendingStep, "obstacle"),
]
EPOCHS, MOST = 40, 0.01


def timed(guard: Callable[..., Any], times: list[int]) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        began = time.perf_counter_ns()
        result = guard(*args)
        times.append(time.perf_counter_ns() - began)
        return result

    return run


def step_times() -> list[int]:
    workload = WORKLOADS["mlp"]
    model = workload.make_model()
    loader = DataLoader(workload.make_dataset(0), workload.batch_size, shuffle=True)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    model, loader, optimizer = autotrainer.prepare(model, loader, optimizer)
    times, last = [], time.perf_counter_ns()
    for _ in range(EPOCHS):
        for inputs, targets in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), targets).backward()
            optimizer.step()
            times.append(time.perf_counter_ns() - last)
            last += times[-1]
    return times


def main() -> bool:
    os.environ["AUTOTRAINER_ONLY"] = ",".join(TECHNIQUES)
    times: dict[str, list[int]] = defaultdict(list)
    for owner, name in GUARDS:
        setattr(owner, name, timed(getattr(owner, name), times[name]))
    steps = step_times()
    assert all(map(_core.uses_of, TECHNIQUES)), "A technique did not run."
    assert all(len(each) >= len(steps) for each in times.values()), "A guard missed a step."
    costs = {name: statistics.median(each) for name, each in times.items()}
    for name, cost in costs.items():
        print(f"  {name:<20} {cost / 1000:.1f} us")
    share = sum(costs.values()) / (statistics.median(steps) - sum(costs.values()))
    print(f"guards: {share:.2%} of a step of {statistics.median(steps) / 1e6:.2f} ms")
    return share < MOST


if __name__ == "__main__":
    sys.exit(not main())
