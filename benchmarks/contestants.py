"""The training script that every contestant runs, and the stock settings that it can be given."""

import contextlib
import functools
import itertools
import resource
import statistics
import time
from dataclasses import astuple, dataclass, fields

import torch
from torch.utils.data import DataLoader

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
        workload = WORKLOADS[name]
        self.settings = settings
        self.model = workload.make_model().to(DEVICE)
        if settings.channels_last:
            self.model.to(memory_format=torch.channels_last)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), fused=settings.fused or None)
        self.loader = DataLoader(
            workload.make_dataset(),
            workload.batch_size,
            shuffle=True,
            num_workers=settings.workers,
            persistent_workers=settings.workers > 0,
        )
        if settings.compile:
            self.model = torch.compile(self.model)

    def prepare(self) -> dict[str, object]:
        import autotrainer

        began = time.perf_counter()
        self.model, self.loader, self.optimizer = autotrainer.prepare(
            self.model, self.loader, self.optimizer, loss_fn=loss_fn, autotune=True
        )
        seconds, report = time.perf_counter() - began, autotrainer.last_report()
        winner = report.trials[report.winner].label
        return {"seconds": seconds, "cached": report.cached, "winner": winner}

    def epoch(self) -> float:
        """Seconds."""
        in_bf16 = functools.partial(torch.autocast, DEVICE.type, torch.bfloat16)
        autocast = in_bf16 if self.settings.bf16 else contextlib.nullcontext
        began = time.perf_counter()
        for x, y in self.loader:
            self.optimizer.zero_grad()
            with autocast():
                loss = loss_fn(self.model(x.to(DEVICE)), y.to(DEVICE))
            loss.backward()
            self.optimizer.step()
        loss.item()  # Waits for the device.
        return time.perf_counter() - began

    def peak_memory(self) -> int:
        """The process's most resident bytes so far."""
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def has_bf16() -> bool:
    if DEVICE.type == "cuda":
        return torch.cuda.get_device_capability() >= (8, 0)
    return torch.cpu._is_avx512_bf16_supported()


def grid(name: str) -> list[Stock]:
    """Every combination. Emulated bf16 is left out: it is several times slower, and never wins."""
    both = (False, True)
    axes = (
        both,
        both if WORKLOADS[name].images else (False,),
        both if has_bf16() else (False,),
        both,
        sorted({ALL_THREADS, max(1, ALL_THREADS // 2)} if DEVICE.type == "cpu" else {ALL_THREADS}),
        (0, max(1, min(4, ALL_THREADS - 1))),
    )
    return [Stock(*values) for values in itertools.product(*axes)]


def screen_grid(name: str, finalists: int) -> list[Stock]:
    """The fastest of the grid, by interleaved epochs of which each round drops the slower half."""
    torch._dynamo.config.recompile_limit = 256
    scripts = {settings: Script(name, settings) for settings in grid(name)}

    def epoch(settings: Stock) -> float:
        torch.set_num_threads(settings.threads)
        return scripts[settings].epoch()

    times: dict[Stock, list[float]] = {settings: [] for settings in scripts}
    for settings in scripts:
        epoch(settings)  # Warms up, and compiles.
    while len(times) > finalists:
        for settings, seconds in times.items():
            seconds.append(epoch(settings))
        ranked = sorted(times, key=lambda settings: statistics.median(times[settings]))
        times = {
            settings: times[settings] for settings in ranked[: max(finalists, len(times) // 2)]
        }
    return list(times)
