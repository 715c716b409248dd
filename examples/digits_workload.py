"""A workload for `autotrainer train` and `autotrainer doctor --profile`, with config.yaml."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

import autotrainer


def digits(rows: slice) -> TensorDataset:
    x, y = load_digits(return_X_y=True)
    return TensorDataset(torch.tensor(x[rows] / 16, dtype=torch.float32), torch.tensor(y[rows]))


def get_workload() -> autotrainer.Workload:
    return autotrainer.Workload(
        name="digits",
        make_dataset=lambda: digits(slice(1500)),
        make_val_dataset=lambda: digits(slice(1500, None)),
        make_model=lambda: nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)),
        make_optimizer=lambda model: torch.optim.AdamW(model.parameters(), 3e-3),
        train_step=None,
        loss_fn=nn.functional.cross_entropy,
    )
