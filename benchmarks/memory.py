"""Compares each job's peak memory under `autotrainer.enable()` with stock PyTorch's.

The memory pool is off, and so are bf16 and the loaders, which would hide what the kernels take. The
figure is the peak of the resident size above that of a process which has made its data and imported
all.
"""

import argparse
import sys
from contextlib import ExitStack

from jobs import JOBS
from jobs.turns import settle, start

MOST, STEPS, SETTLING_SECONDS = 1.1, 8, 10
LEAST_MIB = 4  # The tuner itself takes about this much.
# The C library then returns large blocks at once, so that the resident size follows the tensors.
VARIABLES = {
    "MALLOC_MMAP_THRESHOLD_": "65536",
    "AUTOTRAINER_WITHOUT": "memory_pool,bf16,compile,workers,native_loader",
}


def peaks_of(name: str, kind: str) -> tuple[float, float]:
    """Returns the MiB of the first steps, with any trials, and those of later steps."""
    with ExitStack() as stack:
        player = start(stack, name, kind, **VARIABLES)
        before = player("begin_measuring_memory")
        player("run", STEPS)
        if kind == "ours":
            settle(player, SETTLING_SECONDS)
        first = player("take_peak_bytes")
        player("run", STEPS)
        return (first - before) / 2**20, (player("take_peak_bytes") - before) / 2**20


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))
    missed = []
    print(f"{'MiB':<14}{'stock':>7}{'in trials':>11}{'settled':>9}")
    for name in parser.parse_args().only:
        stock, (in_trials, settled) = max(peaks_of(name, "stock")), peaks_of(name, "ours")
        print(f"{name:<14}{stock:7.0f}{in_trials:11.0f}{settled:9.0f}", flush=True)
        missed += [name] * (settled > max(MOST * stock, stock + LEAST_MIB))
    print(f"settled above {MOST} times stock: {', '.join(missed) or 'none'}")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
