"""The four models, each with an epoch of seeded random data."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torchvision
from torch import Tensor, nn
from torch.utils.data import TensorDataset

VOCABULARY = 8192


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 256)
        layer = nn.TransformerEncoderLayer(256, nhead=4, dim_feedforward=1024, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, num_layers=4)
        self.head = nn.Linear(256, VOCABULARY)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.encoder(self.embedding(tokens)))


def mlp() -> nn.Module:
    return nn.Sequential(
        nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
    )


def labelled(*shape: int) -> TensorDataset:
    return TensorDataset(torch.randn(shape), torch.randint(10, shape[:1]))


def text(*shape: int) -> TensorDataset:
    return TensorDataset(torch.randint(VOCABULARY, shape), torch.randint(VOCABULARY, shape))


def loss_fn(output: Tensor, target: Tensor) -> Tensor:
    return nn.functional.cross_entropy(output.flatten(0, -2), target.flatten())


@dataclass(frozen=True)
class Workload:
    make_model: Callable[[], nn.Module]
    make_dataset: Callable[[], TensorDataset]
    batch_size: int
    target: float  # The least that we mean to gain over the stock script.
    images: bool = False


WORKLOADS = {
    "mlp": Workload(mlp, lambda: labelled(8192, 64), 64, target=1.6),
    "resnet18": Workload(
        lambda: torchvision.models.resnet18(num_classes=10),
        lambda: labelled(128, 3, 32, 32),
        batch_size=32,
        target=1.4,
        images=True,
    ),
    "mobilenet_v2": Workload(
        lambda: torchvision.models.mobilenet_v2(num_classes=10),
        lambda: labelled(96, 3, 96, 96),
        batch_size=32,
        target=1.3,
        images=True,
    ),
    "transformer": Workload(LanguageModel, lambda: text(32, 128), 16, target=0.97),
}
