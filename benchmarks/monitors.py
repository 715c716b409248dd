"""What all four monitors together add to a step, and whether their memory stays flat. It fails if a
target is missed."""

import sys
import time
from pathlib import Path

import torch
from torch import nn

import autotrainer
from workloads import WORKLOADS

# For each workload: the steps to time after the monitors' warm-up, and the most that they may cost.
TARGETS = {"mlp": (20000, 0.05), "resnet18": (150, 0.01)}
WARMUP = 70


class Monitors:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.bottleneck = autotrainer.BottleneckMonitor()
        self.throughput = autotrainer.ThroughputMonitor(batch_size=32)
        self.health = autotrainer.TrainingMonitor()
        self.summary = autotrainer.SummaryTracker(model=model)

    def around(self, step: "Step") -> None:
        with self.bottleneck.data_time():
            pass
        with self.bottleneck.step_time(), self.throughput.step_time():
            loss = step()
        self.health.step(loss, model=self.model)
        self.summary.step(loss)
        self.bottleneck.tick()
        self.throughput.tick()


class Step:
    """It times itself, so that the rest of a turn is the monitors', caches cold as they are."""

    def __init__(self, name: str) -> None:
        workload = WORKLOADS[name]
        self.model, self.seconds = workload.make_model(), 0.0
        self.batch = workload.make_dataset(0)[: workload.batch_size]
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-5)

    def __call__(self) -> torch.Tensor:
        began = time.perf_counter()
        self.optimizer.zero_grad()
        loss = nn.functional.cross_entropy(self.model(self.batch[0]), self.batch[1])
        loss.backward()
        self.optimizer.step()
        self.seconds += time.perf_counter() - began
        return loss


def cost(name: str, steps: int) -> float:
    step = Step(name)
    monitors = Monitors(step.model)
    for _ in range(WARMUP):
        monitors.around(step)
    step.seconds, began = 0.0, time.perf_counter()
    for _ in range(steps):
        monitors.around(step)
    share = (time.perf_counter() - began) / step.seconds - 1
    print(f"{name}: {share:.2%} of a step of {1000 * step.seconds / steps:.2f} ms")
    return share


def growth_mib() -> float:
    step = Step("mlp")
    loss, monitors, sizes = step().detach(), Monitors(step.model), []
    for _ in range(10):
        for _ in range(100_000):
            monitors.around(lambda: loss)
        sizes.append(int(Path("/proc/self/statm").read_text().split()[1]) / 256)
    print(f"resident memory over a million steps: {sizes[0]:.1f} to {sizes[-1]:.1f} MiB")
    return sizes[-1] - sizes[0]


if __name__ == "__main__":
    results = [cost(name, steps) < most for name, (steps, most) in TARGETS.items()]
    sys.exit(not all([*results, growth_mib() < 1]))
