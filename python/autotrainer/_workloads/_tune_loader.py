"""`profile` and `tune_loader`, which time a workload's input pipeline and tune its loader."""

import os
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from autotrainer import _core
from autotrainer._base._log import make_log
from autotrainer._workloads import _trial_process
from autotrainer._workloads._workload import Workload, require_workload
from autotrainer._workloads._workload_subject import subject_of

Knobs = _core.Knobs
KNOB_NAMES = [name for name, member in vars(Knobs).items() if isinstance(member, property)]


def _as_knobs(knobs: object) -> Knobs:
    if isinstance(knobs, Mapping):
        return Knobs(**{_core.choose("knob", str(k), KNOB_NAMES): v for k, v in knobs.items()})
    if knobs is not None and not isinstance(knobs, Knobs):
        raise TypeError(f"knobs is {knobs!r}. Give autotrainer.Knobs, a dict of them, or None.")
    return knobs or Knobs()


def _require_counts(**counts: object) -> None:
    for name, count in counts.items():
        if not hasattr(count, "__index__") or not -(2**31) < count.__index__() < 2**31:
            raise ValueError(f"{name} is {count!r}. Give a whole number below 2**31.")


def profile(
    workload: Workload,
    knobs: Knobs | Mapping[str, Any] | None = None,
    steps: int = 100,
    warmup: int = 10,
) -> _core.Profile:
    """Time `steps` steps of `workload` in this process, and report whether they wait for data.
    `warmup` untimed steps come first. `knobs` are the loader settings to use."""
    require_workload(workload)
    _require_counts(steps=steps, warmup=warmup)
    with subject_of(workload) as subject:
        return _core.profile(subject, _as_knobs(knobs), steps, warmup)


def _search_apart(
    workload: Workload, options: _core.LoaderSearchOptions, log: _core.Log
) -> _core.LoaderReport | None:
    """Run the trials in fresh processes. Return None if the workload cannot be pickled."""
    with tempfile.TemporaryDirectory(prefix="autotrainer-trial-") as folder:
        if obstacle := _trial_process.send(workload, Path(folder)):
            log.warn(
                f"the trials run in this process, as the workload cannot be pickled ({obstacle}). "
                "Put it in a file for load_workload, or pass fast=True"
            )
            return None
        command = [os.fsencode(sys.executable), b"-m", _trial_process.__name__.encode()]
        return _core.search_loader_apart(command, folder, options, log)


def _printable(text: object) -> str:
    return str(text).encode(errors="replace").decode()


def tune_loader(
    workload: Workload,
    steps: int = 100,
    warmup: int = 10,
    max_trials: int = 6,
    auto_batch: bool = False,
    fast: bool = False,
    timeout_s: float = 900,
    verbose: bool = True,
    *,
    memory_limit: int | None = None,
) -> _core.LoaderReport:
    """Profile `workload`, and try the loader settings that its diagnosis calls for.

    Each of up to `max_trials` trials times `steps` steps after `warmup`, in a fresh process that
    gets `timeout_s` seconds; with `fast`, in this one. `auto_batch` also tries a larger batch,
    which changes the recipe. Settings that take more than `memory_limit` bytes, by default 90% of
    what the job may use, are rejected. `verbose` prints the report.
    """
    require_workload(workload)
    _require_counts(steps=steps, warmup=warmup, max_trials=max_trials)
    options = _core.LoaderSearchOptions(
        name=_printable(workload.name),
        description=_printable(workload.description or ""),
        steps=steps,
        warmup=warmup,
        max_trials=max_trials,
        auto_batch=bool(auto_batch),
        timeout_s=float(timeout_s),
        memory_limit=None if memory_limit is None else int(memory_limit),
    )
    options.validate()
    log = make_log(verbose)
    report = None if fast else _search_apart(workload, options, log)
    if report is None:
        with subject_of(workload) as subject:
            report = _core.search_loader_here(subject, options, log)
    log.info(str(report))
    return report
