"""The full grid of stock settings, and a search for its fastest. Usage: grid.py WORKLOAD"""

import copy
import functools
import itertools
import statistics
import sys
from dataclasses import astuple

import torch

from contestants import ALL_THREADS, DEVICE, Script, Stock
from peers import serve
from workloads import WORKLOADS

shared = functools.cache(Script)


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
        (0, min(8, ALL_THREADS)),
    )
    return [Stock(*values) for values in itertools.product(*axes)]


def sharing(name: str, settings: Stock) -> Script:
    """With the weights and workers of other settings: 64 ResNets with their own exceed 23 GiB."""
    script = copy.copy(shared(name, Stock(settings.fused, settings.channels_last)))
    script.settings, script.loader = settings, shared(name, Stock(workers=settings.workers)).loader
    script.model = torch.compile(script.plain) if settings.compile else script.plain
    return script


def screen(name: str, finalists: int) -> list[Stock]:
    """The fastest of the grid, by interleaved epochs of which each round drops the slower half."""
    torch._dynamo.config.recompile_limit = 256
    scripts = {settings: sharing(name, settings) for settings in grid(name)}
    initial = WORKLOADS[name].make_model().state_dict()

    def epoch(settings: Stock) -> float:
        torch.set_num_threads(settings.threads)
        scripts[settings].plain.load_state_dict(initial)  # A converged model may meet denormals.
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


if __name__ == "__main__":
    serve(lambda finalists: list(map(astuple, screen(sys.argv[1], finalists))))
