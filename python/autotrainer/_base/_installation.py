"""Collects facts about the installed torch and other packages, for the C++ core's checks."""

import importlib.metadata
import importlib.util
import sysconfig
import warnings
from contextlib import suppress
from pathlib import Path

from autotrainer import _core
from autotrainer._base import _rebuild

_FRAMEWORKS = (
    "lightgbm",
    "lightning",
    "optuna",
    "pytorch-lightning",
    "scikit-learn",
    "tensorflow",
    "torchvision",
    "transformers",
    "xgboost",
)


def torch_facts() -> _core.TorchFacts | None:
    """Return the facts about the installed torch, or None if there is none."""
    if importlib.util.find_spec("torch") is None:
        return None
    try:
        import torch
    except Exception as error:  # A broken installation can raise any type of error.
        return _core.TorchFacts(load_error=f"{type(error).__name__}: {error}")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The checks report driver problems themselves.
        gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    has_nccl = torch.distributed.is_available() and torch.distributed.is_nccl_available()
    return _core.TorchFacts(
        version=str(torch.__version__),
        cuda=torch.version.cuda or "",
        nccl=".".join(map(str, torch.cuda.nccl.version())) if has_nccl else "",
        gpus=gpus,
        rebuild=_rebuild.advice(torch.__file__),
    )


def python_facts(frameworks: tuple[str, ...] = _FRAMEWORKS) -> _core.PythonFacts:
    versions = {}
    for name in frameworks:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return _core.PythonFacts(
        frameworks=versions,
        headers=Path(sysconfig.get_path("include"), "Python.h").exists(),
        triton=importlib.util.find_spec("triton") is not None,
    )
