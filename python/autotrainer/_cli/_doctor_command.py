"""The command `doctor`, which checks the installation and can forecast a workload's run."""

import argparse
import contextlib
import json
import sys
from pathlib import Path

from autotrainer import _core
from autotrainer._cli._loader_commands import parse_size


def add_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--json", action="store_true", help="print JSON")
    add("--profile", metavar="WORKLOAD", help="time some of its steps, and project a whole run")
    add("--config", type=Path, metavar="FILE", help="profile it as autotrainer train would run it")
    add("--epochs", type=int, metavar="N", help="to project; by default the config's")
    add("--price", type=float, metavar="X", help="of one GPU for an hour, to project the cost")
    add("--gpu-memory", type=parse_size, metavar="SIZE", help="as 80G; by default this device's")


def _forecast(arguments: argparse.Namespace) -> _core.Forecast:
    config = _core.read_config(arguments.config)
    options = _core.ForecastOptions(
        epochs=config.epochs if arguments.epochs is None else arguments.epochs,
        price=arguments.price,
        gpu_memory=arguments.gpu_memory,
    )
    options.validate()
    from autotrainer._runs._forecast import measure

    with contextlib.redirect_stdout(sys.stderr):
        return _core.Forecast(measure(Path(arguments.profile), config), options)


def doctor(arguments: argparse.Namespace) -> int:
    from autotrainer._base import _installation  # Reading package metadata would slow `info`.

    for name in ("config", "epochs", "price", "gpu_memory"):
        if arguments.profile is None and getattr(arguments, name) is not None:
            arguments.usage_error(f"--{name.replace('_', '-')} needs --profile")
    findings = _core.doctor(_installation.torch_facts(), _installation.python_facts())
    if arguments.json:
        report = json.loads(_core.findings_json(findings))
        if arguments.profile:
            report["profile"] = json.loads(_forecast(arguments).to_json())
        print(json.dumps(report, indent=2))
    else:
        print(_core.findings_text(findings), flush=True)
        if arguments.profile:
            print(f"\n{_forecast(arguments)}")
    return int(_core.any_failure(findings))
