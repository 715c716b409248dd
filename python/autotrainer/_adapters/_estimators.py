"""Fits scikit-learn, XGBoost and LightGBM estimators on the cores that this process may use."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from autotrainer import _core
from autotrainer._adapters._saving import save_estimator
from autotrainer._base._frameworks import is_estimator
from autotrainer._base._log import make_log
from autotrainer._base._ranks import current_job

THREAD_ALIASES = ("nthread", "nthreads", "num_thread", "num_threads")


def usable_cores() -> int:
    """Return this rank's part of the cores that affinity, cgroup quota and SLURM allow."""
    return _core.usable_cores(current_job())


def _heeds_n_jobs(estimator: Any) -> bool:
    """Return False for LogisticRegression, whose n_jobs does nothing but warn, and for a booster
    that was given its thread count under another name, which overrides n_jobs."""
    kinds = {kind.__name__ for kind in type(estimator).__mro__}
    if "LogisticRegression" in kinds and "LogisticRegressionCV" not in kinds:
        return False
    own = estimator.get_params(deep=False)
    return all(own.get(name) is None for name in THREAD_ALIASES)


def _job_parameters(estimator: Any) -> list[str]:
    """Return the nested name of each `n_jobs` parameter that has an effect."""
    parameters = estimator.get_params(deep=True)
    names = (name for name in parameters if name.rpartition("__")[2] == "n_jobs")
    return [n for n in names if _heeds_n_jobs(parameters.get(n.rpartition("__")[0], estimator))]


def prepare_estimator(estimator: Any, ignored: list[str]) -> None:
    log, cores = make_log(), usable_cores()
    names = _job_parameters(estimator)
    estimator.set_params(**dict.fromkeys(names, cores))
    what = (
        ", ".join(f"{name}={cores}" for name in names)
        or "it has no n_jobs that has an effect, so nothing changes"
    )
    log.info(f"{type(estimator).__name__}: {what} (hyperparameters untouched)")
    if ignored:
        log.warn(f"ignored: {', '.join(ignored)} (they are for torch models)")


def share_cores(estimator: Any, cores: int) -> None:
    """Give all cores to the outermost parallel estimator, and one to each nested in it."""
    names = _job_parameters(estimator)
    prefixes = [name.removesuffix("n_jobs") for name in names]
    is_inner = {name: sum(map(name.startswith, prefixes)) > 1 for name in names}
    estimator.set_params(**{name: 1 if is_inner[name] else cores for name in names})


@contextmanager
def within(cores: int) -> Iterator[None]:
    """Limit OpenMP and BLAS, which have no n_jobs and would each take every core of the node."""
    import threadpoolctl

    with threadpoolctl.threadpool_limits(cores):
        yield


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
