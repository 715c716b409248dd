"""Several ranks end with the weights of one process on the joined batch."""

import copy
import functools
import gc
import io

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import autotrainer
from autotrainer import _core
from autotrainer._base._log import make_log
from autotrainer._base._native import native
from autotrainer._parallel import _fsdp, _wrapping
from autotrainer._parallel._group import all_gather
from autotrainer._speed._apply import apply_settings
from support import conv_net, images, plain_step

RANK, WORLD = autotrainer.rank(), autotrainer.world_size()
STRATEGIES = pytest.mark.parametrize("fsdp", [False, True], ids=["ddp", "fsdp"])


class Net(nn.Module):
    """Blocks, a tied weight, and sizes that no number of ranks divides."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.dim = 7
        self.embedding = nn.Embedding(11, 7)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(7), nn.Linear(7, 13), nn.Tanh(), nn.Linear(13, 7))
            for _ in range(5)
        )
        self.head = nn.Linear(7, 11)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        hidden = self.embedding(tokens).mean(1)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return self.head(hidden)


def tokens(count):
    generator = torch.Generator().manual_seed(1)
    return (
        torch.randint(11, (count, 3), generator=generator),
        torch.randint(11, (count,), generator=generator),
    )


def loaders(steps):
    """One rank's before it is sharded, and that of one process on the joined batch."""
    data = TensorDataset(*tokens(4 * WORLD * steps))
    return DataLoader(data, 4), DataLoader(data, 4 * WORLD)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9)


def train(model, loader, optimizer):
    for x, y in loader:
        plain_step(model, optimizer, x, y)


def assert_matches(model, reference, tolerance=1e-5):
    weights = autotrainer.state_dict(model)
    torch.testing.assert_close(weights, reference.state_dict(), rtol=0, atol=tolerance)
    assert not torch.allclose(weights["head.bias"], Net().head.bias, atol=1e-3)


def trained_reference(loader):
    reference = Net()
    train(reference, loader, sgd(reference))
    return reference


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"static_graph": True},
        {"find_unused_parameters": True},
        {"gradient_checkpointing": True},
        {"fsdp": True},
        {"fsdp": True, "gradient_checkpointing": True},
    ],
    ids=str,
)
def test_an_unchanged_loop_matches_one_process(options):
    own, joined = loaders(5)
    model = Net(seed=RANK)  # Rank 0's weights count.
    optimizer = sgd(model)
    model, loader, returned = autotrainer.prepare(model, own, optimizer, **options)
    train(model, loader, optimizer)
    assert returned is optimizer
    assert_matches(model, trained_reference(joined))
    Net().load_state_dict(autotrainer.state_dict(model), strict=True)


@pytest.mark.parametrize("given", [True, False])
def test_an_optimizer_with_groups_state_and_a_scheduler_survives_sharding(given):
    def started():
        model = Net()
        matrices = [p for p in model.parameters() if p.dim() > 1]
        others = [p for p in model.parameters() if p.dim() == 1]
        groups = [{"params": matrices, "weight_decay": 0.3}, {"params": others, "lr": 0.03}]
        optimizer = torch.optim.AdamW(groups, lr=0.01)
        plain_step(model, optimizer, *tokens(9))
        optimizer.zero_grad()
        return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    own, joined = loaders(3)
    (model, optimizer, scheduler), reference = started(), started()
    model, loader, *_ = autotrainer.prepare(model, own, optimizer if given else None, fsdp=True)
    for net, stepper, schedule, batches in (
        (model, optimizer, scheduler, loader),
        (*reference, joined),
    ):
        for x, y in batches:
            plain_step(net, stepper, x, y)
            schedule.step()
    assert_matches(model, reference[0])
    held = sum(state["exp_avg"].to_local().numel() for state in optimizer.state.values())
    assert held < 1.3 * sum(p.numel() for p in Net().parameters()) / WORLD
    assert all(isinstance(block, torch.distributed.fsdp.FSDPModule) for block in model.blocks)


def accumulated(model, loader, optimizer, steps):
    with autotrainer.accumulate(optimizer, steps=steps, max_grad_norm=0.1) as accumulator:
        for x, y in loader:
            accumulator.backward(cross_entropy(model(x), y) / steps)


@pytest.mark.parametrize(
    "options",
    [{}, {"fsdp": True}, {"static_graph": True}, {"find_unused_parameters": True}],
    ids=str,
)
def test_accumulation_with_clipping_and_a_remainder(options):
    own, joined = loaders(10)
    model, reference = Net(), Net()
    model, loader, optimizer = autotrainer.prepare(model, own, sgd(model), **options)
    for net, batches, stepper in ((model, loader, optimizer), (reference, joined, sgd(reference))):
        accumulated(net, batches, stepper, steps=4)
        train(net, batches, stepper)
    assert_matches(model, reference)


def test_eight_micro_batches_in_steps_of_four_take_two_all_reduces():
    def counted(calls, bucket):
        calls.append(bucket.index())
        return allreduce_hook(None, bucket)

    model, calls = Net(), []
    model, loader, optimizer = autotrainer.prepare(model, loaders(8)[0], sgd(model))
    model.register_comm_hook(calls, counted)
    accumulated(model, loader, optimizer, steps=4)
    assert calls == [0, 0]


def test_ranks_may_leave_out_different_parameters():
    class Branches(nn.ModuleList):
        def forward(self, x, branch):
            return self[branch](x)

    model = Branches(nn.Linear(2, 1) for _ in range(WORLD + 1))
    model = autotrainer.prepare(model, find_unused_parameters=True)
    model(torch.ones(1, 2), RANK).sum().backward()
    *used, unused = (branch.bias.grad for branch in model.module)
    assert [grad.item() for grad in used] == pytest.approx([1 / WORLD] * WORLD)
    assert unused is None


def test_a_script_for_one_process_does_not_notice_ddp():
    plain = Net()
    model = autotrainer.prepare(plain)
    assert isinstance(model, nn.parallel.DistributedDataParallel)
    assert autotrainer.unwrap(model) is plain
    assert autotrainer.prepare(model) is model
    assert (model.dim, model.blocks) == (7, plain.blocks)
    model.dim = 8
    assert plain.dim == 8
    assert list(model.state_dict()) == list(plain.state_dict())
    assert dict(model.named_parameters()).keys() == dict(plain.named_parameters()).keys()
    model.load_state_dict(Net(5).state_dict())
    nn.ModuleList([model]).load_state_dict(nn.ModuleList([Net(6)]).state_dict())
    assert plain.head.bias.equal(Net(6).head.bias)
    assert type(copy.deepcopy(model)) is Net
    torch.save(model, file := io.BytesIO())
    assert type(torch.load(io.BytesIO(file.getvalue()), weights_only=False)) is Net


def test_training_that_goes_around_the_wrapper_is_averaged_too():
    def by_parts(model, batches, optimizer):
        for x, y in batches:
            optimizer.zero_grad()
            cross_entropy(model.head(model.embedding(x).mean(1)), y).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()

    (own, joined), plain, reference = loaders(5), Net(), Net()
    loader = autotrainer.prepare(plain, own)[1]
    gc.collect()
    for net, batches in ((plain, loader), (reference, joined)):
        for loop in (train, by_parts, functools.partial(accumulated, steps=2)):
            loop(net, batches, sgd(net))
    assert_matches(plain, reference)
    assert autotrainer.prepare(plain).module is plain


def test_a_model_may_be_frozen_unfrozen_and_given_a_new_head():
    (own, joined), plain, reference = loaders(2), Net(), Net()
    for net in (plain, reference):
        net.blocks.requires_grad_(False)
    model, loader = autotrainer.prepare(plain, own)
    for net, batches in ((model, loader), (reference, joined)):
        train(net, batches, sgd(net))
        net.blocks.requires_grad_(True)
        net.embedding.requires_grad_(False)
        train(net, batches, sgd(net))
        torch.manual_seed(3)
        net.head = nn.Linear(7, 11)
        train(net, batches, sgd(net))
    assert_matches(model, reference)


def test_reentrant_checkpointing_is_one_backward_pass():
    (own, joined), model = loaders(3), Net()
    for block in model.blocks:
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=True)
    train(*autotrainer.prepare(model, own, sgd(model)))
    assert_matches(model, trained_reference(joined))


def test_batch_norm_takes_two_forward_passes_and_validates_alike_everywhere():
    model, (x, _) = autotrainer.prepare(conv_net()), images(4)
    (model(x + RANK) * model(x - RANK)).sum().backward()
    with torch.no_grad():
        assert len(set(all_gather(model.eval()(x).sum().item()))) == 1


def test_a_shards_output_may_be_changed_in_place():
    def gradient(**options):
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6), nn.ReLU(True), nn.Linear(6, 6))
        autotrainer.prepare(net, **options)(torch.randn(2, 3, 6)).sum().backward()
        return net[0].weight.grad

    torch.testing.assert_close(gradient(fsdp=True).full_tensor(), gradient())


def test_rank_0_can_validate_alone():
    model = conv_net()
    model, optimizer = autotrainer.prepare(model, sgd(model))
    torch.manual_seed(RANK)
    for _ in range(2):
        plain_step(model, optimizer, *images(4))
        if autotrainer.is_main():
            with torch.no_grad(), autotrainer.eval_mode(model):
                model(images(4)[0])
    assert len({weights.sum().item() for weights in all_gather(model[0].weight.detach())}) == 1


@STRATEGIES
def test_a_saved_run_resumes(fsdp, shared_path):
    def prepared():
        model = Net()
        return autotrainer.prepare(model, loaders(3)[0], sgd(model), fsdp=fsdp)

    model, loader, optimizer = prepared()
    train(model, loader, optimizer)
    path = shared_path / "run.pt"
    autotrainer.save0({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)
    autotrainer.barrier()
    reference = Net()
    runs = (reference, loaders(3)[1], sgd(reference)), prepared()
    for model, loader, optimizer in runs:
        saved = torch.load(path)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        train(model, loader, optimizer)
    assert_matches(model, reference)


def test_different_models_are_refused_on_every_rank():
    with pytest.raises(
        ValueError, match=r"rank 0 has weight \[1, 2\].* rank 1 has weight \[2, 2\]"
    ):
        autotrainer.prepare(nn.Linear(2, 1 + RANK))


def test_what_is_not_averaged_is_named(capsys):
    model, temperature = Net(), nn.Parameter(torch.ones(1))
    autotrainer.prepare(model, torch.optim.SGD([*model.parameters(), temperature]))
    frozen = Net().requires_grad_(False)
    assert autotrainer.prepare(frozen) is frozen
    out, err = capsys.readouterr()
    assert ("1 parameter outside this model" in err) == (RANK == 0)
    assert ("no trainable parameter" in out) == (RANK == 0)


@pytest.mark.parametrize(
    ("option", "tolerance"), [("cpu_offload", 1e-5), ("bf16_parameters", 0.03)]
)
def test_fsdps_policies_for_a_gpu_work_on_a_cpu_too(option, tolerance):
    own, joined = loaders(3)
    model, types = Net(), set()
    optimizer = sgd(model)
    model.head.register_forward_hook(lambda _, __, output: types.add(output.dtype))
    wrapping = _core.Wrapping(**{option: True})
    _fsdp.shard(model, torch.device("cpu"), wrapping, make_log())
    _wrapping.wrap(model, torch.device("cpu"), wrapping, lambda: None, make_log())
    train(model, autotrainer.prepare(model, own)[1], optimizer)
    assert types == {torch.bfloat16 if option == "bf16_parameters" else torch.float32}
    assert_matches(model, trained_reference(joined), tolerance)


def test_an_overflow_in_one_shard_stops_the_step_on_every_rank():
    model = Net()
    model, optimizer = autotrainer.prepare(model, sgd(model), fsdp=True)
    scaler, (x, y) = torch.amp.GradScaler("cpu", init_scale=8), tokens(4)
    scaler.scale(cross_entropy(model(x), y)).backward()
    model.head.bias.grad.to_local()[0] = float("inf") if RANK == 1 else 0
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 4
    torch.testing.assert_close(autotrainer.state_dict(model), Net().state_dict())


@STRATEGIES
@pytest.mark.parametrize("compiled", [False, True][: 4 - WORLD], ids=lambda on: f"compile={on}")
def test_a_winners_settings_work_inside_the_wrapping(fsdp, compiled, monkeypatch, capsys):
    def wrap(model, device, wrapping, _, log):
        settings = native.current_backend()
        settings.fused_optimizer, settings.compile = True, "default" if compiled else "off"
        wrapping.activation_offload = True
        force = lambda: apply_settings(model, optimizer, settings, {})  # noqa: E731
        return _wrapping.wrap(model, device, wrapping, force, log)

    def adam(model):
        return torch.optim.Adam(model.parameters(), lr=0.01)

    monkeypatch.setattr("autotrainer._speed._setup.wrap", wrap)
    (own, joined), model, reference = loaders(4), Net(), Net()
    optimizer = adam(model)
    train(*autotrainer.prepare(model, own, optimizer, fsdp=fsdp, gradient_checkpointing=True))
    train(reference, joined, adam(reference))
    assert "compile failed" not in capsys.readouterr().err
    assert_matches(model, reference, 1e-4)
