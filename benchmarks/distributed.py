"""A step on two ranks, ours in Python and C++ against hand-written DDP and Accelerate; and the
memory of sharding against DDP's.

Each contestant is a job of its own, and they take turns. Accelerate is installed into an
environment of its own under build/. Run it with nothing else running. It fails if a target is
missed.
"""

import argparse
import os
import random
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from peers import HERE, QUIET, cpp_program, peers_python

TURN_SECONDS = 0.1
STARTS = 4

Command = list[str | Path]
Turn = Callable[[int], tuple[float, float]]


@contextmanager
def job(command: Command) -> Iterator[Turn]:
    """Yields a function from a number of steps to the seconds for one, and the peak MiB."""
    launch = [sys.executable, "-m", "autotrainer", "run", "--nproc", "2", *command]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    quiet = {**os.environ, **QUIET}
    with subprocess.Popen(launch, **pipes, text=True, env=quiet) as process:

        def turn(steps: int) -> tuple[float, float]:
            print(steps, file=process.stdin, flush=True)
            _, seconds, peak = next(
                line for line in process.stdout if line.startswith("result")
            ).split()
            return float(seconds), float(peak)

        yield turn


def time_steps(commands: dict[str, Command], rounds: int) -> dict[str, list[float]]:
    """The jobs start afresh several times, as one start can be a few percent luckier."""
    times: dict[str, list[float]] = {label: [] for label in commands}
    order = random.Random(0)
    for _ in range(STARTS):
        with ExitStack() as stack:
            turns = {label: stack.enter_context(job(words)) for label, words in commands.items()}
            for turn in turns.values():
                turn(5)
            steps = max(2, round(TURN_SECONDS / turns["by hand"](5)[0]))
            for _ in range(rounds // STARTS):
                for label in order.sample(list(turns), len(turns)):
                    times[label].append(turns[label](steps)[0])
    return times


def compare_steps(name: str, peer: Path, program: Path, rounds: int) -> Iterator[bool]:
    script = HERE / "rank.py", name
    times = time_steps(
        {
            "by hand": [*script, "by_hand"],
            "Accelerate": [peer, *script, "accelerate"],
            "ours": [*script, "ddp"],
            "ours in C++": [program, name, "ddp"],
        },
        rounds,
    )
    print(f"{name}: hand-written DDP takes {1000 * statistics.median(times['by hand']):.1f} ms")
    for ours, other, most in (
        ("ours", "by hand", 1.03),
        ("ours", "Accelerate", 1),
        ("ours in C++", "ours", 1),
    ):
        ratios = [a / b for a, b in zip(times[ours], times[other], strict=True)]
        low, middle, high = statistics.quantiles(ratios)
        print(f"  {ours} / {other}: {middle:.3f} ({low:.2f}-{high:.2f}) of the time; target {most}")
        yield middle <= most


def compare_memory(language: str, program: Path) -> bool:
    results = []
    for way in ("ddp", "fsdp"):
        with job([program, "large", way]) as turn:
            turn(2)
            results.append(turn(3))
    (ddp_step, ddp), (sharded_step, sharded) = results
    print(
        f"{language}: sharding peaks at {sharded:.0f} MiB a rank, {sharded / ddp:.2f} of DDP's "
        f"{ddp:.0f}; target 0.7. Its step takes {sharded_step / ddp_step:.1f} times as long"
    )
    return sharded / ddp <= 0.7


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["steps", "memory"])
    parser.add_argument("--rounds", type=int, default=160)
    arguments = parser.parse_args()
    program, met = cpp_program("rank"), []
    if arguments.only != "memory":
        peer = peers_python("accelerate")
        for name in ("mlp", "wide_mlp", "cnn"):
            met += compare_steps(name, peer, program, arguments.rounds)
    if arguments.only != "steps":
        met += [compare_memory("Python", HERE / "rank.py"), compare_memory("C++", program)]
    print("every target was met" if all(met) else f"{met.count(False)} targets were missed")
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
