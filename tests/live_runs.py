"""What the tests of a tuned run share."""

import json

import torch

import autotrainer
from support import conv_net, image_loader, next_random_numbers, plain_step, seed_everything


def eagerly(**options):
    """Enables tuning for a run that is expected to be long, which affords every trial at once."""
    usual = {"amp": False, "compile": False, "cache": False, "expected_steps": 10**9}
    return autotrainer.enable(**{**usual, **options})


def report():
    return json.loads(autotrainer.last_report().to_json())


def row_of(label):
    return next(row for row in report()["trials"] if label in row["label"])


def train(model, optimizer, loader, steps):
    losses = []
    while len(losses) < steps:
        for batch in loader:
            losses.append(plain_step(model, optimizer, *batch))
            if len(losses) == steps:
                break
    return losses


def ending_of(make_model=conv_net, steps=12):
    """Trains from a seed, and returns the model with all else that a user could compare."""
    seed_everything()
    model, loader = make_model(), image_loader(32)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    losses = train(model, optimizer, loader, steps)
    return model, (losses, model.state_dict(), next_random_numbers())


def assert_same_ending(ours, stock, tolerance=1e-4):
    torch.testing.assert_close(ours[:2], stock[:2], rtol=tolerance, atol=tolerance)
    assert ours[2] == stock[2]
