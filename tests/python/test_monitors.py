"""Tests that the monitors report a loop's speed and faults, and do not change its results."""

import math
import time

import pytest
import torch
from sklearn import datasets
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import autotrainer
from courses import mlp

DIGITS = datasets.load_digits()
X, Y = torch.tensor(DIGITS.data / 16, dtype=torch.float32), torch.tensor(DIGITS.target)


def watched(
    model, optimizer=None, steps=400, batch=32, rows=1797, loss_fn=None, x=X, y=Y, scaler=None
):
    optimizer = (optimizer or (lambda p: torch.optim.AdamW(p, 3e-3)))(model.parameters())
    scaler, monitor = (
        scaler or torch.amp.GradScaler("cpu", enabled=False),
        autotrainer.TrainingMonitor(),
    )
    for _ in range(steps):
        picked = torch.randint(rows, (batch,))
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16, enabled=scaler.is_enabled()):
            output = model(x[picked])
        loss = (loss_fn or functional.cross_entropy)(output.float(), y[picked])
        scaler.scale(loss).backward()
        monitor.step(loss, model=model, optimizer=optimizer, scaler=scaler)
        scaler.step(optimizer)
        scaler.update()
    return monitor


def stack(depth, activation, width=32):
    hidden = [part for _ in range(depth) for part in (nn.Linear(width, width), activation())]
    return nn.Sequential(nn.Linear(64, width), activation(), *hidden, nn.Linear(width, 10))


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def amplifying(factor, after=0):
    calls = iter(range(10**9))

    def forward(x):
        if next(calls) >= after:
            x.register_hook(lambda grad: grad * factor)
        return x

    return Apply(forward)


def once(factor, at):
    calls = iter(range(10**9))
    return lambda *pair: functional.cross_entropy(*pair) * (factor if next(calls) == at else 1)


BROKEN = {
    "diverging": lambda: watched(stack(1, nn.Tanh), lambda p: torch.optim.SGD(p, 30), 100),
    "loss is NaN": lambda: watched(
        stack(1, nn.ReLU), steps=100, x=X.index_fill(0, torch.arange(20), math.nan)
    ),
    "loss is Inf": lambda: watched(
        stack(1, nn.ReLU), steps=9, loss_fn=lambda o, _: o.sum() + math.inf
    ),
    "fp16 gradient overflow from layer 0": lambda: watched(
        mlp(64, 10).insert(1, amplifying(1e12, 30)), steps=60, scaler=torch.amp.GradScaler("cpu")
    ),
    "vanishing from layer": lambda: watched(
        stack(20, nn.Sigmoid), lambda p: torch.optim.SGD(p, 0.1)
    ),
    "gradients are NaN or Inf, from layer 2": lambda: watched(
        stack(1, nn.ReLU).insert(4, Apply(lambda x: x + (x * 0).sqrt())), steps=1
    ),
    "spiked": lambda: watched(stack(1, nn.ReLU), steps=150, loss_fn=once(300, 120)),
    "hasn't improved": lambda: watched(stack(1, nn.ReLU), lambda p: torch.optim.SGD(p, 1e-7)),
}


@pytest.mark.parametrize("finding", BROKEN)
def test_a_broken_run_gets_its_finding_once(finding, capsys):
    monitor = BROKEN[finding]()
    (found,) = monitor.diagnostics
    assert found.startswith("triage:")
    assert finding in found
    assert capsys.readouterr().err.count("triage:") == 1
    assert "1 issue(s) flagged" in monitor.report()


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.body, self.head = kind(8, 24, batch_first=True), nn.Linear(24, 10)

    def forward(self, x):
        return self.head(self.body(x.view(-1, 8, 8))[0][:, -1])


def conv(*between):
    layers = nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(1, 8, 3), *between, nn.ReLU(), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(288, 10))


def transformer():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    return nn.Sequential(nn.Unflatten(1, (8, 8)), layer, nn.Flatten(), nn.Linear(64, 10))


def gaussian(output, target):
    return functional.gaussian_nll_loss(output[:, 0], target, 0.05 + output[:, 1].exp())


LINEAR = X @ torch.linspace(-1, 1, 64)
HEALTHY = {
    "linear": lambda: watched(nn.Linear(64, 10)),
    "ReLU": lambda: watched(stack(2, nn.ReLU)),
    "tanh with SGD": lambda: watched(stack(2, nn.Tanh), lambda p: torch.optim.SGD(p, 0.05, 0.9)),
    "sigmoid": lambda: watched(stack(1, nn.Sigmoid)),
    "deep GELU": lambda: watched(stack(5, nn.GELU)),
    "dropout": lambda: watched(stack(1, lambda: nn.Sequential(nn.ReLU(), nn.Dropout(0.5)))),
    "layer norm": lambda: watched(stack(3, lambda: nn.Sequential(nn.LayerNorm(32), nn.ReLU()))),
    "convolution": lambda: watched(conv()),
    "a bias before batch norm": lambda: watched(conv(nn.BatchNorm2d(8))),
    "LSTM": lambda: watched(Recurrent(nn.LSTM)),
    "GRU": lambda: watched(Recurrent(nn.GRU), lambda p: torch.optim.RMSprop(p, 3e-3)),
    "transformer": lambda: watched(transformer()),
    "embedding": lambda: watched(
        nn.Sequential(nn.Embedding(17, 4), nn.Flatten(), nn.Linear(256, 10)), x=(X * 16).long()
    ),
    "autoencoder": lambda: watched(mlp(64, 64), loss_fn=functional.mse_loss, y=X),
    "a frozen first layer": lambda: watched(
        nn.Sequential(nn.Linear(64, 64).requires_grad_(False), mlp(64, 10))
    ),
    "batches of two": lambda: watched(stack(1, nn.ReLU), batch=2, steps=1200),
    "a noisy loss near zero": lambda: watched(stack(1, nn.ReLU), batch=8, rows=150, steps=2000),
    "a regression that reaches zero": lambda: watched(
        nn.Linear(64, 1),
        lambda p: torch.optim.Adam(p, 0.03),
        2000,
        loss_fn=functional.mse_loss,
        y=LINEAR[:, None],
    ),
    "a loss that turns negative": lambda: watched(mlp(64, 2), loss_fn=gaussian, y=LINEAR / 4),
    "fp16 with a scaler": lambda: watched(
        stack(1, nn.ReLU), scaler=torch.amp.GradScaler("cpu", 2.0**24)
    ),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_run_gets_no_finding(name):
    monitor = HEALTHY[name]()
    assert monitor.diagnostics == []
    assert "no issues detected" in monitor.report()


def test_gradient_checks_work_under_a_scaler():
    sgd, scaler = lambda p: torch.optim.SGD(p, 0.1), lambda: torch.amp.GradScaler("cpu", 1024.0)
    assert "vanishing" in watched(stack(20, nn.Sigmoid), sgd, 60, scaler=scaler()).diagnostics[0]
    spiky = watched(stack(1, nn.ReLU), sgd, 60, loss_fn=once(100, 50), scaler=scaler())
    assert "spiked" in spiky.diagnostics[0]


def test_monitors_change_nothing():
    def weights(run):
        torch.manual_seed(0)
        run(model := stack(1, nn.ReLU))
        return model[0].weight

    def unwatched(model):
        optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
        for picked in (torch.randint(1797, (32,)) for _ in range(30)):
            autotrainer.train_step(model, None, X[picked], Y[picked], optimizer)

    assert torch.equal(weights(lambda model: watched(model, steps=30)), weights(unwatched))


class Slow(TensorDataset):
    def __getitem__(self, index):
        time.sleep(0.02)
        return super().__getitem__(index)


def test_the_time_between_steps_counts_as_data_and_as_wall_clock(capsys):
    bottleneck = autotrainer.BottleneckMonitor(warmup=2, report_every=10)
    throughput = autotrainer.ThroughputMonitor(batch_size=1, warmup=0, model_flops=1e12)
    assert (bottleneck.report(), throughput.report()) == (None, None)
    due, began = [], None
    for _ in DataLoader(Slow(X[:20])):
        began = began or time.perf_counter()
        with bottleneck.data_time():
            pass
        with bottleneck.step_time(), throughput.step_time():
            pass
        bottleneck.tick()
        throughput.tick()
        due.append(bottleneck.should_report())
    seconds = time.perf_counter() - began
    assert [step for step, is_due in enumerate(due, 1) if is_due] == [3, 10, 20]
    assert bottleneck.stats()["data_fraction"] > 0.9
    text = bottleneck.report()
    assert ("dataloader is " in text, "num_workers" in text) == (True, True)
    assert text in capsys.readouterr().out
    stats = throughput.stats()
    assert stats["samples_per_sec"] == pytest.approx(20 / seconds, rel=0.1)
    assert (stats["mfu"], stats["peak_mem_gib"] > 0.05) == (None, True)
    throughput._native.gpu_name = "NVIDIA A100-SXM4-80GB"
    assert throughput.stats()["mfu"] == pytest.approx(stats["samples_per_sec"] / 312)


def test_the_summary_lists_only_what_was_applied(tmp_path, capsys):
    model = autotrainer.prepare(mlp(), amp=True, compile=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.25)
    autotrainer.step(torch.tensor(2.0), model=model, optimizer=optimizer)
    autotrainer.step(1.0, batch_count=4)
    autotrainer.log_epoch(2.0, 1.5, 0.5)
    autotrainer.log_epoch(1.0, 1.75, 0.75)
    text = autotrainer.finish(tmp_path / "absent.pt")
    assert text in capsys.readouterr().out
    rows = dict(map(str.strip, line.split(":", 1)) for line in text.splitlines()[1:])
    assert (rows["applied"], rows["steps"], rows["optimizer"]) == ("nothing", "5", "SGD, lr 0.25")
    assert (rows["training loss"], rows["best val loss"]) == ("2 to 1", "1.5")
    assert "no such file" in rows["checkpoint"]
    assert "steps" not in autotrainer.finish()
    autotrainer.prepare(model, gradient_checkpointing=True)
    assert "gradient checkpointing" in autotrainer.SummaryTracker().report()


@pytest.mark.parametrize(
    "make",
    [
        lambda: autotrainer.BottleneckMonitor(window=0),
        lambda: autotrainer.BottleneckMonitor(warmup=-1),
        lambda: autotrainer.ThroughputMonitor(batch_size=0),
        lambda: autotrainer.ThroughputMonitor().tick(),
        lambda: autotrainer.TrainingMonitor(divergence_factor=1),
        lambda: autotrainer.TrainingMonitor(spike_factor=math.nan),
        lambda: autotrainer.SummaryTracker(batch_size=-1),
    ],
)
def test_bad_values_are_refused(make):
    with pytest.raises(ValueError, match="Give"):
        make()


def test_overflows_count_once_and_are_no_fault_to_the_summary():
    model, scaler = mlp(64, 10), torch.amp.GradScaler("cpu", 1024.0)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    monitor, summary = autotrainer.TrainingMonitor(), autotrainer.SummaryTracker(model=model)
    for step in range(12):
        optimizer.zero_grad()
        scaler.scale(loss := functional.cross_entropy(model(X), Y)).backward()
        model[0].weight.grad *= math.inf if step in (5, 6) else 1
        monitor.step(loss, model=model, scaler=scaler)
        summary.step(loss)
        scaler.step(optimizer)
        scaler.update()
    assert (monitor.diagnostics, "no issues" in summary.report()) == ([], True)


def test_it_says_when_it_never_sees_a_gradient(capsys):
    monitor, model = autotrainer.TrainingMonitor(), mlp()
    for _ in range(100):
        monitor.step(1.0, model=model)
    assert capsys.readouterr().err.count("has seen no gradients") == 1


def test_a_nan_loss_is_named_after_an_infinite_one_and_each_once():
    monitor = autotrainer.TrainingMonitor()
    for loss in (math.inf, math.nan) * 2:
        monitor.step(loss)
    first, second = monitor.diagnostics
    assert ("loss is Inf" in first, "loss is NaN" in second) == (True, True)


@pytest.mark.parametrize("kind", [autotrainer.TrainingMonitor, autotrainer.SummaryTracker])
@pytest.mark.parametrize("losses", [[math.nan], [math.inf], [1] * 30 + [100] * 30])
def test_a_finding_names_a_rate_to_try(kind, losses, capsys):
    monitor, optimizer = kind(), torch.optim.SGD(mlp().parameters(), 7.0)
    monitor.step(1, optimizer=optimizer)
    optimizer.param_groups[0]["lr"] = torch.tensor(0.5)
    for loss in losses:
        monitor.step(loss, optimizer=optimizer)
    assert "the learning rate from 0.5 to 0.05" in capsys.readouterr().err


def test_our_own_loop_names_a_rate_to_try(capsys):
    loader = DataLoader(TensorDataset(X, X.sum(1, keepdim=True)), 32)
    with pytest.raises(RuntimeError, match=r"rate of 1e\+03 may be too high: try 1e\+02"):
        autotrainer.train(mlp(64, 1), loader, optimizer="sgd", lr=1000, loss_fn="mse")
    assert "the learning rate from 1e+03 to 100" in capsys.readouterr().err


def test_the_first_report_comes_as_the_warm_up_ends():
    monitor = autotrainer.BottleneckMonitor()
    reports = {}
    for step in range(1, 201):
        with monitor.step_time():
            pass
        monitor.tick()
        if monitor.should_report():
            reports[step] = monitor.report().split(":")[0]
    assert reports == dict.fromkeys([11, 100, 200], "bottleneck")
