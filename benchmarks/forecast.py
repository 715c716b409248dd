"""What `doctor --profile` projects against real runs, and what gradient checkpointing saves.

Run it with nothing else running. It fails if a target is missed.
"""

import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from peers import HERE

COMMAND = sys.executable, "-m", "autotrainer"
MOST_ERROR, LEAST_SAVING = 0.2, 0.3
ROUNDS = 3
# Their data is repeated, so that an epoch is longer than what the profile times.
REPEATS = {"mlp": 32, "resnet18": 8, "transformer": 5}
WORKLOAD = """
import sys, torch, autotrainer
sys.path.insert(0, {folder!r})
from workloads import WORKLOADS, LanguageModel, loss_fn
job = WORKLOADS[{name!r}]
def data():
    columns = (torch.cat([column] * {repeats}) for column in job.make_dataset(0).tensors)
    return torch.utils.data.TensorDataset(*columns)
def get_workload():
    parts = data, {model}, None, lambda model: torch.optim.AdamW(model.parameters())
    return autotrainer.Workload({name!r}, *parts, job.batch_size, loss_fn=loss_fn)
"""
DEEP = "lambda: LanguageModel(layers=12)"


def write_job(folder: Path, name: str, config: str, repeats: int, model: str) -> list[str | Path]:
    source = WORKLOAD.format(folder=str(HERE), name=name, repeats=repeats, model=model)
    (folder / "job.py").write_text(source)
    (folder / "config.yaml").write_text(config)
    return [folder / "job.py", "--config", folder / "config.yaml"]


def real_run(job: list[str | Path]) -> tuple[float, int, list[str]]:
    """The mean seconds of the epochs after the first, the peak resident bytes, and the epochs."""
    with subprocess.Popen([*COMMAND, "train", *job], stdout=subprocess.PIPE, text=True) as process:
        lines = {line: time.perf_counter() for line in process.stdout if " epoch " in line}
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit("the run failed")
    seconds = [later - earlier for earlier, later in itertools.pairwise(lines.values())]
    return statistics.mean(seconds), usage.ru_maxrss * 1024, list(lines)


def projected(job: list[str | Path]) -> tuple[float, int, int]:
    """An epoch's seconds, the peak, and the part of it that is torch itself and the data."""
    command = [*COMMAND, "doctor", "--json", "--profile", *job]
    profile = json.loads(subprocess.run(command, capture_output=True).stdout)["profile"]
    peak = profile["measured"]["memory_bytes"]["peak"]
    resting = peak - profile["projected"]["by_gpus"][0]["memory_bytes"]
    return profile["projected"]["epoch_seconds"], peak, resting


def check_projections(folder: Path, name: str) -> list[str]:
    job = write_job(folder, name, "training: {epochs: 2}", REPEATS[name], "job.make_model")
    ratios: dict[str, list[float]] = {"epoch": [], "peak memory": [], "that of training": []}
    for _ in range(ROUNDS):
        (seconds, peak, resting), (real_seconds, real_peak, _) = projected(job), real_run(job)
        figures = seconds / real_seconds, peak / real_peak, (peak - resting) / (real_peak - resting)
        for values, ratio in zip(ratios.values(), figures, strict=True):
            values.append(ratio)
    print(f"{name}: a real epoch {real_seconds:.1f} s, {real_peak >> 20} MiB. Projected over real:")
    for label, values in ratios.items():
        print(f"  {label}: {statistics.median(values):.2f} ({min(values):.2f}-{max(values):.2f})")
    judged = {label: statistics.median(ratios[label]) for label in ("epoch", "peak memory")}
    return [f"{name}: {label}" for label, ratio in judged.items() if abs(ratio - 1) > MOST_ERROR]


def check_checkpointing(folder: Path) -> list[str]:
    runs = []
    for on in (False, True):
        config = (
            f"training: {{epochs: 2, batch_size: 32}}\nmemory: {{gradient_checkpointing: {on}}}"
        )
        runs.append(real_run(write_job(folder, "transformer", config, 1, DEEP)))
    (_, plain, losses), (_, checkpointed, same_losses) = runs
    saving = 1 - checkpointed / plain
    print(f"checkpointing: {plain >> 20} MiB to {checkpointed >> 20} MiB, {saving:.0%} less")
    return ["checkpointing"] * (saving < LEAST_SAVING or losses != same_losses)


def main() -> int:
    with tempfile.TemporaryDirectory() as name:
        missed = [miss for each in REPEATS for miss in check_projections(Path(name), each)]
        missed += check_checkpointing(Path(name))
    print("missed: " + "; ".join(missed) if missed else "every target was met")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
