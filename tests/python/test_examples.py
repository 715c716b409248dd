"""The examples run as a user would run them. test_surface.py runs those of scripts/demo."""

import re

import pytest

import autotrainer
from support import ROOT, python


@pytest.mark.parametrize("name", ["recipe", "monitored", "estimators", "lightning_pins"])
def test_the_example_learns(name, tmp_path):
    output = python(ROOT / f"examples/{name}.py", cwd=tmp_path, check=True).stdout
    assert min(map(float, re.findall(r"^(?:\w+: )?accuracy ([\d.]+)", output, re.M))) > 0.9


def test_the_example_workload_is_input_bound():
    workload = autotrainer.load_workload(ROOT / "examples/workload.py")
    assert autotrainer.profile(workload, {"num_threads": 1}, steps=4, warmup=2).input_bound
