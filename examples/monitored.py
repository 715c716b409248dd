"""A loop of one's own under the four monitors, with a rate that is found once and pinned."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import autotrainer

x, y = load_digits(return_X_y=True)
digits = TensorDataset(torch.tensor(x / 16).float(), torch.tensor(y))
model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
loader = DataLoader(digits, 32, shuffle=True)
rate = autotrainer.tune_learning_rate(model, loader, pin_path="pin.yaml").learning_rate
optimizer = torch.optim.AdamW(model.parameters(), rate)
model, loader, optimizer = autotrainer.prepare(model, loader, optimizer)

bottleneck, health = autotrainer.BottleneckMonitor(), autotrainer.TrainingMonitor()
throughput = autotrainer.ThroughputMonitor()
for _ in range(10):
    for inputs, targets in loader:
        with bottleneck.step_time():
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(inputs), targets)
            loss.backward()
            optimizer.step()
        health.step(loss, model=model)
        autotrainer.step(loss, model=model, optimizer=optimizer)
        bottleneck.tick()
        throughput.tick(len(inputs))
    autotrainer.log_epoch(loss.item())
for monitor in (bottleneck, throughput):
    monitor.report()
autotrainer.finish()
autotrainer.print0(f"accuracy {autotrainer.evaluate(model, loader, 'accuracy'):.3f}")
