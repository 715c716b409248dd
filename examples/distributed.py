"""Train on scikit-learn's digits. The same script serves one process, many GPUs and a cluster:

python examples/distributed.py
autotrainer run --nproc 2 examples/distributed.py --fsdp
autotrainer sbatch examples/distributed.py --nodes 2 --time 10m
"""

import sys

import torch
from torch import nn
from torch.utils.data import DataLoader

import autotrainer
from digits import digits

torch.manual_seed(0)
train, test = digits()
model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))
loader = DataLoader(train, batch_size=32, shuffle=True)
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)

model, loader, optimizer = autotrainer.prepare(model, loader, optimizer, fsdp="--fsdp" in sys.argv)

for epoch in range(10):
    for x, y in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    accuracy = autotrainer.evaluate(model, DataLoader(test, batch_size=64), "accuracy")
    autotrainer.print0(f"epoch {epoch}: test accuracy {accuracy:.4f}")

autotrainer.save0(autotrainer.state_dict(model), "digits.pt")
