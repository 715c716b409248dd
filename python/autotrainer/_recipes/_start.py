"""Begins the core's Run, which holds the sequence of `fit`, `train` and a config's run."""

import os
import re
from typing import Any

from autotrainer import _core
from autotrainer._base._log import is_verbose, make_log
from autotrainer._base._ranks import rank


def local_path(path: Any) -> Any:
    """Return the path with `~` expanded. Raises for a URL, which would become a local folder."""
    if not isinstance(path, str | os.PathLike):
        return path
    if re.match(r"[a-z][a-z0-9+]+:/", os.fsdecode(path)):  # A Path has only one of the slashes.
        raise ValueError(
            f"{path} is a URL, and only files can be written. Give a path in a local or mounted "
            "folder."
        )
    return os.path.expanduser(path)  # noqa: PTH111  (A Path would drop a final slash.)


def start_run(description: _core.Card, storage: Any = None, **options: Any) -> _core.Run:
    """Raise for bad options or paths. `storage` is the program's own for a search's trials, and
    `options` are members of the core's RunOptions."""
    for name in options.keys() & {"save_path", "checkpoint", "card"}:
        options[name] = local_path(options[name])
    if storage is not None:
        from autotrainer._study._journal import storage_path  # Only a search needs Optuna.

        options.update(has_journal=True, journal=storage_path(storage))
    chosen = _core.RunOptions(rank=rank(), progress_bar=is_verbose(), **options)
    return _core.Run(description, chosen, make_log())
