"""`from_lightning`, which describes a LightningModule's training step as a Workload."""

import copy
import functools
import importlib
import inspect
import logging
from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.utils.data import DataLoader

from autotrainer._base._log import make_log
from autotrainer._loop._optimizers import needs_closure
from autotrainer._model._copying._copies import copy_of
from autotrainer._model._modules import unwrap
from autotrainer._workloads._workload import Workload


def package_of(module: object) -> Any:
    """Return the module's package, `lightning.pytorch` or `pytorch_lightning`, which don't mix."""
    for kind in type(module).__mro__:
        if kind.__name__ == "LightningModule":
            return importlib.import_module(kind.__module__.split(".core")[0])
    raise TypeError(f"Expected a LightningModule, not {type(module).__name__}.")


def _training_loader(module: Any, datamodule: Any) -> DataLoader[Any]:
    """Set up the module and the data module in a Trainer's order, and return their loader."""
    source = module if datamodule is None else datamodule
    try:
        for hook, arguments in (("prepare_data", ()), ("setup", ("fit",))):
            for owner in filter(lambda each: each is not None, (datamodule, module)):
                getattr(owner, hook)(*arguments)
        loader = source.train_dataloader()
    except Exception as error:
        if type(error).__name__ != "MisconfigurationException":
            raise
        raise ValueError(
            f"{type(source).__name__} has no train_dataloader(). Define it, or pass a datamodule."
        ) from error
    if not isinstance(loader, DataLoader):
        raise TypeError(f"train_dataloader() gave {type(loader).__name__}. Return one DataLoader.")
    return loader


def detached_copy(module: Any) -> Any:
    """Return a deep copy of the module, without the trainer that it may belong to."""
    return copy_of(module, {id(module._trainer): None})


def _ignore(*_: Any, **__: Any) -> None:
    pass


def _quiet_trainer(package: Any) -> Any:
    before = logging.root.manager.disable
    logging.disable(max(before, logging.INFO))  # A Trainer announces hardware that is never used.
    try:
        alone = importlib.import_module(f"{package.__name__}.plugins.environments")
        return package.Trainer(
            accelerator="cpu",
            devices=1,
            max_epochs=1,
            barebones=True,
            plugins=[alone.LightningEnvironment()],
        )
    finally:
        logging.disable(before)


def _attach(module: Any, datamodule: Any) -> Any:
    """Attach a new trainer to the module and a shallow copy of the data module, and return it."""
    module.trainer = trainer = _quiet_trainer(package_of(module))
    trainer.strategy.connect(module)
    trainer.state.fn = "fit"
    trainer.training = True
    trainer.datamodule = copy.copy(datamodule)
    if datamodule is not None:
        trainer.datamodule.trainer = trainer
    return trainer


def _batch_hook(module: Any, name: str) -> Any:
    """Return the data module's batch hook if it overrides it, or else the module's."""
    data = module.trainer.datamodule
    stock = getattr(package_of(module).LightningDataModule, name)
    return getattr(data if getattr(type(data), name, stock) is not stock else module, name)


def _begin_training(module: Any) -> None:
    """Call the hooks that precede the first step, in which a module often sets up its state."""
    for name in ("on_fit_start", "on_train_start", "on_train_epoch_start"):
        try:
            getattr(module, name)()
        except Exception as error:  # It may use the logger or a callback, and the step may not.
            make_log().warn(
                f"{name} fails without the trainer's loggers and callbacks, so the steps run "
                f"without the rest of it ({type(error).__name__}: {error})"
            )


class LightningSteps:
    """Runs a copy of a module as a Trainer would, without its callbacks and loggers."""

    def __init__(self, module: Any, datamodule: Any = None) -> None:
        package_of(module)
        self._module = detached_copy(module)
        self._datamodule = _attach(self._module, datamodule).datamodule
        self.loader = _training_loader(self._module, self._datamodule)
        for owner in filter(lambda each: each is not None, (self._module, self._datamodule)):
            owner.trainer = None  # The module and the data module can then be pickled.
        self._steps = 0

    def make_dataset(self) -> Any:
        return self.loader.dataset

    def make_model(self) -> Any:
        model = detached_copy(self._module)
        model.log = model.log_dict = _ignore
        _attach(model, self._datamodule).fit_loop._data_source.instance = self.loader
        model.configure_model()
        return model

    def make_optimizer(self, model: Any) -> Any:
        model.trainer.strategy.setup_optimizers(model.trainer)
        _begin_training(model)
        return model.trainer.optimizers[0]

    def loss(self, model: Any, batch: Any, device: Any) -> Any:
        hook = functools.partial(_batch_hook, model)
        batch = hook("transfer_batch_to_device")(
            hook("on_before_batch_transfer")(batch, 0), device, 0
        )
        takes_number = len(inspect.signature(model.training_step).parameters) > 1
        number = [self._steps] if takes_number else []
        self._steps += 1
        output = model.training_step(hook("on_after_batch_transfer")(batch, 0), *number)
        return output.get("loss") if isinstance(output, Mapping) else output

    def _manual_step(self, model: Any, batch: Any, device: Any) -> Any:
        """Run a step that optimizes by itself. It need not return its loss, which is then the sum
        of those that it passed to `manual_backward`."""
        losses = []

        def manual_backward(loss: Any, *args: Any, **kwargs: Any) -> None:
            losses.append(loss.detach().sum())
            type(model).manual_backward(model, loss, *args, **kwargs)

        model.manual_backward = manual_backward
        try:
            returned = self.loss(model, batch, device)
        finally:
            del model.manual_backward
        return sum(losses) if returned is None and losses else returned

    def train_step(self, model: Any, optimizer: Any, batch: Any, device: Any) -> Any:
        if not model.automatic_optimization:
            return self._manual_step(model, batch, device)

        def closure() -> Any:
            optimizer.zero_grad()
            if (loss := self.loss(model, batch, device)) is not None:
                loss.backward()
            return loss

        if needs_closure(optimizer):
            return optimizer.step(closure)
        loss = closure()
        optimizer.step()
        return loss


def from_lightning(module: nn.Module, datamodule: Any = None, batch_size: int = 32) -> Workload:
    """Return a workload that runs `training_step` on a copy of the LightningModule `module`. The
    data comes from `datamodule`, or else from the module, in batches of `batch_size`."""
    module = unwrap(module) if isinstance(module, nn.Module) else module
    steps = LightningSteps(module, datamodule)
    return Workload(
        name=type(module).__name__,
        make_dataset=steps.make_dataset,
        make_model=steps.make_model,
        train_step=steps.train_step,
        make_optimizer=steps.make_optimizer,
        default_batch_size=batch_size,
        collate_fn=steps.loader.collate_fn,
    )
