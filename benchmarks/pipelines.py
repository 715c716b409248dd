"""Three workloads for tuners.py, in a form that either tuner takes. As a script, it is one of them:
`pipelines.py PACKAGE WORKLOAD`."""

import importlib
import os
import sys
import time
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

sys.path.insert(0, str(Path(__file__).parent))  # A peer may load this file by its path.
import image_data
from peers import serve

KNOBS = ("num_workers", "prefetch_factor", "persistent_workers", "pin_memory", "batch_size")
KNOBS += ("num_threads", "native", "memory_pool", "compile", "amp")


class Recordings(Dataset):
    """Compressed sounds, each unpacked and turned into a spectrogram. Nothing native applies."""

    def __init__(self) -> None:
        sounds = np.random.default_rng(0).normal(0, 300, (64, 32000)).astype(np.int16)
        self.files = [zlib.compress(sound.tobytes()) for sound in sounds]

    def __len__(self) -> int:
        return 2048

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        sound = np.frombuffer(zlib.decompress(self.files[index % 64]), np.int16)
        frames = np.lib.stride_tricks.sliding_window_view(sound, 512)[::128] * np.hanning(512)
        bands = np.log1p(np.abs(np.fft.rfft(frames))[:, :256]).reshape(-1, 64, 4).mean((0, 2))
        return torch.tensor(bands / 10, dtype=torch.float32), index % 2


def rows() -> Dataset:
    return TensorDataset(torch.randn(2048, 64), torch.randint(2, (2048,)))


def mlp(width: int) -> nn.Module:
    hidden = nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(width, 2))


def small_cnn() -> nn.Module:
    layers = nn.Conv2d(3, 16, 8, 8), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU()
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 2))


def train_step(model: nn.Module, optimizer: Any, batch: Any, device: Any) -> torch.Tensor:
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(batch[0].to(device)), batch[1].to(device))
    loss.backward()
    optimizer.step()
    return loss.detach()


PARTS = {
    "input-bound": (Recordings, lambda: mlp(256)),
    "compute-bound": (rows, lambda: mlp(1536)),
    "images": (image_data.photos, small_cnn),
}


def get_workload() -> Any:
    package, name = os.environ["PIPELINE"].split()
    return importlib.import_module(package).Workload(
        name, *PARTS[name], train_step, lambda model: torch.optim.AdamW(model.parameters())
    )


class Contestant:
    def tune(self) -> dict[str, Any]:
        """With the tuner's defaults."""
        began = time.perf_counter()
        if os.environ["PIPELINE"].startswith("loadtune"):
            from loadtune import tune
            from loadtune.workload import load_workload
        else:
            from autotrainer import load_workload
            from autotrainer import tune_loader as tune
        result = tune(load_workload(__file__))
        picked = (result.best or result.baseline).knobs
        return {
            "seconds": time.perf_counter() - began,
            "knobs": {name: value for name in KNOBS if (value := getattr(picked, name, None))},
            "why": result.diagnosis,
        }

    def use(self, knobs: dict[str, Any]) -> None:
        workload = get_workload()
        native, compiles, self.amp = (
            knobs.pop(name, False) for name in ("native", "compile", "amp")
        )
        sys.modules["autotrainer"].use_memory_pool(knobs.pop("memory_pool", False))
        torch.set_num_threads(knobs.pop("num_threads", torch.get_num_threads()))
        self.loader = DataLoader(
            workload.make_dataset(), **{"batch_size": 32, **knobs}, shuffle=True
        )
        if native:
            self.loader = sys.modules["autotrainer"].fast_loader(self.loader)
        model = workload.make_model()
        self.model = torch.compile(model) if compiles else model
        self.optimizer = workload.make_optimizer(model)

    def epoch(self) -> float:
        began = time.perf_counter()
        for batch in self.loader:
            with torch.autocast("cpu", enabled=self.amp):
                train_step(self.model, self.optimizer, batch, "cpu")
        return time.perf_counter() - began


if __name__ == "__main__":
    os.environ["PIPELINE"] = " ".join(sys.argv[1:])
    contestant = Contestant()
    serve(lambda method, *arguments: getattr(contestant, method)(*arguments))
