"""Times each kernel against torch's, and against the machine's limit in arithmetic or memory.

A row is the forward and the backward pass of one layer, or one update. The two sides take turns in
one process. Run it with nothing else running.
"""

import argparse
import math
import re
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

import autotrainer
from autotrainer import _core
from autotrainer._base._native import native
from autotrainer._speed._techniques import _one_pass_optimizer
from ratios import ratios

ROUNDS, TURN_SECONDS = 7, 0.02


@dataclass(frozen=True)
class Row:
    key: str
    name: str
    layer: Callable[..., Tensor | tuple[Tensor, ...]]
    inputs: tuple[Tensor, ...]
    operations: float | None = None  # It is given where torch's counter does not know the layer.


def in_both_layouts(key: str, name: str, layer: nn.Module, *sizes: int) -> Iterator[Row]:
    x = torch.randn(sizes)
    yield Row(key, f"{name}, planes", layer, (x,))
    yield Row(key, f"{name}, channels last", layer, (x.to(memory_format=torch.channels_last),))


def products() -> Iterator[Row]:
    for rows, inputs, outputs in ((64, 256, 256), (1024, 128, 512), (2048, 768, 3072)):
        name, x = f"linear {rows}x{inputs} to {outputs}", torch.randn(rows, inputs)
        yield Row("fast_matmul", name, nn.Linear(inputs, outputs), (x,))
    operands = torch.randn(32, 128, 32), torch.randn(32, 32, 128)
    yield Row("fast_matmul", "32 products 128x32x128", torch.bmm, operands)


def convolutions() -> Iterator[Row]:
    layers = {
        "stem 7x7": (nn.Conv2d(3, 64, 7, 2, 3), 16, 112),
        "3x3 of 1 channel": (nn.Conv2d(1, 32, 3, 1, 1), 64, 28),
        "3x3 of 16": (nn.Conv2d(16, 16, 3, 1, 1), 8, 64),
        "3x3 of 64": (nn.Conv2d(64, 64, 3, 1, 1), 16, 28),
        "3x3 of 256": (nn.Conv2d(256, 256, 3, 1, 1), 16, 14),
        "4x4 with stride": (nn.Conv2d(32, 64, 4, 2, 1), 64, 16),
        "pointwise 24 to 144": (nn.Conv2d(24, 144, 1), 32, 24),
        "pointwise 1024 to 256": (nn.Conv2d(1024, 256, 1), 16, 14),
        "depthwise 3x3": (nn.Conv2d(144, 144, 3, 1, 1, groups=144), 32, 24),
        "depthwise 7x7": (nn.Conv2d(192, 192, 7, 1, 3, groups=192), 16, 14),
        "transposed 4x4": (nn.ConvTranspose2d(64, 32, 4, 2, 1), 64, 8),
    }
    for name, (layer, batch, side) in layers.items():
        yield from in_both_layouts("fast_conv", name, layer, batch, layer.in_channels, side, side)
    yield Row("fast_conv", "1-D of 5 taps", nn.Conv1d(64, 64, 5), (torch.randn(32, 64, 256),))
    for channels, side in ((128, 4), (256, 2), (512, 1)):
        layer, x = nn.Conv2d(channels, channels, 3, 1, 1), torch.randn(32, channels, side, side)
        yield Row("small_conv", f"3x3 of {channels} on {side}x{side}", layer, (x,))


def blocks() -> Iterator[Row]:
    layers = {
        "batch norm": ("fast_norm", nn.BatchNorm2d(96)),
        "group norm": ("fast_norm", nn.GroupNorm(8, 96)),
        "max pool": ("fast_pooling", nn.MaxPool2d(2)),
        "average pool": ("fast_pooling", nn.AvgPool2d(2)),
        "adaptive pool": ("fast_pooling", nn.AdaptiveAvgPool2d(7)),
        "bilinear upsampling": ("fast_pooling", nn.Upsample(scale_factor=2, mode="bilinear")),
        "nearest upsampling": ("fast_pooling", nn.Upsample(scale_factor=2)),
    }
    for name, (key, layer) in layers.items():
        yield from in_both_layouts(key, name, layer, 32, 96, 24, 24)
    tokens = (torch.randn(2048, 512),)
    yield Row("fast_norm", "layer norm", nn.LayerNorm(512), tokens)
    yield Row("fast_norm", "RMS norm", nn.RMSNorm(512), tokens)
    for layer in (nn.Tanh(), nn.Sigmoid(), nn.SiLU(), nn.GELU(), nn.GELU("tanh")):
        yield Row("fast_activation", repr(layer), layer, tokens)
    yield Row("fast_dropout", "dropout's mask", nn.Dropout(0.1), tokens)
    yield Row("fused_dropout", "dropout", nn.Dropout(0.1), tokens)


def losses() -> Iterator[Row]:
    layer = partial(F.cross_entropy, target=torch.randint(8192, (256,)))
    yield Row("fused_loss", "cross-entropy of 8192 classes", layer, (torch.randn(256, 8192),))


def sequences() -> Iterator[Row]:
    for length, chance, is_causal in ((128, 0.1, False), (128, 0.1, True), (512, 0, True)):
        name = f"attention of {length}, dropout {chance}" + ", causal" * is_causal
        layer = partial(F.scaled_dot_product_attention, dropout_p=chance, is_causal=is_causal)
        operands = tuple(torch.randn(3, 1024 // length, 8, length, 64))
        operations = 12 * operands[0].numel() * length / (2 if is_causal else 1)
        yield Row("fused_attention", name, layer, operands, operations)
    for kind, width in ((nn.GRU, 128), (nn.GRU, 512), (nn.RNN, 128), (nn.LSTM, 128)):
        layer, x = kind(width, width), torch.randn(64, 32, width)
        operations = 6 * 64 * 32 * sum(each.numel() for each in layer.parameters())
        yield Row("fused_rnn", f"{kind.__name__} of {width}", layer, (x,), operations)


def seconds_in_turns(*steps: Callable[[], object]) -> list[list[float]]:
    """Returns each step's seconds in each round."""

    def turn(step: Callable[[], object], count: int) -> float:
        began = time.perf_counter()
        for _ in range(count):
            step()
        return (time.perf_counter() - began) / count

    counts = [math.ceil(TURN_SECONDS / min(turn(step, 1), turn(step, 1))) for step in steps]
    rounds = [list(map(turn, steps, counts)) for _ in range(ROUNDS)]
    return [list(times) for times in zip(*rounds, strict=True)]


def measure_limits() -> tuple[float, float]:
    """Returns the best rates of operations in a large product, and of bytes in a copy."""
    square, source, target = torch.randn(1536, 1536), *torch.randn(2, 2 << 20)
    product = partial(torch.mm, square, square)
    ours = under("fast_matmul", product)
    *product_times, copy_times = seconds_in_turns(product, ours, partial(target.copy_, source))
    return 2 * 1536**3 / min(map(min, product_times)), 2 * source.nbytes / min(copy_times)


def compared(
    key: str, step: Callable[[], object], ours: Callable[[], object], least: float, limit: str
) -> str:
    """`least` is the seconds that the machine's limit would allow."""
    uses = _core.uses_of(key)
    stock_times, times = seconds_in_turns(step, ours)
    if _core.uses_of(key) == uses:
        return "the kernel did not run"
    speedup, seconds = statistics.median(ratios(stock_times, times)), statistics.median(times)
    return f"{1000 * seconds:7.2f} ms {speedup:6.2f}x {least / seconds:5.0%} of {limit}"


def under(key: str, step: Callable[[], object]) -> Callable[[], object]:
    return partial(native.Kernels([key], True).run, step, (), {})


def make_weights() -> list[nn.Parameter]:
    weights = [nn.Parameter(torch.randn(512, 512)) for _ in range(4)]
    for weight in weights:
        weight.grad = 1e-4 * torch.randn_like(weight)
    return weights


def measure_clipping(limits: tuple[float, float]) -> str:
    weights = make_weights()
    step = partial(nn.utils.clip_grad_norm_, weights, 1.0)
    least = sum(each.nbytes for each in weights) / limits[1]
    return compared("fast_clipping", step, under("fast_clipping", step), least, "memory")


def measure_update(name: str, limits: tuple[float, float]) -> str:
    weights = make_weights()
    stock, ours = (getattr(torch.optim, name)(each) for each in (make_weights(), weights))
    _one_pass_optimizer.fuse(ours)
    ours.step()
    # The gradient is read, and the weight and each state are read and written.
    states = sum(each.dim() > 0 for each in ours.state[weights[0]].values())
    least = (3 + 2 * states) * sum(each.nbytes for each in weights) / limits[1]
    return compared("one_pass_optimizer", stock.step, ours.step, least, "memory")


def measure(row: Row, limits: tuple[float, float]) -> str:
    def output() -> Tensor:
        result = row.layer(*inputs)
        return result if isinstance(result, Tensor) else result[0]

    inputs = [each.detach().requires_grad_() for each in row.inputs]
    sources = [*inputs, *(row.layer.parameters() if isinstance(row.layer, nn.Module) else ())]
    with FlopCounterMode(display=False) as counter:
        slope = torch.randn_like(output())

    def step() -> object:
        return torch.autograd.grad(output(), sources, slope)

    # Each operand is read in both passes and gets a gradient. A result and its gradient pass once.
    traffic = 3 * sum(each.nbytes for each in sources) + 2 * slope.nbytes
    arithmetic = (row.operations or 3 * counter.get_total_flops()) / limits[0]
    least, limit = max((arithmetic, "arithmetic"), (traffic / limits[1], "memory"))
    return compared(row.key, step, under(row.key, step), least, limit)


def measurements() -> Iterator[tuple[str, str, Callable[[tuple[float, float]], str]]]:
    for rows in (products, convolutions, blocks, losses, sequences):
        yield from ((row.key, row.name, partial(measure, row)) for row in rows())
    yield "fast_clipping", "clipping of 4 MiB, with nothing to clip", measure_clipping
    for name in ("RMSprop", "Adadelta", "Adamax", "NAdam", "RAdam", "ASGD", "Rprop"):
        yield "one_pass_optimizer", f"{name} of 4 MiB", partial(measure_update, name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="PATTERN", help="of a key or a row's name")
    pattern = parser.parse_args().only
    autotrainer.use_memory_pool()  # Page faults would otherwise decide many rows, on both sides.
    limits = measure_limits()
    print(f"limits: {limits[0] / 1e9:.0f} GFLOP/s, {limits[1] / 1e9:.0f} GB/s")
    for key, name, figures in measurements():
        if re.search(pattern, f"{key} {name}"):
            print(f"{key:<20}{name:<42}{figures(limits)}", flush=True)


if __name__ == "__main__":
    main()
