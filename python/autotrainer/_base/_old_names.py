"""Keeps pickles loading that name a class or function by the module it had in an earlier release.

When something that users can pickle moves or is renamed, record it here.
"""

import functools
import importlib
import sys
from types import ModuleType

# Each old module, and the module that has its contents now.
MOVED = {
    "_activations": "_model._activations",
    "_amp": "_model._amp",
    "_autotune": "_speed._autotune",
    "_batches": "_model._batches",
    "_from_hf": "_workloads._from_hf",
    "_from_lightning": "_workloads._from_lightning",
    "_journal": "_study._journal",
    "_loader": "_data._loader",
    "_losses": "_model._losses",
    "_pins": "_recipes._pins",
    "_recipe_search": "_recipes._recipe_search",
    "_replay": "_runs._replay",
    "_shard_order": "_data._split_order",
    "_shard_stream": "_data._split_stream",
    "_step": "_loop._step",
    "_workload": "_workloads._workload",
}
# These old modules held public functions, which the package itself still offers.
PUBLIC = (
    *("_apply", "_auto", "_batch_size", "_boosting", "_evaluate", "_fit", "_front", "_modules"),
    *("_monitors", "_node", "_prepare", "_ranks", "_setup", "_tensorflow", "_tune_loader"),
)
RENAMED = {"ShardedOrder": "SplitOrder", "ShardedStream": "SplitStream"}


def _look_up(module: str, name: str) -> object:
    if name.startswith("__"):  # Tools that inspect every loaded module must not load torch.
        raise AttributeError(name)
    return getattr(importlib.import_module(module), RENAMED.get(name, name))


def install() -> None:
    """Make each old module importable, as a proxy that loads the new one at its first use."""
    homes = {old: f"autotrainer.{new}" for old, new in MOVED.items()}
    for old, new in (dict.fromkeys(PUBLIC, "autotrainer") | homes).items():
        proxy = sys.modules.setdefault(f"autotrainer.{old}", ModuleType(f"autotrainer.{old}"))
        vars(proxy)["__getattr__"] = functools.partial(_look_up, new)
