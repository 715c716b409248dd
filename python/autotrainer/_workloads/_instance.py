"""Makes a Workload's data set, model and optimizer, and puts the model on its device."""

from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils.data import DataLoader, IterableDataset

from autotrainer import _core
from autotrainer._base._native import native
from autotrainer._data._indices import length_of
from autotrainer._data._loader import Loader
from autotrainer._loop._optimizers import set_mode
from autotrainer._loop._step import train_step
from autotrainer._model._batches import split_for
from autotrainer._model._modules import device_of, require_module
from autotrainer._workloads._workload import Workload


def _make_optimizer(workload: Workload, model: torch.nn.Module) -> Any:
    try:
        return workload.make_optimizer(model)
    except TypeError as error:
        try:  # The function may take parameters, as an optimizer's class does.
            return workload.make_optimizer(model.parameters())
        except (TypeError, AttributeError):
            raise error from None


class WorkloadInstance:
    def __init__(self, workload: Workload, moves: bool = True) -> None:
        self.workload = workload
        self.dataset = workload.make_dataset()
        if isinstance(self.dataset, DataLoader):
            raise TypeError("make_dataset gave a DataLoader. Return its data set instead.")
        if not isinstance(self.dataset, IterableDataset) and not length_of(self.dataset):
            raise ValueError("make_dataset gave no samples. Return a data set with at least one.")
        self.model = workload.make_model()
        require_module(self.model)
        self.home = device_of(self.model)
        self.device = native.training_device(
            list(self.model.named_parameters()), _core.detect_job()
        )
        self.moved = moves and native.must_move(
            [*self.model.parameters(), *self.model.buffers()], self.device
        )
        if self.moved:
            self.move_to(self.device)
        self.optimizer = _make_optimizer(workload, self.model)
        if workload.train_step is None and not isinstance(self.optimizer, Optimizer):
            raise TypeError(
                f"make_optimizer gave {type(self.optimizer).__name__}. Return a torch optimizer."
            )
        set_mode(self.optimizer, training=True)

    def move_to(self, device: torch.device) -> None:
        for part in (self.model, self.workload.loss_fn):
            if isinstance(part, torch.nn.Module):
                part.to(device)

    def loader(self, batch_size: int, dataset: Any = None, **options: Any) -> Loader:
        dataset = self.dataset if dataset is None else dataset
        options.setdefault("shuffle", not isinstance(dataset, IterableDataset))
        return DataLoader(dataset, batch_size, collate_fn=self.workload.collate_fn, **options)

    def step(self, optimizer: Any, batch: Any) -> Any:
        if self.workload.train_step is not None:
            return self.workload.train_step(self.model, optimizer, batch, self.device)
        return train_step(
            self.model, self.workload.loss_fn, *split_for(self.model, batch), optimizer
        )
