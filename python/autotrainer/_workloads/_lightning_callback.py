"""The callback that tunes and monitors the run of a Lightning trainer."""

import functools
import importlib
import math
from collections.abc import Mapping
from typing import Any

from autotrainer._speed._live._enable import check_options
from autotrainer._workloads._trainer_run import TrainerRun

_LOAD_ERRORS: list[Exception] = []


def _callback_classes() -> list[type]:
    """Return the base class of each of Lightning's two packages, which do not mix."""
    classes = []
    for package in ("lightning.pytorch", "pytorch_lightning"):
        try:
            classes.append(importlib.import_module(package).Callback)
        except Exception as error:  # The package that the script does not use may be broken.
            _LOAD_ERRORS.append(error)
    return list(dict.fromkeys(classes))


_BASES = _callback_classes()
_Base: Any = type("_Base", tuple(_BASES), {"__module__": __name__})


def _holds(loaders: Any, loader: object) -> bool:
    """Return whether `loader` is among loaders that may be nested in lists and mappings."""
    if isinstance(loaders, Mapping):
        return _holds(list(loaders.values()), loader)
    if isinstance(loaders, list | tuple):
        return any(_holds(each, loader) for each in loaders)
    return loaders is loader


def _owns_loader(trainer: Any, loader: object) -> bool:
    return _holds([trainer.train_dataloader, trainer.val_dataloaders], loader)


def _steps_left(trainer: Any) -> int | None:
    """Return how many steps remain at most, or None if the trainer sets no limit. Lightning counts
    each optimizer's step, and the tuner counts one step for all of them."""
    optimizers = max(1, len(trainer.optimizers))
    limits = [trainer.max_steps] if trainer.max_steps >= 0 else []
    if trainer.max_epochs >= 0 and math.isfinite(trainer.num_training_batches):
        updates = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
        limits.append(updates * trainer.max_epochs * optimizers)
    return int(min(limits) - trainer.global_step) // optimizers if limits else None


class Callback(_Base):  # type: ignore[misc]
    """Tunes a trainer's own model, optimizers and loaders while it fits, and sends health and
    throughput to its loggers. `options` are those of `autotrainer.enable`."""

    def __init__(self, **options: Any) -> None:
        if not _BASES:
            raise ImportError(
                "autotrainer.lightning.Callback needs Lightning. Run pip install lightning."
            ) from _LOAD_ERRORS[0]
        check_options(**options)
        self._run = TrainerRun(options)
        self._last_step = 0

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        # Later hooks are too late: `configure_optimizers` may make the trainer start its loader.
        if stage == "fit":
            self._run.begin(pl_module, functools.partial(_owns_loader, trainer))

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._last_step = trainer.global_step
        self._run.expect_steps(_steps_left(trainer))

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        self._run.note_batch(batch, loss)
        if not pl_module.automatic_optimization:
            self._run.note_update()  # The module may have cleared its gradients already.
        elif trainer.global_step != self._last_step:
            self._last_step = trainer.global_step
            scaler = getattr(trainer.precision_plugin, "scaler", None)
            self._run.note_update(pl_module, trainer.optimizers[0], scaler)
        else:
            return
        self._log(trainer)

    def _log(self, trainer: Any) -> None:
        # These private names give the trainer's own interval and step. Lightning's monitors use
        # them too.
        if trainer.loggers and trainer._logger_connector.should_update_logs:
            metrics, step = self._run.metrics(), trainer.fit_loop.epoch_loop._batches_that_stepped
            for logger in trainer.loggers if metrics else ():
                logger.log_metrics(dict(metrics), step=step)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            self._run.end()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._run.end()
