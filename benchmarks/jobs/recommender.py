"""Embedding tables for users and items, with dense gradients. It uses Adagrad."""

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from jobs.job import Losses, Prepare, unchanged

USERS, ITEMS, WIDTH = 60_000, 20_000, 64


def make_data(count: int = 200_000) -> TensorDataset:
    users, items = torch.randint(USERS, (count,)), (ITEMS * torch.rand(count) ** 3).long()
    appeal = torch.randn(USERS)[users] + 2 * torch.randn(ITEMS)[items]
    return TensorDataset(users, items, torch.bernoulli(appeal.sigmoid()))


class Recommender(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.users, self.items = nn.Embedding(USERS, WIDTH), nn.Embedding(ITEMS, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(2 * WIDTH, 64), nn.ReLU(), nn.Linear(64, 1))
        nn.init.normal_(self.users.weight, std=0.05)
        nn.init.normal_(self.items.weight, std=0.05)

    def forward(self, users: Tensor, items: Tensor) -> Tensor:
        user, item = self.users(users), self.items(items)
        return (user * item).sum(1) + self.mlp(torch.cat([user, item], dim=1)).squeeze(1)


def train(data: TensorDataset, prepare: Prepare = unchanged) -> Losses:
    model, criterion = Recommender(), nn.BCEWithLogitsLoss()
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.02)
    loader = DataLoader(data, batch_size=512, shuffle=True)
    model, loader, optimizer = prepare(model, loader, optimizer, loss_fn=criterion)
    while True:
        for users, items, clicks in loader:
            optimizer.zero_grad()
            loss = criterion(model(users, items), clicks)
            loss.backward()
            optimizer.step()
            yield loss.item()
