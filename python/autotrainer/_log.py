"""The core's log, written through Python's streams so that notebooks and redirection see it."""

import sys

from autotrainer import _core
from autotrainer._ranks import is_main


def _write(is_warning: bool, line: bytes) -> None:
    print(line.decode(errors="replace"), file=sys.stderr if is_warning else sys.stdout, flush=True)


def make_log(verbose: bool = True) -> _core.Log:
    return _core.Log(bool(verbose) and is_main(), _write)
