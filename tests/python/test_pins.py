"""Tests `tune_batch_size` and `tune_learning_rate`, and the pin files that store their results."""

import copy
import dataclasses

import lightning
import pytest
import torch
import yaml
from torch import nn
from torch.utils.data import DataLoader

import autotrainer
from courses import blobs, mlp
from support import ROOT, assert_same_weights, autotrainer_command, python, script


class Cramped(nn.Module):
    """Memory runs out above `room` samples."""

    def __init__(self, room):
        super().__init__()
        self.net, self.room = mlp(), room

    def forward(self, x):
        SIZES.append(len(x))
        if len(x) > self.room:
            raise torch.OutOfMemoryError("out of memory")
        return self.net(x)


SIZES = []


def pinned(room, effective, **options):
    SIZES.clear()
    return autotrainer.tune_batch_size(
        Cramped(room), blobs()[0], effective_batch_size=effective, **options
    )


def test_the_batch_is_the_largest_divisor_that_fits_and_is_pinned(tmp_path):
    path = tmp_path / "pins/batch.yaml"
    pin = pinned(50, 240, pin_path=path, num_devices=2)
    assert pin == autotrainer.BatchPin(40, 3, 240, 2)
    assert yaml.safe_load(path.read_text()) == {"found_max_device_batch": 50}
    assert (pinned(99, 240, pin_path=path).device_batch, max(SIZES)) == (48, 48)
    with pytest.raises(RuntimeError, match=r"no longer fits in memory. Pass retune=True"):
        pinned(20, 240, pin_path=path)
    assert pinned(20, 240, pin_path=path, retune=True).device_batch == 20
    with pytest.raises(dataclasses.FrozenInstanceError):
        pin.device_batch = 1


def test_a_near_prime_target_warns_and_an_indivisible_one_is_refused(capsys):
    assert pinned(50, 106).device_batch == 2
    assert "106 has no divisor" in capsys.readouterr().err
    with pytest.raises(ValueError, match=r"3 devices do not divide .* such as 102"):
        pinned(50, 100, num_devices=3)


def test_the_probe_holds_the_optimizers_state_and_leaves_no_trace():
    class Stateful(torch.optim.Adagrad):
        def step(self, closure=None):
            model.room = 10

    model = Cramped(50)
    before = copy.deepcopy(model)
    options = {"effective_batch_size": 40, "optimizer": Stateful(model.parameters())}
    assert autotrainer.tune_batch_size(model, blobs()[0], **options).device_batch == 10
    assert model.room == 50
    assert_same_weights(model, before)


def test_on_a_cpu_the_probe_stays_within_the_limit():
    code = """if True:
        from autotrainer import _core
        def peak():
            return 1024 * int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
        limit = peak() + 300 * 2**20
        fits = _core.within_host_memory(lambda size: len(b"x" * (size << 20)) > 0, limit)
        print(_core.largest_batch(fits, 2, 10**6), peak() <= limit + 2**21)
    """
    size, is_within = python("-c", code, check=True).stdout.split()
    assert (270 < int(size) <= 305, is_within) == (True, "True")


@pytest.mark.parametrize(
    "text",
    [
        "found_max_device_batch: 12",
        "# mine\rfound_max_device_batch: 12\r",
        "\ufeff# mine\r\nfound_max_device_batch:   '12'  # quoted\r\n",
        "---\nlearning_rate: 5e-1\nfound_max_device_batch: 12.0\nnote:\n",
        '{"found_max_device_batch": 12}',
    ],
)
def test_a_pin_that_was_edited_by_hand_reads(tmp_path, text):
    (path := tmp_path / "pin.yaml").write_bytes(text.encode())
    assert pinned(50, 24, pin_path=path).device_batch == 12
    assert pinned(8, 24, pin_path=path, retune=True) == pinned(50, 24, pin_path=path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\nfound_max_device_batch: lots", "line 2: found_max_device_batch is 'lots'"),
        ("found_max_device_batch: 0", "line 1: .*1 or more"),
        ("found_max_device_batch: 1.5", "line 1: .*whole number"),
        ("found_max_device_batch: 1\nfound_max_device_batch: 2", "line 2: .*repeated"),
        ("# a\n\tfound_max_device_batch: 1", "line 2: .*tab"),
        ("found_max_device_batch:12", "line 1: .*colon and a space"),
        ("found_max_batch: 12", "line 1: there is no found_max_device_batch"),
        ("found_max_device_batch: [12", "line 1"),
        ("<<<<<<< HEAD\nfound_max_device_batch: 1\n=======", "line [12]"),
    ],
)
def test_a_broken_pin_names_its_file_and_line(tmp_path, text, message):
    (path := tmp_path / "pin.yaml").write_text(text)
    with pytest.raises(ValueError, match=f"pin.yaml, {message}"):
        pinned(50, 24, pin_path=path)
    assert path.read_text() == text


def test_the_rate_is_pinned_beside_the_batch(tmp_path):
    path, model, loader = tmp_path / "pin.yaml", mlp(), blobs()[0]
    pinned(50, 24, pin_path=path)
    found = autotrainer.tune_learning_rate(model, loader, pin_path=path)
    assert 1e-3 < found.learning_rate < 1
    assert yaml.safe_load(path.read_text()) == {
        "found_max_device_batch": 24,
        **dataclasses.asdict(found),
    }
    path.write_text("learning_rate: 3e-4")
    assert autotrainer.tune_learning_rate(model, loader, pin_path=path) == autotrainer.LRPin(3e-4)


def test_one_pin_gives_the_same_batch_and_gradients_on_1_2_and_4_ranks(tmp_path):
    code = f"""
        import itertools, sys, torch, autotrainer
        sys.path.insert(0, {str(ROOT / "tests")!r})
        from courses import blobs, mlp
        torch.manual_seed(0)
        model, data = mlp(), blobs()[0].dataset
        loader = lambda size: torch.utils.data.DataLoader(data, size)
        target = dict(effective_batch_size=48, pin_path="pin.yaml")
        pin = autotrainer.tune_batch_size(model, loader(8), **target)
        optimizer = torch.optim.SGD(model.parameters(), 1.0)
        model, batches, optimizer = autotrainer.prepare(model, loader(pin.device_batch), optimizer)
        steps = pin.accumulate_grad_batches
        with autotrainer.accumulate(optimizer, steps=steps) as accumulator:
            for x, y in itertools.islice(batches, steps):
                accumulator.backward(torch.nn.functional.cross_entropy(model(x), y) / steps)
        effective = pin.device_batch * steps * pin.num_devices
        autotrainer.save0((effective, model.state_dict()), "out.pt")
    """
    (tmp_path / "pin.yaml").write_text("found_max_device_batch: 10")
    torch.manual_seed(0)
    expected = mlp()
    optimizer = torch.optim.SGD(expected.parameters(), 1.0)
    autotrainer.train_step(expected, None, *blobs()[0].dataset[:48], optimizer)
    for ranks in (1, 2, 4):
        autotrainer_command(
            "run", "--nproc", ranks, script(tmp_path, code), cwd=tmp_path, check=True
        )
        torch.testing.assert_close(torch.load(tmp_path / "out.pt"), (48, expected.state_dict()))


def test_a_hydra_multirun_needs_a_pin_path(tmp_path):
    code = f"""
        import sys, hydra, autotrainer
        sys.path.insert(0, {str(ROOT / "tests")!r})
        from courses import blobs, mlp

        @hydra.main(version_base=None)
        def main(_):
            autotrainer.tune_learning_rate(mlp(), blobs()[0])

        main()
    """
    result = python(script(tmp_path, code), "--multirun", "+a=1", cwd=tmp_path)
    assert "RuntimeError: In a Hydra multirun" in result.stderr


class Module(lightning.LightningModule):
    def __init__(self, lr=1e-9):
        super().__init__()
        self.save_hyperparameters()
        self.net = Cramped(20)

    def training_step(self, batch, _):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.lr)


class Data(lightning.LightningDataModule):
    batch_size = 4

    def train_dataloader(self):
        return DataLoader(blobs()[0].dataset, self.batch_size, shuffle=True)


def test_a_real_lightning_trainer_runs_with_what_was_pinned(tmp_path):
    options = {"accelerator": "cpu", "max_epochs": 15, "barebones": True}
    trainer, module, data = (
        lightning.Trainer(default_root_dir=tmp_path, **options),
        Module(),
        Data(),
    )
    before = copy.deepcopy(module)
    pin = autotrainer.lightning.tune_batch_size(trainer, module, data, effective_batch_size=30)
    rate = autotrainer.lightning.tune_learning_rate(trainer, module, data)
    assert (pin.device_batch, data.batch_size, trainer.accumulate_grad_batches) == (15, 15, 2)
    assert module.hparams.lr == rate.learning_rate
    assert sorted(path.name for path in tmp_path.glob("*.yaml")) == [
        "batch_size_pin.yaml",
        "lr_pin.yaml",
    ]
    assert_same_weights(module, before)
    trainer.fit(module, data)
    assert trainer.global_step == 15 * 120 / 30
    assert autotrainer.evaluate(module.net.net, blobs()[1], "accuracy") > 0.8
    with pytest.raises(AttributeError, match="'rate'"):
        autotrainer.lightning.tune_learning_rate(trainer, module, data, lr_attr="rate")


def test_a_losss_own_parameters_are_left_alone():
    head = nn.Linear(3, 3)
    model, before = mlp(), copy.deepcopy(head)
    optimizer = torch.optim.SGD([*model.parameters(), *head.parameters()], 1.0)
    options = {"optimizer": optimizer, "loss_fn": lambda output, _: head(output).sum()}
    autotrainer.tune_batch_size(model, blobs()[0], effective_batch_size=1, **options)
    assert_same_weights(head, before)


def test_a_nested_key_of_the_same_name_is_kept(tmp_path):
    (path := tmp_path / "pin.yaml").write_text("head:\n  learning_rate: 0.5\n")
    autotrainer.tune_learning_rate(mlp(), blobs()[0], pin_path=path, retune=True)
    assert yaml.safe_load(path.read_text())["head"] == {"learning_rate": 0.5}


MINE = """\
# Measured on the caf\u00e9's \u4e0d machine.
learning_rate: 3.0e-4  # Keep.

found_max_device_batch: 12  # Tight.
version: '1.10'
head:
  found_max_device_batch: 12
  name: \u4e0d \u010d
"""


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_retuning_loses_nothing(tmp_path, encoding, end, capsys):
    (path := tmp_path / "pin.yaml").write_bytes(before := MINE.replace("\n", end).encode(encoding))
    if end == "\r" and not encoding.startswith("utf-8"):
        with pytest.raises(ValueError, match=r"pin.yaml has lines that end in a carriage return"):
            pinned(8, 24, pin_path=path, retune=True)
        assert path.read_bytes() == before
        return
    assert pinned(50, 24, pin_path=path).device_batch == 12
    assert pinned(8, 24, pin_path=path, retune=True).device_batch == 8
    assert pinned(50, 24, pin_path=path).device_batch == 8
    assert autotrainer.tune_learning_rate(mlp(), blobs()[0], pin_path=path).learning_rate == 3e-4
    expected = MINE.replace("12  #", "8  #")
    assert yaml.safe_load(path.read_bytes()) == yaml.safe_load(expected)
    if encoding.startswith("utf-8"):
        assert path.read_text("utf-8-sig") == expected
    else:
        assert (tmp_path / "pin.yaml.previous").read_bytes() == before
        assert "pin.yaml.previous" in capsys.readouterr().err


@pytest.mark.parametrize(
    "text",
    [
        "",
        "# Only a comment",
        '{"learning_rate": 0.5, "note": "no"}',
        '{\n "learning_rate": 0.5,\n "found_max_device_batch": "12"\n}',
        "  learning_rate: 0.5\n  found_max_device_batch: 12\n",
        "---\nlearning_rate: 0.5\n...\n",
        "found_max_device_batch:\nlearning_rate: 0.5\nempty:",
        "found_max_device_batch: null\nlearning_rate: 0.5",
        "'found_max_device_batch':\n  12\nnote: |\n  a\n\n  found_max_device_batch: 12\n",
        "found_max_device_batch: &most 12\nsame: *most",
        "same: &most 12\nfound_max_device_batch: *most",
        "note: |\n  no end",
    ],
)
def test_retuning_changes_one_value_in_any_style(tmp_path, text):
    (path := tmp_path / "pin.yaml").write_text(text)
    pinned(8, 24, pin_path=path, retune=True)
    expected = {**(yaml.safe_load(text) or {}), "found_max_device_batch": 8}
    assert yaml.safe_load(path.read_text()) == expected


@pytest.mark.parametrize("text", [b"note: caf\xe9", b"a: [", b"a: 1\na: 2"])
def test_a_pin_that_cannot_be_read_is_refused_before_retuning(tmp_path, text):
    (path := tmp_path / "pin.yaml").write_bytes(text := b"learning_rate: 0.5\n" + text)
    with pytest.raises(ValueError, match=r"pin.yaml, line [23]"):
        pinned(8, 24, pin_path=path, retune=True)
    assert (path.read_bytes(), SIZES) == (text, [])


def test_a_trainer_is_pointed_to_lightnings_calls():
    trainer = lightning.Trainer(accelerator="cpu", barebones=True)
    with pytest.raises(TypeError, match=r"autotrainer\.lightning\.tune_batch_size"):
        autotrainer.tune_batch_size(trainer, Module(), Data(), effective_batch_size=8)
    with pytest.raises(TypeError, match=r"autotrainer\.lightning\.tune_learning_rate"):
        autotrainer.tune_learning_rate(trainer=trainer, module=Module(), lr_attr="lr")
