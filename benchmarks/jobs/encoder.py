"""A transformer encoder that classifies texts, in batches that are padded to their longest text."""

import random

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset

from jobs.job import Losses, Prepare, unchanged

VOCABULARY, LONGEST, WIDTH, PAD = 30_000, 64, 192, 0


class Reviews(Dataset):
    """Lists of token ids. One token in ten gives the label away."""

    def __init__(self, count: int = 4096) -> None:
        self.labels = [random.randrange(4) for _ in range(count)]
        self.texts = [self.write(label) for label in self.labels]

    @staticmethod
    def write(label: int) -> list[int]:
        length = min(LONGEST, 4 + int(random.expovariate(1 / 12)))
        words = (random.randrange(5, VOCABULARY) for _ in range(length))
        return [1 + label if random.random() < 0.1 else word for word in words]

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return torch.tensor(self.texts[index]), self.labels[index]


def collate(samples: list[tuple[Tensor, int]]) -> tuple[Tensor, Tensor]:
    texts, labels = zip(*samples, strict=True)
    return pad_sequence(list(texts), batch_first=True, padding_value=PAD), torch.tensor(labels)


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH, padding_idx=PAD)
        self.positions = nn.Parameter(torch.zeros(LONGEST, WIDTH))
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, activation="gelu", batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, num_layers=2)
        self.head = nn.Linear(WIDTH, 4)

    def forward(self, tokens: Tensor) -> Tensor:
        padding = tokens == PAD
        x = self.tokens(tokens) + self.positions[: tokens.size(1)]
        x = self.encoder(x, src_key_padding_mask=padding).masked_fill(padding[..., None], 0)
        return self.head(x.sum(1) / (~padding).sum(1, keepdim=True))


def train(data: Reviews, prepare: Prepare = unchanged) -> Losses:
    model, criterion = Classifier(), nn.CrossEntropyLoss(label_smoothing=0.1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
    loader = DataLoader(data, batch_size=16, shuffle=True, collate_fn=collate)
    model, loader, optimizer = prepare(model, loader, optimizer, loss_fn=criterion)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=50)
    while True:
        for tokens, labels in loader:
            optimizer.zero_grad()
            loss = criterion(model(tokens), labels)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            yield loss.item()
