"""The `autotrainer` command."""

import argparse
import sys
from collections.abc import Sequence

from autotrainer import __version__, _core


def _info(arguments: argparse.Namespace) -> int:
    render = _core.info_json if arguments.json else _core.info_text
    print(render(_core.detect(), _core.detect_job()))
    return 0


def _doctor(arguments: argparse.Namespace) -> int:
    from autotrainer import _installation  # Reading package metadata would slow `info`.

    findings = _core.doctor(_installation.torch_facts(), _installation.python_facts())
    render = _core.findings_json if arguments.json else _core.findings_text
    print(render(findings))
    return int(_core.any_failure(findings))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="autotrainer", description="A drop-in training accelerator for PyTorch."
    )
    parser.add_argument("--version", action="version", version=f"autotrainer {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, run, purpose in (
        ("info", _info, "show the job and the hardware that this process may use"),
        ("doctor", _doctor, "check the installation, and say how to fix each fault"),
    ):
        command = commands.add_parser(name, help=purpose, description=purpose)
        command.add_argument("--json", action="store_true", help="print JSON")
        command.set_defaults(run=run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except (ValueError, RuntimeError, OSError) as error:
        print(f"[autotrainer] {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
