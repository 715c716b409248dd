"""Runs the examples over NCCL. One GPU cannot hold two ranks, so these need two."""

import re

import pytest
import torch

from support import ROOT, python, run


@pytest.fixture(autouse=True)
def two_gpus(gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("one GPU")


def assert_learns(output, words):
    assert f"{'FSDP' if words else 'DDP'} on {torch.cuda.device_count()} ranks" in output
    assert float(re.findall(r"accuracy ([\d.]+)", output)[-1]) > 0.9


@pytest.mark.parametrize("words", [[], ["--fsdp"]])
def test_a_plain_script_spreads_itself(tmp_path, words):
    result = python(ROOT / "examples/distributed.py", *words, cwd=tmp_path, check=True)
    assert_learns(result.stdout, words)


@pytest.mark.parametrize("words", [[], ["--fsdp"]])
def test_a_plain_program_spreads_itself(tmp_path, request, words):
    cpp_examples = request.getfixturevalue("cpp_examples")  # A skipped test must not build them.
    python(ROOT / "examples/cpp/export_digits.py", tmp_path / "digits.txt", check=True)
    result = run(cpp_examples / "distributed", "digits.txt", *words, cwd=tmp_path, check=True)
    assert_learns(result.stdout, words)
