"""Our loops treat frozen modules, losses and batches as the user's own loop would."""

import copy
import functools

import lightning
import optuna
import pytest
import torch
import transformers
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import prune
from torch.utils.data import DataLoader, TensorDataset

import autotrainer
import autotrainer.lightning
import joining
from autotrainer import _core
from autotrainer._recipes import _state_file
from configs import assert_close, trained
from joining import Tempered, tagger
from support import assert_same_weights

QUICK = {"trials": 2, "epochs_per_trial": 1}
ONE_RECIPE = {"space": {"lr": ("categorical", [0.05])}, "lr_scaling": "none", "trials": 1}


def loader(size=16):
    inputs = torch.randn(32, 4, generator=torch.Generator().manual_seed(0)) + 1
    return DataLoader(TensorDataset(inputs, inputs[:, :3].argmax(1)), size)


def fine_tuned(is_loaded=False):
    torch.manual_seed(0)
    backbone = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout())
    model = nn.Sequential(backbone.requires_grad_(False).eval(), nn.BatchNorm1d(8), nn.Linear(8, 3))
    return model.eval() if is_loaded else model


def replayed(model, tmp_path):
    autotrainer.train(
        copy.deepcopy(model), loader(), epochs=1, lr=0.01, card=tmp_path / "card.json"
    )
    return autotrainer.replay(tmp_path / "card.json", model, loader()).model


RUNS = {
    "train": lambda model, _: autotrainer.train(model, loader(), epochs=2),
    "fit": lambda model, _: autotrainer.fit(model, loader(), loader(), epochs=2, **QUICK)[0],
    "tune": lambda model, _: autotrainer.tune(model, loader(), loader(), **QUICK)[0],
    "replay": replayed,
}


@pytest.mark.parametrize("is_loaded", [False, True], ids=["mixed", "wholly in eval"])
@pytest.mark.parametrize("run", RUNS)
def test_a_frozen_backbone_stays_in_eval_mode_and_the_rest_trains(run, is_loaded, tmp_path, capsys):
    result = RUNS[run](fine_tuned(is_loaded), tmp_path)
    assert_same_weights(result[0], fine_tuned()[0])
    assert result[1].num_batches_tracked > 0
    assert [m.training for m in result.modules()] == [
        m.training for m in fine_tuned(is_loaded).modules()
    ]
    assert "left in evaluation mode: 0\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    "probe",
    [
        lambda model: autotrainer.find_lr(model, loader(), None, num_iters=3),
        lambda model: autotrainer.tune_batch_size(model, loader(), effective_batch_size=4),
    ],
    ids=["find_lr", "tune_batch_size"],
)
def test_probes_keep_the_backbone_in_eval_mode(probe, capsys):
    model = fine_tuned(is_loaded=True)
    # A probe undoes what a hook records, but not what it prints.
    model.register_forward_hook(lambda m, *_: print("backbone", m[0][1].training, m[1].training))
    probe(model)
    printed = capsys.readouterr().out
    assert "backbone False True" in printed
    assert "backbone True" not in printed


def test_a_config_run_keeps_the_users_modes(tmp_path):
    code = """
        def with_fixed_statistics():
            return nn.Sequential(nn.BatchNorm1d(4).eval(), nn.BatchNorm1d(4), nn.Linear(4, 3))
    """
    weights = trained(tmp_path, "make_model=with_fixed_statistics", code, epochs=2)["weights"]
    assert (weights["0.num_batches_tracked"], weights["1.num_batches_tracked"]) == (0, 24)
    assert weights["0.bias"].abs().sum() > 0


def test_a_pretrained_model_inside_another_trains_and_a_models_own_train_is_called():
    class Loaded(nn.BatchNorm1d):
        save_pretrained = transformers.PreTrainedModel.save_pretrained

    class Model(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)
            self[1].eval()
            return self

    model = Model(Loaded(4).eval(), nn.BatchNorm1d(4), nn.Linear(4, 3))
    autotrainer.train(model, loader(), epochs=1, lr=0.01)
    assert (model[0].num_batches_tracked, model[1].num_batches_tracked) == (2, 0)


def by_hand(epochs, rate, factor=lambda step: 1):
    """Returns the model and the loss after our recipe's AdamW, in a loop of stock PyTorch."""
    model, loss = tagger(), Tempered()
    both = [*model.parameters(), *loss.parameters()]
    groups = [
        {"params": [p for p in both if p.dim() > 1], "weight_decay": 0.01},
        {"params": [p for p in both if p.dim() == 1], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, rate)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
    for batch in [*loader()] * epochs:
        joining.plain_loop(model, loss, [batch], optimizer)
        schedule.step()
    return model, loss


def assert_same_pair(first, second):
    for one, other in zip(first, second, strict=True):
        assert_same_weights(one, other, 1e-5)
    assert (first[1].scale - 1).abs().min() > 1e-3


def test_train_trains_the_loss_and_ignores_earlier_gradients():
    model, loss = tagger(), Tempered()
    model(torch.ones(4)).sum().backward()
    autotrainer.train(model, loader(), epochs=3, lr=0.05, loss_fn=loss)
    recipe = _core.standard_recipe()
    assert_same_pair((model, loss), by_hand(3, 0.05, lambda step: recipe.lr_factor(step, 6)))


def test_auto_gives_an_optimizer_that_has_the_losss_parameters():
    loss = Tempered()
    model, batches, optimizer, loss_fn, _ = autotrainer.auto(
        tagger(), loader(), loss=loss, lr=0.05, schedule=False
    )
    joining.plain_loop(model, loss_fn, batches, optimizer)
    assert_same_pair((model, loss), by_hand(1, 0.05))


def test_find_lr_leaves_the_loss_alone():
    autotrainer.find_lr(tagger(), loader(), loss := Tempered(), num_iters=5)
    assert (loss.scale.tolist(), loss.scale.grad) == ([1, 1, 1], None)


def test_fit_returns_the_loss_of_the_best_epoch():
    scores, loss = iter([0, 0, 0, 1, 3, 2, 2]), Tempered()
    options = {"epochs": 4, "epochs_per_trial": 5, "metric": lambda *_: next(scores), **ONE_RECIPE}
    model, *_ = autotrainer.fit(tagger(), loader(), loader(), loss=loss, **options)
    assert_same_pair((model, loss), by_hand(2, 0.05))


def test_each_trial_begins_with_the_loss_as_it_was_given():
    loss, space = Tempered(), {"lr": ("categorical", [0.05, 0.01, 0.02])}
    options = {**ONE_RECIPE, "space": space, "trials": 3, "epochs_per_trial": 2}
    options["pruner"] = optuna.pruners.NopPruner()
    model, best, study = autotrainer.tune(tagger(), loader(), loader(), loss=loss, **options)
    assert_same_pair((model, loss), by_hand(2, best["lr"]))
    for trial in study.trials:
        plain, plain_loss = by_hand(2, trial.params["lr"])
        inputs, labels = loader().dataset.tensors
        assert trial.value == pytest.approx(plain_loss(plain(inputs), labels).item(), abs=1e-5)


class Annealed(Tempered):
    """Counts its steps, and fails at one of them as a crash would."""

    fails_at = None

    def __init__(self):
        super().__init__()
        self.steps = 0

    def forward(self, output, labels):
        self.steps += self.training
        if self.steps == Annealed.fails_at:
            raise KeyboardInterrupt
        return super().forward(output * (1 + self.steps / 10), labels)


def test_a_resumed_fit_goes_on_with_the_losss_state(tmp_path, monkeypatch):
    def fitted(**options):
        loss = Annealed()
        options.update(ONE_RECIPE, epochs=4, epochs_per_trial=1, loss=loss)
        return autotrainer.fit(tagger(), loader(), loader(), **options)[0], loss

    monkeypatch.setattr(Annealed, "fails_at", 6)
    with pytest.raises(KeyboardInterrupt):
        fitted(checkpoint=tmp_path / "run.ckpt")
    monkeypatch.undo()
    resumed = fitted(checkpoint=tmp_path / "run.ckpt")
    assert_same_pair(resumed, fitted())
    assert resumed[1].steps == 8


def test_a_checkpoint_without_the_losss_state_resumes(tmp_path, monkeypatch):
    def as_before(saved, read=_state_file.read):
        state = {key: part for key, part in read(saved).items() if "loss" not in key}
        state["optimizer"] = {k: v for k, v in state["optimizer"].items() if k[0] != "#"}
        return state

    options = {"checkpoint": tmp_path / "run.ckpt", **ONE_RECIPE}
    first, *_ = autotrainer.fit(tagger(), loader(), loader(), loss=Tempered(), epochs=2, **options)
    monkeypatch.setattr(_state_file, "read", as_before)
    loss = Tempered()
    same, *_ = autotrainer.fit(tagger(), loader(), loader(), loss=loss, epochs=2, **options)
    assert_same_weights(same, first)
    assert loss.scale.tolist() == [1, 1, 1]
    autotrainer.fit(tagger(), loader(), loader(), loss=loss, epochs=3, **options)
    assert (loss.scale != 1).all()


def test_a_config_run_trains_and_resumes_a_loss(tmp_path):
    job = joining.workload(None, [1, 7, 3])
    keys = {"batch_size": 2, "gradient_accumulation_steps": 2, "max_grad_norm": 0.2}
    trained(tmp_path, *job, epochs=2, **keys)
    joining.assert_joined(
        trained(tmp_path, *job, **keys), joining.expected(None, [1, 7, 3], 3, 0.2)
    )


def test_a_loss_that_holds_the_model_holds_its_copy_in_fit():
    class Penalized(nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, output, labels):
            return cross_entropy(output, labels) + 100 * self.model[0].weight.square().sum()

    model = tagger()
    options = {"epochs": 5, "loss": Penalized(model), **ONE_RECIPE}
    result, *_ = autotrainer.fit(model, loader(), loader(), **options)
    assert result[0].weight.norm() < 0.5 * model[0].weight.norm()
    assert_same_weights(model, tagger())


def test_parameters_that_no_optimizer_holds_are_named(tmp_path, capsys):
    model, loss, train = (
        tagger(),
        Tempered(),
        functools.partial(autotrainer.train, epochs=1, lr=0.1),
    )
    train(model, loader(), loss_fn=loss)
    assert not capsys.readouterr().err
    train(model, loader(), loss_fn=loss, optimizer=torch.optim.SGD(model.parameters(), 0.1))
    train(model, loader(), loss_fn=lambda *pair: loss(*pair))
    assert capsys.readouterr().err.count("shape [3] that this run does not train") == 2
    changes, code = joining.workload(None, [1, 7])
    trained(tmp_path, changes.replace("with_loss", "adamw"), code)
    assert "loss_fn has parameters that the optimizer lacks" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "change",
    [nn.utils.weight_norm, nn.utils.spectral_norm, lambda m: prune.l1_unstructured(m, "weight", 9)],
    ids=["weight_norm", "spectral_norm", "pruning"],
)
def test_fit_takes_a_model_whose_weight_a_hook_computes(change, tmp_path):
    def made():
        model = tagger()
        change(model[0])
        model(torch.ones(4))
        return model

    model, card = made(), tmp_path / "card.json"
    options = {"epochs": 1, "card": card, **ONE_RECIPE}
    result, *_ = autotrainer.fit(model, loader(), loader(), **options)
    assert_same_weights(model, made())
    groups = [
        [p for p in model.parameters() if (p.dim() > 1) == decays] for decays in (True, False)
    ]
    groups = [{"params": groups[0], "weight_decay": 0.01}, {"params": groups[1], "weight_decay": 0}]
    joining.plain_loop(model, cross_entropy, loader(), torch.optim.AdamW(groups, 0.05))
    assert_same_weights(result, model, 1e-5)
    assert autotrainer.replay(card, made(), loader(), loader()).exact


class Tabular(nn.Module):
    def __init__(self):
        super().__init__()
        self.rest, self.table = tagger(), nn.Embedding(5, 4)

    def forward(self, numbers, categories):
        return self.rest(numbers + self.table(categories))


@pytest.mark.parametrize(
    "run",
    [
        lambda data: autotrainer.fit(Tabular(), data, data, epochs=2, **QUICK)[0].state_dict(),
        lambda data: autotrainer.train(Tabular(), data, epochs=2).state_dict(),
        lambda data: autotrainer.evaluate(Tabular(), data, "accuracy"),
    ],
    ids=["fit", "train", "evaluate"],
)
def test_flat_batches_equal_nested_ones(run):
    numbers, targets = loader().dataset.tensors
    rows = list(zip(numbers, torch.arange(32) % 5, targets, strict=True))
    nested = [((a, b), target) for a, b, target in rows]
    assert_close(run(DataLoader(rows, 16)), run(DataLoader(nested, 16)))


class Optional(Tabular):
    def forward(self, numbers, categories=None):
        if categories is None:
            return self.rest(numbers)
        return self.rest(numbers + self.table(categories).sum(1))


class Variadic(Optional):
    def forward(self, *inputs):
        return super().forward(*inputs)


@pytest.mark.parametrize("loss", [None, cross_entropy])
@pytest.mark.parametrize("kind", [Optional, Variadic])
def test_optional_arguments_are_filled_if_only_that_gives_a_loss(kind, loss, capsys):
    def fitted(model, rows):
        data = DataLoader(rows, 16)
        return autotrainer.fit(model, data, data, loss=loss, epochs=2, **ONE_RECIPE)[0]

    numbers, targets = loader().dataset.tensors
    rows = list(zip(numbers, torch.arange(64).view(32, 2) % 5, targets, strict=True))
    named = [dict(zip(("numbers", "categories", "target"), row, strict=True)) for row in rows]
    assert_same_weights(fitted(kind(), rows), fitted(Optional(), named))
    assert "read as (input, input, target)" in capsys.readouterr().out
    fitted(kind(), [(x, y, number) for number, (x, _, y) in enumerate(rows)])
    assert "read as (input, target, unused)" in capsys.readouterr().err


def test_looking_at_the_model_does_not_count_as_a_step():
    class Counting(nn.Linear):
        def forward(self, x):
            self.calls = getattr(self, "calls", 0) + 1
            return super().forward(x)

    assert autotrainer.train(Counting(4, 3), loader(), epochs=2, loss_fn=cross_entropy).calls == 4


def test_the_reading_of_a_long_batch_is_named(capsys):
    data = DataLoader(TensorDataset(*loader().dataset.tensors, torch.arange(32)), 16)
    autotrainer.train(tagger(), data, epochs=1, lr=0.1)
    assert "a batch is read as (input, target, unused)" in capsys.readouterr().out


def test_the_batch_finder_keeps_the_error_of_a_batch_of_one():
    original = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 9.00 GiB")

    def fail(size):
        raise original

    with pytest.raises(RuntimeError, match=r"batch of 1 \(.*allocate 9.00 GiB\)") as caught:
        autotrainer.find_batch_size(tagger(), fail)
    assert caught.value.__cause__ is original


def test_from_hf_trainer_drops_the_text_of_a_compiled_model():
    config = transformers.GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=2)
    model = torch.compile(transformers.GPT2LMHeadModel(config), backend="eager")
    rows = [{"input_ids": [1, 2], "labels": [1, 2], "text": "a b"}]
    workload = autotrainer.from_hf_trainer(model, rows, data_collator=lambda given: given)
    assert workload.collate_fn(rows) == [{"input_ids": [1, 2], "labels": [1, 2]}]


class Lit(lightning.LightningModule):
    def __init__(self, style):
        super().__init__()
        self.net, self.style, self.lr = tagger(), style, 1.0
        self.automatic_optimization = style != "manual"

    def train_dataloader(self):
        rows = [each for batch in loader() for each in [batch] * (1 + (self.style == "skips"))]
        return DataLoader(rows, None)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.lr)

    def training_step(self, batch, number):
        if self.style == "never" or (self.style == "skips" and number % 2 == 0):
            return None
        loss = cross_entropy(self.net(batch[0]), batch[1])
        if self.style != "manual":
            return loss
        self.optimizers().zero_grad()
        self.manual_backward(loss)
        self.optimizers().step()
        return None


def test_lightnings_rate_finder_goes_on_when_a_step_returns_none(tmp_path):
    def rate(style, wrap=lambda module: module):
        trainer = lightning.Trainer(default_root_dir=tmp_path / style, accelerator="cpu")
        return autotrainer.lightning.tune_learning_rate(trainer, wrap(Lit(style))).learning_rate

    assert rate("compiled", torch.compile) == rate("plain")
    assert rate("skips") == rate("manual") == rate("plain") > 1e-3
    with pytest.raises(ValueError, match="no loss for 1000 batches in a row"):
        rate("never")
