"""Other packages as baselines: each in an environment of its own, and in a process of its own."""

import importlib.metadata
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
BUILD = HERE.parent / "build"
QUIET = {"AUTOTRAINER_LOG_LEVEL": "warning", "PYTHONWARNINGS": "ignore"}


def call(*command: str | Path) -> None:
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def peers_python(name: str, *packages: str) -> Path:
    """The interpreter of an environment under build/ with the peer and our version of torch."""
    python = BUILD / "peers" / name / "bin/python"
    if not python.exists():
        call(sys.executable, "-m", "venv", python.parents[1])
    torch = f"torch=={importlib.metadata.version('torch')}"
    call(
        python, "-m", "pip", "install", "-q", "--disable-pip-version-check", torch, name, *packages
    )
    return python


@contextmanager
def served(*command: str | Path) -> Iterator[Callable[..., Any]]:
    """Starts a script that calls `serve`, and yields a stand-in for the function that it serves."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    options = {"text": True, "env": {**os.environ, **QUIET}, "cwd": BUILD}  # Peers write logs.
    with subprocess.Popen(command, **pipes, **options) as process:

        def ask(*arguments: Any) -> Any:
            print(json.dumps(arguments), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield ask


def serve(function: Callable[..., Any]) -> None:
    with os.fdopen(os.dup(1), "w") as answers:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # For whatever the peer prints.
        for line in sys.stdin:
            print(json.dumps(function(*json.loads(line))), file=answers, flush=True)
