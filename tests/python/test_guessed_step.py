"""A script that works without `prepare(autotune=True)` works with it, measured where possible."""

import copy

import lightning
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import autotrainer
from support import assert_same_weights, trial_with

pytestmark = pytest.mark.usefixtures("no_compiler")


class Plain(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)

    def forward(self, x):
        return super().forward(x)


class Forwarding(Plain):
    def forward(self, x, **options):
        return super().forward(x, **options)


class TakesBatch(Plain):
    def forward(self, batch):
        return super().forward(batch["left"] + batch["right"])


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 3, batch_first=True)

    def forward(self, x, state):
        return self.lstm(x, state)


class NeedsState(Recurrent):
    def init_hidden(self, size):
        return torch.zeros(1, size, 3), torch.zeros(1, size, 3)

    def forward(self, x, state):
        return self.lstm(x, tuple(part.detach() for part in state))


class Detector(Plain):
    def forward(self, x, targets=None):
        assert targets is not None, "targets are needed in training"
        return {"class": cross_entropy(super().forward(x), targets)}


class WithoutForward(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Plain()

    def training_step(self, batch, _):
        self.log("loss", loss := cross_entropy(self.net(batch[0]), batch[1]))
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.1)


class Modal(torch.optim.SGD):
    """Steps only in its training mode, as schedule-free optimizers do."""

    is_training = False

    def train(self):
        self.is_training = True

    def step(self, closure=None):
        assert self.is_training, "call optimizer.train() first"
        return super().step(closure)


class Sharp(torch.optim.SGD):
    """Needs the closure that its signature calls optional, as sharpness-aware optimizers do."""

    def step(self, closure=None):
        assert closure is not None, "it needs a closure"
        return super().step(closure)


class Scheduled(torch.optim.SGD):
    def step(self, closure=None, *, epoch):
        return super().step(closure)


def pair(*shape, dtype=torch.float32):
    return lambda i: (torch.randn(shape).mul(9).abs().to(dtype), i % 3)


def filters(channels):
    return lambda: nn.Sequential(nn.Conv2d(channels, 3, 2), nn.Flatten())


def sequence(i):
    return torch.randn(5, 4), torch.full((5,), i % 3)


def keyed(*names):
    return lambda i: {"id": i, "path": str(i), **{n: torch.randn(4) for n in names}, "y": i % 3}


def usual(model, batch):
    return cross_entropy(model(batch[0].float()), batch[1])


def flat(x, y):
    return x.flatten(1), y


def of_tokens(state):
    return lambda m, b: cross_entropy(m(b[0], state(m))[0].flatten(0, 1), b[1].flatten())


def train(kind, sample, loss, optimizer_kind=torch.optim.SGD, step=None, **options):
    """Runs a script, with `prepare` if there are options for it, and returns its model."""
    torch.manual_seed(0)
    model, loader = kind(), DataLoader([sample(i) for i in range(8)], 4, shuffle=True)
    optimizer = optimizer_kind(model.parameters(), 0.01)
    if options:
        model, loader, optimizer = autotrainer.prepare(
            model, loader, optimizer, amp=False, **options
        )
    getattr(optimizer, "train", int)()
    for batch in loader:

        def closure(batch=batch):
            optimizer.zero_grad()
            loss(model, batch).backward()

        optimizer.step(closure, **step or {})
    return model


SCRIPTS = {
    "id key": (Plain, keyed("x"), lambda m, b: cross_entropy(m(b["x"]), b["y"])),
    "other names": (Plain, keyed("image"), lambda m, b: cross_entropy(m(b["image"]), b["y"])),
    "keywords": (Forwarding, keyed("x"), lambda m, b: cross_entropy(m(b["x"]), b["y"])),
    "whole batch": (TakesBatch, keyed("left", "right"), lambda m, b: cross_entropy(m(b), b["y"])),
    "float64": (Plain, pair(4, dtype=torch.float64), usual),
    "pixels": (Plain, pair(2, 2, dtype=torch.uint8), lambda m, b: usual(m, flat(*b))),
    "no channel": (filters(1), pair(2, 2), lambda m, b: usual(m, (b[0][:, None], b[1]))),
    "channels last": (filters(3), pair(2, 2, 3), lambda m, b: usual(m, (b[0].movedim(3, 1), b[1]))),
    "packed ids": (
        lambda: nn.EmbeddingBag(4, 3),
        lambda i: (torch.randint(4, (2,), dtype=torch.int16), i % 3),
        lambda m, b: cross_entropy(m(b[0].long()), b[1]),
    ),
    "index first": (Plain, lambda i: (i, *pair(4)(i)), lambda m, b: usual(m, b[1:])),
    "views": (Plain, lambda i: (list(torch.rand(2, 4)), 0), lambda m, b: usual(m, (b[0][1], b[1]))),
    "no forward": (WithoutForward, pair(4), lambda m, b: usual(m.net, b)),
    "state": (Recurrent, sequence, of_tokens(lambda _: None)),
    "initial state": (NeedsState, sequence, of_tokens(lambda m: m.init_hidden(4))),
    "own losses": (Detector, pair(4), lambda m, b: m(*b)["class"]),
    "optimizer's mode": (Plain, pair(4), usual, Modal),
    "closure": (Plain, pair(4), usual, Sharp),
}  # fmt: skip


@pytest.mark.parametrize("loss_fn", [None, cross_entropy], ids=["inferred", "given"])
@pytest.mark.parametrize("name", SCRIPTS)
def test_a_working_script_is_measured_and_trains_as_stock(name, loss_fn, capsys):
    if name == "own losses" and loss_fn:
        loss_fn = lambda output: output["class"]  # noqa: E731
    model = train(*SCRIPTS[name], autotune=0.3, loss_fn=loss_fn)
    assert capsys.readouterr().err == ""
    assert autotrainer.last_report().trials[0].ms_per_step > 0
    assert_same_weights(model, train(*SCRIPTS[name]), tolerance=1e-5)


def test_a_guess_is_named(capsys):
    train(*SCRIPTS["float64"], autotune=0.1)
    assert "trials cast the batch to torch.float32\n" in capsys.readouterr().out


def narrowed(model, batch):
    return usual(model, (batch[0][:, :4], batch[1]))


@pytest.mark.parametrize(
    ("script", "options", "cause", "remedy"),
    [
        (
            (Plain, pair(6, dtype=torch.float64), narrowed),
            {},
            "shapes cannot be multiplied (4x6 and 4x3)",
            "Move what the loop does to a batch into the data set",
        ),
        (
            (Plain, pair(4), usual),
            {"loss_fn": lambda output, target: output.nope},
            "loss_fn(output, target) fails in a trial step (AttributeError: 'Tensor' object",
            "Correct it",
        ),
        (
            (Plain, pair(4), usual, Scheduled, {"epoch": 0}),
            {},
            "the optimizer's step fails in a trial step (TypeError: Scheduled.step() missing",
            "Leave the optimizer out",
        ),
        ((lambda: nn.LazyLinear(3), pair(4), usual), {}, "lazy parameters", "Run one batch"),
        (
            (lambda: nn.ModuleList([Plain()]), pair(4), lambda m, b: usual(m[0], b)),
            {},
            'missing the required "forward"',
            "Give it a forward",
        ),
    ],
    ids=["model", "loss", "optimizer", "lazy", "no forward"],
)
def test_a_step_that_no_guess_fits_is_tuned_live(script, options, cause, remedy, capsys):
    model = train(*script, autotune=True, **options)
    (warning,) = capsys.readouterr().err.splitlines()
    assert "own steps are tuned instead" in warning
    assert cause in warning
    assert remedy in warning
    assert ("loss_fn" in warning) == ("loss_fn" in options)
    assert autotrainer.last_report().steps > 0
    autotrainer.disable()
    assert_same_weights(model, train(*script), 1e-6)


def test_a_data_set_that_needs_its_epoch_first_is_tuned_live(capsys):
    class ByEpoch(TensorDataset):
        def __getitem__(self, index):
            return self.tensors[0][index] + self.epoch

    _, loader = autotrainer.prepare(Plain(), DataLoader(ByEpoch(torch.ones(2)), 2), autotune=True)
    (warning,) = capsys.readouterr().err.splitlines()
    assert "cannot make a batch yet (AttributeError: 'ByEpoch' object has no attribute" in warning
    loader.dataset.epoch = 2
    assert [batch.tolist() for batch in loader] == [[3, 3]]


def test_the_step_of_autotune_drops_spare_keys_and_guesses_nothing_else(capsys):
    class Spare(Plain):
        pass

    model, batch = Spare(), next(iter(DataLoader([keyed("x")(i) for i in range(4)], 4)))
    expected = cross_entropy(model(batch["x"]), batch["y"])
    torch.testing.assert_close(
        autotrainer.autotune(model, batch, budget=1e-3).step(batch), expected
    )
    assert (
        capsys.readouterr().out.count("Spare.forward does not take the batch's 'id', 'path'") == 1
    )
    with pytest.raises(RuntimeError, match=r"dtype.*Convert the batch to the model's types"):
        autotrainer.autotune(model, (batch["x"].double(), batch["y"]))


@pytest.mark.filterwarnings("ignore")
def test_no_fused_optimizer_is_announced_where_a_trainer_builds_its_own(monkeypatch, capsys):
    def fitted(module):
        options = {"max_epochs": 1, "barebones": True, "accelerator": "cpu"}
        lightning.Trainer(**options).fit(module, loader)
        return module

    module, loader = WithoutForward(), DataLoader([pair(4)(i) for i in range(8)], 4)
    stock = fitted(copy.deepcopy(module))
    autotrainer.prepare(module, loader, module.configure_optimizers(), autotune=1, amp=False)
    trial = trial_with(autotrainer.last_report(), "fused optimizer")
    assert (trial.status, trial.reason[:24]) == ("skipped", "a Trainer builds its own")
    assert_same_weights(fitted(module), stock, tolerance=1e-6)
    monkeypatch.setenv("AUTOTRAINER_ONLY", "fused_optimizer")
    assert not autotrainer.quick_optimize(module).config.fused_optimizer
    assert "fused_optimizer is ignored: a Trainer" in capsys.readouterr().err
    module.held = module.configure_optimizers()
    assert autotrainer.autotune(module, torch.ones(1), optimizer=module.held).config.fused_optimizer
