"""Train on scikit-learn's digits. This is a stock PyTorch script, which knows nothing of us:

python examples/digits.py
autotrainer run --tune examples/digits.py
"""

import time

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

EPOCHS = 200
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def digits() -> tuple[TensorDataset, TensorDataset]:
    pixels, labels = load_digits(return_X_y=True)
    x, y = torch.tensor(pixels, dtype=torch.float32) / 16, torch.tensor(labels)
    held_out = torch.arange(len(y)) % 5 == 0
    return TensorDataset(x[~held_out], y[~held_out]), TensorDataset(x[held_out], y[held_out])


def main() -> None:
    torch.manual_seed(0)
    train, test = digits()
    layers = nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
    model = nn.Sequential(*layers).to(DEVICE)
    loader = DataLoader(train, batch_size=64, shuffle=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    began = time.perf_counter()
    for _ in range(EPOCHS):
        for x, y in loader:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(x.to(DEVICE)), y.to(DEVICE))
            loss.backward()
            optimizer.step()
    with torch.no_grad():
        x, y = test.tensors
        accuracy = (model(x.to(DEVICE)).argmax(1).cpu() == y).float().mean().item()
    print(f"{EPOCHS} epochs in {time.perf_counter() - began:.2f} s, test accuracy {accuracy:.4f}")


if __name__ == "__main__":
    main()
