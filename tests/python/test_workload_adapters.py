"""Tests the workloads that `from_lightning` and `from_hf_trainer` make."""

import copy

import lightning
import pytest
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import autotrainer
from support import assert_same_weights, conv_net, images


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = conv_net()

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0].float(), batch[1]

    def training_step(self, batch, batch_idx):
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss, prog_bar=True)
        return {"loss": loss}

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        steps = self.trainer.estimated_stepping_batches
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)]


class Manual(Classifier):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def train_dataloader(self):
        return DataLoader(TensorDataset(*images(32)))

    def training_step(self, batch):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, 0)["loss"])
        self.optimizers().step()


class Data(lightning.LightningDataModule):
    def setup(self, stage):
        x, y = images(32 * self.trainer.world_size)
        self.samples = TensorDataset(x.double(), y)

    def on_before_batch_transfer(self, batch, dataloader_idx):
        assert self.trainer.training
        return batch

    def train_dataloader(self):
        return DataLoader(self.samples)


def tiny_bert():
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.BertConfig(vocab_size=30, num_hidden_layers=1, **sizes)
    return transformers.BertForSequenceClassification(config)


def of_lightning(kind, data=None):
    module = kind()
    return module, autotrainer.from_lightning(module, data, batch_size=8)


def of_huggingface():
    model = tiny_bert()
    words = {word: number for number, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "a"])}
    tokenizer = transformers.BertTokenizer(vocab=words)
    texts = ["a " * (1 + i % 5) for i in range(32)]
    rows = [{**tokenizer(text), "text": text, "label": len(text) % 4 // 2} for text in texts]
    return model, autotrainer.from_hf_trainer(model, rows, tokenizer, batch_size=8)


@pytest.mark.parametrize(
    "make", [lambda: of_lightning(Classifier, Data()), lambda: of_lightning(Manual), of_huggingface]
)
def test_the_workload_trains_a_copy_and_leaves_the_model_alone(make):
    model, workload = make()
    before = copy.deepcopy(model)
    twin = workload.make_model()
    batch = next(iter(DataLoader(workload.make_dataset(), 8, collate_fn=workload.collate_fn)))
    optimizer = workload.make_optimizer(twin)
    if workload.train_step:
        workload.train_step(twin, optimizer, batch, torch.device("cpu"))
    else:
        autotrainer.train_step(twin, None, batch, None, optimizer)
    assert not torch.equal([*twin.parameters()][-1], [*model.parameters()][-1])

    assert autotrainer.profile(workload, steps=6, warmup=1).throughput > 0
    report = autotrainer.tune_loader(workload, steps=6, warmup=1, max_trials=1)
    assert all(trial.speedup > 0 for trial in report.trials)
    assert_same_weights(model, before)
    assert all(parameter.grad is None for parameter in model.parameters())
    assert getattr(model, "_trainer", None) is None


def test_a_module_without_data_is_explained():
    with pytest.raises(ValueError, match="pass a datamodule"):
        autotrainer.from_lightning(Classifier())
    with pytest.raises(TypeError, match="Expected a LightningModule"):
        autotrainer.from_lightning(conv_net())
