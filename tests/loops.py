"""Small training loops in the shapes of well-known scripts. None of them mentions autotrainer.

Each takes a number of steps, seeds itself, and returns an `Outcome`.
"""

import copy
import functools
import itertools
import random
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import clip_grad_norm_
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset

from support import next_random_numbers, seed_everything

LOOPS = {}


@dataclass
class Outcome:
    losses: list
    weights: list
    random_numbers: tuple


def loop(train):
    """Registers a function of a step count that returns its losses, and then its models."""

    @functools.wraps(train)
    def run(steps):
        seed_everything()
        losses, *models = train(steps)
        weights = [copy.deepcopy(model.state_dict()) for model in models]
        return Outcome(losses, weights, next_random_numbers())

    LOOPS[train.__name__] = run
    return run


def batches(loader, steps):
    """Yields this many batches, over as many epochs as that takes."""
    return itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), steps)


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def mlp(*widths):
    layers = [(nn.Linear(*pair), nn.Tanh()) for pair in itertools.pairwise(widths)]
    return nn.Sequential(*list(itertools.chain(*layers))[:-1])


def pictures(count, channels=1):
    labels = torch.randint(4, (count,))
    noise = torch.rand(count, channels, 12, 12)
    return TensorDataset(0.7 * noise + 0.1 * labels.view(-1, 1, 1, 1), labels)


def text(length, vocabulary):
    return torch.randint(1, 4, (length,)).cumsum(0) % vocabulary


@torch.no_grad()
def validation_loss(model, loader):
    model.eval()
    total = sum(F.cross_entropy(model(x), y).item() for x, y in loader)
    model.train()
    return total / len(loader)


@loop
def classifier(steps):
    """Validates and steps its scheduler after each epoch, whose last batch is short."""
    features = nn.Conv2d(1, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(0.25), nn.Flatten()
    model = nn.Sequential(*features, nn.Linear(8 * 5 * 5, 4))
    loader, held_out = DataLoader(pictures(150), 16, shuffle=True), DataLoader(pictures(40), 32)
    optimizer = torch.optim.Adadelta(model.parameters(), lr=0.5)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.8)
    losses = []
    for step, (x, y) in enumerate(batches(loader, steps), 1):
        losses.append(update(optimizer, F.cross_entropy(model(x), y)))
        if step % len(loader) == 0:
            losses.append(validation_loss(model, held_out))
            scheduler.step()
    return losses, model


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = mlp(144, 48, 2 * 6), mlp(6, 48, 144)

    def forward(self, x):
        mean, log_variance = self.encoder(x).chunk(2, dim=1)
        code = mean + torch.randn_like(mean) * (0.5 * log_variance).exp()
        return self.decoder(code).sigmoid(), mean, log_variance


@loop
def vae(steps):
    """Draws random numbers in its forward pass, and samples from one submodule between steps."""
    model, losses = Autoencoder(), []
    optimizer = torch.optim.Adam(model.parameters())
    for step, (x, _) in enumerate(batches(DataLoader(pictures(128), 32, shuffle=True), steps)):
        decoded, mean, log_variance = model(x.flatten(1))
        divergence = -0.5 * (1 + log_variance - mean**2 - log_variance.exp()).sum()
        error = F.binary_cross_entropy(decoded, x.flatten(1), reduction="sum")
        losses.append(update(optimizer, (error + divergence) / len(x)))
        if step % 10 == 0:
            with torch.no_grad():
                losses.append(model.decoder(torch.randn(4, 6)).square().mean().item())
    return losses, model


def adversaries():
    widen = nn.ConvTranspose2d(8, 8, 6, bias=False), nn.BatchNorm2d(8), nn.Tanh()
    narrow = nn.Conv2d(1, 8, 4, 2, 1, bias=False), nn.BatchNorm2d(8), nn.SiLU(inplace=True)
    generator = nn.Sequential(*widen, nn.ConvTranspose2d(8, 1, 4, 2, 1), nn.Sigmoid())
    return generator, nn.Sequential(*narrow, nn.Conv2d(8, 1, 6), nn.Flatten(0))


@loop
def gan(steps):
    """Calls the discriminator three times a step, and backpropagates through both models."""
    models, losses = adversaries(), []
    generator, discriminator = models
    optimizer_g, optimizer_d = (
        torch.optim.Adam(model.parameters(), 2e-4, betas=(0.5, 0.999)) for model in models
    )
    for real, _ in batches(DataLoader(pictures(128), 16, shuffle=True), steps):
        discriminator.zero_grad()
        F.softplus(-discriminator(real)).mean().backward()
        fake = generator(torch.randn(len(real), 8, 1, 1))
        F.softplus(discriminator(fake.detach())).mean().backward()
        optimizer_d.step()
        losses.append(update(optimizer_g, F.softplus(-discriminator(fake)).mean()))
    return losses, *models


def gradient_penalty(critic, real, fake):
    between = torch.lerp(real, fake, torch.rand(len(real), 1)).requires_grad_()
    (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
    return (slope.norm(dim=1) - 1).square().mean()


@loop
def wasserstein_gan(steps):
    """Steps its critic five times for each step of its generator, with a double backward pass."""
    generator, critic, losses = mlp(4, 32, 2), mlp(2, 32, 32, 1), []
    optimizer_g = torch.optim.RMSprop(generator.parameters(), lr=2e-4)
    optimizer_c = torch.optim.RMSprop(critic.parameters(), lr=2e-4)
    for _ in range(steps):
        for _ in range(5):
            real, fake = 2 + torch.randn(32, 2), generator(torch.randn(32, 4)).detach()
            # The softplus keeps the last bias's gradient from being only rounding noise.
            distance = F.softplus(critic(fake)).mean() - critic(real).mean()
            losses.append(update(optimizer_c, distance + gradient_penalty(critic, real, fake)))
        critic.requires_grad_(False)
        losses.append(update(optimizer_g, -critic(generator(torch.randn(32, 4))).mean()))
        critic.requires_grad_(True)
    return losses, generator, critic


class WordModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(50, 24), nn.Linear(24, 50)
        self.lstm = nn.LSTM(24, 24, num_layers=2, dropout=0.2)
        self.head.weight = self.embedding.weight

    def forward(self, words, state):
        output, state = self.lstm(self.embedding(words), state)
        return self.head(output).flatten(0, 1), state


@loop
def truncated_lstm(steps):
    """Carries its state from step to step, and updates its weights without an optimizer."""
    model, state, losses = WordModel(), None, []
    words = text(8 * (10 * steps + 1), 50).view(8, -1).t().contiguous()
    for start in range(0, 10 * steps, 10):
        model.zero_grad()
        logits, state = model(words[start : start + 10], state)
        loss = F.cross_entropy(logits, words[start + 1 : start + 11].flatten())
        loss.backward()
        clip_grad_norm_(model.parameters(), 0.25)
        for parameter in model.parameters():
            parameter.data.add_(parameter.grad, alpha=-1.0)
        state = tuple(part.detach() for part in state)
        losses.append(loss.item())
    return losses, model


class GraphNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Parameter(0.2 * torch.randn(40, 16))
        self.second = nn.Linear(16, 4)

    def forward(self, features, adjacency):
        hidden = torch.sparse.mm(adjacency, torch.mm(features, self.first)).tanh()
        hidden = F.dropout(hidden, 0.5, self.training)
        return torch.sparse.mm(adjacency, self.second(hidden)).log_softmax(1)


@loop
def graph(steps):
    """Takes the same sparse inputs at every step, and evaluates after each."""
    edges = (torch.rand(120, 120) < 0.03) + torch.eye(120)
    inputs = (torch.rand(120, 40) < 0.1).float().to_sparse(), F.normalize(edges, p=1).to_sparse()
    model, labels, losses = GraphNetwork(), torch.randint(4, (120,)), []
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4)
    for _ in range(steps):
        losses.append(update(optimizer, F.nll_loss(model.train()(*inputs)[:80], labels[:80])))
        with torch.no_grad():
            losses.append(F.nll_loss(model.eval()(*inputs)[80:], labels[80:]).item())
    return losses, model


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 16), nn.Dropout(0.3), nn.Tanh(), nn.Linear(16, 2))
        self.log_probabilities = []

    def forward(self, state):
        return self.layers(state).softmax(-1)


def play_episode(policy):
    """Walks along a line, until the walker strays too far or time runs out."""
    position = np.random.uniform(-1, 1)
    for moment in range(random.randint(5, 20)):
        choice = torch.distributions.Categorical(policy(torch.tensor([[position, moment / 20]])))
        action = choice.sample()
        policy.log_probabilities.append(choice.log_prob(action))
        position += action.item() - 0.5
        if abs(position) > 1.5:
            break


@loop
def reinforce(steps):
    """Calls its model a varying number of times for each step, and keeps tensors on it."""
    policy, losses = Policy(), []
    optimizer = torch.optim.Adam(policy.parameters(), lr=0.01)
    for _ in range(steps):
        play_episode(policy)
        taken = torch.cat(policy.log_probabilities)
        returns = torch.arange(len(taken), 0, -1) / 10
        losses.append(update(optimizer, -(taken * returns).sum()))
        policy.log_probabilities.clear()
    return losses, policy


class Extrapolator(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.LSTMCell(1, 6), nn.Linear(6, 1)

    def forward(self, series):
        state, outputs = None, []
        for value in series.split(1, dim=1):
            state = self.cell(value, state)
            outputs.append(self.head(state[0]))
        return torch.cat(outputs, dim=1)


@loop
def lbfgs(steps):
    """Runs in fp64, and its optimizer calls a closure several times in each step."""
    series = torch.sin(torch.arange(7) / 2 + 6 * torch.rand(16, 1)).double()
    model, losses = Extrapolator().double(), []
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=3, history_size=5)

    def closure():
        optimizer.zero_grad()
        penalty = sum(parameter.square().sum() for parameter in model.parameters())
        loss = F.mse_loss(model(series[:, :-1]), series[:, 1:]) + 1e-3 * penalty
        loss.backward()
        losses.append(loss.item())
        return loss

    for _ in range(steps):
        optimizer.step(closure)
    return losses, model


class Attention(nn.Module):
    def __init__(self, causal):
        super().__init__()
        self.norm, self.causal = nn.LayerNorm(32), causal
        self.query, self.key, self.value = (nn.Linear(32, 32, bias=False) for _ in range(3))
        self.mlp = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32), nn.Dropout(0.1))

    def forward(self, x, mask=None):
        normal = self.norm(x)
        parts = (layer(normal) for layer in (self.query, self.key, self.value))
        heads = [part.unflatten(2, (2, 16)).transpose(1, 2) for part in parts]
        mixed = F.scaled_dot_product_attention(*heads, mask, 0.1 * self.training, self.causal)
        x = x + mixed.transpose(1, 2).flatten(2)
        return x + self.mlp(x)


class Gpt(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(40, 32), nn.Embedding(16, 32)
        self.blocks = nn.Sequential(Attention(causal=True), Attention(causal=True))
        self.head = nn.Linear(32, 40)

    def forward(self, tokens, targets):
        logits = self.head(self.blocks(self.tokens(tokens) + self.positions(torch.arange(16))))
        return logits, F.cross_entropy(logits.flatten(0, 1), targets.flatten())


@loop
def gpt(steps):
    """Accumulates and clips, sets its own learning rate, and cuts batches without a loader."""
    model, tokens, losses = Gpt(), text(2000, 40), []
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0.1)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = 1e-3 * min(1, (step + 1) / 10)
        for _ in range(2):
            block = torch.stack([tokens[at : at + 17] for at in torch.randint(1983, (4,))])
            _, loss = model(block[:, :-1], block[:, 1:])
            (loss / 2).backward()
            losses.append(loss.item())
        clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)
    return losses, model


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.dropout = base, nn.Dropout(0.1)
        self.down, self.up = nn.Linear(32, 4, bias=False), nn.Linear(4, 32, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.base(x) + 2 * self.up(self.down(self.dropout(x)))


class TextClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.block = nn.Embedding(40, 32), Attention(causal=False)
        self.head = nn.Linear(32, 2)

    def forward(self, *, tokens, mask, labels):
        logits = self.head(self.block(self.tokens(tokens), mask[:, None, None])[:, 0])
        return {"loss": F.cross_entropy(logits, labels), "logits": logits}


def pad(texts):
    tokens = pad_sequence(texts, batch_first=True)
    return {"tokens": tokens, "mask": tokens != 0, "labels": tokens[:, 1] % 2}


@loop
def adapters(steps):
    """Trains low-rank adapters on a frozen base, with padded batches passed by keyword."""
    model = TextClassifier().requires_grad_(False)
    model.block.query, model.block.value = Adapted(model.block.query), Adapted(model.block.value)
    model.head.requires_grad_(True)
    texts = [torch.randint(1, 40, (random.randint(3, 20),)) for _ in range(100)]
    loader = DataLoader(texts, 8, shuffle=True, collate_fn=pad)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
    return [update(optimizer, model(**batch)["loss"]) for batch in batches(loader, steps)], model


class LookingAhead:
    """Wraps a loader, normalizes its images, and fetches each batch a step before it is used."""

    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        ready = None
        for images, labels in self.loader:
            if ready:
                yield ready
            ready = images.sub_(0.5).div_(0.25), labels
        yield ready


@torch.no_grad()
def update_average(average, model):
    for old, new in zip(average.state_dict().values(), model.state_dict().values(), strict=True):
        old.copy_(old.lerp(new, 0.1) if old.is_floating_point() else new)


@loop
def recipe(steps):
    """Uses mixup and a wrapped loader, and validates a moving average of its model."""
    features = nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.SiLU(), nn.AdaptiveAvgPool2d(1)
    model, average, losses = nn.Sequential(*features, nn.Flatten(), nn.Linear(8, 4)), None, []
    loader = LookingAhead(DataLoader(pictures(128, 3), 16, shuffle=True, drop_last=True))
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, nesterov=True)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for step, (x, y) in enumerate(batches(loader, steps)):
        share, targets = float(np.random.beta(0.4, 0.4)), F.one_hot(y, 4).float()
        x, targets = x.lerp(x.flip(0), share), targets.lerp(targets.flip(0), share)
        losses.append(update(optimizer, F.cross_entropy(model(x), targets, label_smoothing=0.1)))
        scheduler.step()
        if step % 20 == 19 or average is None:  # Copies are made while the tuner is at work.
            average = copy.deepcopy(model)
        update_average(average, model)
        if step % 8 == 7:
            losses.append(validation_loss(average, [(x, y)]))
    return losses, model, average
