"""A GRU that forecasts from sliding windows over a series. It uses RMSprop and clipping."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from jobs.job import Losses, Prepare, unchanged

CHANNELS, WINDOW = 8, 64


class Windows(Dataset):
    def __init__(self, length: int = 8192) -> None:
        phases = np.arange(length)[:, None] / np.linspace(3, 20, CHANNELS)
        self.series = (np.sin(phases) + 0.2 * np.random.randn(*phases.shape)).astype(np.float32)

    def __len__(self) -> int:
        return len(self.series) - WINDOW

    def __getitem__(self, start: int) -> tuple[Tensor, Tensor]:
        end = start + WINDOW
        return torch.from_numpy(self.series[start:end]), torch.from_numpy(self.series[end])


class Forecaster(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gru = nn.GRU(CHANNELS, 128, num_layers=2, batch_first=True, dropout=0.1)
        self.head = nn.Linear(128, CHANNELS)

    def forward(self, x: Tensor) -> Tensor:
        states, _ = self.gru(x)
        return self.head(states[:, -1])


def train(data: Windows, prepare: Prepare = unchanged) -> Losses:
    model, criterion = Forecaster(), nn.MSELoss()
    optimizer = torch.optim.RMSprop(model.parameters(), lr=1e-3)
    loader = DataLoader(data, batch_size=32, shuffle=True)
    model, loader, optimizer = prepare(model, loader, optimizer, loss_fn=criterion)
    while True:
        for history, future in loader:
            model.zero_grad()
            loss = criterion(model(history), future)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 5.0)
            optimizer.step()
            yield loss.item()
