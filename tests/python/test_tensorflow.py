"""Tests the TensorFlow adapter, in fresh processes since its devices can be set only once."""

import re
import sys

import pytest

from support import ROOT, cluster_folder, python, run, script

TWO_DEVICES = """
    import runpy, keras, numpy, pytest, tensorflow as tf, autotrainer
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    assert autotrainer.scale_batch_size(16) == 32
    example = runpy.run_path({example!r})
    x, y = example["x"], example["y"]

    with autotrainer.scope():
        model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(10, "softmax")])
    with pytest.raises(TypeError, match="scope()"):
        autotrainer.prepare(model)
    with pytest.raises(ValueError, match="no loss"):
        autotrainer.train(model, x, y)
    options = dict(loss_fn="sparse_categorical_crossentropy", lr=0.03, save_path="model.keras")
    assert autotrainer.train(model, x, y, epochs=4, patience=2, **options) is model
    assert len(model.distribute_strategy.experimental_local_results(model.weights[0].value)) == 2
    print("accuracy", (keras.models.load_model("model.keras")(x).numpy().argmax(1) == y).mean())
"""


def test_keras_trains_under_mirrored_strategy_on_two_logical_devices(tmp_path):
    code = TWO_DEVICES.format(example=str(ROOT / "examples/keras_digits.py"))
    output = python(script(tmp_path, code), cwd=tmp_path, check=True).stdout
    assert "MirroredStrategy, with 2 replicas" in output
    assert [float(value) > 0.9 for value in re.findall(r"accuracy (.+)", output)] == [True, True]


def test_one_device_gets_the_default_strategy():
    code = "import autotrainer\nwith autotrainer.scope(): print(autotrainer.scale_batch_size(8))"
    assert python("-c", code, check=True).stdout.endswith("the default strategy\n8\n")


@pytest.mark.slurm
def test_keras_trains_under_multi_worker_strategy_on_two_slurm_nodes():
    """In a network of its own with only loopback, as TensorFlow listens on every interface."""
    if run("unshare", "--net", "true").returncode:
        pytest.skip("a network namespace needs root")
    commands = """
        set -e
        ip link set lo up
        ip addr add 127.0.0.2/8 dev lo
        settings=$("$0" up "$1")
        eval "$settings"
        trap '"$0" down "$1"' EXIT
        srun -N2 -n2 --time=5 --kill-on-bad-exit "$2" "$3"
    """
    with cluster_folder() as folder:
        parts = (
            ROOT / "tests/slurm-cluster",
            folder,
            sys.executable,
            ROOT / "examples/keras_digits.py",
        )
        output = run("unshare", "--net", "bash", "-c", commands, *parts, check=True).stdout
    assert "MultiWorkerMirroredStrategy, with 2 replicas" in output
    first, second = map(float, re.findall(r"accuracy (.+)", output))
    assert first == second > 0.9
