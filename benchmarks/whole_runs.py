"""Times whole runs under `autotrainer.enable()` against stock PyTorch, on the CPU.

Ours starts from a cold cache, and its time includes its import, its trials and its summary. As the
machine's speed drifts, the two processes take short turns, with equal numbers of steps.
Run it with nothing else running. It fails if a target is missed.
"""

import argparse
import json
import math
import shutil
import statistics
import sys
from collections.abc import Callable, Set
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path

from jobs import INPUT_BOUND, JOBS
from jobs.further import FURTHER_JOBS
from jobs.turns import Player, settle, start, take_turns, wait_for
from ratios import ratios, spread

SHORT_SECONDS, LONG_SECONDS = 3.0, 20.0
TURNS_OF_RUN = 15  # With fewer, one slow spell of the machine would decide a short run.
SETTLING_SECONDS, SETTLED_ROUNDS, SETTLED_TURN_SECONDS = 15.0, 5, 0.7
LONG_MEAN, LONG_LEAST, SHORT_LEAST = 1.8, 0.95, 0.9
# These hold for the jobs that are not input-bound, once settled.
SETTLED_MEAN, SETTLED_LEAST, OVER_GRID_MEAN, FURTHER_MEAN = 2.2, 1.4, 1.6, 1.8


@dataclass(frozen=True)
class Progress:
    """The rounds and steps so far, and the seconds that each side took for them."""

    rounds: int = 0
    steps: int = 0
    stock: float = 0.0
    ours: float = 0.0

    def steps_in(self, seconds: float) -> int:
        return math.ceil(seconds * self.steps / self.stock)


@dataclass
class Result:
    short: Progress
    long: Progress
    closing_seconds: float
    losses: dict[str, float]  # Both sides reach these at the last step of the long run.
    settled: bool
    settled_seconds: dict[str, list[float]]
    changes: list[str]
    release_prepared: bool
    grid_settings: str

    def gain(self, run: Progress) -> float:
        return run.stock / (run.ours + self.closing_seconds)

    def settled_gains(self, label: str, rival: str = "stock") -> list[float]:
        return ratios(self.settled_seconds[rival], self.settled_seconds[label])

    def speedups(self) -> dict[str, float]:
        found = {"short": self.gain(self.short), "long": self.gain(self.long)}
        found["settled"] = statistics.median(self.settled_gains("ours"))
        if "release" in self.settled_seconds:
            found["release"] = statistics.median(self.settled_gains("release"))
        if "grid" in self.settled_seconds:
            found["over the grid"] = statistics.median(self.settled_gains("ours", "grid"))
        return found


def play_round(stock: Player, ours: Player, past: Progress, seconds: float) -> Progress:
    """In odd rounds ours goes first, and then stock's pace so far gives the number of steps."""
    if past.rounds % 2:
        steps = past.steps_in(seconds)
        our_time, stock_time = ours("run", steps), stock("run", steps)
    else:
        steps, stock_time = stock("run_for", seconds)
        our_time = ours("run", steps)
    times = past.stock + stock_time, past.ours + our_time
    return Progress(past.rounds + 1, past.steps + steps, *times)


def run_until(stock: Player, ours: Player, progress: Progress, seconds: float) -> Progress:
    while progress.stock < seconds:
        turn = min(seconds / TURNS_OF_RUN, seconds - progress.stock)
        progress = play_round(stock, ours, progress, turn)
    return progress


def start_players(stack: ExitStack, name: str, options: argparse.Namespace) -> dict[str, Player]:
    players = {"stock": start(stack, name, "stock")}
    players["ours"] = start(stack, name, "ours", verbose=options.verbose)
    if options.release:
        players["release"] = start(stack, name, "release", options.release, options.verbose)
    wait_for(*players.values())
    if options.release:
        players["release"]("run", 1)  # The first step includes the search.
        players["release"]("run_for", SHORT_SECONDS)
    return players


def finalists_of(grid: Player) -> dict[str, Callable[[str, int], float]]:
    def player_of(settings: str) -> Callable[[str, int], float]:
        return lambda _method, steps: grid("run_as", settings, steps)

    return {f"stock with {settings}": player_of(settings) for settings in grid("search")}


def measure(name: str, options: argparse.Namespace) -> Result:
    with ExitStack() as stack:
        players = start_players(stack, name, options)
        stock, ours = players["stock"], players["ours"]
        short = run_until(stock, ours, Progress(), min(SHORT_SECONDS, options.seconds))
        long = run_until(stock, ours, short, options.seconds)
        losses = {"stock": stock("last_loss"), "ours": ours("last_loss")}
        settled = settle(ours, SETTLING_SECONDS)
        has_grid = options.grid and name in JOBS.keys() - INPUT_BOUND
        finalists = finalists_of(start(stack, name, "grid")) if has_grid else {}
        steps, grid = long.steps_in(SETTLED_TURN_SECONDS), ""
        times = take_turns({**players, **finalists}, steps, SETTLED_ROUNDS)
        if has_grid:
            grid = min(["stock", *finalists], key=lambda label: statistics.median(times[label]))
            times["grid"] = times[grid]
        changes = ours("report")["changes"]
        prepared = "release" in players and players["release"]("is_prepared")
        closing = ours("disable")
        return Result(short, long, closing, losses, settled, times, changes, prepared, grid)


def show(name: str, result: Result) -> None:
    short, long, losses = result.short, result.long, result.losses
    print(f"\n{name}: {long.steps} steps, of {1000 * long.stock / long.steps:.1f} ms in stock")
    for run in (short, long):
        print(f"  {f'run of {run.stock:.1f} s':<16} {result.gain(run):.2f}x")
    mark = "" if result.settled else "  (it had not settled)"
    print(f"  {'settled':<16} {spread(result.settled_gains('ours'))}{mark}")
    if "release" in result.settled_seconds:
        mark = "" if result.release_prepared else "  (it ran as stock)"
        print(f"  {'the release':<16} {spread(result.settled_gains('release'))}{mark}")
    if result.grid_settings:
        over = spread(result.settled_gains("ours", "grid"))
        print(f"  {'over the grid':<16} {over}  (its best is {result.grid_settings})")
    print(f"  changes: {', '.join(result.changes) or 'none'}")
    print(f"  last loss: {losses['ours']:.5g}, and {losses['stock']:.5g} in stock", flush=True)


def save(results: dict[str, Result], file: Path) -> None:
    figures = {name: {**asdict(r), "speedup": r.speedups()} for name, r in results.items()}
    file.write_text(json.dumps(figures, indent=2) + "\n")


def show_means(title: str, results: dict[str, Result], names: Set[str]) -> dict[str, float]:
    """Prints the geometric means over these jobs, and returns them if all of those have run."""
    rows = [result.speedups() for name, result in results.items() if name in names]
    keys = [key for key in rows[0] if all(key in row for row in rows)] if rows else []
    means = {key: statistics.geometric_mean(row[key] for row in rows) for key in keys}
    if means:
        print(f"{title}: " + ", ".join(f"{key} {mean:.2f}x" for key, mean in means.items()))
    return means if len(rows) == len(names) else {}


def judge(results: dict[str, Result]) -> list[str]:
    """Prints the means, and returns the missed targets. Those on the means need every job."""
    computing = JOBS.keys() - INPUT_BOUND
    means = show_means("\ngeometric means", results, JOBS.keys())
    kernels = show_means("without the input-bound jobs", results, computing)
    further = show_means("the further models", results, FURTHER_JOBS.keys())
    targets = {
        "the mean of the long runs": (means.get("long"), LONG_MEAN),
        "the release's settled mean": (means.get("settled"), means.get("release", 0)),
        "the settled mean": (kernels.get("settled"), SETTLED_MEAN),
        "the mean over the grid": (kernels.get("over the grid"), OVER_GRID_MEAN),
        "the further models' mean": (further.get("settled"), FURTHER_MEAN),
    }
    missed = [name for name, (mean, least) in targets.items() if mean and mean < least]
    for name, result in results.items():
        missed += [f"{name}: the short run"] * (result.gain(result.short) < SHORT_LEAST)
        missed += [f"{name}: the long run"] * (result.gain(result.long) < LONG_LEAST)
        is_slow = name in computing and result.speedups()["settled"] < SETTLED_LEAST
        missed += [f"{name}: the settled speed"] * is_slow
    return missed


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*JOBS, *FURTHER_JOBS], default=list(JOBS))
    parser.add_argument(
        "--further",
        dest="only",
        action="store_const",
        const=list(FURTHER_JOBS),
        help="run the six models from other libraries instead",
    )
    parser.add_argument(
        "--grid", action="store_true", help="add the best of PyTorch's own settings"
    )
    parser.add_argument("--seconds", type=float, default=LONG_SECONDS, help="of stock's long run")
    parser.add_argument("--json", type=Path, help="write the figures here after each job")
    parser.add_argument("--verbose", action="store_true", help="show the tuner's log")
    parser.add_argument(
        "--release",
        metavar="PYTHON",
        help="an interpreter with release 0.1.0, whose search adds up to two minutes a job",
    )
    options = parser.parse_args()
    if options.seconds <= 0:
        parser.error("--seconds must be more than zero.")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"there is no folder {options.json.parent}. Make it, or name another file.")
    if options.release:
        if not (found := shutil.which(options.release)):
            parser.error(f"there is no program {options.release}.")
        options.release = str(Path(found).absolute())  # The processes start in another folder.
    return options


def main() -> int:
    options, results = parse_options(), {}
    for name in options.only:
        results[name] = measure(name, options)
        show(name, results[name])
        if options.json:
            save(results, options.json)
    missed = judge(results)
    print("missed: " + "; ".join(missed) if missed else "every target was met")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
