"""`auto`, `train` and `find_lr`, with the losses that they infer and the checks that they run."""

import copy
import multiprocessing
import pickle

import pytest
import torch
import transformers
from sklearn import datasets
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Subset, TensorDataset

import autotrainer
from autotrainer import sanity
from courses import blobs, loaders, mlp
from support import assert_same_weights, next_random_numbers, seed_everything


def digits():
    x, y = datasets.load_digits(return_X_y=True)
    layers = nn.Conv2d(1, 16, 3, 1, 1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(256, 10)), *loaders(x.reshape(-1, 1, 8, 8) / 16, y)


def auto_loop(model, loader, **options):
    model, loader, optimizer, loss_fn, scheduler = autotrainer.auto(model, loader, **options)
    for _ in range(options.get("epochs", 10)):
        for batch in loader:
            inputs, targets = batch if isinstance(batch, list) else (batch, None)
            autotrainer.train_step(model, loss_fn, inputs, targets, optimizer)
            scheduler.step()
    return model


@pytest.mark.parametrize("method", [autotrainer.train, auto_loop])
def test_a_small_cnn_learns_the_digits(method):
    model, train, val = digits()
    assert method(model, train) is model
    assert autotrainer.evaluate(model, val, "accuracy") >= 0.95


@pytest.mark.parametrize("loss_fn", [None, nn.MSELoss()])
def test_flat_targets_train_as_a_column_of_them_does(loss_fn):
    x, y = datasets.load_diabetes(return_X_y=True)

    def r2(targets):
        torch.manual_seed(0)
        train, val = loaders((x - x.mean(0)) / x.std(0), targets)
        model = autotrainer.train(mlp(10, 1), train, epochs=30, loss_fn=loss_fn)
        return autotrainer.evaluate(model, val, "r2")

    assert r2(y) == pytest.approx(r2(y.astype("float32")[:, None]), abs=1e-4)
    assert r2(y) > 0.4


BITS = torch.arange(64) % 2
SPIKY = torch.linspace(0, 1, 64).index_fill(0, torch.arange(0, 64, 10), 100)


@pytest.mark.parametrize(
    ("outputs", "targets", "said", "expected"),
    [
        (
            1,
            BITS.float(),
            "binary",
            lambda o, t: functional.binary_cross_entropy_with_logits(o[:, 0], t),
        ),
        (
            1,
            BITS[:, None],
            "binary",
            lambda o, t: functional.binary_cross_entropy_with_logits(o, t * 1.0),
        ),
        (1, torch.arange(64) % 7, "mse", lambda o, t: functional.mse_loss(o[:, 0], t.float())),
        (1, SPIKY, "huber", None),
        (2, BITS, "multi-class", functional.cross_entropy),
        (
            3,
            (torch.arange(64.0) % 3),
            "multi-class",
            lambda o, t: functional.cross_entropy(o, t.long()),
        ),
        (2, functional.one_hot(BITS).float(), "distribution", functional.cross_entropy),
        (
            2,
            torch.stack([BITS, BITS], 1).float(),
            "multi-label",
            functional.binary_cross_entropy_with_logits,
        ),
        (2, torch.linspace(-1, 1, 128).view(64, 2), "mse", functional.mse_loss),
    ],
)
def test_the_loss_follows_from_targets_and_outputs(outputs, targets, said, expected, capsys):
    model, x = mlp(outputs=outputs), torch.randn(64, 4)
    loss_fn = autotrainer.auto(model, DataLoader(TensorDataset(x, targets), 8), lr=0.1)[3]
    assert said in capsys.readouterr().out
    loss = pickle.loads(pickle.dumps(loss_fn))(model(x), targets)
    if expected:
        torch.testing.assert_close(loss, expected(model(x), targets))
    else:
        assert loss < functional.l1_loss(model(x)[:, 0], targets)


@pytest.mark.parametrize(
    ("ending", "outputs", "expected"),
    [
        (nn.Sigmoid(), 1, lambda o: functional.binary_cross_entropy(o[:, 0], BITS.float())),
        (nn.Softmax(1), 2, lambda o: functional.nll_loss(o.log(), BITS)),
    ],
)
def test_a_model_that_gives_probabilities_is_not_squashed_twice(ending, outputs, expected):
    model, x = mlp(outputs=outputs).append(ending), torch.randn(64, 4)
    loss_fn = autotrainer.auto(model, DataLoader(TensorDataset(x, BITS), 8), lr=0.1)[3]
    torch.testing.assert_close(loss_fn(model(x), BITS), expected(model(x)))


def test_auto_gives_its_schedule_and_spares_norms_and_biases():
    model = mlp().insert(1, nn.LayerNorm(16))
    _, loader, optimizer, _, scheduler = autotrainer.auto(
        model, blobs()[0], optimizer="SGD", lr=0.5
    )
    decays = {p.dim(): g["weight_decay"] for g in optimizer.param_groups for p in g["params"]}
    assert (type(optimizer), decays) == (torch.optim.SGD, {1: 0, 2: 0.01})
    rates = []
    for _ in range(10 * len(loader)):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    assert rates[:4] == [0.125, 0.25, 0.375, 0.5]
    assert rates[3:] == sorted(rates[3:], reverse=True)
    assert 0 < rates[-1] < 1e-3
    own = torch.optim.Adam(model.parameters(), 0.02)
    assert autotrainer.auto(model, loader, optimizer=own, schedule=False)[2::2] == (own, None)
    assert own.param_groups[0]["lr"] == 0.02


def faint(output, target):
    """Adam does not mind a loss's scale, and SGD does."""
    return functional.cross_entropy(output, target) / 100


def test_the_range_test_uses_the_optimizer_and_leaves_no_trace():
    model, (train, _) = mlp().insert(1, nn.BatchNorm1d(16)).eval(), blobs(640)
    before = copy.deepcopy(model)
    seed_everything()
    expected = next_random_numbers()
    seed_everything()
    adam, sgd = (
        autotrainer.find_lr(model, train, faint, optimizer_name=n, max_lr=1e3)
        for n in ("adam", "sgd")
    )
    assert 1e-3 < adam < sgd / 3
    assert (next_random_numbers(), model.training) == (expected, False)
    assert_same_weights(model, before)


@pytest.mark.parametrize("method", ["train", "train at a given rate", "tune", "fit"])
@pytest.mark.parametrize("count", [160, 6000])
def test_one_nan_row_is_named_and_leaves_no_nan_model(method, count, capsys):
    model, (train, val) = mlp(), blobs(count)
    train.dataset.tensors[0][77, 1] = torch.nan
    calls = {
        "train": lambda: autotrainer.train(model, train),
        "train at a given rate": lambda: autotrainer.train(model, train, lr=1e-3),
        "tune": lambda: autotrainer.tune(model, train, val),
        "fit": lambda: autotrainer.fit(model, train, val),
    }
    with pytest.raises(ValueError, match="Sample 77 of the training data has a non-finite input"):
        calls[method]()
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    assert "epoch 1/" not in capsys.readouterr().out


def test_a_run_that_diverges_blames_the_rate_and_keeps_sound_weights(capsys):
    model, x = mlp(outputs=1), torch.randn(256, 4)
    with pytest.raises(RuntimeError, match=r"though the data is finite. The rate of 1e"):
        autotrainer.train(model, x, 100 * x[:, 0], optimizer="sgd", lr=1e4)
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    assert "triage:" in capsys.readouterr().err


def test_train_takes_arrays_stops_early_and_saves(tmp_path, capsys):
    x, y = datasets.load_iris(return_X_y=True)
    model = autotrainer.train(
        mlp(), x, y, epochs=50, lr=1e-12, patience=2, save_path=tmp_path / "m.pt"
    )
    output = capsys.readouterr()
    assert "stopping early" in output.out
    assert "\r" not in output.err
    torch.testing.assert_close(torch.load(tmp_path / "m.pt"), model.state_dict())


def encodings(model_kind):
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16}
    model = model_kind(
        transformers.BertConfig(vocab_size=30, num_hidden_layers=1, is_decoder=True, **sizes)
    )
    ids = torch.randint(2, 30, (128, 1)).expand(-1, 5)
    labels = ids if model_kind is transformers.BertLMHeadModel else (ids[:, 0] > 15).long()

    def collate(rows):
        return transformers.BatchEncoding({"input_ids": ids[rows], "labels": labels[rows]})

    return model, DataLoader(range(128), 16, shuffle=True, collate_fn=collate)


@pytest.mark.parametrize("method", ["auto", "train", "tune", "fit"])
def test_a_huggingface_model_with_batch_encodings(method):
    model, loader = encodings(transformers.BertForSequenceClassification)
    if method in ("auto", "train"):
        (auto_loop if method == "auto" else autotrainer.train)(model, loader, epochs=8, lr=1e-2)
    else:
        options = {"metric": "accuracy", "trials": 3, "epochs_per_trial": 6}
        model, _, study = getattr(autotrainer, method)(model, loader, loader, **options)
        assert study.direction.name == "MAXIMIZE"
    assert autotrainer.evaluate(model, loader, "accuracy") > 0.9


def test_a_language_model_keeps_its_own_shifted_loss(capsys):
    model, loader = encodings(transformers.BertLMHeadModel)
    loss_fn = autotrainer.auto(model, loader, lr=1e-3)[3]
    output = model(**next(iter(loader)))
    assert loss_fn(output, None) is output.loss
    assert "the model's own" in capsys.readouterr().out


CLEAN, CLASSES = torch.linspace(-1, 1, 880).view(110, 8), torch.arange(110) % 2


@pytest.mark.parametrize(
    ("x", "targets", "loss", "found"),
    [
        (CLEAN, CLASSES, "bce", None),
        (torch.arange(880).view(110, 8) * 30, CLASSES, "cross_entropy", None),
        (CLEAN.index_fill(0, torch.tensor(3), torch.inf), CLASSES, "bce", "8 non-finite values"),
        (torch.ones(110, 8), CLASSES, "bce", "constant"),
        ((CLEAN * 127 + 127).round(), CLASSES, "bce", "0-255"),
        (CLEAN * 50, CLASSES, "bce", "standardized"),
        (CLEAN + 11, CLASSES, "bce", "standardized"),
        (CLEAN, CLASSES / CLASSES + torch.arange(110), "mse", "targets hold 55 non-finite"),
        (CLEAN, torch.ones(110), "mse", "targets are constant"),
        (CLEAN, CLASSES * 0, "cross_entropy", "single class"),
        (CLEAN, torch.arange(110) < 10, "bce", "class imbalance of 10:1"),
        (CLEAN, torch.arange(110) < 11, "bce", None),
    ],
)
def test_data_checks(x, targets, loss, found):
    findings = sanity.report(x, targets, loss)
    assert [f.startswith("data check:") and found in f for f in findings] == [True] * bool(found)


def test_overlap_is_found_by_content_and_by_index_whatever_verbose_is(capsys):
    train, val = blobs(4000)
    assert sanity.overlap(train, val) == []
    val.dataset.tensors[0][:200] = train.dataset.tensors[0][-200:]
    autotrainer.tune(mlp(), train, val, trials=1, epochs_per_trial=1, verbose=False)
    output = capsys.readouterr()
    assert (output.out, "data check: train/validation overlap" in output.err) == ("", True)
    oversampled = DataLoader(train.dataset, 64, sampler=[*range(len(train.dataset))] * 2)
    assert sanity.overlap(oversampled, val)
    parts = (DataLoader(Subset(train.dataset, rows)) for rows in (range(2000), range(1999, 3000)))
    assert "1 of 1001" in sanity.overlap(*parts)[0]


@pytest.mark.parametrize("features", [1, 3, 6, 10, 14, 17, 20])
def test_samples_that_are_equal_by_chance_are_no_overlap(features):
    def loader(x):
        return DataLoader(TensorDataset(x, x[:, 0]), 256)

    for trained, held_out in [(50, 50), (200, 50), (1000, 500), (100, 500)] * 5:
        x = torch.randint(2, (trained + held_out, features)).float()
        assert sanity.overlap(loader(x[:trained]), loader(x[trained:])) == []
    if features >= 10:
        assert "50 of 50" in sanity.overlap(loader(x[:200]), loader(x[:50]))[0]


def test_augment_batch():
    x = torch.rand(2000, 2, 8, 12) + 1
    before, out = x.clone(), autotrainer.augment_batch(x, 0.9)
    assert torch.equal(x, before)
    assert ((out == 0).sum((1, 2, 3)) == 2 * 4 * 4).all()
    kept, flipped = (((out == other) | (out == 0)).flatten(1).all(1) for other in (x, x.flip(3)))
    assert (kept ^ flipped).all()
    assert flipped.float().mean().item() == pytest.approx(0.5, abs=0.05)
    assert (out == 0).any(0).all()
    for same, strength in ((x, 0), (x[0], 0.3), (x.long(), 0.3), ({"x": x}, 0.3)):
        assert autotrainer.augment_batch(same, strength) is same


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: autotrainer.auto(mlp(), t, loss="hinge"), "cross_entropy, bce, mse, huber"),
        (lambda t: autotrainer.auto(mlp(), t, optimizer="lion"), "adamw, adam, sgd"),
        (lambda t: autotrainer.auto(mlp(outputs=2), t), "A target is 2, and the model scores 2"),
        (lambda t: autotrainer.auto(mlp(), t, loss="mse"), "needs an output for each target"),
        (lambda t: autotrainer.auto(mlp(), DataLoader(torch.ones(4, 4))), "no tensor of targets"),
        (lambda t: autotrainer.train(mlp(), t, epochs=0), "epochs is 0"),
        (lambda t: autotrainer.train(mlp(), t, lr=-1), "lr is -1"),
        (lambda t: autotrainer.train(mlp(), t, save_path="/"), "No file can be written"),
        (lambda t: autotrainer.train(mlp()), "needs a DataLoader"),
        (lambda t: autotrainer.train(object(), t), "Unrecognized model type"),
        (lambda t: autotrainer.find_lr(mlp(), t, None, min_lr=2), "min_lr < max_lr"),
    ],
)
def test_bad_input_is_explained(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(blobs()[0])


def test_a_compiled_model_is_trained_and_fitted():
    model, (train, val) = torch.compile(mlp(), backend="eager"), blobs()
    assert autotrainer.evaluate(autotrainer.train(model, train), val, "accuracy") > 0.8
    best = autotrainer.fit(nn.Sequential(model), train, val, trials=1, epochs=1)[0]
    assert autotrainer.evaluate(best, val, "accuracy") > 0.8


class CountsEpochs(torch.utils.data.Sampler):
    epochs = 0

    def __iter__(self):
        self.epochs += 1
        return iter(range(120))

    def __len__(self):
        return 120


def test_no_finder_moves_a_sampler_that_counts_epochs():
    train, val = blobs()
    train = DataLoader(train.dataset, 16, sampler=CountsEpochs())
    autotrainer.find_lr(mlp(), train, "cross_entropy")
    autotrainer.auto(mlp(), train)
    autotrainer.tune(mlp(), train, val, trials=3)
    assert train.sampler.epochs == 0


@pytest.mark.parametrize("norm", [nn.Identity, nn.BatchNorm1d])
def test_train_leaves_out_a_lone_sample_only_for_batch_norm_and_names_what_it_does(norm, capsys):
    model, rows = nn.Sequential(mlp(), norm(3)), []
    model.register_forward_pre_hook(lambda m, x: rows.append(len(x[0]) * m.training))
    autotrainer.train(model, torch.randn(33, 4), torch.arange(33) % 3, epochs=1, lr=1e-3)
    said, drops = capsys.readouterr().out, norm is nn.BatchNorm1d
    assert (sum(rows), "leaves out its last 1" in said) == (33 - drops, drops)
    assert "the training loop uses the native loader, a fused optimizer" in said


def test_checks_on_a_one_shot_sampler_leave_no_worker_running():
    before = set(multiprocessing.active_children())
    order = ([row, row + 1, row + 2] for row in range(0, 1800, 3))
    loader = DataLoader(blobs(4000)[0].dataset, batch_sampler=order, num_workers=1)
    assert sanity.overlap(loader, DataLoader(blobs(4000)[0].dataset, 3), sample=3)
    assert set(multiprocessing.active_children()) <= before
