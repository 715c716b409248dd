"""Tells which framework a model belongs to, without importing any framework."""


def _packages(model: object) -> set[str]:
    return {kind.__module__.split(".")[0] for kind in type(model).__mro__}


def is_keras(model: object) -> bool:
    return bool(_packages(model) & {"keras", "tf_keras"}) and not is_estimator(model)


def is_estimator(model: object) -> bool:
    """Return whether the model follows scikit-learn's protocol, as XGBoost and LightGBM do."""
    methods = ("get_params", "set_params", "fit")
    has_all = all(callable(getattr(type(model), name, None)) for name in methods)
    return has_all and "torch" not in _packages(model)


def unrecognized(model: object) -> TypeError:
    if is_keras(model):
        return TypeError("A Keras model is not prepared: build it inside autotrainer.scope().")
    return TypeError(f"Unrecognized model type {type(model).__qualname__}. Pass a torch.nn.Module.")


def is_torch(model: object) -> bool:
    return "torch" in _packages(model)
