"""Finds a Lightning run's batch size and rate once, and pins them in the trainer's folder."""

import lightning
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import autotrainer

x, y = load_digits(return_X_y=True)
digits = TensorDataset(torch.tensor(x / 16).float(), torch.tensor(y))


class Classifier(lightning.LightningModule):
    def __init__(self, lr: float = 1e-3, batch_size: int = 8) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.hparams.lr)

    def train_dataloader(self) -> DataLoader:
        return DataLoader(digits, self.hparams.batch_size, shuffle=True)


module, trainer = Classifier(), lightning.Trainer(max_epochs=10, devices=1, barebones=True)
autotrainer.lightning.tune_batch_size(trainer, module, effective_batch_size=64)
autotrainer.lightning.tune_learning_rate(trainer, module)
trainer.fit(module)
print(f"accuracy {autotrainer.evaluate(module.net, DataLoader(digits, 256), 'accuracy'):.3f}")
