"""Tells which framework a model belongs to, without importing any framework."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def packages_of(model: object) -> set[str]:
    return {kind.__module__.split(".")[0] for kind in type(model).__mro__}


def is_keras(model: object) -> bool:
    return bool(packages_of(model) & {"keras", "tf_keras"}) and not is_estimator(model)


def is_estimator(model: object) -> bool:
    """Return whether the model follows scikit-learn's protocol, as XGBoost and LightGBM do."""
    methods = ("get_params", "set_params", "fit")
    has_all = all(callable(getattr(type(model), name, None)) for name in methods)
    return has_all and "torch" not in packages_of(model)


def _other_call_for(given: object) -> str:
    """Return advice on the calls that take `given`, if it is a workload or a trainer."""
    kinds = {(kind.__module__.split(".")[0], kind.__name__) for kind in type(given).__mro__}
    if ("autotrainer", "Workload") in kinds:
        return (
            "a Workload. To tune its loader, call autotrainer.tune_loader(workload, steps=...); to "
            "train it, run autotrainer train WORKLOAD"
        )
    if kinds & {("lightning", "Trainer"), ("pytorch_lightning", "Trainer")}:
        return (
            "a Lightning Trainer. Call autotrainer.lightning.tune_batch_size or "
            "autotrainer.lightning.tune_learning_rate with (trainer, module, datamodule)"
        )
    if ("transformers", "Trainer") in kinds:
        return (
            "a Hugging Face Trainer. Pass trainer.model and trainer.get_train_dataloader(), or "
            "call autotrainer.tune_loader(autotrainer.from_hf_trainer(trainer.model, "
            "trainer.train_dataset, data_collator=trainer.data_collator))"
        )
    return ""


def takes_a_model(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Make a function name the right call for a workload or a trainer. That must come before its
    arguments are matched, since they are probably the other call's."""

    @functools.wraps(function)
    def checked(*given: _Arguments.args, **named: _Arguments.kwargs) -> _Result:
        if advice := next(filter(None, map(_other_call_for, (*given, *named.values()))), ""):
            raise TypeError(f"{function.__name__} takes a model, and was given {advice}.")
        return function(*given, **named)

    return checked


def is_lightning(model: object) -> bool:
    return any(kind.__name__ == "LightningModule" for kind in type(model).__mro__)


def unrecognized(model: object) -> TypeError:
    if advice := _other_call_for(model):
        return TypeError(f"Unrecognized model type: it is {advice}.")
    if is_keras(model):
        return TypeError("A Keras model is not prepared: build it inside autotrainer.scope().")
    return TypeError(f"Unrecognized model type {type(model).__qualname__}. Pass a torch.nn.Module.")


def is_torch(model: object) -> bool:
    return "torch" in packages_of(model)
