"""Six models from torchvision, timm and transformers, on which no kernel was tuned.

They have their libraries' default sizes and random weights. timm must be installed for two of them.
"""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from jobs.job import Job, Losses, Prepare, unchanged

SAMPLES, CLASSES, TOKENS = 256, 10, 64


def train(
    make_model: Callable[[], nn.Module],
    loss_of: Callable[[nn.Module, Tensor, Tensor], Tensor],
    batch_size: int,
    data: TensorDataset,
    prepare: Prepare = unchanged,
) -> Losses:
    model = make_model().train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    model, loader, optimizer = prepare(model, DataLoader(data, batch_size, True), optimizer)
    while True:
        for inputs, targets in loader:
            optimizer.zero_grad()
            loss = loss_of(model, inputs, targets)
            loss.backward()
            optimizer.step()
            yield loss.item()


def image_job(library: str, factory: str, name: str, side: int, batch_size: int) -> Job:
    def make_data() -> TensorDataset:
        importlib.import_module(library)  # Importing is no part of the run.
        return TensorDataset(
            torch.randn(SAMPLES, 3, side, side), torch.randint(CLASSES, (SAMPLES,))
        )

    def make_model() -> nn.Module:
        return getattr(importlib.import_module(library), factory)(name, num_classes=CLASSES)

    def loss_of(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(model(images), labels)

    return Job(make_data, partial(train, make_model, loss_of, batch_size))


def text_job(class_name: str, targets: tuple[int, ...], batch_size: int, **options: int) -> Job:
    """`targets` is the number of different ones, and then the sizes of one sample's."""

    def model_class() -> Any:
        return getattr(importlib.import_module("transformers"), class_name)

    def make_data() -> TensorDataset:
        model_class()
        lengths = torch.randint(TOKENS // 2, TOKENS + 1, (SAMPLES, 1))
        tokens = torch.randint(1, 30_000, (SAMPLES, TOKENS)) * (torch.arange(TOKENS) < lengths)
        return TensorDataset(tokens, torch.randint(targets[0], (SAMPLES, *targets[1:])))

    def make_model() -> nn.Module:
        return model_class()(model_class().config_class(**options))

    def loss_of(model: nn.Module, tokens: Tensor, labels: Tensor) -> Tensor:
        return model(input_ids=tokens, attention_mask=(tokens > 0).long(), labels=labels).loss

    return Job(make_data, partial(train, make_model, loss_of, batch_size))


FURTHER_JOBS = {
    "vgg16_bn": image_job("torchvision.models", "get_model", "vgg16_bn", 32, 32),
    "shufflenet_v2": image_job("torchvision.models", "get_model", "shufflenet_v2_x1_0", 128, 32),
    "deit_tiny": image_job("timm", "create_model", "deit_tiny_patch16_224", 224, 8),
    "efficientnet_v2": image_job("timm", "create_model", "tf_efficientnetv2_b0", 128, 16),
    "distilbert": text_job("DistilBertForSequenceClassification", (2,), 8),
    "t5_small": text_job("T5ForConditionalGeneration", (30_000, 32), 8, decoder_start_token_id=0),
}
