"""Epochs of `fast_loader` against DataLoader on a TensorDataset, in turns, with no training."""

import statistics
import sys
import time

from torch.utils.data import DataLoader

import autotrainer
from ratios import ratios, spread
from workloads import labelled

ROUNDS = 21
TARGET_AT_64 = 8


def epoch(loader: DataLoader) -> float:
    began = time.perf_counter()
    for _ in loader:
        pass
    return time.perf_counter() - began


def gains(batch_size: int) -> list[float]:
    stock = DataLoader(labelled(16384, 64), batch_size, shuffle=True)
    native = autotrainer.fast_loader(stock)
    slow, fast = zip(*((epoch(stock), epoch(native)) for _ in range(ROUNDS)), strict=True)
    return ratios(list(slow), list(fast))


if __name__ == "__main__":
    results = {size: gains(size) for size in (16, 64, 512)}
    for size, values in results.items():
        print(f"batch {size:>3}: {spread(values)}")
    sys.exit(int(statistics.median(results[64]) < TARGET_AT_64))
