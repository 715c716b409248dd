"""A convolutional GAN. One step updates the discriminator and then the generator, each by Adam."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from jobs.job import Losses, Prepare, unchanged

NOISE = 64


def make_data(count: int = 2048) -> TensorDataset:
    return TensorDataset(F.interpolate(torch.randn(count, 3, 4, 4), size=32, mode="bicubic").tanh())


def make_generator() -> nn.Sequential:
    layers = []
    for shape in ((NOISE, 128, 4, 1, 0), (128, 64, 4, 2, 1), (64, 32, 4, 2, 1)):
        layers += [nn.ConvTranspose2d(*shape, bias=False), nn.BatchNorm2d(shape[1]), nn.ReLU(True)]
    return nn.Sequential(*layers, nn.ConvTranspose2d(32, 3, 4, 2, 1), nn.Tanh())


def make_discriminator() -> nn.Sequential:
    layers = [nn.Conv2d(3, 32, 4, 2, 1), nn.LeakyReLU(0.2, True)]
    for width in (32, 64):
        convolution = nn.Conv2d(width, 2 * width, 4, 2, 1, bias=False)
        layers += [convolution, nn.BatchNorm2d(2 * width), nn.LeakyReLU(0.2, True)]
    return nn.Sequential(*layers, nn.Conv2d(128, 1, 4), nn.Flatten(0))


def loss_against(logits: Tensor, label: float) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits, torch.full_like(logits, label))


def train(data: TensorDataset, prepare: Prepare = unchanged) -> Losses:
    generator, discriminator = make_generator(), make_discriminator()
    optimizer_g = torch.optim.Adam(generator.parameters(), lr=2e-4, betas=(0.5, 0.999))
    optimizer_d = torch.optim.Adam(discriminator.parameters(), lr=2e-4, betas=(0.5, 0.999))
    loader = DataLoader(data, batch_size=64, shuffle=True)
    generator, _, optimizer_g = prepare(generator, loader, optimizer_g)
    discriminator, loader, optimizer_d = prepare(discriminator, loader, optimizer_d)
    while True:
        for (real,) in loader:
            fake = generator(torch.randn(len(real), NOISE, 1, 1))
            optimizer_d.zero_grad()
            loss_against(discriminator(real), 0.9).backward()
            loss_against(discriminator(fake.detach()), 0.0).backward()
            optimizer_d.step()

            optimizer_g.zero_grad()
            loss = loss_against(discriminator(fake), 1.0)
            loss.backward()
            optimizer_g.step()
            yield loss.item()
