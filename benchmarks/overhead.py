"""Measures what `autotrainer.enable()` costs where nothing helps, in time and in memory.

Run it with nothing else running. It fails if a target is missed.
"""

import argparse
import itertools
import math
import statistics
import sys
from contextlib import ExitStack

from jobs.turns import settle, start, take_turns, wait_for
from ratios import ratios

MOST_COST, MOST_GROWTH_MIB = 1.01, 2.0
TURN_SECONDS, SETTLING_SECONDS = 0.03, 30.0
# A run that counts as settled still finishes the trials that were too close to call.
LEAD_SECONDS = 8

# Each case names a job, and the environment variables for our side.
CASES = {
    "without": ("mlp", {"AUTOTRAINER_WITHOUT": "all"}),
    "tiny": ("tiny", {}),
}


def cost_in_one_pair(case: str, rounds: int) -> float:
    """Returns the median ratio of our time to stock's, over short turns of two new processes."""
    name, variables = CASES[case]
    with ExitStack() as stack:
        stock, ours = start(stack, name, "stock"), start(stack, name, "ours", **variables)
        wait_for(stock, ours)
        ours("run", stock("run_for", 1)[0] * LEAD_SECONDS)
        settled = settle(ours, SETTLING_SECONDS)
        steps, seconds = stock("run_for", TURN_SECONDS)
        times = take_turns({"stock": stock, "ours": ours}, steps, rounds)
        changes = ", ".join(ours("report")["changes"]) or "none"
    cost = statistics.median(ratios(times["ours"], times["stock"]))
    mark = "" if settled else "; it had not settled"
    print(f"  {cost:.3f} times {1e6 * seconds / steps:.0f} us; changes: {changes}{mark}")
    return cost


def step_is_cheap(case: str, pairs: int, rounds: int) -> bool:
    """Uses several pairs, since the layout of memory makes even equal processes differ in speed."""
    print(f"\n{case}:", flush=True)
    cost = statistics.median(cost_in_one_pair(case, rounds) for _ in range(pairs))
    print(f"  a settled step takes {cost:.3f} times as long as in stock", flush=True)
    return cost <= MOST_COST


def memory_is_flat(steps: int) -> bool:
    """Leaves out the tenth that grows most, since a trial of torch.compile loads the compiler."""
    print("\nmemory:", flush=True)
    with ExitStack() as stack:
        ours, sizes = start(stack, "one_layer", "ours"), []
        for _ in range(10):
            ours("run", math.ceil(steps / 10))
            sizes.append(ours("resident_bytes") / 2**20)
            run = ours("report")
            trials = f"{run['trial_seconds']:.1f} s of trials"
            print(f"  {sizes[-1]:.2f} MiB after {run['steps']:,} steps and {trials}", flush=True)
    growths = sorted(after - before for before, after in itertools.pairwise(sizes))
    return sum(growths[:-1]) < MOST_GROWTH_MIB


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return number


def main() -> int:
    parser, parts = argparse.ArgumentParser(description=__doc__), [*CASES, "memory"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--pairs", type=positive, default=5, help="of processes, for each case")
    parser.add_argument("--rounds", type=positive, default=200, help="for each pair")
    parser.add_argument("--steps", type=positive, default=1_000_000, help="for the memory test")
    options = parser.parse_args()
    cases = [case for case in options.only if case in CASES]
    missed = [case for case in cases if not step_is_cheap(case, options.pairs, options.rounds)]
    if "memory" in options.only and not memory_is_flat(options.steps):
        missed.append("memory")
    print("missed: " + "; ".join(missed) if missed else "every target was met")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
