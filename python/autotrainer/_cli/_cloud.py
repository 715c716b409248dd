"""The command `cloud`, which writes a SkyPilot task file for a training script."""

import argparse
import os
import sys
from pathlib import Path

from autotrainer import _core
from autotrainer._base._log import make_log


def add_options(command: argparse.ArgumentParser) -> None:
    command.epilog = "The script's own arguments come last, after --."
    add = command.add_argument
    add("script", metavar="SCRIPT", help="a Python script within this folder, or a program")
    add("--cloud", required=True, help="aws, gcp or lambda")
    add("--gpus", required=True, metavar="MODEL:N", help="for each node, such as A100:8")
    add("--nodes", type=int, default=1, metavar="N")
    add("--spot", action="store_true", help="use spot machines, and recover from their loss")
    add("--bucket", default="", metavar="NAME", help="for checkpoints; --spot makes one up")
    add("--job-name", help="by default, the script's")
    add("--install-from", metavar="SOURCE", help="autotrainer's folder, wheel, sdist or git URL")
    add("--dry-run", action="store_true", help="print the task file and write nothing")


def _source(given: str | None) -> str:
    """Return the URL or local path from which the cloud's machines install autotrainer."""
    from autotrainer._base._rebuild import installed_from  # At the top, it would slow `info`.

    if given is None or "://" in given:
        return given or installed_from()[-1]
    if not (path := Path(given).expanduser().resolve()).exists():
        raise ValueError(f"There is no {given}. Give autotrainer's folder, wheel or sdist.")
    return str(path)


def _script(given: str) -> str:
    """Return the script's path in the cloud, to which only the working folder is uploaded."""
    _core.command_for(os.fsencode(given), [], os.fsencode(sys.executable))
    path = Path(given)
    if not path.is_file():
        return given
    if not path.resolve().is_relative_to(Path.cwd()):
        raise ValueError(f"{given} would not be uploaded. Run this in a folder that holds it.")
    return str(path.resolve().relative_to(Path.cwd()))


def write_task(arguments: argparse.Namespace) -> int:
    name = arguments.job_name or Path(arguments.script).stem
    words = [_script(arguments.script), *arguments.script_arguments]
    job = _core.CloudJob(
        command=list(map(os.fsencode, words)),
        name=os.fsencode(name),
        source=os.fsencode(_source(arguments.install_from)),
        owner=os.fsencode(f"{os.uname().nodename} {os.getuid()} {Path.cwd()}"),
        python="{}.{}".format(*sys.version_info),
        nodes=arguments.nodes,
        spot=arguments.spot,
        **{key: os.fsencode(getattr(arguments, key)) for key in ("cloud", "gpus", "bucket")},
    )
    text = _core.sky_task(job)
    if arguments.dry_run:
        print(text, end="")
        return 0
    path = _core.write_new_file(Path(), os.fsencode(name), ".sky.yaml", text)
    for line in _core.sky_advice(job, str(path)).splitlines():
        make_log().info(line)
    return 0
