"""`tune` for an estimator: a search over its own parameters, on a held-out validation set."""

import json
import math
import numbers
import os
import warnings
import zlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import sklearn.base
import sklearn.exceptions
import sklearn.metrics

from autotrainer import _core
from autotrainer._adapters import _estimators, _saving
from autotrainer._study import _space
from autotrainer._study._coordinator import Coordinator
from autotrainer._study._journal import open_study, optuna, quiet_optuna
from autotrainer._study._search import Params, Search

Metric = str | Callable[..., float]
Scorer = Callable[[Any, Any, Any], float]

_CELLS_AT_ONCE = 1 << 20
# These parameters change no result, and may differ when a search resumes.
_INCIDENTAL = (*_estimators.THREAD_ALIASES, "n_jobs", "verbose", "verbosity", "memory", "device")


def _pair(name: str, data: Any) -> tuple[Any, Any]:
    if not isinstance(data, tuple | list) or len(data) != 2:
        raise TypeError(f"For an estimator, {name} is a pair (X, y), not {type(data).__name__}.")
    return data[0], data[1]


def _arrays_in(values: Any) -> list[Any]:
    if hasattr(values, "tocoo"):
        cells = values.tocoo()
        return [cells.row, cells.col, cells.data]
    if hasattr(values, "columns") and hasattr(values, "items"):  # Each has a type of its own.
        return [np.asarray(column) for _, column in values.items()]
    is_list = isinstance(values, list | tuple)
    return [np.asarray(values, dtype=object if is_list else None)]


def _sum_of(values: Any) -> _core.ValueSum:
    """Return the sum of all values. Text counts by its checksum, and other objects not at all."""
    total = _core.ValueSum()
    for array in _arrays_in(values):
        for start in range(0, array.size, _CELLS_AT_ONCE):
            part = array.flat[start : start + _CELLS_AT_ONCE]
            if part.dtype.kind in "OUS":
                cells = part.tolist()
                texts = (str(c) for c in cells if isinstance(c, str | bytes | numbers.Integral))
                total.add_array(np.array([zlib.crc32(ascii(list(texts)).encode())], np.int64))
                part = np.array([cell for cell in cells if isinstance(cell, float | np.floating)])
            if part.dtype.kind in "fbiumM":
                total.add_array(part.astype(np.float64 if part.dtype.kind == "f" else np.int64))
    return total


def _describe(x: Any, y: Any) -> str:
    def some(values: Any) -> str:
        rows = getattr(values, "iloc", values)
        count = values.shape[0] if hasattr(values, "shape") else len(values)
        part = rows[:: 1 + count // 32]
        cells = np.asarray(part.toarray() if hasattr(part, "toarray") else part).ravel()[:4096]
        text = [f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells.tolist()]
        return f"{count} rows, values {_core.digest(' '.join(text))}"

    sums = [_sum_of(values).line(name) for name, values in (("X", x), ("y", y))]
    return "\n".join([f"X of {some(x)}", f"y of {'none' if y is None else some(y)}", *sums])


def _text_of(value: Any) -> str:
    """Describe a parameter's value in words that are the same in another process."""
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    if isinstance(value, dict):
        return str(sorted(map(_text_of, value.items())))
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_text_of, value))})"
    if isinstance(value, float):  # Another CPU may round a computed value differently.
        return f"{value:.6g}"
    if isinstance(value, str | int | None):
        return ascii(value)
    return str(getattr(value, "__name__", type(value).__name__))


def _range_of(distribution: Any) -> str:
    if hasattr(distribution, "choices"):
        return _text_of(distribution.choices)
    return f"{distribution.low:g} to {distribution.high:g}{' by ratios' * distribution.log}"


def default_space(estimator: Any) -> dict[str, Any]:
    prefix, last = _estimators.final_step(estimator)
    own, classes = last.get_params(deep=False), [kind.__name__ for kind in type(last).__mro__]
    space = _core.estimator_space(classes, set(own), own.get("kernel") in ("linear", "precomputed"))
    return {prefix + name: entry for name, entry in json.loads(space).items()}


def companions(estimator: Any, params: dict[str, Any]) -> dict[str, Any]:
    """Return the further parameters without which LightGBM would ignore `subsample`."""
    nested = estimator.get_params(deep=True)
    names = (f"{name}_freq" for name in params if name.endswith("subsample"))
    return {name: 1 for name in names if nested.get(name) == 0 and name not in params}


def _require_known(estimator: Any, names: Iterable[str]) -> None:
    """Raise for an unknown parameter, which a booster would accept to no effect."""
    known = estimator.get_params(deep=True)
    if unknown := [name for name in names if name not in known]:
        raise ValueError(
            f"Unknown parameter of {type(estimator).__name__} '{unknown[0]}'. Use one of: "
            f"{', '.join(known)}. A booster knows a further one once its constructor is given it."
        )


class EstimatorSearch:
    def __init__(
        self,
        estimator: Any,
        train: Any,
        val: Any,
        space: Any,
        seed: int,
        n_jobs: int | None,
        log: _core.Log,
    ) -> None:
        self._estimator, self._seed, self._log = estimator, int(seed) % 2**32, log
        self._train, self._val = _pair("train", train), _pair("val", val)
        self._is_default = space is None
        self._space = _space.of_anything(default_space(estimator) if space is None else space)
        _require_known(estimator, self._space)
        if n_jobs == 0:
            raise ValueError("n_jobs is 0. Give a number of cores, or -1 or None for all.")
        cores = _estimators.usable_cores()
        asked = cores if n_jobs is None else n_jobs if n_jobs > 0 else cores + 1 + n_jobs
        self._cores = max(1, min(cores, asked))
        self._best: tuple[int, float, Any] | None = None

    def _named_scorer(self) -> Scorer:
        classes = (
            len(np.unique(self._train[1])) if sklearn.base.is_classifier(self._estimator) else 0
        )
        names = {
            "loss": "neg_log_loss" if classes else "neg_mean_squared_error",
            "f1": "f1_macro",
            "auc": "roc_auc_ovr" if classes > 2 else "roc_auc",
        }
        scorer = sklearn.metrics.get_scorer(names.get(self._name, self._name))
        sign = -1 if self._name == "loss" else 1
        return lambda *given: sign * scorer(*given)

    def judge_by(self, scoring: Any, metric: Metric | None, direction: str) -> None:
        if scoring is not None and metric is not None:
            raise ValueError("scoring and metric both say what to judge by. Give one of them.")
        if metric is None:
            self._score: Scorer = sklearn.metrics.check_scoring(self._estimator, scoring)
            name = getattr(scoring, "__name__", "score")
            self._name = scoring if isinstance(scoring, str) else name
        elif callable(metric):
            self._score = lambda model, x, y: metric(model, (x, y))
            self._name = getattr(metric, "__name__", type(metric).__name__)
        else:
            self._name = _core.choose("metric", str(metric), _core.METRICS)
            self._score = self._named_scorer()
        known_name = self._name if isinstance(metric, str) else ""
        self._direction = _core.direction_of(known_name, str(direction))

    def _fitted(self, params: Params) -> Any:
        model = sklearn.base.clone(self._estimator)
        nested = model.get_params(deep=True)
        unseeded = (
            name for name in nested if name.endswith("random_state") and nested[name] is None
        )
        model.set_params(**dict.fromkeys(unseeded, self._seed))
        model.set_params(**params, **companions(model, params))
        _estimators.share_cores(model, self._cores)
        with warnings.catch_warnings():  # A poor candidate shows in its score.
            warnings.simplefilter("ignore", sklearn.exceptions.ConvergenceWarning)
            model.fit(*self._train)
        return model

    def _objective(self, trial: optuna.Trial) -> float:
        model = self._fitted(trial.params)
        if not math.isfinite(score := float(self._score(model, *self._val))):
            raise ValueError(f"The {self._name} is {score}. Check the validation data.")
        if self._best is None or _core.is_better(score, self._best[1], self._direction, 0):
            self._best = trial.number, score, model
        return score

    def _settings(self) -> dict[str, str]:
        """Describe the fixed parameters and the ranges. A journal compares only the parts that it
        has too, so each is a part of its own: an upgrade may add a parameter."""
        given = self._estimator.get_params(deep=True)
        names = (name for name in given if name.rpartition("__")[2] not in _INCIDENTAL)
        fixed = {f"value of {n}": _text_of(given[n]) for n in names if n not in self._space}
        ranges = {} if self._is_default else self._space
        return fixed | {f"range of {name}": _range_of(ranges[name]) for name in ranges}

    def _identity(self) -> dict[str, str]:
        parts = [self._estimator, *self._estimator.get_params(deep=True).values()]
        return {
            "model": "\n".join(
                type(part).__name__ for part in parts if hasattr(part, "get_params")
            ),
            "training data set": _describe(*self._train),
            "validation data set": _describe(*self._val),
            "metric": f"{self._name}, to {self._direction}",
            "search": " ".join(sorted(self._space)),
            **self._settings(),
        }

    def run(
        self,
        trials: int,
        storage: Any,
        name: str | None,
        resume: bool,
        save_path: str | os.PathLike[str] | None,
    ) -> tuple[Any, Params, optuna.Study]:
        coordinator, identity = (
            Coordinator(_core.Peers()),
            {} if storage is None else self._identity(),
        )
        with quiet_optuna(), _estimators.within(self._cores):
            study = open_study(
                storage, name, identity, resume, coordinator, direction=self._direction, pruner=None
            )
            search = Search(study, trials, self._seed, coordinator, self._log)
            search.space_around = lambda _: self._space
            search.firsts = [dict] if self._is_default else []  # The estimator as it was given.
            search.run(self._objective)
            kept = self._best if self._best and self._best[0] == study.best_trial.number else None
            model = kept[2] if kept else self._fitted(study.best_params)
        self._log.info(
            f"best {self._name} {study.best_value:.4g}, in trial {study.best_trial.number + 1}"
        )
        _saving.save_estimator(model, save_path)
        return model, {**study.best_params, **companions(self._estimator, study.best_params)}, study
