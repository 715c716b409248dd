"""Begins the core's Run, which holds the sequence of `fit`, `train` and a config's run."""

from typing import Any

from autotrainer import _core
from autotrainer._base._log import is_verbose, make_log
from autotrainer._base._ranks import rank


def start_run(description: _core.Card, storage: Any = None, **options: Any) -> _core.Run:
    """Raise for bad options or paths. `storage` is the program's own for a search's trials, and
    `options` are members of the core's RunOptions."""
    if storage is not None:
        from autotrainer._study._journal import storage_path  # Only a search needs Optuna.

        options.update(has_journal=True, journal=storage_path(storage))
    chosen = _core.RunOptions(rank=rank(), progress_bar=is_verbose(), **options)
    return _core.Run(description, chosen, make_log())
