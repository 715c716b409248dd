"""`evaluate` gives scikit-learn's values, however the data is batched."""

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from sklearn import metrics
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import autotrainer
from support import assert_same_weights, conv_net, image_loader

cases = given(seed=st.integers(0, 999), rows=st.integers(2, 60), size=st.integers(1, 20))


def score(outputs, targets, metric, size=7, **options):
    loader = DataLoader(TensorDataset(outputs, targets), size)
    return autotrainer.evaluate(nn.Identity(), loader, metric, **options)


def with_ties(*shape):
    return (3 * torch.randn(shape, dtype=torch.float64)).round()


def assert_classifies_as_sklearn(outputs, targets, predicted, size):
    accuracy = metrics.accuracy_score(targets, predicted)
    f1 = metrics.f1_score(targets, predicted, average="macro", zero_division=0)
    assert score(outputs, targets, "accuracy", size) == pytest.approx(accuracy)
    assert score(outputs, targets, "F1", size) == pytest.approx(f1)


@cases
def test_classes(seed, rows, size):
    torch.manual_seed(seed)
    outputs, targets = with_ties(rows, 4), torch.randint(4, (rows,))
    assert_classifies_as_sklearn(outputs, targets, outputs.argmax(1), size)
    loss = nn.functional.cross_entropy(outputs, targets).item()
    assert score(outputs, targets, "loss", size) == pytest.approx(loss)
    if len(targets.unique()) == 4:
        auc = metrics.roc_auc_score(targets, outputs.softmax(1), multi_class="ovr")
        assert score(outputs, targets, "auc", size) == pytest.approx(auc)


@pytest.mark.parametrize("columns", [1, 3])
@pytest.mark.parametrize("squash", [nn.Identity(), nn.Sigmoid()], ids=["logits", "probabilities"])
@cases
def test_binary_and_multi_label(columns, squash, seed, rows, size):
    torch.manual_seed(seed)
    logits, targets = with_ties(rows, columns), torch.randint(2, (rows, columns)).squeeze(1)
    assume(logits.min() < 0 and targets.float().std(0).min() > 0)
    assert_classifies_as_sklearn(squash(logits), targets, (logits > 0).squeeze(1), size)
    auc = metrics.roc_auc_score(targets, logits)
    assert score(squash(logits), targets.float(), "auc", size) == pytest.approx(auc)


@pytest.mark.parametrize("columns", [1, 3])
@cases
def test_r2_far_from_zero(columns, seed, rows, size):
    torch.manual_seed(seed)
    targets = 1e8 + with_ties(rows, columns)
    outputs = targets + with_ties(rows, columns)
    expected = metrics.r2_score(targets, outputs)
    assert score(outputs, targets.squeeze(1), "r2", size) == pytest.approx(expected, abs=1e-6)


def test_ignored_tokens_and_a_loss_of_ones_own():
    outputs, targets = torch.eye(3).expand(4, 3, 3), torch.tensor([[0, 2, -100]] * 4)
    assert score(outputs, targets, "accuracy") == 0.5
    assert score(torch.arange(10.0), torch.zeros(10), "loss", loss_fn=nn.L1Loss()) == pytest.approx(
        4.5
    )


def test_the_model_is_left_as_it_was():
    model, loader = conv_net(dropout=0.5), image_loader()
    assert autotrainer.evaluate(model, loader) == pytest.approx(autotrainer.evaluate(model, loader))
    assert model.training
    assert_same_weights(model, conv_net())


@pytest.mark.parametrize(
    ("outputs", "targets", "metric", "message"),
    [
        (torch.ones(4), torch.ones(4), "mse", "loss, accuracy, f1, auc, r2"),
        (torch.ones(0), torch.ones(0), "loss", "no samples"),
        (torch.ones(4), torch.ones(4), "auc", "two classes"),
        (torch.ones(4), torch.arange(4), "accuracy", "targets of 0 and 1"),
        (torch.ones(4, 3), torch.arange(4), "f1", "none of the 3 classes"),
        (torch.ones(4, 3), torch.arange(4), "r2", "cannot be scored"),
    ],
)
def test_what_cannot_be_scored_is_explained(outputs, targets, metric, message):
    with pytest.raises(ValueError, match=message):
        score(outputs, targets, metric)
