"""`tune_loader` against loadtune: each searches with its defaults, and then what each picked trains
whole epochs, in turns with the plain loader. It fails if a target is missed."""

import statistics
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from image_data import write_photos
from peers import HERE, peers_python, served
from ratios import ratios, spread

STARTS = 3
ROUNDS = 3
MOST_SECONDS = 120
TWO_WORKERS = {"num_workers": 2, "persistent_workers": True, "num_threads": 1}
TIE = 0.97  # The least ratio that is not a loss; two runs of the same settings differ as much.
TARGETS = {"input-bound": TIE, "compute-bound": TIE, "images": 1.5}


def search(python: str | Path, package: str, name: str) -> dict[str, Any]:
    with served(python, HERE / "pipelines.py", package, name) as ask:
        found = ask("tune")
    print(f"{name}, {package}: {found['knobs']} in {found['seconds']:.0f} s; {found['why']}")
    return found


def rounds_of(name: str, picks: list[dict[str, Any]]) -> list[list[float]]:
    """In fresh processes of one interpreter, as the state of a process's heap sways its speed."""
    with ExitStack() as stack:
        command = sys.executable, HERE / "pipelines.py", "autotrainer", name
        runs = [stack.enter_context(served(*command)) for _ in picks]
        for run, knobs in zip(runs, picks, strict=True):
            run("use", knobs)
        return [[run("epoch") for run in runs] for _ in range(1 + ROUNDS)][1:]


def meets_targets(name: str, loadtunes_python: Path) -> bool:
    ours = search(sys.executable, "autotrainer", name)
    theirs = search(loadtunes_python, "loadtune", name)
    picks = [ours["knobs"], theirs["knobs"], {}, TWO_WORKERS]
    rounds = [each for _ in range(STARTS) for each in rounds_of(name, picks)]
    our_times, *others = map(list, zip(*rounds, strict=True))
    gains = [ratios(times, our_times) for times in others]
    for other, values in zip(("loadtune's", "the plain loader", "two workers"), gains, strict=True):
        print(f"{name}: ours over {other} {spread(values)}")
    is_right = ours["why"].startswith("input-bound" if name == "images" else name)
    in_time = ours["seconds"] < MOST_SECONDS
    return is_right and in_time and statistics.median(gains[0]) >= TARGETS[name]


if __name__ == "__main__":
    write_photos()
    python = peers_python("loadtune", "torchvision")
    results = [meets_targets(name, python) for name in sys.argv[1:] or TARGETS]
    sys.exit(not all(results))
