"""A small workload whose runs the tests drive from configs."""

import json
import textwrap

import torch
import yaml

import autotrainer
from autotrainer import _core
from autotrainer._cli._main import main
from autotrainer._runs._config_run import train_workload

WORKLOAD = """
    import os, signal
    import torch, autotrainer
    from torch import nn
    from torch.nn.functional import cross_entropy
    from torch.utils.data import TensorDataset

    def data(count):
        x = torch.randn(count, 4)
        return TensorDataset(x, x[:, :3].argmax(1))

    def model(*extra):
        blocks = (nn.Sequential(nn.Linear(16, 16), nn.Tanh(), *extra) for _ in range(3))
        return nn.Sequential(nn.Linear(4, 16), *blocks, nn.Linear(16, 3))

    def own_step(model, optimizer, batch, device):
        model.zero_grad()
        loss = cross_entropy(model(batch[0].to(device)), batch[1].to(device))
        loss.backward()
        optimizer.step()
        return loss.item()

    def signalling_step(*arguments, steps=[]):
        steps.append(None)
        if str(len(steps)) == os.environ.get("SIGNAL_AT"):
            os.kill(os.getpid(), signal.SIGUSR1)
        return own_step(*arguments)

    def adamw(model):
        return torch.optim.AdamW(model.parameters(), 0.01)

    def sgd(model):
        groups = [{"params": model[0].parameters(), "lr": 0.05}, {"params": model[1:].parameters()}]
        return torch.optim.SGD(groups, 0.1, momentum=0.9)

    def get_workload():
        parts = dict(
            make_dataset=lambda: data(96), make_val_dataset=lambda: data(30), make_model=model,
            train_step=None, make_optimizer=sgd, default_batch_size=8, loss_fn=cross_entropy,
        )
        parts.update(CHANGES)
        return autotrainer.Workload("blobs", **parts)
"""
SECTIONS = {
    "training": "epochs batch_size gradient_accumulation_steps max_grad_norm",
    "distributed": "strategy backend find_unused_parameters",
    "precision": "mode loss_scale initial_scale",
    "checkpointing": "save_every_n_epochs save_path resume_from save_optimizer_state",
    "memory": "gradient_checkpointing activation_offload pin_memory num_workers",
}


def write_job(folder, changes="", code="", **keys):
    """Returns the arguments of `autotrainer train`. `changes` are the workload's, as keywords."""
    folder.mkdir(exist_ok=True)
    source = textwrap.dedent(WORKLOAD).replace("CHANGES", changes) + textwrap.dedent(code)
    (folder / "job.py").write_text(source)
    keys = {"epochs": 3, "save_path": str(folder), **keys}
    config = {
        section: {name: keys.pop(name) for name in names.split() if name in keys}
        for section, names in SECTIONS.items()
    }
    assert not keys
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    return ["train", str(folder / "job.py"), "--config", str(folder / "config.yaml")]


def outcome(folder):
    card = json.loads((folder / "run.card.json").read_text())
    return {"weights": torch.load(folder / "run.weights.pt"), **card["curve"]}


def trained(folder, *workload, **keys):
    assert main(write_job(folder, *workload, **keys)) == 0
    return outcome(folder)


def trained_on_ranks(folder, *workload, **keys):
    autotrainer.barrier()
    if autotrainer.is_main():
        write_job(folder, *workload, **keys)
    autotrainer.barrier()
    config = _core.read_config(folder / "config.yaml")
    train_workload(folder / "job.py", config, 0, None)
    autotrainer.barrier()
    return outcome(folder)


def assert_close(first, second, tolerance=0.0):
    torch.testing.assert_close(first, second, rtol=0, atol=tolerance)


def distance(first, second):
    pairs = zip(first["weights"].values(), second["weights"].values(), strict=True)
    return max(float((a - b).abs().max()) for a, b in pairs)
