"""Images per CPU second of the native pipeline, beside stock torchvision, its tensor decoding with
v2 transforms, and SPDL. It fails if a target is missed."""

import statistics
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from image_data import write_photos
from peers import HERE, call, peers_python, served
from ratios import ratios, spread

ROUNDS = 9
TARGETS = {"photos": 2.5, "arrays": 15}
MOST_GROWTH = 1.05


def pythons() -> dict[str, str | Path]:
    found: dict[str, str | Path] = dict.fromkeys(("ours", "stock", "v2"), sys.executable)
    try:
        python = peers_python("spdl", "torchvision")
        call(python, "-c", "import spdl.io.utils as u; u.get_ffmpeg_versions()")
        found["SPDL"] = python
    except subprocess.CalledProcessError:
        print("SPDL is left out: it does not install, or lacks FFmpeg (apt-get install ffmpeg)")
    return found


def meets_targets(data: str, interpreters: dict[str, str | Path]) -> bool:
    with ExitStack() as stack:
        epochs = {
            name: stack.enter_context(served(python, HERE / "image_loaders.py", name, data))
            for name, python in interpreters.items()
        }
        rounds = [{name: run(1) for name, run in epochs.items()} for _ in range(1 + ROUNDS)][1:]
        long_peak = epochs["ours"](10)["peak"]
    rates = {name: [each[name]["rate"] for each in rounds] for name in epochs}
    gains = {name: ratios(rates["ours"], rates[name]) for name in epochs}
    for name in epochs:
        print(
            f"{data} {name:>5}: {statistics.median(rates[name]):8.0f} images per CPU second", end=""
        )
        print("" if name == "ours" else f", ours over it {spread(gains[name])}")
    usual_peak = max(each["ours"]["peak"] for each in rounds)
    print(
        f"{data}: peak {usual_peak:.0f} MiB, and {long_peak:.0f} MiB in an epoch 10 times as long"
    )
    ahead = all(statistics.median(gains[name]) > 1 for name in epochs if name != "ours")
    fast_enough = statistics.median(gains["stock"]) >= TARGETS[data]
    return ahead and fast_enough and long_peak <= MOST_GROWTH * usual_peak


if __name__ == "__main__":
    write_photos()
    found = pythons()
    results = [meets_targets(data, found) for data in TARGETS]
    sys.exit(not all(results))
