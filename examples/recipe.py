"""Finds a recipe for a small CNN on scikit-learn's digits. Stop it and run it again: it resumes."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import autotrainer

x, y = load_digits(return_X_y=True)
digits = TensorDataset(torch.tensor(x / 16).float().view(-1, 1, 8, 8), torch.tensor(y))
train, val, test = random_split(digits, [0.6, 0.2, 0.2], torch.Generator().manual_seed(0))
layers = nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()

model, params, study = autotrainer.fit(
    nn.Sequential(*layers, nn.Linear(256, 10)),
    DataLoader(train, 32, shuffle=True),
    DataLoader(val, 256),
    test_loader=DataLoader(test, 256),
    metric="accuracy",
    trials=10,
    checkpoint="digits.ckpt",
)
autotrainer.print0(f"accuracy {study.user_attrs['test_score']:.3f}")
