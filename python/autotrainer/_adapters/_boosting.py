"""Thread counts and training for XGBoost's and LightGBM's dict-of-parameters interfaces."""

import os
import sys
from collections.abc import Mapping
from typing import Any

from autotrainer import _core
from autotrainer._adapters._estimators import THREAD_ALIASES, usable_cores
from autotrainer._adapters._saving import save_booster
from autotrainer._base._log import make_log

_THREAD_KEYS = {"xgboost": "nthread", "lightgbm": "num_threads"}
_ALIASES = (*THREAD_ALIASES, "n_jobs")


def boost_params(params: Mapping[str, Any] | None = None, lib: str = "xgboost") -> dict[str, Any]:
    """Return a copy of `params` whose thread count is the cores that this process may use.

    `lib` is "xgboost" (the key is `nthread`) or "lightgbm" (`num_threads`). A smaller count that
    `params` holds under any of the key's aliases is kept.
    """
    key = _THREAD_KEYS[_core.choose("lib", str(lib), list(_THREAD_KEYS))]
    given, cores = dict(params or {}), usable_cores()
    asked = [int(count) for name in _ALIASES if (count := given.pop(name, None)) and int(count) > 0]
    if asked and min(asked) > cores:
        make_log().info(
            f"{key} is {cores} instead of {min(asked)}, as this process has no more cores"
        )
    return {**given, key: min([cores, *asked])}


def _train_xgboost(params: dict[str, Any], data: Any, rounds: int, patience: int | None) -> Any:
    watched = {"evals": [(data, "training")], "early_stopping_rounds": patience} if patience else {}
    return sys.modules["xgboost"].train(params, data, rounds, verbose_eval=False, **watched)


def _train_lightgbm(params: dict[str, Any], data: Any, rounds: int, patience: int | None) -> Any:
    if patience:
        make_log().warn("ignored: patience (LightGBM does not stop on its training data)")
    return sys.modules["lightgbm"].train(params, data, rounds)


def train_booster(
    params: dict[str, Any],
    data: Any,
    rounds: int,
    lr: float | None,
    patience: int | None,
    save_path: str | os.PathLike[str] | None,
) -> Any:
    lib = type(data).__module__.split(".")[0]
    if lib not in _THREAD_KEYS:
        raise TypeError(
            f"A dict of parameters needs an xgboost.DMatrix or a lightgbm.Dataset, not "
            f"{type(data).__name__}. Wrap the data in one."
        )
    params = boost_params(params, lib)
    if lr is not None:
        params = {
            **{name: value for name, value in params.items() if name != "eta"},
            "learning_rate": lr,
        }
    make_log().info(f"{lib}: {rounds} rounds, {_THREAD_KEYS[lib]}={params[_THREAD_KEYS[lib]]}")
    booster = (_train_xgboost if lib == "xgboost" else _train_lightgbm)(
        params, data, rounds, patience
    )
    save_booster(booster, save_path)
    return booster
