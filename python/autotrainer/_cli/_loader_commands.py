"""The commands `profile` and `tune-loader`, which time a workload's input pipeline."""

import argparse
import contextlib
import re
import sys
from collections.abc import Callable
from pathlib import Path

import autotrainer
from autotrainer import _core
from autotrainer._base._log import make_log

_Render = Callable[[_core.LoaderReport], str]


def parse_size(text: str) -> int:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT])i?)?B?", text.strip(), re.I)):
        raise argparse.ArgumentTypeError(f"{text!r} is no size. Write it as 8G or 500M.")
    return int(float(match[1]) * 1024 ** " KMGT".index((match[2] or " ").upper()))


def _add_shared(command: argparse.ArgumentParser) -> None:
    command.add_argument("workload", metavar="WORKLOAD", help="a Python file with get_workload()")
    command.add_argument("--steps", type=int, default=100, help="steps to time (100)")
    command.add_argument("--warmup", type=int, default=10, help="steps before those (10)")


def add_profile_options(command: argparse.ArgumentParser) -> None:
    _add_shared(command)
    command.add_argument("--num-workers", type=int, default=0, metavar="N")
    for flag in ("--prefetch-factor", "--num-threads", "--batch-size"):
        command.add_argument(flag, type=int, metavar="N")
    for flag in ("persistent-workers", "pin-memory", "non-blocking", "native", "memory-pool"):
        command.add_argument(f"--{flag}", action="store_true")
    command.add_argument("--json", action="store_true", help="print JSON")


def add_tune_options(command: argparse.ArgumentParser) -> None:
    _add_shared(command)
    add = command.add_argument
    add("--max-trials", type=int, default=6, metavar="N", help="beside the baseline (6)")
    add("--auto-batch", action="store_true", help="also try larger batches")
    add("--fast", action="store_true", help="run the trials in this process")
    add("--timeout-s", type=float, default=900, metavar="S", help="for each trial (900)")
    add("--memory-limit", type=parse_size, metavar="SIZE", help="as 8G (90%% of the job's)")
    add("--verbose", action=argparse.BooleanOptionalAction, default=True, help="show progress")
    add("--apply", action="store_true", help=f"write the winner to ./{_core.LOADER_MODULE}")
    add("--out", type=Path, metavar="FILE", help="write the report as Markdown, or as .json")
    add("--html", nargs="?", const=True, metavar="FILE", help="write it as a page with plots")


def profile(arguments: argparse.Namespace) -> int:
    from autotrainer._workloads._tune_loader import KNOB_NAMES

    knobs = {name: getattr(arguments, name) for name in KNOB_NAMES}
    with contextlib.redirect_stdout(sys.stderr if arguments.json else sys.stdout):
        workload = autotrainer.load_workload(arguments.workload)
        result = autotrainer.profile(workload, knobs, arguments.steps, arguments.warmup)
    print(result.to_json() if arguments.json else result)
    return 0


def _outputs(arguments: argparse.Namespace) -> list[tuple[Path, _Render]]:
    """Return each file to write with its renderer. They are checked now, to lose no search."""
    out, html, report = arguments.out, arguments.html, _core.LoaderReport
    outputs: list[tuple[Path, _Render]] = []
    if out:
        outputs.append((out, report.to_json if out.suffix == ".json" else report.to_markdown))
    if html:
        beside = (out or Path("autotrainer_report")).absolute().with_suffix(".html")
        outputs.append((beside if html is True else Path(html), report.to_html))
    if arguments.apply:
        _core.require_loader_module_is_ours()
        outputs.append((Path(_core.LOADER_MODULE), _core.loader_module_for))
    taken = {Path(arguments.workload).resolve()}
    for path, _ in outputs:
        if path.resolve() in taken or path.is_dir():
            raise ValueError(
                f"{path} is a folder, the workload or another output. Name a new file."
            )
        _core.check_outputs({"report": path}, {}, 0)
        taken.add(path.resolve())
    return outputs


def tune_loader(arguments: argparse.Namespace) -> int:
    import inspect  # At the top, it would slow `info`.

    outputs = _outputs(arguments)
    _workload, *names = inspect.signature(autotrainer.tune_loader).parameters
    workload = autotrainer.load_workload(arguments.workload)
    report = autotrainer.tune_loader(workload, **{name: getattr(arguments, name) for name in names})
    if not arguments.verbose:
        print(report)
    for path, render in outputs:
        _core.write_file(path, render(report))
        make_log().info(f"wrote {path}")
    return 130 if report.interrupted else 0
