"""`doctor --profile`. How well it projects is benchmarks/forecast.py's to say."""

import json
import sys

import pytest

from autotrainer._cli._main import main
from configs import write_job


def test_it_reports_the_real_sizes_and_writes_nothing(tmp_path, capsys):
    _, workload, *config = write_job(tmp_path, "make_optimizer=adamw", "print('hi')", batch_size=10)
    main(["doctor", "--json", "--profile", workload, *config, "--price", "2"])
    report = json.loads(capsys.readouterr().out)
    measured, projected = report["profile"]["measured"], report["profile"]["projected"]
    memory, weights = measured["memory_bytes"], 4 * (5 * 16 + 3 * 17 * 16 + 17 * 3)
    assert (memory["parameters"], memory["gradients"]) == (weights, weights)
    assert memory["optimizer_state"] == 2 * weights + 4 * 10
    # The input, four layers' outputs, the log-probabilities, the targets and their total weight.
    assert memory["activations"] == 10 * (4 * (4 + 4 * 16 + 3) + 8) + 4
    assert memory["peak"] > 100 << 20 < memory["headroom"]
    assert measured["samples_per_second"] == pytest.approx(10 / measured["step_seconds"])
    assert projected["epoch_seconds"] > 10 * measured["step_seconds"]
    first = projected["by_gpus"][0]
    assert first["cost"] == pytest.approx(2 * 3 * projected["epoch_seconds"] / 3600)
    assert report["checks"]
    assert not list(tmp_path.glob("run.*"))


def test_the_text_tells_projections_from_measurements(tmp_path, capsys):
    workload = write_job(tmp_path, "train_step=own_step")[1]
    main(["doctor", "--profile", workload, "--gpu-memory", "80G", "--epochs", "7"])
    checks, measured, projected, assumed = capsys.readouterr().out.split("\n\n")
    assert "[ ok ]" in checks
    assert measured.startswith("Measured: blobs on the CPU")
    assert projected.startswith("Projected, not measured: an epoch of 12 steps")
    assert ("7 epochs" in projected, "cost" in projected) == (True, False)
    assert "only as fast as this CPU" in assumed
    assert "80.0 GiB" in assumed or "80 GiB" in assumed


def test_bad_options(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["doctor", "--price", "2"])
    assert main(["doctor", "--profile", "x.py", "--price", "nan"]) == 1
    assert main(["doctor", "--profile", "x.py"]) == 1
    errors = capsys.readouterr().err
    for message in ("--price needs --profile", "The price is nan", "There is no file x.py"):
        assert message in errors


@pytest.mark.parametrize("command", ["doctor --profile", "profile --steps 2", "train"])
def test_a_workload_does_not_get_the_commands_arguments(tmp_path, command, monkeypatch):
    code = "import argparse; argparse.ArgumentParser().parse_args(); raise ValueError('parsed')"
    words = [*command.split(), write_job(tmp_path, code=code)[1]]
    monkeypatch.setattr(sys, "argv", ["autotrainer", *words])
    monkeypatch.setenv("AUTOTRAINER_LOG_LEVEL", "debug")
    with pytest.raises(ValueError, match="parsed"):
        main(words)
    assert sys.argv == ["autotrainer", *words]


def test_a_plain_training_script_is_refused_without_being_run(tmp_path, capsys):
    (script := tmp_path / "train.py").write_text("print('training')")
    assert main(["doctor", "--profile", str(script)]) == 1
    output = capsys.readouterr()
    assert "training" not in output.out.splitlines()
    assert "train.py defines no get_workload()" in output.err
