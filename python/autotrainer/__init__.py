"""One line that makes a PyTorch training loop measurably faster.

Each name is loaded when it is first used, so importing this package loads no ML framework.
"""

import importlib
from typing import TYPE_CHECKING

from autotrainer import _core

if TYPE_CHECKING:
    from autotrainer._amp import GradScaler, autocast_context
    from autotrainer._autotune import autotune, quick_optimize
    from autotrainer._batch_size import find_batch_size
    from autotrainer._evaluate import evaluate
    from autotrainer._from_hf import from_hf_trainer
    from autotrainer._from_lightning import from_lightning
    from autotrainer._loader import fast_loader, set_epoch
    from autotrainer._modules import eval_mode, state_dict, train_mode, unwrap
    from autotrainer._node import configure_nccl, configure_scratch, node_scratch
    from autotrainer._prepare import prepare
    from autotrainer._ranks import barrier, is_main, print0, rank, save0, world_size
    from autotrainer._setup import last_report
    from autotrainer._step import accumulate, train_step, zero_grad
    from autotrainer._tune_loader import Knobs, profile, tune_loader
    from autotrainer._workload import Workload, load_workload

__version__ = _core.this_build().version

__all__ = [
    "GradScaler",
    "Knobs",
    "Workload",
    "__version__",
    "accumulate",
    "autocast_context",
    "autotune",
    "barrier",
    "configure_nccl",
    "configure_scratch",
    "eval_mode",
    "evaluate",
    "fast_loader",
    "find_batch_size",
    "from_hf_trainer",
    "from_lightning",
    "is_main",
    "last_report",
    "load_workload",
    "node_scratch",
    "prepare",
    "print0",
    "profile",
    "quick_optimize",
    "rank",
    "save0",
    "set_epoch",
    "state_dict",
    "train_mode",
    "train_step",
    "tune_loader",
    "unwrap",
    "world_size",
    "zero_grad",
]

_HOMES = {
    "_amp": ("GradScaler", "autocast_context"),
    "_autotune": ("autotune", "quick_optimize"),
    "_batch_size": ("find_batch_size",),
    "_evaluate": ("evaluate",),
    "_from_hf": ("from_hf_trainer",),
    "_from_lightning": ("from_lightning",),
    "_loader": ("fast_loader", "set_epoch"),
    "_modules": ("eval_mode", "state_dict", "train_mode", "unwrap"),
    "_node": ("configure_nccl", "configure_scratch", "node_scratch"),
    "_prepare": ("prepare",),
    "_ranks": ("barrier", "is_main", "print0", "rank", "save0", "world_size"),
    "_setup": ("last_report",),
    "_step": ("accumulate", "train_step", "zero_grad"),
    "_tune_loader": ("Knobs", "profile", "tune_loader"),
    "_workload": ("Workload", "load_workload"),
}


def _load(name: str) -> object:
    home = next((home for home, names in _HOMES.items() if name in names), None)
    if home is None:
        raise AttributeError(f"module 'autotrainer' has no attribute {name!r}")
    try:
        module = importlib.import_module(f"autotrainer.{home}")
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise ImportError(
            f"autotrainer.{name} needs torch. Run pip install torch, then autotrainer doctor."
        ) from error
    globals()[name] = getattr(module, name)
    return globals()[name]


if not TYPE_CHECKING:  # Type checkers would take it to mean that every name exists.
    __getattr__ = _load


def __dir__() -> list[str]:
    return __all__
