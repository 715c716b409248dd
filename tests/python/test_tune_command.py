"""Tests `autotrainer run --tune`: the script runs as under `python`, and its training is tuned."""

import json
import re
import sys
import textwrap
from pathlib import Path

import pytest

from autotrainer._cli import _tuning
from support import ROOT, autotrainer_command, python, run, script

TWO_GPUS = {"LD_LIBRARY_PATH": ROOT / "build/dev/tests/nvml"}
TRAIN = """
import torch

def train(*_, wrap=lambda model: model):
    torch.manual_seed(0)
    model = wrap(torch.nn.Linear(4, 4))
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(12):
        optimizer.zero_grad()
        model(torch.randn(2, 4)).square().sum().backward()
        optimizer.step()
    from autotrainer._core import uses_of
    print(f"fused: {uses_of('fused_optimizer') > 0}", flush=True)
"""
SURROUNDINGS = """
import os, signal, sys
print(__name__, __file__, __spec__ and __spec__.name, sys.argv, sys.path, sys.flags)
print(sorted(item for item in os.environ.items() if item[0] != "PYTHONPATH"))
print([name for name in sys.modules if name.startswith(("torch", "autotrainer"))])
print([signal.getsignal(number) for number in range(1, 32)], input())
raise KeyError("the script's own")
"""


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("AUTOTRAINER_ONLY", "fused_optimizer")


def tune(*words, **options):
    return autotrainer_command("run", "--tune", *words, **options)


def training_script(before="", after="train()"):
    return script(Path(), textwrap.dedent(before) + TRAIN + textwrap.dedent(after))


def steps_in(report):
    return json.loads(Path(report).read_text())["run"]["steps"]


@pytest.mark.parametrize("words", [["train.py"], ["-m", "train"]], ids=["script", "module"])
def test_the_script_runs_as_under_python_even_with_several_gpus(words):
    script(Path(), SURROUNDINGS)
    words = *words, "--tune", "-m", "--", "--report", "a b"
    stock, tuned = (start(*words, input="typed", variables=TWO_GPUS) for start in (python, tune))
    assert "the script's own" in stock.stderr
    assert (tuned.returncode, tuned.stdout, tuned.stderr) == (1, stock.stdout, stock.stderr)


def test_a_module_can_be_the_workers_without_tune():
    script(Path(), "import os, sys; os.write(1, f'<{os.environ[\"RANK\"]}{sys.argv[1]}>'.encode())")
    output = autotrainer_command("run", "--nproc", 2, "-m", "train", "-x", check=True).stdout
    assert sorted(re.findall("<(.*?)>", output)) == ["0-x", "1-x"]


def test_tuning_starts_after_the_scripts_own_import_and_reports_where_it_was_asked_to():
    before = """
        import importlib.util, os, sys
        assert importlib.util.find_spec("torch").loader.is_package("torch")
        assert "torch" not in sys.modules
        os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
        os.mkdir("elsewhere")
        os.chdir("elsewhere")
    """
    after = """
        assert torch.get_num_threads() == 1
        assert type(torch.__spec__.loader) is type(torch.__loader__) is type(__loader__)
        assert "sitecustomize" not in repr(sys.meta_path)
        train()
        sys.exit(7)
    """
    result = tune("--report", "out/report.json", training_script(before, after))
    assert result.returncode == 7, result.stderr
    assert "fused: True" in result.stdout
    assert steps_in("out/report.json") == 12


@pytest.mark.parametrize(
    "before", ["from autotrainer import train_step", "import autotrainer; autotrainer.enable()"]
)
def test_autotrainer_may_be_what_imports_torch(before):
    result = tune("--report", "report.json", training_script(before), check=True)
    assert "could not start" not in result.stderr
    assert "fused: True" in result.stdout
    assert steps_in("report.json") == 12


def test_a_shell_scripts_spawned_grandchild_is_tuned_and_alone_reports():
    training_script(after='if __name__ == "__main__": torch.multiprocessing.spawn(train)')
    result = tune("--report", "report.html", "sh", "-c", f"{sys.executable} train.py", check=True)
    assert "fused: True" in result.stdout
    assert "<html" in Path("report.html").read_text()


def test_each_worker_of_nproc_is_tuned():
    after = """
        torch.distributed.init_process_group("gloo")
        train(wrap=torch.nn.parallel.DistributedDataParallel)
    """
    result = tune("--nproc", 2, "--report", "report.json", training_script(after=after), check=True)
    assert result.stdout.count("fused: True") == 2
    assert steps_in("report.json") == 12


def test_the_plan_is_written_and_then_applied(monkeypatch):
    training_script("import os; os.chdir(os.sep)")
    tune("--plan", "plan.json", "train.py", check=True)
    assert "fused optimizer" in Path("plan.json").read_text()
    monkeypatch.delenv("AUTOTRAINER_ONLY")
    assert "fused: True" in tune("--plan", "plan.json", "train.py", check=True).stdout


def test_another_sitecustomize_still_runs():
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("print('theirs ran'); MARK = 'theirs'")
    script(Path(), "import sitecustomize, sys; print(sitecustomize.MARK, sys.path)")
    variables = {"PYTHONPATH": Path("site").absolute()}
    stock, tuned = (start("train.py", variables=variables, check=True) for start in (python, tune))
    assert stock.stdout.startswith("theirs ran\ntheirs [")
    assert tuned.stdout == "theirs ran\n" + stock.stdout  # The command is a Python process too.


def test_a_failure_to_start_is_a_warning():
    Path("torch.py").write_text("__version__ = '3.99.0'")
    result = tune(script(Path(), "import torch; print('trained')"), check=True)
    assert result.stdout == "trained\n"
    assert "--tune could not start, so this process runs untuned" in result.stderr


def test_an_interpreter_without_autotrainer_is_left_alone():
    Path("torch.py").touch()
    python("-m", "venv", "--without-pip", "bare", check=True)
    code = "import torch, sitecustomize; print(sitecustomize.__file__)"
    result = tune("bare/bin/python", "-c", code, check=True)
    assert (result.stdout, result.stderr) == (f"{_tuning._STARTUP}/sitecustomize.py\n", "")


def test_a_program_does_not_inherit_pythons_ignored_signals():
    words = "grep", "SigIgn", "/proc/self/status"
    assert tune(*words, check=True).stdout == run(*words, check=True).stdout


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("--report r.json train.py", 2, "--report is an option of --tune. Add --tune"),
        ("--plan p.json train.py", 2, "--plan is an option of --tune. Add --tune"),
        ("--tune -m", 2, "required: SCRIPT"),
        ("--tune --report out/ train.py", 2, "'out/' names no file"),
        ("--tune --report train.py/r.json train.py", 1, "No file can be written at"),
        ("--tune --plan . train.py", 1, "No file can be written at"),
        ("--tune --report train.py train.py", 1, "would collide with the script"),
        ("--tune --report same --plan same train.py", 1, "would collide with the report"),
        ("--tune missing.py", 1, "no script or program 'missing.py'"),
        ("--tune headless", 1, "needs a first line"),
    ],
)
def test_a_bad_command_is_refused_before_the_script_starts(words, status, message):
    script(Path(), "print('started')")
    Path("headless").write_text("echo started")
    Path("headless").chmod(0o755)
    result = autotrainer_command("run", *words.split())
    assert (result.returncode, result.stdout) == (status, "")
    assert message in result.stderr


@pytest.mark.parametrize(
    "ending",
    [
        "sys.stdout.close()",
        "with open('log.txt', 'w') as sys.stdout: print('done')",
        "sys.stdout = open(os.devnull)",
    ],
)
def test_the_summary_and_the_report_outlive_the_scripts_stdout(ending):
    result = tune("--report", "run.json", training_script("import os, sys", f"train()\n{ending}"))
    assert result.returncode == 0
    assert "12 steps in" in result.stderr
    assert "Traceback" not in result.stderr
    assert json.loads(Path("run.json").read_text())["run"]["steps"] == 12


def test_a_closed_stdout_does_not_end_the_training():
    after = "sys.stdout.close(); print = lambda *words, **_: sys.stderr.write(*words); train()"
    result = tune(training_script("import sys", after))
    assert result.returncode == 0
    assert "fused: True" in result.stderr
    assert "not tuned" not in result.stderr
