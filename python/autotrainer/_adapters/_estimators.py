"""Fits scikit-learn, XGBoost and LightGBM estimators on the cores that this process may use."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from autotrainer import _core
from autotrainer._base._frameworks import is_estimator
from autotrainer._base._log import make_log
from autotrainer._base._ranks import current_job, is_main


def usable_cores() -> int:
    """Return this rank's part of the cores that affinity, cgroup quota and SLURM allow."""
    return _core.usable_cores(current_job())


def _job_parameters(estimator: Any) -> dict[str, Any]:
    """Map the nested name of each `n_jobs` parameter to the estimator that owns it."""
    parameters = estimator.get_params(deep=True)
    names = (name for name in parameters if name.rpartition("__")[2] == "n_jobs")
    return {name: parameters.get(name.rpartition("__")[0], estimator) for name in names}


def prepare_estimator(estimator: Any, ignored: list[str]) -> None:
    log, cores = make_log(), usable_cores()
    names = list(_job_parameters(estimator))
    estimator.set_params(**dict.fromkeys(names, cores))
    what = ", ".join(f"{name}={cores}" for name in names) or "it has no n_jobs, so nothing changes"
    log.info(f"{type(estimator).__name__}: {what} (hyperparameters untouched)")
    if ignored:
        log.warn(f"ignored: {', '.join(ignored)} (they are for torch models)")


def share_cores(estimator: Any, cores: int) -> None:
    """Give all cores to the outermost parallel estimator, and one to each nested in it."""
    owners = {
        name: owner
        for name, owner in _job_parameters(estimator).items()
        if type(owner).__name__ != "LogisticRegression"  # Its n_jobs does nothing, and warns.
    }
    prefixes = [name.removesuffix("n_jobs") for name in owners]
    is_inner = {name: sum(map(name.startswith, prefixes)) > 1 for name in owners}
    estimator.set_params(**{name: 1 if is_inner[name] else cores for name in owners})


@contextmanager
def within(cores: int) -> Iterator[None]:
    """Limit OpenMP and BLAS, which have no n_jobs and would each take every core of the node."""
    import threadpoolctl

    with threadpoolctl.threadpool_limits(cores):
        yield


def save_estimator(estimator: Any, path: str | os.PathLike[str] | None) -> None:
    if path is not None and is_main():
        import joblib

        _core.replace_file(path, lambda temporary: joblib.dump(estimator, temporary))


def final_step(estimator: Any) -> tuple[str, Any]:
    """Return the parameter prefix of a Pipeline's last step, and that step."""
    prefix = ""
    while hasattr(estimator, "steps") and is_estimator(estimator.steps[-1][1]):
        name, estimator = estimator.steps[-1]
        prefix += f"{name}__"
    return prefix, estimator


def train_estimator(
    estimator: Any, x: Any, y: Any, save_path: str | os.PathLike[str] | None
) -> Any:
    if x is None:
        raise TypeError("An estimator needs its data. Call train(estimator, X, y).")
    share_cores(estimator, cores := usable_cores())
    make_log().info(f"fitting {type(estimator).__name__} on {cores} core{'s' * (cores > 1)}")
    with within(cores):
        estimator.fit(x, y)
    save_estimator(estimator, save_path)
    return estimator
