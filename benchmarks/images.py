"""Samples per CPU second of the native loader, beside stock torchvision, its tensor decoding with
v2 transforms, and SPDL. It fails if a target is missed. Arguments pick among the data sets."""

import statistics
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from image_data import write_photos
from peers import HERE, call, peers_python, served
from ratios import ratios, spread

ROUNDS = 9
# The least gain over stock for each data set of image_data.py, and from the cache.
TARGETS = {"photos": 2.5, "listed": 2.5, "hand_written": 3, "timm_default": 3, "timm_deit": 3}
TARGETS |= {"arrays": 15, "rows": 1.5, "tensor_rows": 1}
CACHED_TARGETS = {"photos": 6, "listed": 6, "hand_written": 6}
MOST_GROWTH = 1.05
OURS = {"ours", "cached"}


def pythons() -> dict[str, str | Path]:
    found: dict[str, str | Path] = dict.fromkeys(("ours", "cached", "stock", "v2"), sys.executable)
    try:
        python = peers_python("spdl", "torchvision")
        call(python, "-c", "import spdl.io.utils as u; u.get_ffmpeg_versions()")
        found["SPDL"] = python
    except subprocess.CalledProcessError:
        print("SPDL is left out: it does not install, or lacks FFmpeg (apt-get install ffmpeg)")
    return found


def takes_part(name: str, data: str) -> bool:
    if name == "cached":
        return data in CACHED_TARGETS
    return name in ("ours", "stock") or not data.endswith("rows")


def meets_targets(data: str, interpreters: dict[str, str | Path]) -> bool:
    with ExitStack() as stack:
        epochs = {
            name: stack.enter_context(served(python, HERE / "image_loaders.py", name, data))
            for name, python in interpreters.items()
            if takes_part(name, data)
        }
        rounds = [{name: run(1) for name, run in epochs.items()} for _ in range(1 + ROUNDS)][1:]
        long_peaks = {name: epochs[name](10)["peak"] for name in epochs.keys() & {*OURS, "stock"}}
    rates = {name: [each[name]["rate"] for each in rounds] for name in epochs}
    gains = {name: ratios(rates[name], rates["stock"]) for name in epochs}
    for name in epochs:
        rate = statistics.median(rates[name])
        print(f"{data} {name:>6}: {rate:8.0f} per CPU second, {spread(gains[name])} of stock")
    growth = {}
    for name, long_peak in long_peaks.items():
        peak = max(each[name]["peak"] for each in rounds)
        print(f"{data} {name:>6}: {peak:.0f} MiB, and {long_peak:.0f} in an epoch 10 times as long")
        growth[name] = long_peak / peak
    # The sampler's list of indices grows with the epoch, in every loader.
    is_flat = max(growth.values()) <= MOST_GROWTH * max(1, growth["stock"])
    gain = {name: statistics.median(values) for name, values in gains.items()}
    is_ahead = all(gain["ours"] > gain[name] for name in gain.keys() - OURS)
    is_fast = gain["ours"] >= TARGETS[data] and gain.get("cached", 0) >= CACHED_TARGETS.get(data, 0)
    return is_ahead and is_fast and is_flat


if __name__ == "__main__":
    write_photos()
    found = pythons()
    results = [meets_targets(data, found) for data in sys.argv[1:] or TARGETS]
    sys.exit(not all(results))
