"""A U-Net with group norm that segments discs. It uses Adam, clipping and a Dice loss."""

import random

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

from jobs.job import Losses, Prepare, unchanged


class Discs(Dataset):
    def __init__(self, count: int = 256, size: int = 64) -> None:
        rows, columns = (size * torch.rand(count, 1, 1, 1) for _ in range(2))
        axis = torch.arange(size)
        self.masks = (axis[:, None] - rows) ** 2 + (axis - columns) ** 2 < (size / 4) ** 2
        self.images = torch.randn(count, 3, size, size) + 0.5 * self.masks

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        image, mask = self.images[index], self.masks[index].float()
        if random.random() < 0.5:
            image, mask = image.flip(-1), mask.flip(-1)
        return image, mask


def block(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1),
        nn.GroupNorm(8, outputs),
        nn.SiLU(),
        nn.Conv2d(outputs, outputs, 3, padding=1),
        nn.GroupNorm(8, outputs),
        nn.SiLU(),
    )


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.down = nn.ModuleList([block(3, 16), block(16, 32)])
        self.middle = block(32, 64)
        self.up = nn.ModuleList([block(64 + 32, 32), block(32 + 16, 16)])
        self.head = nn.Conv2d(16, 1, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for layer in self.down:
            skips.append(layer(x))
            x = F.max_pool2d(skips[-1], 2)
        x = self.middle(x)
        for layer in self.up:
            x = F.interpolate(x, scale_factor=2, mode="bilinear")
            x = layer(torch.cat([x, skips.pop()], dim=1))
        return self.head(x)


def loss_fn(logits: Tensor, masks: Tensor) -> Tensor:
    predicted = logits.sigmoid()
    dice = (2 * (predicted * masks).sum() + 1) / (predicted.sum() + masks.sum() + 1)
    return F.binary_cross_entropy_with_logits(logits, masks) + 1 - dice


def train(data: Discs, prepare: Prepare = unchanged) -> Losses:
    model = UNet()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    loader = DataLoader(data, batch_size=8, shuffle=True, drop_last=True)
    model, loader, optimizer = prepare(model, loader, optimizer, loss_fn=loss_fn)
    while True:
        for images, masks in loader:
            loss = loss_fn(model(images), masks)
            optimizer.zero_grad(set_to_none=True)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            yield loss.item()
