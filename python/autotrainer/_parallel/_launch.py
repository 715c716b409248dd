"""`prepare`'s auto-launch: a plain `python x.py` on several GPUs becomes `autotrainer run`."""

import multiprocessing
import os
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from autotrainer import _core
from autotrainer._base._ranks import current_job

_RUN = "import sys; from autotrainer._cli._main import main; sys.exit(main())"


def _plain_script() -> Path | None:
    """Return the file of `python x.py`, or None if rerunning the command would do otherwise."""
    main = sys.modules["__main__"]
    script = getattr(main, "__file__", "")
    is_plain = (
        script.endswith(".py")
        and getattr(main, "__spec__", None) is None
        and not (hasattr(sys, "ps1") or sys.flags.inspect)
        and threading.current_thread() is threading.main_thread()
        and multiprocessing.parent_process() is None
    )
    # Debuggers, profilers and notebooks pass a script off as __main__ too.
    typed = next((word for word in sys.orig_argv[1:] if word.endswith(".py")), None)
    is_run_by_python = typed and not {"-m", "-c"} & set(sys.orig_argv[: sys.orig_argv.index(typed)])
    return Path(script) if is_plain and is_run_by_python and script.endswith(str(typed)) else None


def _relaunch(nproc: int) -> NoReturn:
    """Replace this process with `autotrainer run`. That frees its memory and CUDA context, and
    keeps a `finally` that saves the model from overwriting the trained one."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os.chdir(_core.starting_folder())
    command = ["run", "--nproc", str(nproc), "--own-gpu-first", sys.executable, *sys.orig_argv[1:]]
    os.execv(sys.executable, [sys.executable, "-c", _RUN, *command])


def auto_launch(gpus: int) -> None:
    """Relaunch the script on each GPU. Return only if this process is to train by itself."""
    if _core.should_auto_launch(current_job(), gpus) and _plain_script():
        _relaunch(gpus)
