"""Sends a workload to a fresh process for a loader trial, and is that process's main program."""

import os
import pickle
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from autotrainer import _core
from autotrainer._base._native import native
from autotrainer._workloads._workload import Workload, file_of, load_workload

_PICKLE_NAME = "workload.pickle"


def _dump(workload: Workload, path: Path) -> None:
    with path.open("wb") as file:
        pickle.dump((sys.path, sys.argv, torch.get_default_dtype(), native.current_backend()), file)
        cloudpickle.dump(file_of(workload) or workload, file)


def send(workload: Workload, folder: Path) -> str:
    """Pickle the workload into the folder. Return why that failed, or an empty string."""
    # A workload file that cannot be imported is pickled by value.
    nameless = [m for name, m in sys.modules.items() if name.startswith("autotrainer_workload_")]
    with ExitStack() as registered:
        for module in nameless:
            cloudpickle.register_pickle_by_value(module)
            registered.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            _core.replace_file(folder / _PICKLE_NAME, lambda path: _dump(workload, path))
        except Exception as error:
            return _core.first_line(f"{type(error).__name__}: {error}")
    return ""


def _receive(folder: Path) -> Workload:
    with (folder / _PICKLE_NAME).open("rb") as file:
        sys.path[:], sys.argv[:], dtype, backend = pickle.load(file)
        torch.set_default_dtype(dtype)
        native.apply_backend(backend)
        sent: Workload | Path = pickle.load(file)
    return load_workload(sent) if isinstance(sent, Path) else sent


def _main(folder: Path) -> None:
    from autotrainer._workloads._workload_subject import WorkloadSubject

    def make_subject() -> Any:
        return WorkloadSubject(_receive(folder), ExitStack())

    _core.serve(make_subject, folder)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)  # A thread that the workload left running would hold up an ordinary exit.


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
