"""Tests autotrainer with HuggingFace models and their dict batches."""

import pytest
import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import autotrainer

NAME = "distilbert/distilgpt2"
TEXTS = ["The data is in the model.", "A step is taken, and then it is taken again."] * 2

pytestmark = pytest.mark.usefixtures("no_compiler")


@pytest.fixture
def encode():
    tokenizer = AutoTokenizer.from_pretrained(NAME, pad_token="!")

    def collate(texts):
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        return batch

    return collate


def pretrained(layers):
    """With the first layers and tokens only: a search on all 82M weights takes four minutes."""
    model = AutoModelForCausalLM.from_pretrained(NAME, n_layer=layers)
    model.resize_token_embeddings(4096)
    return model


def loss_of(model, batch):
    with autotrainer.eval_mode(model), torch.no_grad():
        return model(**batch).loss.item()


def test_autotune_with_a_dict_batch(encode):
    model, batch = pretrained(2), encode(TEXTS[:2])
    weights, before = [p.detach().clone() for p in model.parameters()], loss_of(model, batch)
    result = autotrainer.autotune(model, dict(batch), lr=1e-4, budget="max")
    assert all(map(torch.equal, model.parameters(), weights))
    assert not model.training
    assert model.lm_head.weight is model.transformer.wte.weight
    assert sum(trial.speedup is not None for trial in result.report.trials) >= 3
    assert "mismatch" not in {trial.status for trial in result.report.trials}
    for _ in range(3):
        result.step(batch)
    assert loss_of(model, batch) < before - 0.5


def test_prepare_with_batch_encodings(encode):
    model = pretrained(1)
    loader = DataLoader(TEXTS, batch_size=2, shuffle=True, collate_fn=encode)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    before = loss_of(model, encode(TEXTS))
    model, loader, optimizer = autotrainer.prepare(model, loader, optimizer, autotune=20)
    for batch in loader:
        assert type(batch) is type(encode(TEXTS))
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert loss_of(model, encode(TEXTS)) < before
