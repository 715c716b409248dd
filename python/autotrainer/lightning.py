"""Serves a Lightning trainer. `Callback` tunes its run. The finders probe a copy of its module for
a batch size and a learning rate, and set them on the module itself."""

import functools
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from autotrainer import _core
from autotrainer._base._ranks import PathLike, process_group
from autotrainer._loop._optimizers import stand_in
from autotrainer._model._modules import start_training, unwrap
from autotrainer._model._random import seeded
from autotrainer._parallel import _group
from autotrainer._recipes import _pins
from autotrainer._recipes._auto import next_seed
from autotrainer._recipes._pins import BatchPin, LRPin
from autotrainer._recipes._trainable import endless
from autotrainer._workloads._from_lightning import LightningSteps, package_of

if TYPE_CHECKING:
    from autotrainer._workloads._lightning_callback import Callback
else:

    def __getattr__(name: str) -> object:
        """Load `Callback` at its first use, since it imports Lightning."""
        if name != "Callback":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from autotrainer._workloads._lightning_callback import Callback

        return Callback


__all__ = ["Callback", "tune_batch_size", "tune_learning_rate"]

_MOST_SKIPPED = 1000


def _holders(name: str, *owners: Any) -> list[Any]:
    """Return the objects that have the attribute, among the owners and their hparams."""
    places = [p for owner in owners if owner is not None for p in (owner, owner.hparams)]
    if holders := [place for place in places if hasattr(place, name)]:
        return holders
    raise AttributeError(
        f"Neither the module nor the datamodule has {name!r}, as an attribute or in hparams. "
        "Add it, or name the one that they use."
    )


def _pin_path(trainer: Any, given: PathLike | None, name: str) -> PathLike:
    _pins.require_path_in_multirun(given)
    return Path(trainer.default_root_dir, name) if given is None else given


def _agreement(retune: bool) -> tuple[bool, _core.Peers]:
    """Return whether to retune, and the ranks to agree with.

    Ranks that start together agree in a process group, which Lightning then takes over. Ranks that
    Lightning starts itself come later, and read the pin that the first has just written.
    """
    if process_group() or "RANK" in os.environ or "SLURM_STEP_NUM_TASKS" in os.environ:
        return retune, _group.peers()
    return retune and os.environ.get("LOCAL_RANK", "0") == "0", _core.Peers()


class _Probe:
    def __init__(self, trainer: Any, module: Any, datamodule: Any) -> None:
        self._trainer, self._device = trainer, trainer.strategy.root_device
        self.steps = LightningSteps(module, datamodule)
        model = trainer.precision_plugin.convert_module(self.steps.make_model())
        self.model = model.to(self._device)
        start_training(self.model)
        self.optimizer = self.steps.make_optimizer(self.model)

    def step(self, optimizer: Any, batch: Any) -> Any:
        batch = self._trainer.precision_plugin.convert_input(batch)
        with self._trainer.precision_plugin.forward_context():
            return self.steps.train_step(self.model, optimizer, batch, self._device)


def tune_batch_size(
    trainer: Any,
    module: torch.nn.Module,
    datamodule: Any = None,
    *,
    effective_batch_size: int,
    batch_arg: str = "batch_size",
    pin_path: PathLike | None = None,
    num_devices: int | None = None,
    retune: bool = False,
) -> BatchPin:
    """Set the batch size and `trainer.accumulate_grad_batches` for `effective_batch_size`.

    `batch_arg` names the attribute of `module` or `datamodule` to set. `num_devices` defaults to
    the trainer's. The result is stored in `pin_path`, by default in the trainer's root folder, and
    is reused unless `retune`.
    """
    package_of(module := unwrap(module))
    holders = _holders(batch_arg, module, datamodule)
    path = _pin_path(trainer, pin_path, "batch_size_pin.yaml")
    devices = trainer.num_devices * trainer.num_nodes if num_devices is None else num_devices
    with seeded(next_seed()):
        probe = _Probe(trainer, module, datamodule)
        batch_of = _pins.resizer(probe.steps.loader)

        def try_size(size: int) -> None:
            twin = stand_in(probe.optimizer, probe.model.modules())
            for _ in range(2):
                probe.step(twin, batch_of(size))

        pin = _pins.pin_batch(
            probe.model, try_size, effective_batch_size, devices, path, *_agreement(retune)
        )
    if pin.accumulate_grad_batches > 1 and not module.automatic_optimization:
        raise ValueError(
            f"Only {pin.device_batch} samples fit, and Lightning does not accumulate under manual "
            "optimization. Accumulate in training_step, with autotrainer.tune_batch_size's result."
        )
    for holder in holders:
        setattr(holder, batch_arg, pin.device_batch)
    trainer.accumulate_grad_batches = pin.accumulate_grad_batches
    return pin


def _rate_step(probe: _Probe, batches: Iterator[Any], lr: float) -> float:
    for optimizer in probe.model.trainer.optimizers:
        for group in optimizer.param_groups:
            group["lr"] = lr
    for batch in itertools.islice(batches, _MOST_SKIPPED):
        if (loss := probe.step(probe.optimizer, batch)) is not None:  # None skips a batch.
            return float(loss.detach())
    raise ValueError(
        f"training_step gave no loss for {_MOST_SKIPPED} batches in a row, so no rate can be "
        "judged. Return the loss."
    )


def tune_learning_rate(
    trainer: Any,
    module: torch.nn.Module,
    datamodule: Any = None,
    *,
    lr_attr: str = "lr",
    pin_path: PathLike | None = None,
    retune: bool = False,
) -> LRPin:
    """Set the attribute `lr_attr` of `module` by a range test with the module's own optimizer.

    The data comes from `datamodule`, or else from the module. The result is stored in `pin_path`,
    by default in the root folder of `trainer`, and is reused unless `retune`.
    """
    package_of(module := unwrap(module))
    holders = _holders(lr_attr, module)

    def find() -> _core.FoundRate:
        with seeded(next_seed()), torch.enable_grad():
            probe = _Probe(trainer, module, datamodule)
            with endless(probe.steps.loader) as batches:
                return _core.range_test(functools.partial(_rate_step, probe, batches))

    pin = _pins.pin_rate(find, _pin_path(trainer, pin_path, "lr_pin.yaml"), *_agreement(retune))
    for holder in holders:
        setattr(holder, lr_attr, pin.learning_rate)
    return pin
