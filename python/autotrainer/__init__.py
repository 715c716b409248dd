"""One line that makes a PyTorch training loop measurably faster.

Each name is loaded when it is first used, so importing this package loads no ML framework.
"""

import importlib
from typing import TYPE_CHECKING

from autotrainer import _core

if TYPE_CHECKING:
    from autotrainer import lightning, metrics, preempt, sanity
    from autotrainer._amp import GradScaler, autocast_context
    from autotrainer._apply import use_memory_pool
    from autotrainer._auto import augment_batch, auto, find_lr
    from autotrainer._autotune import autotune, quick_optimize
    from autotrainer._batch_size import find_batch_size
    from autotrainer._boosting import boost_params
    from autotrainer._core import Preempted
    from autotrainer._evaluate import evaluate
    from autotrainer._fit import fit
    from autotrainer._from_hf import from_hf_trainer
    from autotrainer._from_lightning import from_lightning
    from autotrainer._front import train, tune
    from autotrainer._loader import fast_loader, set_epoch
    from autotrainer._modules import eval_mode, state_dict, train_mode, unwrap
    from autotrainer._monitors import (
        BottleneckMonitor,
        SummaryTracker,
        ThroughputMonitor,
        TrainingMonitor,
        finish,
        log_epoch,
        step,
    )
    from autotrainer._node import configure_nccl, configure_scratch, node_scratch
    from autotrainer._pins import BatchPin, LRPin, tune_batch_size, tune_learning_rate
    from autotrainer._prepare import prepare
    from autotrainer._ranks import barrier, is_main, print0, rank, save0, world_size
    from autotrainer._replay import replay
    from autotrainer._setup import last_report
    from autotrainer._step import accumulate, train_step, zero_grad
    from autotrainer._tensorflow import scale_batch_size, scope
    from autotrainer._tune_loader import Knobs, profile, tune_loader
    from autotrainer._workload import Workload, load_workload

__version__ = _core.this_build().version

__all__ = [
    "BatchPin",
    "BottleneckMonitor",
    "GradScaler",
    "Knobs",
    "LRPin",
    "Preempted",
    "SummaryTracker",
    "ThroughputMonitor",
    "TrainingMonitor",
    "Workload",
    "__version__",
    "accumulate",
    "augment_batch",
    "auto",
    "autocast_context",
    "autotune",
    "barrier",
    "boost_params",
    "configure_nccl",
    "configure_scratch",
    "eval_mode",
    "evaluate",
    "fast_loader",
    "find_batch_size",
    "find_lr",
    "finish",
    "fit",
    "from_hf_trainer",
    "from_lightning",
    "is_main",
    "last_report",
    "lightning",
    "load_workload",
    "log_epoch",
    "metrics",
    "node_scratch",
    "preempt",
    "prepare",
    "print0",
    "profile",
    "quick_optimize",
    "rank",
    "replay",
    "sanity",
    "save0",
    "scale_batch_size",
    "scope",
    "set_epoch",
    "state_dict",
    "step",
    "train",
    "train_mode",
    "train_step",
    "tune",
    "tune_batch_size",
    "tune_learning_rate",
    "tune_loader",
    "unwrap",
    "use_memory_pool",
    "world_size",
    "zero_grad",
]

_HOMES = {
    "_amp": ("GradScaler", "autocast_context"),
    "_apply": ("use_memory_pool",),
    "_auto": ("augment_batch", "auto", "find_lr"),
    "_autotune": ("autotune", "quick_optimize"),
    "_batch_size": ("find_batch_size",),
    "_boosting": ("boost_params",),
    "_core": ("Preempted",),
    "_evaluate": ("evaluate",),
    "_fit": ("fit",),
    "_from_hf": ("from_hf_trainer",),
    "_from_lightning": ("from_lightning",),
    "_front": ("train", "tune"),
    "_loader": ("fast_loader", "set_epoch"),
    "_modules": ("eval_mode", "state_dict", "train_mode", "unwrap"),
    "_monitors": (
        "BottleneckMonitor",
        "SummaryTracker",
        "ThroughputMonitor",
        "TrainingMonitor",
        "finish",
        "log_epoch",
        "step",
    ),
    "_node": ("configure_nccl", "configure_scratch", "node_scratch"),
    "_pins": ("BatchPin", "LRPin", "tune_batch_size", "tune_learning_rate"),
    "_prepare": ("prepare",),
    "_ranks": ("barrier", "is_main", "print0", "rank", "save0", "world_size"),
    "_replay": ("replay",),
    "_setup": ("last_report",),
    "_step": ("accumulate", "train_step", "zero_grad"),
    "_tensorflow": ("scale_batch_size", "scope"),
    "_tune_loader": ("Knobs", "profile", "tune_loader"),
    "_workload": ("Workload", "load_workload"),
}

_MODULES = ("lightning", "metrics", "preempt", "sanity")


def _load(name: str) -> object:
    if name in _MODULES:
        return importlib.import_module(f"autotrainer.{name}")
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
