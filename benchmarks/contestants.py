"""The training script that every contestant runs. Usage: contestants.py WORKLOAD KIND [SETTINGS]"""

import contextlib
import functools
import json
import logging
import resource
import sys
import time
from dataclasses import astuple, dataclass, fields
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from peers import serve
from workloads import WORKLOADS, loss_fn

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ALL_THREADS = torch.get_num_threads()


@dataclass(frozen=True)
class Stock:
    """What PyTorch itself offers."""

    fused: bool = False
    channels_last: bool = False
    bf16: bool = False
    compile: bool = False
    threads: int = ALL_THREADS
    workers: int = 0

    def __str__(self) -> str:
        pairs = zip(fields(self), astuple(self), strict=True)
        changed = [(field.name, value) for field, value in pairs if value != field.default]
        return " + ".join(n if v is True else f"{n}={v}" for n, v in changed) or "stock"


class Script:
    def __init__(self, name: str, settings: Stock) -> None:
        torch.manual_seed(0)
        self.workload, self.settings = WORKLOADS[name], settings
        self.model = self.plain = self.workload.make_model().to(DEVICE)
        if settings.channels_last:
            self.model.to(memory_format=torch.channels_last)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), fused=settings.fused or None)
        self.loader = DataLoader(
            self.workload.make_dataset(0),
            self.workload.batch_size,
            shuffle=True,
            num_workers=settings.workers,
            persistent_workers=settings.workers > 0,
        )
        if settings.compile:
            self.model = torch.compile(self.model)

    def prepare(self, budget: str | float) -> dict[str, Any]:
        return {}

    def backward(self, loss: torch.Tensor) -> None:
        loss.backward()

    def epoch(self) -> float:
        """Seconds."""
        in_bf16 = functools.partial(torch.autocast, DEVICE.type, torch.bfloat16)
        autocast = in_bf16 if self.settings.bf16 else contextlib.nullcontext
        began = time.perf_counter()
        for x, y in self.loader:
            self.optimizer.zero_grad()
            with autocast():
                loss = loss_fn(self.model(x.to(DEVICE)), y.to(DEVICE))
            self.backward(loss)
            self.optimizer.step()
        loss.item()  # Waits for the device.
        return time.perf_counter() - began

    def accuracy(self) -> float:
        """Of the weights in a plain model, on other data. Batch norm uses each batch's own
        statistics, as the running ones have not settled in so few steps."""
        model = self.workload.make_model().to(DEVICE).eval()
        model.load_state_dict(self.plain.state_dict())
        for module in model.modules():
            module.training = isinstance(module, nn.BatchNorm2d)
        torch.manual_seed(1)
        with torch.no_grad():
            hits = [
                (model(x.to(DEVICE)).argmax(-1).cpu() == y).float().mean()
                for x, y in DataLoader(self.workload.make_dataset(1), 128, shuffle=True)
            ]
        return float(torch.stack(hits).mean())

    def peak_memory(self) -> int:
        """The process's most resident bytes so far."""
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


class Ours(Script):
    def prepare(self, budget: str | float) -> dict[str, Any]:
        import autotrainer

        began = time.perf_counter()
        self.model, self.loader, self.optimizer = autotrainer.prepare(
            self.model, self.loader, self.optimizer, loss_fn=loss_fn, autotune=budget
        )
        seconds, report = time.perf_counter() - began, autotrainer.last_report()
        winner = report.trials[report.winner].label
        return {"seconds": seconds, "cached": report.cached, "winner": winner}


class OursByRules(Script):
    def prepare(self, budget: str | float) -> dict[str, Any]:
        import autotrainer

        parts = autotrainer.prepare(self.model, self.loader, self.optimizer, auto_launch=False)
        self.model, self.loader, self.optimizer = parts
        return {}


class WithAccelerate(Script):
    def prepare(self, budget: str | float) -> dict[str, Any]:
        from accelerate import Accelerator

        accelerator = Accelerator()
        parts = accelerator.prepare(self.model, self.loader, self.optimizer)
        (self.model, self.loader, self.optimizer), self.backward = parts, accelerator.backward
        return {}


class WithLightning(Script):
    """With its logger, checkpoints and progress bar off. Only the epoch itself is timed."""

    def prepare(self, budget: str | float) -> dict[str, Any]:
        import lightning

        logging.disable(logging.INFO)
        script, self.marks = self, []

        class Module(lightning.LightningModule):
            def training_step(self, batch: Any) -> torch.Tensor:
                return loss_fn(self.net(batch[0]), batch[1])

            def configure_optimizers(self) -> torch.optim.Optimizer:
                return script.optimizer

            def on_train_epoch_start(self) -> None:
                if DEVICE.type == "cuda":
                    torch.cuda.synchronize()
                script.marks.append(time.perf_counter())

            on_train_epoch_end = on_train_epoch_start

        self.module = Module()
        self.module.net = self.model
        self.trainer = lightning.Trainer(devices=1, max_epochs=0, barebones=True)
        return {}

    def epoch(self) -> float:
        self.trainer.fit_loop.max_epochs += 1
        self.trainer.fit(self.module, self.loader)
        return self.marks[-1] - self.marks[-2]


class WithPytorchAutotune(Script):
    def prepare(self, budget: str | float) -> dict[str, Any]:
        from pytorch_autotune import autotune

        began = time.perf_counter()
        options = {"loss_fn": loss_fn, "budget": budget, "device": DEVICE.type, "cache": False}
        self.tuned = autotune(self.model, tuple(next(iter(self.loader))), **options)
        self.plain = getattr(self.tuned.model, "_orig_mod", self.tuned.model)
        return {"seconds": time.perf_counter() - began}

    def epoch(self) -> float:
        began = time.perf_counter()
        for x, y in self.loader:
            loss = self.tuned.step(x.to(DEVICE), y.to(DEVICE))
        loss.item()
        return time.perf_counter() - began


KINDS = {
    "stock": Script,
    "autotrainer": Ours,
    "autotrainer without a search": OursByRules,
    "accelerate": WithAccelerate,
    "lightning": WithLightning,
    "pytorch-autotune": WithPytorchAutotune,
}

if __name__ == "__main__":
    name, kind, *values = sys.argv[1:]
    settings = Stock(*json.loads(values[0])) if values else Stock()
    if settings.threads != ALL_THREADS:
        torch.set_num_threads(settings.threads)
    script = KINDS[kind](name, settings)
    serve(lambda method, *arguments: getattr(script, method)(*arguments))
