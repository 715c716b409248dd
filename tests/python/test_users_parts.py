"""Our loops take the batches, losses, hooks, optimizers and paths that a plain loop takes."""

import copy
import functools
import sys

import lightning
import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, mse_loss
from torch.utils.data import DataLoader, TensorDataset

import autotrainer
import autotrainer.lightning
from autotrainer._model._copying._copies import copy_of
from support import assert_same_weights

X = torch.randn(32, 4, generator=torch.Generator().manual_seed(0))
Y = X[:, :3].argmax(1)
SPACE = {"lr": ("categorical", [0.05]), "weight_decay": ("categorical", [0.0])}
ONE_RECIPE = {"space": SPACE, "lr_scaling": "none", "trials": 1, "epochs_per_trial": 1}

train = functools.partial(autotrainer.train, epochs=2, lr=0.05)


def loader(*tensors, size=16):
    return DataLoader(TensorDataset(*tensors or (X, Y)), size)


def keyed(**columns):
    rows = zip(*columns.values(), strict=True)
    return DataLoader([dict(zip(columns, row, strict=True)) for row in rows], 16)


def fit(model, data=None, **options):
    data = data or loader()
    options = {**ONE_RECIPE, "epochs": 2, "patience": None, "sanity": False, **options}
    return autotrainer.fit(model, data, data, **options)[0]


def by_hand(model, loss_of, data=None):
    """Trains the model as `fit` above does."""
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    for batch in [*(data or loader())] * 2:
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()
    return model


def usual(model, batch):
    return cross_entropy(model(batch[0]), batch[1])


def made(kind, *arguments):
    torch.manual_seed(0)
    return kind(*arguments)


class Named(nn.Linear):
    def forward(self, x):
        return super().forward(x)


class Whole(nn.Linear):
    def forward(self, sample):
        return super().forward(sample["image"])


class Pair(nn.Linear):
    def forward(self, a, b):
        return super().forward(a + b)


def test_a_target_under_an_unknown_key_is_refused():
    model, data = Named(4, 3), keyed(x=X, grade=Y)
    batch, optimizer = next(iter(data)), torch.optim.SGD(model.parameters(), 1)
    for call in (
        lambda: autotrainer.evaluate(model, data),
        lambda: autotrainer.train_step(model, None, batch, None, optimizer),
        lambda: autotrainer.autotune(model, batch, cache=False),
        lambda: train(model, data),
    ):
        with pytest.raises((ValueError, RuntimeError), match="keys 'labels', 'label', 'targets'"):
            call()
    score = autotrainer.evaluate(model, data, loss_fn=lambda output: output.square().mean())
    assert score == pytest.approx(model(X).square().mean().item())


@pytest.mark.parametrize("kind", [nn.Linear, Named, Whole])
def test_a_mapping_need_not_have_the_name_of_the_one_argument(kind):
    data = keyed(id=range(32), image=X, label=Y)
    assert_same_weights(fit(made(kind, 4, 3), data), by_hand(made(Named, 4, 3), usual), 1e-5)


def test_keys_that_could_mean_several_things_are_refused():
    with pytest.raises(TypeError, match=r"\['a', 'b', 'y'\] do not fit Named.forward"):
        autotrainer.evaluate(Named(4, 3), keyed(a=X, b=X, y=Y))


def test_autotune_takes_a_flat_batch():
    expected = cross_entropy((model := Pair(4, 3))(X, X), Y)
    tuned = autotrainer.autotune(model, (X, X, Y), budget=1e-3, cache=False)
    torch.testing.assert_close(tuned.step((X, X, Y)), expected)


class Perceptual(nn.Module):
    """Compares features, which a hook records, and has a weight of its own to learn."""

    def __init__(self, net):
        super().__init__()
        self.net, self.found, self.weight = net, {}, nn.Parameter(torch.zeros(()))
        net[-1].register_forward_hook(lambda _, __, output: self.found.update(features=output))

    def features(self, x):
        self.net(x[:, None])
        return self.found["features"]

    def forward(self, output, target):
        distance = mse_loss(self.features(output), self.features(target))
        return distance * self.weight.exp() - self.weight


@pytest.mark.parametrize(
    "run", [lambda model, data, loss: train(model, data, loss_fn=loss, lr=None), fit]
)
@pytest.mark.parametrize(
    "net",
    [
        lambda: nn.Sequential(nn.Linear(4, 4)).eval(),
        lambda: nn.Sequential(nn.Conv1d(1, 2, 1), nn.Conv1d(2, 2, 1)),
    ],
    ids=["in evaluation mode", "a whole network"],
)
def test_a_losss_network_is_left_alone_and_its_own_weight_trains(net, run, capsys):
    loss = Perceptual(net())
    before = copy.deepcopy(loss.net)
    run(nn.Linear(4, 4), loader(X, X), loss=loss)
    assert_same_weights(loss.net, before)
    assert loss.weight != 0
    printed = capsys.readouterr()
    assert "trained with the model: the loss's weight\n" in printed.out
    assert "not trained: the loss's net.0.weight, net.0.bias" in printed.err


def test_a_losss_head_trains():
    class Head(nn.Sequential):
        def forward(self, output, target):
            return cross_entropy(super().forward(output), target)

    before = copy.deepcopy(loss := Head(nn.Linear(3, 3), nn.Linear(3, 3)))
    train(nn.Linear(4, 3), loader(), loss_fn=loss)
    assert not any(map(torch.equal, loss.parameters(), before.parameters()))


class Entangled(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head, self.found = nn.Linear(4, 4), nn.Linear(4, 3), {}
        self.encoders = (lambda x: self.body(x),)
        self.body.register_forward_hook(lambda _, __, out, to=self.found: to.update(h=out))
        self.body.weight.register_hook(torch.tril)
        self.head.bias.register_post_accumulate_grad_hook(self.clear)

    def clear(self, _):
        self.head.bias.grad.zero_()

    def forward(self, x):
        self.encoders[0](x)
        return self.head(self.found["h"])


def test_the_copy_that_fit_trains_keeps_hooks_and_closures():
    def penalized(model):
        return lambda output, target: cross_entropy(output, target) + model.found["h"].abs().mean()

    model = made(Entangled)
    expected = by_hand(made(Entangled), lambda m, b: penalized(m)(m(b[0]), b[1]))
    assert_same_weights(fit(model, loss=penalized(model)), expected, 1e-5)
    assert (model.found, model.body.weight.grad) == ({}, None)


def test_a_copys_hook_still_records_outside_and_a_global_model_is_named(capsys):
    model, seen = nn.Linear(4, 3), []
    model.register_forward_hook(lambda *_: seen.append(1))
    model.decay = eval("lambda: net.weight.norm()", {"net": model})
    copy_of(model)(X)
    assert seen == [1]
    assert "reads the original through the global 'net'" in capsys.readouterr().err


def squeezing(output, target):
    return (output.squeeze(-1) - target).square().mean()


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("size", [1, 16])
@pytest.mark.parametrize(
    ("loss", "target", "plain"),
    [
        (squeezing, X[:, 0], squeezing),
        (lambda o, t: mse_loss(o[:, 0], t), X[:, 0], squeezing),
        (lambda o, t: (o - t).square().mean(), X[:, 0], squeezing),
        (nn.MSELoss(), X[:, 0].double(), squeezing),
        (
            lambda o, t: binary_cross_entropy_with_logits(o[:, 0], t),
            Y % 2,
            lambda o, t: binary_cross_entropy_with_logits(o[:, 0], t.float()),
        ),
    ],
    ids=["squeezes", "indexes", "broadcasts", "module", "needs the type"],
)
def test_targets_are_changed_only_for_a_loss_that_needs_it(loss, target, plain, size):
    data = loader(X, target, size=size)
    loss_fn = autotrainer.auto(model := nn.Linear(4, 1), data, loss=loss, lr=0.1)[3]
    assert loss_fn(model(X), target).item() == pytest.approx(plain(model(X), target).item())


class Regularized(nn.Linear):
    def forward(self, x, labels):
        logits = super().forward(x)
        penalty = self.weight.square().sum() * self.training
        return {"logits": logits, "loss": cross_entropy(logits, labels) + penalty}


class Detector(Regularized):
    def forward(self, x, labels):
        output = super().forward(x, labels)
        return {"loss": output["loss"]} if self.training else output["logits"]


@pytest.mark.parametrize("kind", [Regularized, Detector])
def test_a_models_loss_is_the_one_of_its_training_mode(kind):
    data = keyed(x=X, labels=Y)
    expected = by_hand(made(kind, 4, 3), lambda model, batch: model(**batch)["loss"], data)
    assert_same_weights(fit(made(kind, 4, 3), data), expected, 1e-5)


class Modal(torch.optim.SGD):
    """Steps at other weights than those that it returns, as schedule-free optimizers do."""

    is_training = False

    def train(self, mode=True):
        for parameter in self.param_groups[0]["params"]:
            parameter.data += mode - self.is_training
        self.is_training = mode

    def eval(self):
        self.train(False)

    def step(self, closure=None):
        assert self.is_training


def test_an_optimizers_modes_are_switched():
    optimizer = Modal((model := made(Named, 4, 3)).parameters())
    autotrainer.tune_batch_size(model, loader(), optimizer=optimizer, effective_batch_size=4)
    train(model, loader(), optimizer=optimizer)
    assert_same_weights(model, made(Named, 4, 3), 1e-6)


def test_an_optimizer_that_needs_a_closure_gets_one():
    def closure():
        optimizer.zero_grad()
        (loss := usual(plain, (X, Y))).backward()
        return loss

    plain, model = made(Named, 4, 3), made(Named, 4, 3)
    first = (optimizer := torch.optim.LBFGS(plain.parameters(), max_iter=3)).step(closure)
    ours = torch.optim.LBFGS(model.parameters(), max_iter=3)
    assert autotrainer.train_step(model, cross_entropy, X, Y, ours) == first
    assert_same_weights(model, plain)
    autotrainer.train(model, loader(size=32), optimizer=ours, epochs=3)
    assert usual(model, (X, Y)) < usual(plain, (X, Y))


def test_zero_grad_need_take_no_argument():
    class Wrapper(torch.optim.SGD):
        def zero_grad(self):
            super().zero_grad()

    model = Named(4, 3)
    autotrainer.train_step(model, None, X, Y, Wrapper(model.parameters()))
    assert model.weight.grad is None


def test_paths_mean_what_they_say(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    model = nn.Sequential(*[nn.Linear(4, 4)] * 2)
    train(model, loader(), save_path="~/m.safetensors", card="~/card.json")
    saved = safetensors.torch.load_file("home/m.safetensors")
    torch.testing.assert_close(saved, dict(model.state_dict()))
    for name in ("save_path", "checkpoint", "card"):
        with pytest.raises(ValueError, match="is a URL"):
            fit(model, **{name: "s3://bucket/m.pt"})
    assert sorted(p.name for p in tmp_path.rglob("*")) == ["card.json", "home", "m.safetensors"]


class Stateful(Named):
    def __init__(self):
        super().__init__(4, 3)
        self.register_buffer("seen", None)
        self.counts = {"rows": np.zeros(2, np.int16), "rate": np.float32(0.5)}

    def get_extra_state(self):
        return self.counts

    def set_extra_state(self, state):
        self.counts = state

    def forward(self, x):
        if self.training:
            self.seen = x[:1, 0] if self.seen is None else torch.cat([self.seen, x[:1, 0]])
            self.counts["rows"] += len(x)
        return super().forward(x)


def test_arrays_and_buffers_that_training_fills_are_returned_and_resumed(tmp_path):
    options = {"checkpoint": tmp_path / "run", "metric": lambda model, _: len(model.seen)}
    fit(Stateful(), epochs=1, **options)
    model = fit(Stateful(), **options)
    assert model.seen.tolist() == X[[0, 16, 0, 16], 0].tolist()
    assert repr(model.counts) == repr({"rows": np.full(2, 64, np.int16), "rate": np.float32(0.5)})


def test_state_that_could_not_be_resumed_is_named_when_it_is_saved(tmp_path, capsys):
    (model := Stateful()).counts["path"] = tmp_path
    fit(model, checkpoint=tmp_path / "run")
    assert "PosixPath, so no run can resume from it" in capsys.readouterr().err


def test_each_trial_begins_with_the_losss_plain_attributes():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.steps, self.weight, self.total = torch.zeros(()), np.float64(1), None

        def forward(self, output, target):
            if self.training:
                self.steps += 1
                self.weight /= 2
                self.total = (self.total or 0) + target.sum()
                self.late = getattr(self, "late", 0) + 1
            return cross_entropy(output, target)

    fit(Named(4, 3), loss=(loss := Counting()), trials=2, space={"lr": ("uniform", 0.01, 0.02)})
    assert (loss.steps, loss.weight, loss.total, loss.late) == (4, 1 / 16, 2 * Y.sum(), 4)


def test_arrays_may_be_reversed_or_in_a_float64_models_type():
    x, y = X.double().numpy()[::-1], Y.numpy()[::-1]
    single, double = train(made(Named, 4, 3), x, y), train(made(Named, 4, 3).double(), x, y)
    assert double.weight.dtype == torch.float64
    assert_same_weights(single, double.float(), 1e-5)


def test_the_overlap_is_that_of_the_models_inputs(capsys):
    def overlaps(model, first, second):
        autotrainer.tune(model, first, second, **ONE_RECIPE)
        return "overlap" in capsys.readouterr().err

    first, second = keyed(id=range(32), x=X, y=Y), keyed(id=range(32, 64), x=X, y=Y)
    assert autotrainer.sanity.overlap(first, second)
    assert overlaps(Named(4, 3), keyed(age=X + 1, x=X, y=Y), keyed(age=X + 2, x=X, y=Y))
    first, second = loader(X, X + 1, Y), loader(X, X + 2, Y)
    assert not autotrainer.sanity.overlap(first, second)
    assert not overlaps(Pair(4, 3), first, second)


def test_lightnings_finders_call_the_hooks_before_the_first_step(tmp_path, capsys):
    class Lit(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.lr = Named(4, 3), 1.0

        def train_dataloader(self):
            return loader()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), self.lr)

        def on_train_start(self):
            self.scale = 2
            self.logger.log_hyperparams({})

        def on_train_epoch_start(self):
            self.shift = 1

        def training_step(self, batch):
            return usual(self.net, batch) * self.scale + self.shift

    trainer = lightning.Trainer(default_root_dir=tmp_path, accelerator="cpu")
    assert autotrainer.lightning.tune_learning_rate(trainer, Lit()).learning_rate > 1e-3
    assert "on_train_start fails without the trainer's loggers" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("code", "runs"),
    [
        ("from os.path import *", False),
        ("from plain_helpers import *", False),
        ("class Proxy:\n    def __getattr__(self, name): pass", False),
        ("# It has no get_workload.", False),
        ("from jobs_beside import *", True),
        ("def __getattr__(name): raise AttributeError(name)", True),
    ],
)
def test_a_file_is_run_only_if_it_may_define_a_workload(code, runs, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "plain_helpers.py").write_text("from math import *")
    (tmp_path / "jobs_beside.py").write_text("def get_workload(): pass")
    (tmp_path / "script.py").write_text(f"{code}\nprint('trained')")
    with pytest.raises(ValueError, match="get_workload"):
        autotrainer.load_workload(tmp_path / "script.py")
    assert ("trained" in capsys.readouterr().out) == runs
