"""Times whole epochs, loader included, for autotrainer and its rivals, on the CPU or a GPU.

Each contestant lives in a process of its own, as some settings hold for a whole process. They
take turns, one epoch at a time. Run it with nothing else running. It fails if a target is missed.
"""

import argparse
import importlib.util
import json
import statistics
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, astuple, dataclass, field
from pathlib import Path
from typing import Any

from contestants import DEVICE, Stock
from peers import HERE, cpp_program, peers_python, served
from ratios import ratios, spread
from workloads import WORKLOADS

FINALISTS = 2
OVER_STOCK, OVER_GRID, LEAST = 1.8, 1.2, 0.97
ACCURACY_MARGIN = 0.03
OURS = "autotrainer"

Player = Callable[..., Any]


@dataclass
class Result:
    seconds: dict[str, list[float]]  # This holds the duration of each contestant's epochs.
    accuracy: dict[str, float]
    stock_settings: list[str]
    search: dict[str, Any]
    cpp: dict[str, Any] = field(default_factory=dict)

    def gains(self, label: str, over: str = "stock") -> list[float]:
        return ratios(self.seconds[over], self.seconds[label])

    def gain(self, label: str, over: str = "stock") -> float:
        return statistics.median(self.gains(label, over))

    @property
    def best(self) -> str:
        return max(self.stock_settings, key=self.gain)


def script(name: str, kind: str, settings: Stock | None = None) -> list[str | Path]:
    python = peers_python(kind) if kind in ("accelerate", "lightning") else sys.executable
    return [python, HERE / "contestants.py", name, kind, json.dumps(astuple(settings or Stock()))]


def take_turns(players: dict[str, Player], rounds: int) -> dict[str, list[float]]:
    for player in players.values():
        player("epoch")
    times: dict[str, list[float]] = {label: [] for label in players}
    for number in range(rounds):
        for label in list(players)[:: -1 if number % 2 else 1]:
            times[label].append(players[label]("epoch"))
    return times


def start_ours(stack: ExitStack, name: str, budget: str | float) -> tuple[Player, dict[str, Any]]:
    """Starts autotrainer with empty caches, so that the search's cost includes its compiles."""
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    caches = {"AUTOTRAINER_CACHE_DIR": folder, "TORCHINDUCTOR_CACHE_DIR": folder}
    ours = stack.enter_context(served(*script(name, OURS), **caches))
    search = {**ours("prepare", budget), "memory": ours("peak_memory")}
    with served(*script(name, OURS), **caches) as again:
        search["again"] = again("prepare", budget)
    return ours, search


def stock_field(name: str, short: bool) -> list[Stock]:
    if short:
        return [Stock()]
    with served(sys.executable, HERE / "grid.py", name) as screen:
        finalists = [Stock(*values) for values in screen(FINALISTS)]
    return list(dict.fromkeys([Stock(), Stock(compile=True), *finalists]))


def measure_cpp(name: str, rounds: int) -> dict[str, Any]:
    program = cpp_program("speed")
    with ExitStack() as stack:
        players = {
            kind: stack.enter_context(served(program, name, kind)) for kind in ("stock", OURS)
        }
        seconds = players[OURS]("search")
        times = take_turns(players, rounds)
    return {"gains": ratios(times["stock"], times[OURS]), "search": seconds}


def measure(name: str, rounds: int, short: bool) -> Result:
    budget, stock = 20 if short else "fast", stock_field(name, short)
    peers = [] if short else ["accelerate", "lightning"]
    peers += ["pytorch-autotune"] if importlib.util.find_spec("pytorch_autotune") else []
    peers += [f"{OURS} without a search"] if DEVICE.type == "cuda" else []
    with ExitStack() as stack:
        ours, search = start_ours(stack, name, budget)
        players = {str(s): stack.enter_context(served(*script(name, "stock", s))) for s in stock}
        for kind in peers:
            peer = stack.enter_context(served(*script(name, kind)))
            try:
                search[kind] = peer("prepare", budget)
                players[kind] = peer
            except ChildProcessError:  # Its traceback is above.
                print(f"{name}: {kind} failed, and is left out")
        seconds = take_turns({**players, OURS: ours}, rounds)
        search["memory"] /= players["stock"]("peak_memory")
        accuracy = {label: ask("accuracy") for label, ask in {**players, OURS: ours}.items()}
    cpp = measure_cpp(name, rounds) if WORKLOADS[name].in_cpp and not short else {}
    return Result(seconds, accuracy, list(map(str, stock)), search, cpp)


def show(name: str, result: Result) -> None:
    stock, search = result.seconds["stock"], result.search
    print(f"\n{name}: stock epoch {statistics.median(stock):.3f} s, {len(stock)} rounds")
    for label, accuracy in result.accuracy.items():
        print(f"  {label:<56} {spread(result.gains(label))}  accuracy {accuracy:.3f}")
    print(
        f"  over the best stock settings ({result.best}): {spread(result.gains(OURS, result.best))}"
    )
    print(f"  search: {search['seconds']:.0f} s, {search['memory']:.2f}x the memory")
    print(f"  winner: {search['winner']}; from the cache in {search['again']['seconds']:.2f} s")
    if peer := search.get("pytorch-autotune"):
        print(f"  pytorch-autotune's search: {peer['seconds']:.0f} s")
    if cpp := result.cpp:
        print(f"  C++ over stock LibTorch: {spread(cpp['gains'])}, search {cpp['search']:.0f} s")
    sys.stdout.flush()


def save(results: dict[str, Result], file: Path) -> None:
    """Writes each workload's measurements, and each contestant's median speedup over stock."""
    figures = {
        name: {**asdict(result), "speedup": {label: result.gain(label) for label in result.seconds}}
        for name, result in results.items()
    }
    file.write_text(json.dumps(figures, indent=2) + "\n")


def misses_of(name: str, result: Result) -> list[str]:
    others = [accuracy for label, accuracy in result.accuracy.items() if label != OURS]
    again = result.search["again"]
    met = {
        "speedup": result.gain(OURS) >= WORKLOADS[name].target,
        "share of the grid's best": result.gain(OURS, result.best) >= LEAST,
        "accuracy": result.accuracy[OURS] >= min(others) - ACCURACY_MARGIN,
        "search memory": result.search["memory"] < 2,
        "cache hit": again["cached"] and again["seconds"] < 1,
        "C++": statistics.median(result.cpp.get("gains", [1])) >= LEAST,
    }
    return [f"{name}: {target}" for target, is_met in met.items() if not is_met]


def judge(results: dict[str, Result]) -> list[str]:
    over_stock = statistics.geometric_mean(r.gain(OURS) for r in results.values())
    over_grid = statistics.geometric_mean(r.gain(OURS, r.best) for r in results.values())
    print(f"\ngeometric mean: {over_stock:.2f}x stock, {over_grid:.2f}x the best stock settings")
    missed = [miss for name, result in results.items() for miss in misses_of(name, result)]
    if len(results) == len(WORKLOADS):
        missed += ["the mean over stock"] * (over_stock < OVER_STOCK)
        missed += ["the mean over the grid"] * (over_grid < OVER_GRID)
    return missed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument(
        "--short",
        action="store_true",
        help="offline, with searches of 20 s: only stock, ours and pytorch-autotune; no targets",
    )
    parser.add_argument("--json", type=Path, help="write the figures here after each workload")
    arguments = parser.parse_args()
    if arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"there is no folder {arguments.json.parent}. Make it, or name another file.")
    results = {}
    for name in arguments.only:
        if WORKLOADS[name].images and not importlib.util.find_spec("torchvision"):
            print(f"\n{name} is left out, as it needs torchvision. Run pip install torchvision.")
            continue
        results[name] = measure(name, max(2, arguments.rounds), arguments.short)
        show(name, results[name])
        if arguments.json:
            save(results, arguments.json)
    if not results:
        return 1
    if arguments.short:
        return 0
    missed = judge(results)
    print("missed: " + "; ".join(missed) if missed else "every target was met")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
