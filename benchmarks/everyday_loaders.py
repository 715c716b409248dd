"""Samples per CPU second of `fast_loader` over DataLoader on seventeen everyday pipelines, in turns
and with the workers' time. It fails if fewer than 15 gain."""

import gc
import os
import statistics
import sys
import time
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils.data import DataLoader

import autotrainer
from everyday import pipelines
from image_data import write_photos
from ratios import ratios, spread

ROUNDS = 5
LEAST_GAIN, LEAST_COUNT = 1.1, 15


def cpu_seconds(loader: Iterable[Any]) -> float:
    def now() -> float:
        times = os.times()
        return time.process_time() + times.children_user + times.children_system

    gc.collect()
    began = now()
    for _ in loader:
        pass
    return now() - began


if __name__ == "__main__":
    torch.set_num_threads(1)  # Idle threads spin, which would count against stock.
    lines, gaining = [], 0
    for name, arguments in pipelines(write_photos(), 224, 65_536).items():
        stock = DataLoader(batch_size=64, shuffle=True, **arguments())
        ours = autotrainer.fast_loader(stock)
        rounds = [(cpu_seconds(stock), cpu_seconds(ours)) for _ in range(1 + ROUNDS)][1:]
        gains = ratios(*zip(*rounds, strict=True))
        gaining += statistics.median(gains) >= LEAST_GAIN
        lines.append(f"{name:>22}: {spread(gains)}")
    print(*lines, f"{gaining} of {len(lines)} gain at least {LEAST_GAIN} times", sep="\n")
    sys.exit(gaining < LEAST_COUNT)
