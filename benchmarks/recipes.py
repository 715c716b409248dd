"""`train` and `fit` against plain AdamW for as many epochs, and `fit` against the PyPI package of
the same name, on held-out test data. It fails if a target is missed."""

import statistics
import sys

from peers import HERE, call, peers_python, served
from tasks import METRICS, MNIST

SEEDS = range(5)
PEER = "autotrainer==0.16.0"  # The last release that has `fit`.

Runs = list[dict[str, float]]


def scores(runs: Runs) -> list[float]:
    return [run["score"] for run in runs]


def gain(ours: Runs, other: Runs) -> float:
    return statistics.mean(scores(ours)) - statistics.mean(scores(other))


def is_no_worse(ours: Runs, other: Runs) -> bool:
    return gain(ours, other) >= -statistics.stdev(scores(other))


def seconds(runs: Runs) -> float:
    return sum(run["seconds"] for run in runs)


def main() -> bool:
    python, script = peers_python("autotrainer", PEER, "optuna", "mlxtend"), HERE / "tasks.py"
    if not MNIST.exists():
        call(python, script, "mnist")
    results = []
    with served(sys.executable, script) as ours, served(python, script) as theirs:
        methods = {name: (ours, name) for name in ("plain 10", "train", "plain 20", "fit")}
        methods["PyPI fit"] = theirs, "fit"
        for ask in (ours, theirs):  # Their imports are not timed.
            ask("fit", "diabetes", 99)
        for task in sys.argv[1:] or METRICS:
            turns = [{n: ask(m, task, seed) for n, (ask, m) in methods.items()} for seed in SEEDS]
            results.append(runs := {name: [turn[name] for turn in turns] for name in methods})
            for name, each in runs.items():
                mean, spread = statistics.mean(scores(each)), statistics.stdev(scores(each))
                time = seconds(each) / len(each)
                print(f"{task:>13} {name:>8}: {mean:.4f} ± {spread:.4f}, {time:.1f} s", flush=True)
    ours_in_all, theirs_in_all = (sum(seconds(r[n]) for r in results) for n in ("fit", "PyPI fit"))
    print(f"fit takes {ours_in_all / theirs_in_all:.2f} of the PyPI package's time in all")
    targets = {
        "train is no worse than plain": all(
            is_no_worse(r["train"], r["plain 10"]) for r in results
        ),
        "fit is no worse than plain": all(is_no_worse(r["fit"], r["plain 20"]) for r in results),
        "fit is better on three": sum(gain(r["fit"], r["plain 20"]) > 0 for r in results) >= 3,
        "fit is no worse than PyPI's": all(is_no_worse(r["fit"], r["PyPI fit"]) for r in results),
        "and as good on average": sum(gain(r["fit"], r["PyPI fit"]) for r in results) >= 0,
        "in half its time": ours_in_all <= theirs_in_all / 2,
    }
    for target, is_met in targets.items():
        print(f"{target}: {'met' if is_met else 'MISSED'}")
    return all(targets.values())


if __name__ == "__main__":
    sys.exit(not main())
