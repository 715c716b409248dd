"""Recognises data sets of in-memory tensors, and makes their batches with the native gather."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from autotrainer._base._native import native
from autotrainer._data._indices import NotNative, as_rows, behaves_as, unwrap_subsets


class TensorData:
    method = "whole batches are gathered natively, without workers"

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loader
        dataset, self._subsets = unwrap_subsets(loader.dataset)
        self._bare = type(dataset) is Tensor  # A bare tensor's batches are tensors, and not lists.
        if not self._bare and not behaves_as(dataset, TensorDataset):
            raise NotNative(
                f"{type(dataset).__name__} is not a plain TensorDataset, nor one of torchvision's "
                "ImageFolder, CIFAR or MNIST kinds"
            )
        self._columns = [dataset] if self._bare else list(dataset.tensors)
        for column in self._columns:
            if type(column) is not Tensor or column.layout != torch.strided or column.is_nested:
                raise NotNative("one of the tensors is not an ordinary dense tensor")
            if column.requires_grad or column.is_quantized:
                raise NotNative("one of the tensors is quantized or requires a gradient")

    def batches(self, order: Iterator[Any], _seed: int, bound_for: torch.device) -> Iterator[Any]:
        loader = self._loader
        gather = native.Gather(self._columns, self._subsets, bound_for.type != "cpu")

        def fetch(indices: Any) -> Any:
            if not (rows := as_rows(indices)):
                return loader.collate_fn([loader.dataset[index] for index in indices])
            return gather(rows)[0] if self._bare else gather(rows)

        return map(fetch, order)
