"""The examples run as a user would run them."""

import re

import pytest

import autotrainer
from support import ROOT, python, run


def assert_both_runs_learn(output):
    accuracies = [float(value) for value in re.findall(r" s, test accuracy ([\d.]+)", output)]
    assert len(accuracies) == 2
    assert min(accuracies) > 0.95
    assert accuracies[1] == pytest.approx(accuracies[0], abs=0.015)
    assert "* winner: " in output


def test_the_python_example(no_compiler):
    assert_both_runs_learn(python(ROOT / "examples/digits.py", check=True).stdout)


def test_the_cpp_example_builds_outside_the_tree(tmp_path, cpp_examples):
    python(ROOT / "examples/cpp/export_digits.py", tmp_path / "digits.txt", check=True)
    assert_both_runs_learn(run(cpp_examples / "digits", tmp_path / "digits.txt", check=True).stdout)


@pytest.mark.parametrize("name", ["recipe", "monitored", "estimators", "lightning_pins"])
def test_the_example_learns(name, tmp_path):
    output = python(ROOT / f"examples/{name}.py", cwd=tmp_path, check=True).stdout
    assert min(map(float, re.findall(r"^(?:\w+: )?accuracy ([\d.]+)", output, re.M))) > 0.9


def test_the_example_workload_is_input_bound():
    workload = autotrainer.load_workload(ROOT / "examples/workload.py")
    assert autotrainer.profile(workload, {"num_threads": 1}, steps=4, warmup=2).input_bound
