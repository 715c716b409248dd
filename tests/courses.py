"""Small real tasks for the recipes, and a run that can be stopped at a chosen forward pass.

As a script: `courses.py FOLDER [SIGNAL PASS [RANK]]` fits it, with a checkpoint in FOLDER. Ranks
take trials as they come, so RANK may be `any`: the passes are then counted over all ranks.
"""

import json
import os
import signal
import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

import autotrainer


def loaders(x, y, batch_size=32):
    """For training, and every fourth sample for validation."""
    x, y, held_out = torch.tensor(x, dtype=torch.float32), torch.tensor(y), torch.arange(len(y)) % 4
    parts = (TensorDataset(x[rows], y[rows]) for rows in (held_out > 0, held_out == 0))
    return DataLoader(next(parts), batch_size, shuffle=True), DataLoader(next(parts), 256)


def blobs(count=160, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, 4, generator=generator)
    return loaders(x.numpy(), (x[:, :3].argmax(1)).numpy(), 16)


def mlp(inputs=4, outputs=3, activation=nn.ReLU):
    return nn.Sequential(nn.Linear(inputs, 16), activation(), nn.Linear(16, outputs))


class Noisy(Dataset):
    """It draws from each of the three global random streams."""

    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        import random

        import numpy as np

        x, y = self.dataset[index]
        return x + 0.05 * (random.random() + np.random.rand() + torch.randn(4)), y


class Tripwire(nn.Module):
    """Sends its process a signal in one training pass, which it counts over all its copies."""

    passes, at, number = 0, None, signal.SIGUSR1
    tally = None  # If this file is set, every rank adds a byte to it in each pass.

    def _count(self):
        Tripwire.passes += 1
        if Tripwire.tally is None:
            return Tripwire.passes
        with Tripwire.tally.open("ab", buffering=0) as file:
            file.write(b".")
            return file.tell()

    def forward(self, x):
        if self.training and self._count() == Tripwire.at:
            x.register_hook(lambda _: os.kill(os.getpid(), Tripwire.number))  # During backward.
        return x


def stoppable_fit(checkpoint, at=None, init_seed=0, workers=0, **options):
    Tripwire.passes, Tripwire.at = 0, at
    torch.manual_seed(init_seed)
    layers = nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.2), Tripwire()
    train, val = blobs()
    train = DataLoader(
        Noisy(train.dataset), 12, True, num_workers=workers, persistent_workers=workers > 0
    )
    options = {"trials": 7, "epochs": 8, "patience": None, "verbose": False, **options}
    model = nn.Sequential(*layers, nn.Linear(16, 3))
    return autotrainer.fit(model, train, val, checkpoint=checkpoint, **options)


if __name__ == "__main__":
    folder, *fault = sys.argv[1:]
    victim = (fault[2:] or ["0"])[0]
    is_struck = fault and victim in ("any", str(autotrainer.rank()))
    Tripwire.tally = Path(folder, "passes") if victim == "any" else None
    Tripwire.number = signal.Signals[fault[0]] if fault else None
    model, _, study = stoppable_fit(
        Path(folder, "run.ckpt"),
        int(fault[1]) if is_struck else None,
        **json.loads(os.environ.get("FIT_OPTIONS", "{}")),
    )
    trials = [(trial.state.name, trial.params, trial.value) for trial in study.trials]
    result = {"weights": model.state_dict(), "trials": trials, "passes": Tripwire.passes}
    autotrainer.save0(result, Path(folder, "result.pt"))
