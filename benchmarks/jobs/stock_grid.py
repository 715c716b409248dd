"""Finds the fastest way to run a job with PyTorch's own settings."""

import functools
import itertools
import statistics
import time
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from contestants import ALL_THREADS, Stock
from grid import has_bf16
from jobs.job import Job, Losses

WARM_UP_STEPS, ROUNDS, TURN_SECONDS = 3, 3, 0.15


def prepare(
    settings: Stock, model: nn.Module, loader: DataLoader, optimizer: Optimizer, **_options: Any
) -> tuple[Any, DataLoader, Optimizer]:
    """Makes the edits to a script that these settings stand for."""
    if settings.channels_last:
        model.to(memory_format=torch.channels_last)
    for group in optimizer.param_groups if settings.fused else ():
        group["fused" if "fused" in group else "foreach"] = True
    if settings.bf16:
        in_bf16 = torch.autocast("cpu", torch.bfloat16)(model.forward)
        model.forward = lambda *inputs: in_bf16(*inputs).float()
    if settings.workers:
        same = {name: getattr(loader, name) for name in ("dataset", "batch_sampler", "collate_fn")}
        loader = DataLoader(**same, num_workers=settings.workers, persistent_workers=True)
    return torch.compile(model) if settings.compile else model, loader, optimizer


class Search:
    """Tries every eager setting of the model and the optimizer. It then compiles the fastest of
    each precision, and tries workers and fewer threads on the fastest of those."""

    def __init__(self, job: Job, data: Any) -> None:
        torch._dynamo.config.recompile_limit = 256
        self.job, self.data = job, data
        self.runs: dict[Stock, Losses] = {}

    def seconds_of_step(self, settings: Stock) -> float:
        torch.set_num_threads(settings.threads)
        if settings not in self.runs:
            self.runs[settings] = self.job.train(self.data, functools.partial(prepare, settings))
            list(itertools.islice(self.runs[settings], WARM_UP_STEPS))
        next(self.runs[settings])  # This refills the caches.
        steps, began = 0, time.perf_counter()
        while time.perf_counter() - began < TURN_SECONDS:
            next(self.runs[settings])
            steps += 1
        return (time.perf_counter() - began) / steps

    def fastest(self, candidates: list[Stock]) -> Stock:
        rounds = [list(map(self.seconds_of_step, candidates)) for _ in range(ROUNDS)]
        medians = list(map(statistics.median, zip(*rounds, strict=True)))
        return candidates[medians.index(min(medians))]

    def finalists(self) -> list[Stock]:
        """Returns each stage's winners, since a noisy turn can make a later stage choose badly."""
        eager = [
            self.fastest(
                [Stock(*each, bf16) for each in itertools.product((False, True), repeat=2)]
            )
            for bf16 in {False, has_bf16()}
        ]
        found = [*eager, *(replace(each, compile=True) for each in eager)]
        best = self.fastest(found)
        # Other threads would compile again, and they help only where steps are too short for that.
        threads = {ALL_THREADS, ALL_THREADS if best.compile else max(1, ALL_THREADS // 2)}
        variants = itertools.product(threads, (0, min(8, ALL_THREADS)))
        found.append(self.fastest([replace(best, threads=n, workers=w) for n, w in variants]))
        self.runs = {each: self.runs[each] for each in found}
        return list(self.runs)
