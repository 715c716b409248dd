"""A small CNN on JPEG photos, with colour jitter and rotation. It uses Nesterov momentum."""

import torch
from torch import nn
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

from image_data import MEAN, STD, write_photos
from jobs.job import Losses, Prepare, unchanged
from workloads import small_cnn


def make_data() -> datasets.ImageFolder:
    steps = [
        transforms.RandomResizedCrop(160),
        transforms.RandomHorizontalFlip(),
        transforms.RandomRotation(15),
        transforms.ColorJitter(brightness=0.3, contrast=0.3, saturation=0.3, hue=0.05),
        transforms.ToTensor(),
        transforms.Normalize(MEAN, STD),
    ]
    return datasets.ImageFolder(write_photos(), transforms.Compose(steps))


def train(data: datasets.ImageFolder, prepare: Prepare = unchanged) -> Losses:
    model, criterion = small_cnn(4), nn.CrossEntropyLoss()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, nesterov=True)
    loader = DataLoader(data, batch_size=32, shuffle=True)
    model, loader, optimizer = prepare(model, loader, optimizer, loss_fn=criterion)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=5, gamma=0.5)
    while True:
        for images, labels in loader:
            optimizer.zero_grad()
            loss = criterion(model(images), labels)
            loss.backward()
            optimizer.step()
            yield loss.item()
        scheduler.step()
