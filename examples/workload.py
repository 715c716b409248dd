"""A workload for `autotrainer profile` and `autotrainer tune-loader`: JPEGs and a small CNN."""

import tempfile
from pathlib import Path

import torch
from PIL import Image
from sklearn.datasets import load_sample_images
from torch import nn
from torchvision import datasets, transforms

import autotrainer


def make_dataset() -> datasets.ImageFolder:
    folder = tempfile.TemporaryDirectory()
    for label, photo in enumerate(load_sample_images().images):
        Path(folder.name, str(label)).mkdir()
        for number in range(64):
            Image.fromarray(photo[number:, number:]).save(f"{folder.name}/{label}/{number}.jpg")
    steps = transforms.RandomResizedCrop(96), transforms.RandomHorizontalFlip()
    dataset = datasets.ImageFolder(folder.name, transforms.Compose([*steps, transforms.ToTensor()]))
    dataset.folder = folder  # It is removed with the data set.
    return dataset


def make_model() -> nn.Module:
    layers = nn.Conv2d(3, 16, 4, 4), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU()
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 2))


def get_workload() -> autotrainer.Workload:
    return autotrainer.Workload("photos", make_dataset, make_model, None, torch.optim.AdamW)
