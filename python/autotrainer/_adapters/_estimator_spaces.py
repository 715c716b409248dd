"""What is worth searching for each kind of estimator."""

from typing import Any

from autotrainer._adapters._estimators import final_step

Space = dict[str, tuple[Any, ...]]

_BOOSTED: Space = {
    "learning_rate": ("loguniform", 0.01, 0.3),
    "n_estimators": ("int", 50, 500),
    "subsample": ("uniform", 0.5, 1.0),
}
_REGULARIZED: Space = {
    **_BOOSTED,
    "colsample_bytree": ("uniform", 0.4, 1.0),
    "reg_lambda": ("loguniform", 1e-3, 30),
}
_TREE: Space = {"max_depth": ("int", 2, 30), "min_samples_leaf": ("int", 1, 16)}
_FOREST: Space = {**_TREE, "n_estimators": ("int", 100, 300), "max_features": ("uniform", 0.1, 1.0)}
_ALPHA: Space = {"alpha": ("loguniform", 1e-4, 100)}
_PRIORS: Space = dict.fromkeys(("alpha_1", "lambda_1"), ("loguniform", 1e-8, 1))
_C: Space = {"C": ("loguniform", 1e-3, 1e3)}
_GAMMA: Space = {"gamma": ("loguniform", 1e-5, 10)}

# By the start of a class's name; the first that matches counts.
_SPACES: dict[str, Space] = {
    "XGB": {
        **_REGULARIZED,
        "max_depth": ("int", 2, 10),
        "min_child_weight": ("loguniform", 0.5, 20),
    },
    "LGBM": {**_REGULARIZED, "num_leaves": ("int", 4, 128), "min_child_samples": ("int", 5, 60)},
    "RandomForest": _FOREST,
    "ExtraTrees": _FOREST,
    "DecisionTree": _TREE,
    "GradientBoosting": {
        **_BOOSTED,
        "max_depth": ("int", 2, 6),
        "min_samples_leaf": ("int", 1, 30),
    },
    "HistGradientBoosting": {
        "learning_rate": ("loguniform", 0.01, 0.3),
        "max_iter": ("int", 50, 400),
        "max_leaf_nodes": ("int", 4, 128),
        "min_samples_leaf": ("int", 5, 60),
        "l2_regularization": ("loguniform", 1e-3, 30),
    },
    "LogisticRegression": _C,
    "LinearRegression": {"fit_intercept": ("categorical", [True, False])},
    "Ridge": _ALPHA,
    "Lasso": _ALPHA,
    "ElasticNet": {**_ALPHA, "l1_ratio": ("uniform", 0.05, 1.0)},
    "SGD": {"alpha": ("loguniform", 1e-7, 0.1)},
    **dict.fromkeys(("Huber", "Poisson", "Gamma", "Tweedie", "Quantile"), _ALPHA),
    **dict.fromkeys(("BayesianRidge", "ARD"), _PRIORS),
    "Perceptron": {"penalty": ("categorical", ["l2", "l1"]), "alpha": ("loguniform", 1e-7, 0.1)},
    "LinearSV": _C,
    "SV": {**_C, **_GAMMA},
    "NuSV": {"nu": ("uniform", 0.05, 0.7), **_GAMMA},
}


def default_space(estimator: Any) -> Space:
    prefix, last = final_step(estimator)
    names = [kind.__name__ for kind in type(last).__mro__]
    own = last.get_params(deep=False)
    for name in names:
        for start, space in _SPACES.items():
            if name.startswith(start) and space.keys() <= own.keys():
                is_linear = own.get("kernel") in ("linear", "precomputed")
                return {prefix + k: v for k, v in space.items() if not (is_linear and k == "gamma")}
    raise ValueError(
        f"There is no default space for {names[0]}. Pass one, as "
        "space={'name': ('loguniform', low, high)}."
    )


def companions(estimator: Any, params: dict[str, Any]) -> dict[str, Any]:
    """LightGBM ignores `subsample` unless it is also told how often to draw."""
    nested = estimator.get_params(deep=True)
    names = (f"{name}_freq" for name in params if name.endswith("subsample"))
    return {name: 1 for name in names if nested.get(name) == 0 and name not in params}
