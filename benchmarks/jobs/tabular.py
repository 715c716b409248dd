"""A small MLP on a hand-written data set of rows. It uses Adam, and validates after each epoch."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, random_split

from jobs.job import Losses, Prepare, unchanged

COLUMNS = 40


class Table(Dataset):
    def __init__(self, count: int = 20_000) -> None:
        self.rows = np.random.randn(count, COLUMNS)
        self.prices = np.tanh(self.rows[:, :8]).sum(1) + 0.3 * np.random.randn(count)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        row = torch.tensor(self.rows[index], dtype=torch.float32)
        return row, torch.tensor([self.prices[index]], dtype=torch.float32)


def make_model() -> nn.Sequential:
    first = nn.Linear(COLUMNS, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Dropout(0.1)
    return nn.Sequential(*first, nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 1))


@torch.no_grad()
def validate(model: nn.Module, loader: DataLoader, criterion: nn.Module) -> float:
    model.eval()
    return sum(criterion(model(rows), prices).item() for rows, prices in loader) / len(loader)


def train(data: Table, prepare: Prepare = unchanged) -> Losses:
    model, criterion = make_model(), nn.SmoothL1Loss()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, weight_decay=1e-5)
    training, held_out = random_split(data, [0.9, 0.1])
    loader, validation = DataLoader(training, 64, shuffle=True), DataLoader(held_out, 256)
    model, loader, optimizer = prepare(model, loader, optimizer, loss_fn=criterion)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=3)
    while True:
        model.train()
        for rows, prices in loader:
            optimizer.zero_grad()
            loss = criterion(model(rows), prices)
            loss.backward()
            optimizer.step()
            yield loss.item()
        scheduler.step(validate(model, validation, criterion))
