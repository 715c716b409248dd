"""Losses and data whose batches differ in how many targets they count."""

import torch
from torch import nn
from torch.nn import functional as F

CLASS_WEIGHTS = torch.tensor([0.2, 1.0, 3.0])


def tagger():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))


def sentences(counts):
    """Returns a row of 7 tokens for each count, of which that many have a label."""
    generator = torch.Generator().manual_seed(1)
    labels = torch.randint(3, (len(counts), 7), generator=generator)
    labels[torch.arange(7) >= torch.tensor(counts)[:, None]] = -100
    return torch.randn(len(counts), 7, 4, generator=generator), labels


def tokens(output, labels, **options):
    return F.cross_entropy(output.flatten(0, 1), labels.flatten(), **options)


def masked(output, labels):
    each, mask = tokens(output, labels, reduction="none"), labels.flatten() >= 0
    return (each * mask).sum() / mask.sum()


LOSSES = {
    "ignored tokens": tokens,
    "classes first": lambda output, labels: F.cross_entropy(output.mT, labels),
    "class weights": lambda *pair: tokens(*pair, weight=CLASS_WEIGHTS),
    "smoothing": lambda *pair: tokens(*pair, weight=CLASS_WEIGHTS, label_smoothing=0.1),
    "sum": lambda *pair: tokens(*pair, reduction="sum"),
    "own sum": lambda output, labels: 0.1 * (output[..., 0] - labels.sign()).square().sum(),
    "mask": masked,
    "clamped mask": lambda output, labels: (
        ((labels >= 0) * output[..., 0].square()).sum() / (labels >= 0).sum().clamp(min=1)
    ),
    "clamped sum": lambda output, labels: (
        tokens(output, labels, reduction="sum") / (labels >= 0).sum().clamp(min=1)
    ),
    "clamped choice": lambda output, labels: (
        torch.where(labels >= 0, output[..., 0], 0).sum() / (labels >= 0).sum().clamp(min=1)
    ),
    "mean of means": lambda output, labels: output[labels >= 0].square().mean(0).mean(),
    "sum by rows": lambda output, labels: tokens(output, labels, reduction="sum") / len(labels),
    "selection": lambda output, labels: output[labels >= 0].square().mean(),
    "rows": lambda output, labels: F.mse_loss(output[..., 0], labels.sign().float()),
    "stacked": lambda *pair: torch.stack([tokens(*pair), 0.5 * masked(*pair)]).sum(),
}


class Tempered(nn.Module):
    """A loss with a parameter, which it can lower by itself."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(3))

    def forward(self, output, labels):
        return F.cross_entropy((output * self.scale).flatten(0, -2), labels.flatten())


def plain_loop(model, loss_fn, batches, optimizer, max_norm=None):
    """Takes a step on each batch, as stock PyTorch does, and returns the losses."""
    losses = []
    for inputs, labels in batches:
        optimizer.zero_grad()
        losses.append(loss_fn(model(inputs), labels))
        losses[-1].backward()
        if max_norm:
            trained = [p for group in optimizer.param_groups for p in group["params"]]
            nn.utils.clip_grad_norm_(trained, max_norm)
        optimizer.step()
    return [loss.item() for loss in losses]


# The lines that make a config's workload of these. `counts` and `loss` are filled in.
WORKLOAD = """
    import joining
    loss = {loss}

    def with_loss(model):
        own = loss.parameters() if isinstance(loss, nn.Module) else ()
        return torch.optim.SGD([*model.parameters(), *own], 0.1)

    def tagging_step(model, optimizer, batch, device):
        optimizer.zero_grad()
        value = loss(model(batch[0]), batch[1])
        value.backward()
        optimizer.step()
        return value.item()

    def weighing_step(model, optimizer, batch, device):
        own = (batch[1] >= 0).sum()
        torch.distributed.all_reduce(joined := own.clone())
        value = loss(model(batch[0]), batch[1]) * own * torch.distributed.get_world_size() / joined
        optimizer.zero_grad()
        value.backward()
        optimizer.step()
        return value.item()

    def sentences():
        return TensorDataset(*joining.sentences({counts}))
"""


def workload(loss, counts, own_step=False):
    """Returns the arguments of `configs.write_job`."""
    changes = "make_dataset=sentences, make_val_dataset=None, make_model=joining.tagger, "
    changes += "make_optimizer=with_loss, loss_fn=loss"
    code = WORKLOAD.format(
        loss=f"joining.LOSSES[{loss!r}]" if loss else "joining.Tempered()", counts=counts
    )
    return changes + ", train_step=tagging_step" * own_step, code


def expected(loss, counts, epochs, max_norm=None):
    """Returns what that workload gives in one process, with all its data in one batch."""
    model, loss_fn = tagger(), LOSSES[loss] if loss else Tempered()
    optimizer = torch.optim.SGD([*model.parameters(), *(() if loss else loss_fn.parameters())], 0.1)
    losses = plain_loop(model, loss_fn, [sentences(counts)] * epochs, optimizer, max_norm)
    return {"weights": model.state_dict(), "training_loss": losses}


def assert_joined(result, wanted, tolerance=2e-5):
    result = {key: result[key] for key in wanted}
    torch.testing.assert_close(result, wanted, rtol=tolerance, atol=tolerance)
