"""Tests `prepare` in one process: what it returns, plans, applies and reports."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import autotrainer
from autotrainer import _core
from autotrainer._base._native import native
from autotrainer._data._batch_source import BatchSource
from support import conv_net, image_loader, images


def test_on_a_cpu_the_same_objects_come_back_in_order():
    model, loader = conv_net(), image_loader()
    optimizer = torch.optim.AdamW(model.parameters())
    attributes, backend = set(vars(model)), native.current_backend()
    assert autotrainer.prepare(model) is model
    assert autotrainer.prepare(model, loader) == (model, loader)
    assert autotrainer.prepare(model, optimizer=optimizer) == (model, optimizer)
    assert autotrainer.prepare(model, optimizer) == (model, optimizer)
    everything = {"amp": True, "compile": True, "auto_bs": True}
    assert autotrainer.prepare(model, loader, optimizer, **everything) == (model, loader, optimizer)
    assert (set(vars(model)), native.current_backend()) == (attributes, backend)
    assert torch.get_float32_matmul_precision() == "highest"
    with torch.backends.cudnn.flags(), autotrainer.autocast_context():
        assert not torch.is_autocast_enabled("cpu")
    assert not autotrainer.GradScaler().is_enabled()


@pytest.mark.parametrize(
    "option",
    [
        "amp",
        "compile",
        "auto_bs",
        "fsdp",
        "cpu_offload",
        "static_graph",
        "find_unused_parameters",
        "gradient_checkpointing",
        "activation_offload",
    ],
)
def test_an_ignored_option_is_named(option, capsys):
    autotrainer.prepare(torch.nn.Linear(2, 2), **{option: True})
    out, err = capsys.readouterr()
    assert err.startswith(f"[autotrainer] warning: {option} is ignored: ")
    assert out.endswith("(hyperparameters untouched)\n")


KerasModel = type("Model", (), {"__module__": "keras.src.models.model"})


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"static_graph": True, "find_unused_parameters": True}, ValueError, "Pass only one"),
        ({"compile_mode": "fast"}, ValueError, "default, reduce-overhead, max-autotune"),
        ({"autotune": "quick"}, ValueError, "fast, balanced, max"),
        ({"autotune": True}, ValueError, "Pass the dataloader"),
        ({"autotune": True, "dataloader": image_loader(3, drop_last=True)}, ValueError, "no batch"),
        ({"dataloader": [1]}, TypeError, "DataLoader, not list"),
        ({"optimizer": "adamw"}, TypeError, "Optimizer, not str"),
        ({"amp": "bf16"}, TypeError, "amp is 'bf16'. Use True or False"),
        ({"model": KerasModel()}, TypeError, r"scope\(\)"),
        ({"model": object()}, TypeError, "Unrecognized model type"),
    ],
)
def test_bad_arguments_name_the_remedy(options, error, message):
    with pytest.raises(error, match=message):
        autotrainer.prepare(**{"model": conv_net(), **options})


def gpu_plan(model, loader):
    """What prepare would decide for these real objects on an A100."""
    machine = _core.detect()
    machine.gpus = [_core.Gpu(name="A100", capability=80)]
    traits = native.inspect(list(model.named_parameters()), torch.device("cuda:0"))
    traits.loader = BatchSource(loader).traits()
    return _core.plan(machine, _core.detect_job(), traits, _core.Request()).settings


def test_real_models_and_loaders_give_the_gpu_plan_its_facts():
    class Counting(IterableDataset):
        def __iter__(self):
            return iter(range(4))

    settings = gpu_plan(conv_net(), image_loader())
    assert (settings.cudnn_benchmark, settings.loader.pin_memory) == (True, True)
    assert BatchSource(image_loader()).traits().batch_bytes == 8 * (3 * 6 * 6 * 4 + 8)
    settings = gpu_plan(nn.Linear(1, 1), DataLoader(Counting()))
    assert (settings.cudnn_benchmark, settings.loader.workers) == (False, 0)
    on_device = gpu_plan(conv_net(), DataLoader(TensorDataset(torch.ones(4, device="meta"))))
    assert (on_device.loader.workers, on_device.loader.pin_memory) == (0, False)


def test_the_loader_and_the_step_follow_the_models_device():
    model, loader = autotrainer.prepare(conv_net().to("meta"), image_loader())
    assert [len(y) for _, y in loader if y.is_meta] == [8, 8, 8, 6]
    optimizer = torch.optim.SGD(model.parameters())
    assert autotrainer.train_step(model, None, *next(iter(image_loader())), optimizer).is_meta


def test_a_data_set_whose_state_workers_would_share_gets_none():
    dataset = TensorDataset(torch.ones(4))
    assert not BatchSource(DataLoader(dataset)).traits().worker_obstacle
    with Path(__file__).open() as file:
        for dataset.source in ({"nested": [torch.Generator()]}, file):
            assert (
                "workers would share" in BatchSource(DataLoader(dataset)).traits().worker_obstacle
            )


def test_options_that_could_have_no_effect_are_named(capsys, no_compiler):
    model = conv_net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    autotrainer.prepare(model, max_bs=64)
    autotrainer.auto(model, image_loader(), optimizer=optimizer, weight_decay=0.1, sanity=False)
    autotrainer.autotune(model, images(8), optimizer=torch.optim.SGD, lr=0.1, budget=1)
    assert re.findall(r"(\w+) is ignored", capsys.readouterr().err) == [
        "max_bs",
        "weight_decay",
        "lr",
    ]
    with pytest.raises(ValueError, match="compile=False"):
        autotrainer.prepare(model, compile=True, compile_mode="off")
    with pytest.raises(ValueError, match="cross_entropy"):
        autotrainer.sanity.report(*images(8), "crossentropy")
