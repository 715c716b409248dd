"""The six workloads. Their data is made up, with a signal that can be learned.

Those with images import torchvision only when they run, since a GPU machine may lack it.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, TensorDataset

VOCABULARY = 8192
# A GPU gets larger batches, and enough of them for an epoch to outlast its start.
BATCH_FACTOR, DATA_FACTOR = (4, 64) if torch.cuda.is_available() else (1, 1)


class LanguageModel(nn.Module):
    def __init__(self, layers: int = 4) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 256)
        layer = nn.TransformerEncoderLayer(256, nhead=4, dim_feedforward=1024, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, num_layers=layers)
        self.head = nn.Linear(256, VOCABULARY)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.encoder(self.embedding(tokens)))


def mlp() -> nn.Module:
    return nn.Sequential(
        nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
    )


def torchvision_model(name: str) -> nn.Module:
    from torchvision.models import get_model

    return get_model(name, num_classes=10)


def small_cnn(stride: int) -> nn.Module:
    """Three convolutions. The first takes patches of `stride` pixels."""
    layers = []
    for shape in ((3, 16, stride, stride), (16, 32, 3, 2), (32, 64, 3, 2)):
        layers += [nn.Conv2d(*shape), nn.BatchNorm2d(shape[1]), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 2))


def labelled(*shape: int) -> Callable[[int], TensorDataset]:
    """Noise, with an offset for each class and each feature or channel."""

    def make(seed: int) -> TensorDataset:
        offsets = torch.randn(10, shape[1], generator=torch.Generator().manual_seed(99))
        generator = torch.Generator().manual_seed(seed)
        labels = torch.randint(10, shape[:1], generator=generator)
        signal = offsets[labels].view(*shape[:2], *[1] * (len(shape) - 2))
        return TensorDataset(torch.randn(shape, generator=generator) + 0.5 * signal, labels)

    return make


def text(seed: int) -> TensorDataset:
    """Each token's target is its successor. As in a language, a few make up most of the text."""
    frequencies = 1 / torch.arange(1.0, VOCABULARY + 1)
    generator = torch.Generator().manual_seed(seed)
    tokens = torch.multinomial(frequencies, DATA_FACTOR * 32 * 128, True, generator=generator)
    tokens = tokens.view(-1, 128)
    return TensorDataset(tokens, (tokens + 1) % VOCABULARY)


def photos(_seed: int) -> Dataset:
    import image_data

    image_data.write_photos()
    return image_data.photos()


def arrays(seed: int) -> Dataset:
    import image_data

    return image_data.arrays(2048, seed)


def loss_fn(output: Tensor, target: Tensor) -> Tensor:
    return nn.functional.cross_entropy(output.flatten(0, -2), target.flatten())


@dataclass(frozen=True)
class Workload:
    make_model: Callable[[], nn.Module]
    make_dataset: Callable[[int], Dataset]  # From a seed.
    batch_size: int
    target: float  # The least that we mean to gain over the stock script.
    images: bool = False
    in_cpp: bool = True  # Stock LibTorch can neither decode nor augment images.


WORKLOADS = {
    "mlp": Workload(mlp, labelled(8192, 64), 64, target=1.6),
    "resnet18": Workload(
        lambda: torchvision_model("resnet18"),
        labelled(DATA_FACTOR * 128, 3, 32, 32),
        batch_size=BATCH_FACTOR * 32,
        target=1.4,
        images=True,
    ),
    "mobilenet_v2": Workload(
        lambda: torchvision_model("mobilenet_v2"),
        labelled(DATA_FACTOR * 96, 3, 96, 96),
        batch_size=BATCH_FACTOR * 32,
        target=1.3,
        images=True,
    ),
    "transformer": Workload(LanguageModel, text, BATCH_FACTOR * 16, target=0.97),
    "jpeg_cnn": Workload(lambda: small_cnn(8), photos, 64, 0.97, images=True, in_cpp=False),
    "array_cnn": Workload(
        lambda: small_cnn(2),
        arrays,
        batch_size=64,
        target=0.97,
        images=True,
        in_cpp=False,
    ),
}
