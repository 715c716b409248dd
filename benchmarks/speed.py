"""Whole epochs of the stock script, torch.compile, the best stock settings and autotrainer.

Each contestant lives in a process of its own, as some settings hold for a whole process. They
take turns, one epoch at a time. Run it with nothing else running. It fails if a target is missed.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from typing import Any

from contestants import Script, Stock, grid, screen_grid
from ratios import ratios, spread
from workloads import WORKLOADS

FINALISTS = 3

_script: Script


def _start(name: str, settings: Stock) -> None:
    global _script
    _script = Script(name, settings)


def _call(method: str) -> Any:
    return getattr(_script, method)()


def _process(**environment: str) -> ProcessPoolExecutor:
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    for variable, value in environment.items():
        pool.submit(_set_variable, variable, value).result()
    return pool


def _set_variable(variable: str, value: str) -> None:
    os.environ[variable] = value


def contestant(
    stack: ExitStack, name: str, settings: Stock, **environment: str
) -> Callable[[str], Any]:
    """Starts the script in a new process, and returns a way to call its methods."""
    pool = stack.enter_context(_process(**environment))
    pool.submit(_start, name, settings).result()
    return lambda method: pool.submit(_call, method).result()


def take_turns(players: dict[str, Callable[[str], Any]], rounds: int) -> dict[str, list[float]]:
    for player in players.values():
        player("epoch")
    times: dict[str, list[float]] = {label: [] for label in players}
    for number in range(rounds):
        for label in list(players)[:: -1 if number % 2 else 1]:
            times[label].append(players[label]("epoch"))
    return times


def measure(name: str, rounds: int, use_grid: bool) -> dict[str, bool]:
    """Prints one workload's figures, and returns whether each target was met."""
    with _process() as pool:
        finalists = pool.submit(screen_grid, name, FINALISTS).result() if use_grid else []
    with ExitStack() as stack:
        # Empty caches, so that the search's cost includes its compiles.
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        caches = {"AUTOTRAINER_CACHE_DIR": folder, "TORCHINDUCTOR_CACHE_DIR": folder}
        ours = contestant(stack, name, Stock(), **caches)
        search, search_memory = ours("prepare"), ours("peak_memory")
        with ExitStack() as briefly:
            again = contestant(briefly, name, Stock(), AUTOTRAINER_LOG_LEVEL="warning", **caches)
            hit = again("prepare")
        field = dict.fromkeys([Stock(), *([Stock(compile=True)] if use_grid else []), *finalists])
        players = {str(settings): contestant(stack, name, settings) for settings in field}
        times = take_turns({**players, "autotrainer": ours}, rounds)
        memory = search_memory / players["stock"]("peak_memory")

    gains = {label: ratios(times["stock"], seconds) for label, seconds in times.items()}
    best = max(players, key=lambda label: statistics.median(gains[label]))
    over_best = ratios(times[best], times["autotrainer"])
    print(f"\n{name}: stock epoch {statistics.median(times['stock']):.3f} s, {rounds} rounds")
    for label, values in gains.items():
        print(f"  {label:<44} {spread(values)}")
    if use_grid:
        print(f"  over the best of {len(grid(name))} stock settings ({best}): {spread(over_best)}")
    print(
        f"  search: {search['seconds']:.0f} s, {memory:.2f}x the memory, chose {search['winner']}"
    )
    print(f"  cache hit: {hit['seconds']:.2f} s\n", flush=True)
    return {
        "speedup": statistics.median(gains["autotrainer"]) >= WORKLOADS[name].target,
        "share of the grid's best": statistics.median(over_best) >= 0.95,
        "search memory": memory < 2,
        "cache hit": hit["cached"] and hit["seconds"] < 1,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--no-grid", action="store_true", help="only the stock script and ours")
    arguments = parser.parse_args()
    missed = [
        f"{name}: {target}"
        for name in arguments.only
        for target, met in measure(name, max(2, arguments.rounds), not arguments.no_grid).items()
        if not met
    ]
    print("missed: " + "; ".join(missed) if missed else "every target was met")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
