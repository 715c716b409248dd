"""Whether four kinds of net learn as well with the search's winner as without.

speed.py stops after 30 or 40 steps, where rounding alone moves the accuracy a long way. Here
they train on scikit-learn's digits until it has settled, from several seeds.
"""

import argparse
import statistics
import sys
import tempfile
from typing import Any

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from peers import serve, served
from workloads import WORKLOADS, loss_fn

BATCH_SIZE, SIDE, WIDTH = 32, 32, 128
EPOCHS = 3
MARGIN = 0.01
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class RowReader(nn.Module):
    """Classifies an image from the sequence of its rows."""

    def __init__(self, layers: nn.Module) -> None:
        super().__init__()
        self.rows, self.layers, self.head = nn.Linear(SIDE, WIDTH), layers, nn.Linear(WIDTH, 10)
        self.places = nn.Parameter(0.1 * torch.randn(SIDE, WIDTH))

    def forward(self, images: Tensor) -> Tensor:
        states = self.layers(self.rows(images[:, 0]) + self.places)
        return self.head((states if isinstance(states, Tensor) else states[0]).mean(1))


def make_transformer() -> RowReader:
    layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, activation="gelu", batch_first=True)
    return RowReader(nn.TransformerEncoder(layer, 2))


MODELS = {  # Each has its factory, and the side of its images.
    "resnet18": (WORKLOADS["resnet18"].make_model, SIDE),
    "mobilenet_v2": (WORKLOADS["mobilenet_v2"].make_model, 96),
    "transformer": (make_transformer, SIDE),
    "gru": (lambda: RowReader(nn.GRU(WIDTH, WIDTH, 2, batch_first=True, dropout=0.1)), SIDE),
}


def digits(side: int) -> list[Tensor]:
    """Training and test images in the workload's shape, then their labels."""
    data = load_digits()
    small = torch.tensor(data.images, dtype=torch.float32)[:, None] / 8 - 1
    images = nn.functional.interpolate(small, side, mode="bilinear").repeat(1, 3, 1, 1)
    return train_test_split(images, torch.tensor(data.target), random_state=0)


def train(name: str, seed: int, tuned: bool) -> dict[str, Any]:
    make_model, side = MODELS[name]
    images, test_images, labels, test_labels = digits(side)
    torch.manual_seed(seed)
    model, winner = make_model().to(DEVICE), ""
    loader = DataLoader(TensorDataset(images, labels), BATCH_SIZE, True, drop_last=True)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS * len(loader))
    if tuned:
        import autotrainer

        parts = autotrainer.prepare(model, loader, optimizer, loss_fn=loss_fn, autotune=True)
        (model, loader, optimizer), report = parts, autotrainer.last_report()
        winner = report.trials[report.winner].label
    for _ in range(EPOCHS):
        for x, y in loader:
            optimizer.zero_grad()
            loss_fn(model(x.to(DEVICE)), y.to(DEVICE)).backward()
            optimizer.step()
            schedule.step()
    with torch.no_grad():
        outputs = torch.cat([model.eval()(x.to(DEVICE)).cpu() for x in test_images.split(64)])
    accuracy = (outputs.argmax(1) == test_labels).float().mean()
    return {"accuracy": float(accuracy), "winner": winner}


def accuracy_of(name: str, seeds: int, tuned: bool) -> float:
    """Each run has a process, as some settings hold for a whole one. Only the first searches."""
    runs = []
    with tempfile.TemporaryDirectory() as cache:
        for seed in range(seeds):
            with served(sys.executable, __file__, "--serve", AUTOTRAINER_CACHE_DIR=cache) as run:
                runs.append(run(name, seed, tuned))
    values = [run["accuracy"] for run in runs]
    mean, deviation = statistics.mean(values), statistics.stdev(values)
    print(f"{name:<14} {mean:.3f} ± {deviation:.3f}  {runs[0]['winner'] or 'stock'}", flush=True)
    return mean


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        serve(train)
        return 0
    seeds = max(2, arguments.seeds)
    worse = [
        n for n in MODELS if accuracy_of(n, seeds, False) - accuracy_of(n, seeds, True) > MARGIN
    ]
    print(f"over {MARGIN} below the stock script: {', '.join(worse) or 'none'}")
    return int(bool(worse))


if __name__ == "__main__":
    sys.exit(main())
