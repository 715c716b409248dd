"""The examples run as a user would run them."""

import re
import shutil
import subprocess

import pytest

from support import ROOT, python


def assert_both_runs_learn(output):
    accuracies = [float(value) for value in re.findall(r" s, test accuracy ([\d.]+)", output)]
    assert len(accuracies) == 2
    assert min(accuracies) > 0.95
    assert accuracies[1] == pytest.approx(accuracies[0], abs=0.015)
    assert "* winner: " in output


def run(*command):
    result = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_python_example(no_compiler):
    assert_both_runs_learn(python(ROOT / "examples/digits.py", check=True).stdout)


def test_the_cpp_example_builds_outside_the_tree(tmp_path):
    source, prefix, build = (tmp_path / name for name in ("source", "prefix", "build"))
    shutil.copytree(ROOT / "examples/cpp", source)
    run("cmake", "--install", ROOT / "build/dev", "--component", "cpp", "--prefix", prefix)
    run("cmake", "-S", source, "-B", build, "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", build)
    python(source / "export_digits.py", tmp_path / "digits.txt", check=True)
    assert_both_runs_learn(run(build / "digits", tmp_path / "digits.txt"))
