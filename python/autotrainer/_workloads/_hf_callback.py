"""The callback that tunes and monitors the run of a HuggingFace Trainer.

A Trainer tells its callbacks of no exception, batch or loss, and calls its loggers before them. So
this module wraps `Trainer.train`, in a way that leaves a trainer without the callback as it is.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from autotrainer._base._log import make_log
from autotrainer._speed._live._enable import check_options
from autotrainer._workloads._trainer_run import TrainerRun

_transformers: Any = find_spec("transformers") and import_module("transformers")
_Base: Any = _transformers.TrainerCallback if _transformers else object


def _shares_dataset(train_loader: object, loader: Any) -> bool:
    """Return whether `loader` reads the training set. Accelerate wraps the real loader, and makes
    another to resume within an epoch."""
    return loader.dataset is getattr(train_loader, "dataset", None)


@contextmanager
def _batches_noted(trainer: Any, run: TrainerRun) -> Iterator[None]:
    """Show `run` the batch and the loss of each of the trainer's `training_step`s."""
    step, was_replaced = trainer.training_step, "training_step" in vars(trainer)

    @functools.wraps(step)
    def noted(model: Any, inputs: Any, *others: Any, **named: Any) -> Any:
        loss = step(model, inputs, *others, **named)
        run.note_batch(inputs, loss)
        return loss

    trainer.training_step = noted
    try:
        yield
    finally:
        if was_replaced:
            trainer.training_step = step
        else:
            del trainer.training_step


class Callback(_Base):  # type: ignore[misc]
    """Tunes a Trainer's own model, optimizer and loader while it trains, and adds health and
    throughput to its logs. `options` are those of `autotrainer.enable`."""

    def __init__(self, **options: Any) -> None:
        if not _transformers:
            raise ImportError(
                "autotrainer.huggingface.Callback needs transformers. "
                "Run pip install transformers accelerate."
            )
        check_options(**options)
        self._run = TrainerRun(options)
        self._trainer: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_trainer": None}

    @contextmanager
    def _attached_to(self, trainer: Any) -> Iterator[None]:
        # The loggers are callbacks too, and see only what earlier ones have added to the logs.
        trainer.callback_handler.callbacks.sort(key=lambda callback: callback is not self)
        self._trainer = trainer
        try:
            with _batches_noted(trainer, self._run):
                yield
        finally:
            self._trainer = None
            self._run.end()

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self._trainer is None:
            make_log().warn(
                "the callback logs no health or throughput, as this trainer does not go through "
                "Trainer.train"
            )
        owns_loader = functools.partial(_shares_dataset, given["train_dataloader"])
        self._run.begin(given["model"], owns_loader)
        self._run.expect_steps(state.max_steps - state.global_step)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self._trainer is not None:
            scaler = self._trainer.accelerator.scaler
            self._run.note_update(given["model"], given["optimizer"], scaler)

    def on_log(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self._trainer is not None and "loss" in given["logs"]:
            metrics = self._run.metrics()
            given["logs"].update(metrics)
            for entry in state.log_history[-1:]:  # The trainer has already stored a copy.
                entry.update(metrics)

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._run.end()


def _with_callbacks_attached(train: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(train)
    def attached(trainer: Any, *arguments: Any, **named: Any) -> Any:
        with ExitStack() as stack:
            for callback in list(trainer.callback_handler.callbacks):
                if isinstance(callback, Callback):
                    stack.enter_context(callback._attached_to(trainer))
            return train(trainer, *arguments, **named)

    return attached


if _transformers:
    _transformers.Trainer.train = _with_callbacks_attached(_transformers.Trainer.train)
