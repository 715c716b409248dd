"""A small CNN with dropout and pooling. It uses SGD with momentum, and a cyclic schedule."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from jobs.job import Losses, Prepare, unchanged


def make_data(count: int = 8192) -> TensorDataset:
    shapes = F.interpolate(torch.randn(10, 1, 7, 7), size=28, mode="bilinear")
    labels = torch.randint(10, (count,))
    return TensorDataset(0.3 * shapes[labels] + torch.randn(count, 1, 28, 28), labels)


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(1, 32, 3, padding=1)
        self.conv2 = nn.Conv2d(32, 64, 3, padding=1)
        self.dropout = nn.Dropout(0.25)
        self.hidden = nn.Linear(64 * 7 * 7, 128)
        self.head = nn.Linear(128, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = F.max_pool2d(F.relu(self.conv1(x)), 2)
        x = self.dropout(F.max_pool2d(F.relu(self.conv2(x)), 2))
        x = self.dropout(F.relu(self.hidden(torch.flatten(x, 1))))
        return F.log_softmax(self.head(x), dim=1)


def train(data: TensorDataset, prepare: Prepare = unchanged) -> Losses:
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9, weight_decay=5e-4)
    loader = DataLoader(data, batch_size=64, shuffle=True)
    model, loader, optimizer = prepare(model, loader, optimizer, loss_fn=F.nll_loss)
    scheduler = torch.optim.lr_scheduler.CyclicLR(optimizer, 0.002, 0.02, step_size_up=200)
    while True:
        model.train()
        for images, labels in loader:
            optimizer.zero_grad()
            loss = F.nll_loss(model(images), labels)
            loss.backward()
            optimizer.step()
            scheduler.step()
            yield loss.item()
