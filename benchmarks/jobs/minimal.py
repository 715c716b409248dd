"""Two jobs whose steps are so short that any cost of the tuner shows."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

from jobs.job import Losses, Prepare, unchanged


class Points(Dataset):
    def __init__(self, count: int = 4096) -> None:
        self.inputs = torch.randn(count, 8)
        self.targets = self.inputs.sum(1, keepdim=True) + torch.randn(count, 1)

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.inputs[index], self.targets[index]


def train_tiny(data: Points, prepare: Prepare = unchanged) -> Losses:
    """Uses RMSprop, for which there is no fused step."""
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
    optimizer = torch.optim.RMSprop(model.parameters(), lr=1e-3)
    loader = DataLoader(data, batch_size=16, shuffle=True)
    model, loader, optimizer = prepare(model, loader, optimizer, loss_fn=F.mse_loss)
    while True:
        for x, y in loader:
            optimizer.zero_grad()
            loss = F.mse_loss(model(x), y)
            loss.backward()
            optimizer.step()
            yield loss.item()


def train_one_layer(data: Points, prepare: Prepare = unchanged) -> Losses:
    """Repeats one batch without a loader, so that a million steps take only minutes."""
    model = nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    x, y = data.inputs[:16], data.targets[:16]
    while True:
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        yield loss.item()
