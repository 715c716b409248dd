"""Tests the `autotrainer` command's `info` and `doctor`, and what importing the package loads."""

import json
import os
import shutil
import socket
from pathlib import Path

import pytest
import torch

import autotrainer
from autotrainer import _core
from support import ROOT, python


def command(*arguments, **variables):
    return python("-m", "autotrainer", *arguments, env={**os.environ, **variables})


@pytest.fixture
def alone(tmp_path):
    """Runs Python with our package and whatever else is put beside it, but no site-packages."""
    package = tmp_path / "site" / "autotrainer"
    for folder in (Path(autotrainer.__file__).parent, Path(_core.__file__).parent):
        shutil.copytree(folder, package, dirs_exist_ok=True)

    def run(*arguments, torch_source=None):
        if torch_source is not None:
            (package.parent / "torch.py").write_text(torch_source)
        return python("-S", *arguments, cwd=package.parent)

    return run


def test_importing_and_info_load_no_framework():
    script = (
        "import sys, autotrainer, autotrainer._cli._main\n"
        "autotrainer._cli._main.main(['info']); autotrainer.rank()\n"
        "print({'torch', 'numpy', 'sklearn', 'tensorflow'} & set(sys.modules))"
    )
    assert python("-c", script).stdout.splitlines()[-1] == "set()"


def test_info_reports_the_job():
    result = command("info", RANK="3", WORLD_SIZE="4", LOCAL_WORLD_SIZE="2", MASTER_ADDR="head")
    lines = dict(map(str.strip, line.split(" : ")) for line in result.stdout.splitlines())
    wanted = {"mode": "local_multi_gpu", "nodes": "2", "procs per node": "2", "world size": "4"}
    assert lines.items() >= {**wanted, "master": "head:29500"}.items()


def test_info_asks_nvml_for_the_visible_gpus():
    stand_in = str(ROOT / "build/dev/tests/nvml")
    result = command("info", "--json", LD_LIBRARY_PATH=stand_in, CUDA_VISIBLE_DEVICES="GPU-bb,0")
    facts = json.loads(result.stdout)
    assert (facts["gpus"], facts["gpu_names"]) == (2, ["NVIDIA H100", "Tesla T4"])


def test_doctor_passes_here_and_sees_a_busy_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        result = command("doctor", "--json", AUTOTRAINER_PORT=str(server.getsockname()[1]))
    checks = {check["code"]: check for check in json.loads(result.stdout)["checks"]}
    assert result.returncode == 0
    assert str(torch.__version__) in checks["torch"]["message"]
    assert (checks["build"]["status"], checks["port"]["status"]) == ("ok", "warn")


def test_without_torch_doctor_works_and_autotune_says_what_is_missing(alone):
    result = alone("-m", "autotrainer", "doctor")
    assert result.returncode == 0
    assert "[warn] torch is not installed" in result.stdout
    assert "pip install torch" in alone("-c", "from autotrainer import autotune").stderr


def test_a_broken_torch_is_a_failure_with_its_cause(alone):
    result = alone("-m", "autotrainer", "doctor", torch_source="raise OSError('no libcudnn')")
    assert (result.returncode, result.stderr) == (1, "")
    assert "[FAIL] torch cannot be imported: OSError: no libcudnn" in result.stdout


def test_another_torch_gets_the_rebuild_command_and_no_crash(alone):
    other = "__version__ = '3.99.0'\nclass version: cuda = None"
    result = alone("-c", "import autotrainer._base._native", torch_source=other)
    assert result.returncode == 1
    assert "but torch 3.99.0 is installed. Rebuild it" in result.stderr


def test_usage_and_user_errors():
    assert command("--version").stdout.strip() == f"autotrainer {autotrainer.__version__}"
    assert "doctor" in command("--help").stdout
    assert [command(*words).returncode for words in ([], ["nope"], ["info", "-x"])] == [2, 2, 2]
    for name in ("info", "doctor"):
        result = command(name, RANK="first", WORLD_SIZE="2")
        assert result.returncode == 1
        assert "RANK is 'first'" in result.stdout + result.stderr
        assert "Traceback" not in result.stderr


def test_every_public_name_loads():
    assert all(getattr(autotrainer, name) for name in autotrainer.__all__)
    assert (
        {"prepare", "metrics", "__version__"} <= set(autotrainer.__all__) == set(dir(autotrainer))
    )
