"""`from_hf_trainer`, which describes what a HuggingFace Trainer would run as a Workload."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch

from autotrainer._model._copying._copies import copy_of
from autotrainer._model._modules import require_module, unwrap
from autotrainer._workloads._workload import Workload


def _columns_of(model: Any) -> set[str]:
    base: Any = unwrap(model)
    base = unwrap(base.get_base_model()) if hasattr(base, "get_base_model") else base  # For PEFT.
    return {*inspect.signature(base.forward).parameters, "label", "label_ids", "labels"}


class _Collator:
    """Drops the columns that the model does not take, as a Trainer does."""

    def __init__(self, collate: Callable[[Any], Any], columns: set[str]) -> None:
        self._collate, self._columns = collate, columns

    def _known(self, row: Any) -> Any:
        if not isinstance(row, Mapping):
            return row
        # If no input column is left, the collator must be one that reads the raw columns.
        kept = {name: value for name, value in row.items() if name in self._columns}
        return kept if set(kept) - {"label", "label_ids", "labels"} else row

    def __call__(self, rows: list[Any]) -> Any:
        return self._collate([self._known(row) for row in rows])


def _default_collator(tokenizer: Any) -> Any:
    try:
        import transformers
    except ImportError as error:
        raise ImportError("from_hf_trainer needs transformers: pip install transformers") from error
    if tokenizer is None:
        return transformers.default_data_collator
    return transformers.DataCollatorWithPadding(tokenizer)


def _make_optimizer(model: torch.nn.Module) -> torch.optim.Optimizer:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.optim.AdamW(trained, lr=5e-5, weight_decay=0)


def from_hf_trainer(
    model: torch.nn.Module,
    dataset: Any,
    tokenizer: Any = None,
    data_collator: Callable[[Any], Any] | None = None,
    batch_size: int = 16,
) -> Workload:
    """Return a workload that trains a copy of `model` on `dataset`, as a Trainer would.

    `data_collator` makes batches of `batch_size` rows. By default it is a Trainer's, which pads
    with `tokenizer` if one is given. The optimizer is a Trainer's default AdamW.
    """
    require_module(model)
    return Workload(
        name=type(unwrap(model)).__name__,
        make_dataset=lambda: dataset,
        make_model=lambda: copy_of(model),
        train_step=None,
        make_optimizer=_make_optimizer,
        default_batch_size=batch_size,
        collate_fn=_Collator(data_collator or _default_collator(tokenizer), _columns_of(model)),
    )
