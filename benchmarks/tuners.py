"""`tune_loader` against loadtune: each searches with its defaults, and then what each picked trains
whole epochs, in turns with the plain loader. It fails if a target is missed."""

import statistics
import sys
from pathlib import Path

from image_data import write_photos
from peers import HERE, peers_python, served
from ratios import ratios, spread

ROUNDS = 11
MOST_SECONDS = 120
TIE = 0.97  # The least ratio that is not a loss; two runs of the same settings differ as much.
TARGETS = {"input-bound": TIE, "compute-bound": TIE, "images": 1.5}


def meets_targets(name: str, loadtunes_python: Path) -> bool:
    script = HERE / "pipelines.py"
    with (
        served(sys.executable, script, "autotrainer", name) as ours,
        served(loadtunes_python, script, "loadtune", name) as theirs,
        served(sys.executable, script, "autotrainer", name) as plain,
    ):
        plain("use")
        searches = {"ours": ours("tune"), "loadtune": theirs("tune")}
        rounds = [[run("epoch") for run in (ours, theirs, plain)] for _ in range(1 + ROUNDS)]
    our_times, their_times, plain_times = map(list, zip(*rounds[1:], strict=True))
    for tuner, search in searches.items():
        print(f"{name}, {tuner}: {search['label']} in {search['seconds']:.0f} s; {search['why']}")
    gains = ratios(their_times, our_times)
    over_plain = ratios(plain_times, our_times)
    print(f"{name}: over loadtune's {spread(gains)}, over plain {spread(over_plain)}")
    is_right = searches["ours"]["why"].startswith("input-bound" if name == "images" else name)
    in_time = searches["ours"]["seconds"] < MOST_SECONDS
    return is_right and in_time and statistics.median(gains) >= TARGETS[name]


if __name__ == "__main__":
    write_photos()
    python = peers_python("loadtune", "torchvision")
    results = [meets_targets(name, python) for name in sys.argv[1:] or TARGETS]
    sys.exit(not all(results))
