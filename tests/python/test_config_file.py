"""Tests the reading of config files as people type them, untidy and mistaken ones included."""

import itertools
import json
import random

import pytest

from autotrainer import _core
from autotrainer._cli._main import main
from configs import SECTIONS, write_job
from support import ROOT

CLEAN = """\
training:
  epochs: 1000
  max_grad_norm: 0.5
precision:
  mode: bf16
checkpointing:
  save_optimizer_state: false
"""


def read(folder, text):
    path = folder / "config.yaml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return json.loads(_core.read_config(path).to_json())


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.encode("utf-16"),
        "# mine\n---\n" + CLEAN.replace("\n", "  # why\n\n"),
        CLEAN.replace("bf16", "BF16").replace("false", "No").replace("0.5", "5e-1"),
        CLEAN.replace("1000", "'1000'").replace("0.5", '"0.5"').replace("false", '"off"'),
        CLEAN.replace("1000", "1_000").replace("0.5", ".5"),
        CLEAN.replace("1000", "1e3"),
        CLEAN + "  resume_from: None\n  save_path: ~\nmemory:\ndistributed: {}\n",
    ],
)
def test_it_means_the_same_as_a_clean_one(tmp_path, text):
    config = read(tmp_path, text)
    assert config == read(tmp_path, CLEAN)
    assert (config["training"]["epochs"], config["training"]["max_grad_norm"]) == (1000, 0.5)
    assert config["precision"]["mode"] == "bf16"
    assert config["checkpointing"]["save_optimizer_state"] is False


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "training:\n  epoch: 3",
            "line 2: 'training.epoch' is no key. The nearest is training.epochs",
        ),
        ("training:\n  grad_norm: 1", "line 2: .*nearest is training.max_grad_norm"),
        ("\ntrainig:\n  epochs: 3", "line 2: 'trainig' is no section. The nearest is training"),
        ("memory:\n  epochs: 3", "line 2: epochs belongs in the section training"),
        ("epochs: 3", "line 1: epochs belongs in the section training"),
        ("precision: bf16", "line 1: precision is a section.*mode, loss_scale"),
        (
            "training:\n  epochs: 3\n  epochs: 4",
            "line 3: training.epochs is repeated from .*line 2",
        ),
        ("training:\n\tepochs: 3", "line 2: it is indented with a tab"),
        ("training:\n  epochs: 0", "line 2: epochs is 0, and must be from 1 .* nearest is 1"),
        ("training:\n  epochs: 2.5", "line 2: epochs is 2.5. Give a whole number"),
        ("training:\n  max_grad_norm: .nan", "line 2: max_grad_norm is '.nan'. Give a number"),
        ("training:\n  max_grad_norm: 0,5", "line 2: max_grad_norm is '0,5'. Give a number"),
        ("precision:\n  mode: bfloat16", "line 2: .*nearest choice is bf16; all are: fp32"),
        ("distributed:\n  strategy: fdsp", "line 2: .*nearest choice is fsdp"),
        ("distributed:\n  strategy: none", "line 2: strategy is 'none'"),
        ("training: {epochs: 3}\n---\nmemory: {}", "line 3: a second document"),
        ("memory:\n  pin_memory: maybe", "line 2: pin_memory is 'maybe'. Give true or false"),
        ("training:\n  epochs:\n    at_most: 3", "line 3: 'training.epochs.at_most' is no key"),
        ("training:\n  epochs: [3]", "line 2: a list has no meaning"),
        ('checkpointing:\n  save_path: "a\ntraining:\n  epochs: 2\n', "line 2: a quote is opened"),
        ("checkpointing:\r\n  save_path: 'a\r\n".encode("utf-16"), "line 2: a quote is opened"),
        (bytes(64), "line 1: .*Check the indentation"),
        ("#" * 70_000, "is larger than 64 KiB"),
        ("a: {b: {c: {d: {e: 1}}}}", "more than 4 deep"),
        ("a: &x 1\n" + "".join(f"b{i}: *x\n" for i in range(33)), "at most 32 aliases"),
    ],
    ids=lambda text: str(text)[:30],
)
def test_a_fault_gets_its_file_its_line_and_the_nearest_choice(tmp_path, text, message):
    with pytest.raises(ValueError, match=f"config.yaml.*{message}"):
        read(tmp_path, text)


def test_any_damage_is_read_or_explained(tmp_path):
    chance, example = random.Random(0), (ROOT / "examples/config.yaml").read_bytes()
    refused = []
    for _ in range(500):
        text = bytearray(example)
        for _ in range(3):
            text[chance.randrange(len(text))] = chance.choice(b":-&*[]{}\t\n '\"#\x00\xff0")
        try:
            read(tmp_path, bytes(text))
        except ValueError as error:
            refused.append(str(error))
    assert 100 < len(refused) < 500
    assert all("config.yaml" in message for message in refused)


def test_the_example_has_every_key(tmp_path):
    text = (ROOT / "examples/config.yaml").read_text()
    config = read(tmp_path, text)
    assert {section: " ".join(keys) for section, keys in config.items()} == SECTIONS
    assert all(f"  {key}:" in text for keys in config.values() for key in keys)


def test_flags_override_the_file_and_printing_trains_nothing(tmp_path, capsys):
    words = write_job(tmp_path, code="print('loaded')", mode="fp16", strategy="ddp")
    assert main([*words, "--precision", "BF16", "--strategy", "fsdp", "--print-config"]) == 0
    text = capsys.readouterr().out
    config = json.loads(text)
    assert (config["precision"]["mode"], config["training"]["batch_size"]) == ("bf16", 8)
    assert list(config["distributed"].values()) == ["fsdp", "gloo", False]
    assert not list(tmp_path.glob("run.*"))
    assert read(tmp_path, text) == config
    assert main([*words, "--strategy", "zero"]) == 1
    assert "--strategy: strategy is 'zero'. The nearest" in capsys.readouterr().err
    assert main([*words, "--precision", ""]) == 1
    assert "--precision is empty" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_any_mixture_of_line_ends_is_read(tmp_path, encoding):
    name = "caf\u00e9" if encoding.startswith("utf-8") else "cafe"
    lines = "# c", "training:", "  epochs: 2", "checkpointing:  # \u4e0d", f"  save_path: {name}"
    for ends in itertools.product(["\r", "\n", "\r\n"], repeat=len(lines)):
        config = read(tmp_path, "".join(map(str.__add__, lines, ends)).encode(encoding))
        assert (config["training"]["epochs"], config["checkpointing"]["save_path"]) == (2, name)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_a_letter_that_holds_a_line_ends_byte_is_never_changed(tmp_path, encoding):
    name = "\u4e0d \u010d\u4e0a"
    text = f"# c\ncheckpointing:\n  save_path: {name}\n"
    for end in "\n", "\r\n":
        config = read(tmp_path, text.replace("\n", end).encode(encoding))
        assert config["checkpointing"]["save_path"] == name
    with pytest.raises(ValueError, match=r"config.yaml has lines that end in a carriage return"):
        read(tmp_path, text.replace("\n", "\r").encode(encoding))


@pytest.mark.parametrize("encoding", ["cp1252", "mac-roman", "gbk"])
def test_a_letter_that_is_not_unicode_is_refused_by_name(tmp_path, encoding):
    with pytest.raises(ValueError, match=r"config.yaml, line 2: .*caf.* Save the file as UTF-8"):
        read(tmp_path, "checkpointing:\n  save_path: caf\u00e9".encode(encoding))
    assert read(tmp_path, f"# caf\u00e9\n{CLEAN}".encode(encoding)) == read(tmp_path, CLEAN)
