"""Runs one job, a few steps at a time. Usage: python -m jobs.process JOB KIND [--verbose]"""

import ctypes
import importlib
import json
import os
import random
import re
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch._dynamo  # The first optimizer would import this within the timed span.

from jobs import JOBS, MINIMAL_JOBS
from jobs.further import FURTHER_JOBS
from jobs.job import Losses, unchanged
from jobs.stock_grid import Search
from peers import serve


class Stock:
    def __init__(self, name: str, verbose: bool) -> None:
        self.job, self.verbose = {**JOBS, **MINIMAL_JOBS, **FURTHER_JOBS}[name], verbose
        self.seconds, self.began = 0.0, None  # The time of all past turns, and this one's start.

    def clock(self) -> float:
        """Returns the time that this process has had in its turns."""
        return self.seconds + (0 if self.began is None else time.perf_counter() - self.began)

    def end_turn(self) -> float:
        before, self.seconds, self.began = self.seconds, self.clock(), None
        return self.seconds - before

    def load(self) -> int:
        """Makes the data, and returns the id of a new process group that any workers will join."""
        os.setpgid(0, 0)
        if self.verbose:
            os.dup2(2, 1)  # The tuner logs to standard output, which `serve` discards.
        random.seed(0)
        np.random.seed(0)
        torch.manual_seed(0)
        self.data = self.job.make_data()
        self.losses = self.train()
        return os.getpgid(0)

    def train(self) -> Losses:
        yield from self.job.train(self.data, unchanged)

    def run(self, steps: int) -> float:
        """Takes this many steps, and returns their seconds. The first step includes all set-up."""
        self.began = time.perf_counter()
        for _ in range(steps):
            self.loss = next(self.losses)
        return self.end_turn()

    def run_for(self, seconds: float) -> tuple[int, float]:
        """Takes whole steps until the time has passed, and returns their number and seconds."""
        steps, self.began = 0, time.perf_counter()
        while not steps or time.perf_counter() - self.began < seconds:
            self.loss = next(self.losses)
            steps += 1
        return steps, self.end_turn()

    def last_loss(self) -> float:
        return torch.as_tensor(self.loss).item()

    def resident_bytes(self) -> int:
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    def take_peak_bytes(self) -> int:
        """Returns the peak resident size since this was last asked, without pages of code."""
        kib = dict(re.findall(r"(\w+):\s*(\d+) kB", Path("/proc/self/status").read_text()))
        ctypes.CDLL(None).malloc_trim(0)  # Freed small blocks are no part of the next peak.
        Path("/proc/self/clear_refs").write_text("5")
        return 1024 * (int(kib["VmHWM"]) - int(kib["RssFile"]))

    def begin_measuring_memory(self) -> int:
        """Returns that size once our code has been imported, which is no part of a peak."""
        importlib.import_module("autotrainer._speed._live._enable")
        self.take_peak_bytes()
        return self.take_peak_bytes()


class Grid(Stock):
    def search(self) -> list[str]:
        """Returns the names of those of PyTorch's own settings that may be the fastest."""
        search = Search(self.job, self.data)
        self.finalists = {str(each): (each, search.runs[each]) for each in search.finalists()}
        return list(self.finalists)

    def run_as(self, name: str, steps: int) -> float:
        settings, self.losses = self.finalists[name]
        torch.set_num_threads(settings.threads)
        return self.run(steps)


class Ours(Stock):
    def train(self) -> Losses:
        import autotrainer  # A user pays for this import, so it is timed with the first step.

        # The rival's turns are no part of this run, and must not add to the tuner's budget.
        make_run = autotrainer._core.LiveRun
        autotrainer._core.LiveRun = lambda options, log: make_run(options, log, self.clock)
        autotrainer.enable()
        yield from self.job.train(self.data, unchanged)

    def report(self) -> dict[str, Any]:
        import autotrainer

        return json.loads(autotrainer.last_report().to_json())["run"]

    def disable(self) -> float:
        """Ends the tuning, and returns the seconds that this took."""
        import autotrainer

        began = time.perf_counter()
        autotrainer.disable()
        return time.perf_counter() - began


class Release(Stock):
    """Searches before the first step, as release 0.1.0 has no `enable`."""

    prepared = False

    def train(self) -> Losses:
        yield from self.job.train(self.data, self.prepare)

    def prepare(self, *parts: Any, **options: Any) -> tuple[Any, ...]:
        import autotrainer

        try:
            parts = autotrainer.prepare(*parts, autotune=True, **options)
            self.prepared = True
        except Exception as error:  # Its user would take the line out again, and so run as stock.
            print(f"The release could not prepare this job: {error!r}", file=sys.stderr)
        return parts

    def is_prepared(self) -> bool:
        return self.prepared


KINDS = {"stock": Stock, "grid": Grid, "ours": Ours, "release": Release}

if __name__ == "__main__":
    name, kind, *flags = sys.argv[1:]
    script = KINDS[kind](name, "--verbose" in flags)
    serve(lambda method, *arguments: getattr(script, method)(*arguments))
