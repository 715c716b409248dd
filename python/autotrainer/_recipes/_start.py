"""Begins the core's Run, which holds the sequence of `fit`, `train` and a config's run."""

from typing import Any

from autotrainer import _core
from autotrainer._base._log import is_verbose, make_log
from autotrainer._base._ranks import rank


def start_run(description: _core.Card, **options: Any) -> _core.Run:
    """Raise for bad options or paths. `options` are members of the core's RunOptions."""
    chosen = _core.RunOptions(rank=rank(), progress_bar=is_verbose(), **options)
    return _core.Run(description, chosen, make_log())
