"""`autotrainer run --tune`: its options, and how they reach each Python process of the script.

They travel in the environment. PYTHONPATH leads each interpreter to `_startup/sitecustomize.py`,
which calls `start_tuning` once torch has been imported.
"""

import argparse
import os
import sys
from pathlib import Path

from autotrainer import _core
from autotrainer._base._ranks import rank

_STARTUP = Path(__file__).with_name("_startup")
_VARIABLES = {"report": "AUTOTRAINER_TUNE_REPORT", "plan": "AUTOTRAINER_TUNE_PLAN"}
_LOADER_TRIAL = "autotrainer._workloads._trial_process"


def _absolute(text: str) -> Path:
    """Return a path that stays right if the script changes its folder."""
    if not text or text.endswith(os.sep):
        raise argparse.ArgumentTypeError(f"{text!r} names no file. Give a file's path")
    return Path(text).expanduser().absolute()


def add_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--tune", action="store_true", help="speed up the script's training while it runs")
    add("--report", type=_absolute, metavar="FILE", help="write what --tune found: JSON, or .html")
    add("--plan", type=_absolute, metavar="FILE", help="apply its choices, or else write them")


def check_usage(arguments: argparse.Namespace) -> None:
    for name in _VARIABLES:
        if getattr(arguments, name) and not arguments.tune:
            arguments.usage_error(f"--{name} is an option of --tune. Add --tune before the script.")


def _check_files(report: Path | None, plan: Path | None, script: Path | None) -> None:
    """Refuse now a file that could not be written when the run has ended."""
    outputs, inputs = {"report": report}, {"script": script}
    (inputs if plan and plan.is_file() else outputs)["plan"] = plan
    _core.check_outputs(outputs, inputs, rank())


def pass_on(arguments: argparse.Namespace, script: Path | None) -> None:
    """Set the variables that make this process's Python descendants tune their training."""
    _check_files(arguments.report, arguments.plan, script)
    for name, variable in _VARIABLES.items():
        if path := getattr(arguments, name):
            os.environ[variable] = str(path)
    before = os.environ.get("PYTHONPATH")  # An empty entry would add the working folder.
    os.environ["PYTHONPATH"] = f"{_STARTUP}{os.pathsep}{before}" if before else str(_STARTUP)


def start_tuning() -> None:
    """Tune this process with the options that `pass_on` left in the environment."""
    main = getattr(sys.modules.get("__main__"), "__spec__", None)
    if main and main.name == _LOADER_TRIAL:  # `tune_loader` must time exactly the knobs it chose.
        return
    from autotrainer._speed._live._enable import command_line, enable

    for name, variable in _VARIABLES.items():
        if path := os.environ.get(variable):
            setattr(command_line, name, Path(path))
    enable()
