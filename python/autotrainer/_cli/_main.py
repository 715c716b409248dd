"""The `autotrainer` command: its parser, its error messages, and the command `info`."""

import argparse
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from autotrainer import __version__, _core
from autotrainer._cli import (
    _cloud,
    _doctor_command,
    _launch_command,
    _loader_commands,
    _run_commands,
    _sbatch,
)


def _info(arguments: argparse.Namespace) -> int:
    if arguments.techniques:
        import autotrainer._speed._apply  # noqa: F401  Loading the techniques registers them.

        print(_core.techniques_json() if arguments.json else _core.techniques_text())
        return 0
    render = _core.info_json if arguments.json else _core.info_text
    print(render(_core.detect(), _core.detect_job()))
    return 0


def _add_info(command: argparse.ArgumentParser) -> None:
    command.add_argument("--json", action="store_true", help="print JSON")
    command.add_argument("--techniques", action="store_true", help="list the speed techniques")


_COMMANDS = {
    "run": (
        _launch_command.run,
        _launch_command.add_options,
        "run a script: tuned, on each GPU, or as a task of srun",
    ),
    "sbatch": (_sbatch.submit, _sbatch.add_options, "write a SLURM batch script and submit it"),
    "cloud": (_cloud.write_task, _cloud.add_options, "write a SkyPilot task file"),
    "info": (_info, _add_info, "show the job and the hardware that this process may use"),
    "doctor": (
        _doctor_command.doctor,
        _doctor_command.add_options,
        "check the installation, and say how to fix each fault",
    ),
    "profile": (
        _loader_commands.profile,
        _loader_commands.add_profile_options,
        "time a workload's steps, and say whether they wait for data",
    ),
    "tune-loader": (
        _loader_commands.tune_loader,
        _loader_commands.add_tune_options,
        "find the fastest loader settings for a workload",
    ),
    "train": (
        _run_commands.train,
        _run_commands.add_train_options,
        "train a workload from a config",
    ),
    "replay": (
        _run_commands.replay,
        _run_commands.add_replay_options,
        "rerun a training card, and say what differs",
    ),
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="autotrainer",
        description="A drop-in training accelerator for PyTorch.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"autotrainer {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (run, add_options, purpose) in _COMMANDS.items():
        command = commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        add_options(command)
        command.set_defaults(run=run, usage_error=command.error)
    return parser


def _parse(words: list[str]) -> argparse.Namespace:
    """Parse the command line. argparse never sees `--`, which its releases treat differently."""
    end = (
        words.index("--") if words[:1] in (["sbatch"], ["cloud"]) and "--" in words else len(words)
    )
    arguments = _parser().parse_args(words[:end])
    arguments.words, arguments.script_arguments = words, words[end + 1 :]
    return arguments


@contextmanager
def _own_arguments_hidden(arguments: argparse.Namespace) -> Iterator[None]:
    """Give a workload's file the sys.argv of a script without arguments, as it may parse them."""
    before = sys.argv[:]
    file = getattr(arguments, "workload", None) or getattr(arguments, "profile", None)
    sys.argv[:] = [file] if file else before[:1]
    try:
        yield
    finally:
        sys.argv[:] = before


def _explain(error: Exception) -> str:
    """Return the error as one line, with its place if that is in the user's own code."""
    import sysconfig
    import traceback

    if isinstance(error, ModuleNotFoundError) and error.name == "torch":
        return "This needs torch. Run pip install torch, then autotrainer doctor."
    foreign = (*sysconfig.get_paths().values(), str(Path(__file__).parents[1]), "<")
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(foreign)]
    place = f" ({type(error).__name__} in {own[-1].filename}, line {own[-1].lineno})" if own else ""
    is_plain = own or isinstance(
        error, ValueError | TypeError | RuntimeError | OSError | ImportError
    )
    return f"{error}{place}" if is_plain else repr(error)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parse(list(sys.argv[1:] if argv is None else argv))
    try:
        with _own_arguments_hidden(arguments):
            return int(arguments.run(arguments))
    except Exception as error:
        if os.environ.get("AUTOTRAINER_LOG_LEVEL", "").lower() == "debug":
            raise
        print(f"[autotrainer] {_explain(error)}", file=sys.stderr)
        sys.last_value = error  # This keeps the exit from waiting for the other ranks.
        return 1
    except KeyboardInterrupt:
        return 130
