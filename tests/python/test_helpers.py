"""Tests the small calls of a training loop, such as `train_step`, `print0` and `save0`."""

import dataclasses
import os
import socket
import stat
import threading
from types import MappingProxyType, SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.utils.data import DataLoader, DistributedSampler

import autotrainer
from autotrainer._base._native import native
from autotrainer._core import Report, Settings
from autotrainer._loop._step import compute_gradients
from autotrainer._model._batches import call_model, compute_loss, to_device
from autotrainer._speed._autotune import Tuned
from support import assert_same_weights, conv_net, images, plain_step


def test_train_step_is_the_plain_step():
    ours, plain, batch = conv_net(), conv_net(), images(8)
    optimizers = [torch.optim.AdamW(model.parameters()) for model in (ours, plain)]
    for _ in range(3):
        loss = autotrainer.train_step(ours, nn.CrossEntropyLoss(), *batch, optimizers[0])
        assert loss.item() == plain_step(plain, optimizers[1], *batch)
    assert not loss.requires_grad
    assert all(parameter.grad is None for parameter in ours.parameters())
    assert_same_weights(ours, plain)


def accumulated(parts, steps, scaled=False, max_grad_norm=None):
    torch.manual_seed(0)
    model, x, y = nn.Linear(4, 1), torch.randn(12, 4), torch.randn(12, 1)
    scaler = torch.amp.GradScaler("cpu") if scaled else None
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    options = {"steps": steps, "scaler": scaler, "model": model, "max_grad_norm": max_grad_norm}
    with autotrainer.accumulate(optimizer, **options) as accumulator:
        for inputs, targets in zip(x.chunk(parts), y.chunk(parts), strict=True):
            accumulator.backward(mse_loss(model(inputs), targets) / parts)
    return model


@pytest.mark.parametrize("max_grad_norm", [None, 0.3])
@pytest.mark.parametrize("steps", [3, 5], ids=["whole", "remainder"])
def test_accumulating_with_an_enabled_scaler_equals_the_big_batch(steps, max_grad_norm):
    big = accumulated(1, 1, max_grad_norm=max_grad_norm)
    assert_same_weights(accumulated(3, steps, True, max_grad_norm), big, tolerance=1e-6)
    assert not torch.allclose(accumulated(3, 1, True, max_grad_norm).weight, big.weight)


def test_accumulate_does_not_step_after_an_error():
    weight = nn.Parameter(torch.ones(()))

    def fail():
        with autotrainer.accumulate(torch.optim.SGD([weight], lr=1), steps=2) as accumulator:
            accumulator.backward(weight * 1)
            raise KeyError

    with pytest.raises(KeyError):
        fail()
    assert weight.item() == 1
    with pytest.raises(ValueError, match="steps is 0"):
        accumulated(1, 0)


def test_default_losses():
    logits, labels = torch.randn(2, 5, 5, 5), torch.randint(5, (2, 5, 5))
    column, values = torch.randn(6, 1), torch.randn(6)
    sequence = logits[0], labels[0]
    for output, target, expected in [
        (logits, labels, cross_entropy(logits, labels)),
        (*sequence, cross_entropy(sequence[0].flatten(0, 1), sequence[1].flatten())),
        (logits[0, 0], labels[0, 0, :, None].int(), cross_entropy(logits[0, 0], labels[0, 0])),
        (column, values, mse_loss(column[:, 0], values)),
        (column, None, column.mean()),
    ]:
        torch.testing.assert_close(native.default_loss(output, target), expected)


def test_an_outputs_own_loss_and_logits():
    class Scoring(nn.Module):
        def forward(self, x, labels=None):
            return SimpleNamespace(loss=labels.sum(), logits=x)

    batch = {"x": torch.tensor(2.0), "labels": torch.tensor(5.0)}
    assert compute_loss(*call_model(Scoring(), batch, None), None) == 5
    assert compute_loss(*call_model(Scoring(), batch, None), torch.mul) == 10
    assert compute_loss(batch["x"], None, lambda output: -output) == -2


def test_the_loss_is_computed_in_fp32_outside_autocast():
    def loss_fn(output, _):
        seen.append((output.dtype, torch.is_autocast_enabled("cpu")))
        return output.sum()

    model, seen = nn.Linear(2, 2), []
    model.register_forward_hook(lambda _, __, output: seen.append(output.dtype))
    compute_gradients(model, loss_fn, torch.ones(2), 0, precision="bf16")
    assert seen == [torch.bfloat16, (torch.float32, False)]


def test_an_fp16_result_scales_steps_that_are_given_no_scaler():
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters())
    tuned = Tuned(model, optimizer, None, Report(config=Settings(precision="fp16")))
    with autotrainer.accumulate(optimizer, steps=2) as accumulator:
        accumulator.backward(model.bias.sum())
        assert model.bias.grad.tolist() == [tuned.scaler.get_scale()] * 2 == [65536] * 2


def test_moving_a_batch_keeps_its_containers_and_the_original():
    @dataclasses.dataclass(frozen=True)
    class Sample:
        x: torch.Tensor

    one = torch.ones(1)
    packed = nn.utils.rnn.pack_sequence([one])
    batch = {"a": (one, "text"), "b": [Sample(one)], "c": MappingProxyType({"d": one}), "e": packed}
    moved = to_device(batch, torch.device("meta"))
    assert all(
        t.is_meta for t in (moved["a"][0], moved["b"][0].x, moved["c"]["d"], moved["e"].data)
    )
    assert (moved["a"][1], moved["e"].batch_sizes.tolist()) == ("text", [1])
    assert batch["a"][0] is batch["b"][0].x is one


@pytest.mark.parametrize(("mode", "inside"), [("eval_mode", False), ("train_mode", True)])
def test_modes_restore_each_submodule(mode, inside):
    model = conv_net()
    model[1].eval()
    before = [module.training for module in model.modules()]
    with getattr(autotrainer, mode)(model) as yielded:
        assert {module.training for module in yielded.modules()} == {inside}
    assert [module.training for module in model.modules()] == before


def test_only_rank_0_prints_and_saves(monkeypatch, capsys, tmp_path):
    autotrainer.barrier()
    assert (autotrainer.rank(), autotrainer.world_size(), autotrainer.is_main()) == (0, 1, True)
    autotrainer.print0("a", "b", sep="-")
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    autotrainer.print0("other")
    autotrainer.save0(1, tmp_path / "file")
    assert (autotrainer.rank(), autotrainer.world_size()) == (1, 2)
    assert capsys.readouterr().out == "a-b\n"
    assert not (tmp_path / "file").exists()


def test_a_failed_save_leaves_the_old_file(tmp_path):
    path = tmp_path / "new" / "weights.pt"
    autotrainer.save0({"step": 1}, str(path))
    with pytest.raises(TypeError, match="pickle"):
        autotrainer.save0({"step": 2, "lock": threading.Lock()}, path)
    assert torch.load(path) == {"step": 1}
    assert list(path.parent.iterdir()) == [path]
    with pytest.raises(NotADirectoryError):
        autotrainer.save0(1, path / "below")


def test_set_epoch_reaches_a_sampler_that_wants_it():
    autotrainer.set_epoch(DataLoader(range(4)), 7)
    sampler = DistributedSampler(range(4), num_replicas=1, rank=0)
    autotrainer.set_epoch(DataLoader(range(4), sampler=sampler), 7)
    assert sampler.epoch == 7


def test_scratch(monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "chosen")
    assert autotrainer.configure_scratch() == autotrainer.node_scratch() == tmp_path / "autotrainer"
    assert stat.S_IMODE((tmp_path / "autotrainer").stat().st_mode) == 0o700
    assert os.environ.pop("TORCHINDUCTOR_CACHE_DIR") == "chosen"
    autotrainer.configure_scratch()
    assert os.environ["TORCHINDUCTOR_CACHE_DIR"] == str(tmp_path / "autotrainer" / "inductor")


def test_configure_nccl_keeps_what_the_user_has_set(monkeypatch):
    monkeypatch.setenv("NCCL_DEBUG", "")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "ib0")
    assert (autotrainer.configure_nccl(), os.environ["NCCL_DEBUG"]) == ("ib0", "")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "")
    interface = autotrainer.configure_nccl(debug=True)
    assert (os.environ["NCCL_SOCKET_IFNAME"], os.environ["NCCL_DEBUG"]) == (interface or "", "INFO")
    assert interface is None or socket.if_nametoindex(interface) > 0
