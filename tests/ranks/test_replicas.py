"""The ranks' copies of a model stay equal to one process's, or all ranks are told."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrizations, prune
from torch.utils.data import DataLoader, TensorDataset

import autotrainer
from autotrainer._parallel import _group
from autotrainer._parallel._group import all_gather

RANK, WORLD = autotrainer.rank(), autotrainer.world_size()
DRIFT = "drifted apart: .* differs between rank 0 and rank .*autograd.grad.*learning rate"


def mlp(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Sequential(nn.Linear(3, 5), nn.Tanh()), *middle, nn.Linear(5, 2))


def loss_of(model, step, is_split=True, call=None):
    """The loss on this rank's rows of a step's batch, or on all of them."""
    rows = torch.randn(4 * WORLD, 5, generator=torch.Generator().manual_seed(step))
    rows = (rows[RANK::WORLD] if is_split else rows).to(next(model.parameters()).dtype)
    return mse_loss((call or model)(rows[:, :3])[:, :2], rows[:, 3:])


def train(model, steps=3, is_split=True, lr=0.1, call=None):
    optimizer = torch.optim.SGD(model.parameters(), lr)
    for step in range(steps):
        optimizer.zero_grad()
        loss_of(model, step, is_split, call).backward()
        optimizer.step()


def assert_same(model, reference):
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=1e-6)


def grow(model):
    model[1].weight.data = torch.cat([model[1].weight.data, torch.rand(1, 5)])
    model[1].bias.data = torch.cat([model[1].bias.data, torch.rand(1)])


CHANGES = {
    "double": lambda model: model.double(),
    "half and back": lambda model: model.half().float(),
    "one layer there and back": lambda model: model[1].double().float(),
    "data of another type": lambda model: [
        setattr(p, "data", p.double()) for p in model.parameters()
    ],
    "a layer deep down": lambda model: model[0].__setitem__(0, nn.Linear(3, 5)),
    "a parameter": lambda model: setattr(model[1], "bias", nn.Parameter(torch.rand(2))),
    "an added layer": lambda model: model.append(nn.Linear(2, 2)),
    "a removed layer": lambda model: model.__delitem__(1),
    "a grown layer": grow,
    "frozen": lambda model: model[0].requires_grad_(False),
    "assigned weights": lambda model: model.load_state_dict(mlp().state_dict(), assign=True),
    "weight norm": lambda model: parametrizations.weight_norm(model[1]),
    "pruned": lambda model: prune.l1_unstructured(model[1], "weight", 0.5),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_model_that_changes_after_prepare_matches_one_process(change):
    model, reference = autotrainer.prepare(mlp()), mlp()
    for net in (model, reference):
        train(net, is_split=net is model)
        net.zero_grad()
        torch.manual_seed(RANK if net is model else 0)  # New parameters take rank 0's values.
        CHANGES[change](net)
        train(net, is_split=net is model)
    assert_same(model, reference)


@pytest.mark.parametrize("route", ["the plain module", "functional_call"])
def test_a_cast_is_followed_by_passes_that_go_around_the_wrapper(route):
    def lent(inputs):
        weights = {name: 1 * weight for name, weight in model.named_parameters()}
        return torch.func.functional_call(model, weights, inputs)

    model, reference = autotrainer.prepare(mlp()).double(), mlp().double()
    train(model, call=lent if route == "functional_call" else model.module)
    train(reference, is_split=False)
    assert_same(model, reference)


@pytest.mark.parametrize("change", ["double", "frozen"])
def test_a_change_may_first_be_met_inside_no_sync(change):
    model, reference = autotrainer.prepare(mlp()), mlp()
    for net, deferred in ((model, model.no_sync), (reference, contextlib.nullcontext)):
        CHANGES[change](net)
        for step in range(3):
            net.zero_grad()
            with deferred():
                loss_of(net, step, net is model).backward()
            loss_of(net, step + 10, net is model).backward()
            torch.optim.SGD(net.parameters(), 0.1).step()
    assert_same(model, reference)


@pytest.mark.parametrize("change", ["unfrozen", "a layer deep down", "a parameter"])
@pytest.mark.parametrize("frozen", ["before prepare", "after"])
def test_a_frozen_model_may_start_to_train_without_the_wrapper(frozen, change):
    plain, reference = mlp().requires_grad_(frozen == "after"), mlp()
    autotrainer.prepare(plain)
    for net in (plain, reference):
        net.requires_grad_(False)
        torch.manual_seed(1)
        CHANGES.get(change, nn.Module.requires_grad_)(net)
        train(net, is_split=net is plain)
    assert_same(plain, reference)


def test_a_frozen_model_that_one_rank_may_be_inspecting_is_only_named(capsys):
    model = autotrainer.prepare(mlp().requires_grad_(False)).eval().requires_grad_()
    if RANK == 0:
        train(model)
    assert capsys.readouterr().err.count("gradients are not averaged") == (RANK == 0)


def test_hooks_outlast_a_change_and_a_compiled_wrapper_follows_it():
    def counted(calls, bucket):
        calls.append("reduced")
        return allreduce_hook(None, bucket)

    model, reference, calls = autotrainer.prepare(mlp()), mlp(), []
    model.register_comm_hook(calls, counted)
    model.register_forward_hook(lambda *_: calls.append("called"))
    train(model.double(), 1)
    assert calls == ["called", "reduced"]
    train(torch.compile(model.float(), backend="eager"))
    train(reference.double(), 1, is_split=False)
    train(reference.float(), is_split=False)
    assert_same(model, reference)


def test_gradients_are_tensors_of_their_own():
    model, kept = autotrainer.prepare(mlp()), []
    for step in range(3):
        model.zero_grad()
        loss_of(model, step).backward()
        kept.append(model[1].weight.grad.detach_())
    for step, gradient in enumerate(kept):
        loss_of(reference := mlp(), step, is_split=False).backward()
        torch.testing.assert_close(gradient, reference[1].weight.grad)


class Custom(nn.Module):
    def __init__(self):
        super().__init__()
        self.module, self.scale = mlp(nn.BatchNorm1d(5)), nn.Parameter(torch.ones(1))
        self.logger = "own"

    def train(self, mode=True):
        self._was_switched = True
        return super().train(mode)


@pytest.mark.parametrize("make", [mlp, Custom, lambda: nn.LSTM(2, 2)])
def test_every_name_is_that_of_one_process(make):
    def names(net):
        net.register_buffer("late", torch.ones(1))
        kinds = "children", "modules", "parameters", "buffers"
        found = [[(n, type(v)) for n, v in getattr(net, f"named_{kind}")()] for kind in kinds]
        assert all(net.get_submodule(name) is module for name, module in net.named_modules())
        assert all(net.get_parameter(name) is value for name, value in net.named_parameters())
        net.apply(lambda module: found.append(type(module)))
        own = list(dict(net.named_parameters(recurse=False)))
        return found, own, list(net.state_dict()), repr(net), list(nn.Sequential(net).state_dict())

    plain = make()
    model = autotrainer.prepare(plain)
    assert names(model) == names(make())
    assert autotrainer.unwrap(model) is plain
    assert model.eval().to("cpu") is model
    assert not model.training


def test_parts_are_also_found_by_their_names_under_stock_ddp():
    model = autotrainer.prepare(plain := mlp(nn.BatchNorm1d(5)))
    for prefix in ("", "module."):
        assert model.get_submodule(f"{prefix}1") is plain[1]
        assert model.get_parameter(f"{prefix}1.weight") is plain[1].weight
        assert model.get_buffer(f"{prefix}1.running_mean") is plain[1].running_mean


def test_attributes_are_the_plain_modules():
    model = autotrainer.prepare(plain := Custom()).train()
    model._step, model.device = 3, "mine"
    assert (model.logger, plain._was_switched, plain._step, plain.device) == (
        "own",
        True,
        3,
        "mine",
    )
    del model._step
    assert not hasattr(plain, "_step")
    assert len(autotrainer.prepare(mlp())) == 2


class Buffered(nn.Linear):
    def __init__(self, size=2):
        super().__init__(3, 2)
        self.register_buffer("own", torch.full((size,), float(RANK)))
        self.register_buffer("shift", torch.zeros(2))

    def forward(self, inputs):
        return super().forward(inputs) + self.shift


@pytest.mark.parametrize("fsdp", [False, True])
@pytest.mark.parametrize("size", [2, 2 + RANK], ids=["equal", "unequal"])
def test_ignored_buffers_stay_each_ranks_own(size, fsdp):
    plain = Buffered(size)
    plain.shift += RANK
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(plain, ["own"])
    model = autotrainer.prepare(plain, fsdp=fsdp)
    train(model)
    autotrainer.evaluate(model, DataLoader([(torch.ones(3), torch.ones(2))] * WORLD))
    assert (model.own.tolist(), model.shift.tolist()) == ([RANK] * size, [0, 0])


def test_ignored_parameters_stay_each_ranks_own_as_under_stock_ddp():
    plain = mlp()
    plain[1] = nn.Linear(5, 2 + RANK)
    plain._ddp_params_and_buffers_to_ignore = ["1.weight", "1.bias"]
    stock, model = DistributedDataParallel(copy.deepcopy(plain)), autotrainer.prepare(plain)
    train(stock, 6)
    train(model)
    for step in range(3, 6):
        model.zero_grad()
        loss_of(model, step, call=plain).backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
    assert_same(model, stock.module)


def test_a_forward_pass_reads_rank_0s_buffers_as_under_stock_ddp():
    model = autotrainer.prepare(Buffered())
    stock = DistributedDataParallel(copy.deepcopy(model))
    for net in (model, stock):
        for step in range(3):
            autotrainer.unwrap(net).shift.fill_(step + 10 * RANK)
            train(net, 1)
    assert_same(model, stock.module)


def test_buffers_that_cannot_be_sent_do_no_harm(capsys):
    plain = Buffered()
    plain.register_buffer("graph", torch.eye(2).to_sparse())
    plain.register_buffer("positions", torch.arange(2).expand(3, 2))
    model = autotrainer.prepare(plain)
    for step in range(5):
        model.own = torch.full((3 + step + RANK,), float(RANK))  # As a cache that grows.
        model.shift += RANK
        train(model, 1)
        assert (model.own.tolist(), model.shift.tolist()) == ([RANK] * (3 + step + RANK), [0, 0])
    assert capsys.readouterr().err.count("the buffer own changes its shape") == (RANK == 0)


def step_by_hand(model, step, average=False):
    weights = list(model.parameters())
    for weight, grad in zip(
        weights, torch.autograd.grad(loss_of(model, step), weights), strict=True
    ):
        if average:
            dist.all_reduce(grad)
        weight.data -= 0.1 * grad / WORLD


def swap_two_weights(model):
    if RANK == 1:
        model[1].bias.data.copy_(model[1].bias.data.flip(0))
    train(model)


def step_in_backward(model):
    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(
            lambda p: p.data.sub_(p.grad, alpha=0.1).is_cpu and None
        )
    train(model, lr=0)


def step_without_sync(model):
    with model.no_sync():
        train(model)
    train(model)  # At first the weights may yet be put back, as SAM puts them.


def step_by_torch_func(model):
    def loss(weights, step):
        return loss_of(model, step, call=lambda x: torch.func.functional_call(model, weights, x))

    for step in range(20):
        weights = {name: weight.detach() for name, weight in model.named_parameters()}
        for name, grad in torch.func.grad(loss)(weights, step).items():
            weights[name] -= 0.1 * grad


DRIFTS = {
    "autograd.grad": lambda model: [step_by_hand(model, step) for step in range(20)],
    "around the wrapper": lambda model: [step_by_hand(model.module, step) for step in range(20)],
    "late": lambda model: (train(model, 30), [step_by_hand(model, step) for step in range(20)]),
    "rates": lambda model: train(model, lr=0.1 + 0.001 * RANK),
    "swapped weights": swap_two_weights,
    "in backward": step_in_backward,
    "no_sync": step_without_sync,
    "torch.func": step_by_torch_func,
}


@pytest.mark.parametrize("cause", DRIFTS)
def test_drift_is_an_error_on_every_rank(cause):
    with pytest.raises(RuntimeError, match=DRIFT):
        DRIFTS[cause](autotrainer.prepare(mlp()))


def test_drift_may_be_allowed(monkeypatch):
    monkeypatch.setenv("AUTOTRAINER_REPLICAS_MAY_DIFFER", "1")
    train(model := autotrainer.prepare(mlp()), lr=0.1 * RANK)
    assert len(set(all_gather(model[1].bias.sum().item()))) == WORLD
    model.load_state_dict(mlp().state_dict())


def lone_work(model):
    for step in range(16):
        train(model, 1)
        if RANK == 0:
            loss_of(model.eval(), step)
            torch.autograd.grad(loss_of(model.module, step), model[1].weight)
            model.train()
        autotrainer.barrier()


def uneven_accumulation(model):
    for step in range(8):
        with model.no_sync():
            for _ in range(step * RANK):
                loss_of(model, step).backward()
        loss_of(model, step).backward()
        torch.optim.SGD(model.parameters(), 0.01).step()
        model.zero_grad()


def uneven_inputs(model):
    with model.join():
        train(model, 4 * RANK)
    train(model)


def sharpness_aware(model):
    for step in range(8):
        with model.no_sync():
            loss_of(model, step).backward()
        before = [weight.detach().clone() for weight in model.parameters()]
        torch.optim.SGD(model.parameters(), 0.1, maximize=True).step()
        model.zero_grad()
        loss_of(model, step).backward()
        for weight, old in zip(model.parameters(), before, strict=True):
            weight.data.copy_(old - 0.1 * weight.grad)
        model.zero_grad()


def weight_noise(model):
    optimizer, weight = torch.optim.SGD(model.parameters(), 0.1), model[1].weight
    for step in range(8):
        clean = weight.detach().clone()
        weight.data += 0.1 * RANK
        loss_of(model, step).backward()
        weight.data.copy_(clean)
        optimizer.step()
        optimizer.zero_grad()


def a_module_that_one_rank_adds(model):
    def add(*_):
        model[0][0].extra = nn.L1Loss()

    if RANK == 0:
        model[0].register_forward_hook(add)
    train(model)


def a_change_before_inference(model):
    model[1].bias.requires_grad_(False)
    with torch.inference_mode():
        batches = DataLoader(TensorDataset(torch.ones(4, 3), torch.ones(4, 2)), 2)
        autotrainer.evaluate(model, batches, loss_fn=mse_loss)
    train(model)


def rounding_apart(model):
    model[0][0].weight.data *= 1 + RANK * 2**-23
    train(model, 8)
    model[0][0].weight.data.copy_(all_gather(model[0][0].weight.data)[0])


def averaged_by_hand(model):
    for step in range(20):
        step_by_hand(model, step, average=True)


@pytest.mark.parametrize(
    "habit",
    [
        lone_work,
        uneven_accumulation,
        uneven_inputs,
        sharpness_aware,
        weight_noise,
        a_module_that_one_rank_adds,
        a_change_before_inference,
        rounding_apart,
        averaged_by_hand,
    ],
)
def test_ranks_that_stay_alike_are_neither_held_up_nor_told(habit, capsys):
    plain = mlp().append(nn.BatchNorm1d(2))
    train(model := autotrainer.prepare(plain), 2)
    habit(model)
    assert capsys.readouterr().err == ""
    torch.testing.assert_close(model[1].weight.data, all_gather(model[1].weight.data)[0])


def test_a_change_may_first_be_met_inside_join():
    model = autotrainer.prepare(mlp()).double()
    with model.join():
        train(model, 2 + RANK)
    assert len(set(all_gather(model[1].weight.sum().item()))) == 1


def test_the_weights_are_compared_rarely(monkeypatch):
    sent = []
    monkeypatch.setattr(_group, "all_gather", lambda value: sent.append(1) or all_gather(value))
    train(model := autotrainer.prepare(mlp()), 100)
    sent.clear()
    train(model, 100)
    assert 0 < len(sent) <= 6


class Heads(nn.Module):
    """`stack` makes each head a unit of its own. Otherwise they share their parent's."""

    def __init__(self, stack, widths):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 5))
        self.all = nn.ModuleList(nn.Linear(5, width) for width in widths) if stack else None
        for number, width in enumerate([] if stack else widths):
            self.add_module(f"head{number}", nn.Linear(5, width))

    def forward(self, inputs, *numbers):
        hidden = self.body(inputs)
        heads = self.all or [self.head0, self.head1]
        return [heads[number](hidden) for number in numbers]


@pytest.mark.parametrize("widths", [(2, 2), (2, 7)], ids=str)
@pytest.mark.parametrize("stack", [False, True], ids=["in the root", "units"])
@pytest.mark.parametrize("chooses", ["in forward", "in the loss"])
def test_sharded_ranks_that_use_different_heads_all_get_an_error(chooses, stack, widths):
    model, own = autotrainer.prepare(Heads(stack, widths), fsdp=True), min(RANK, 1)
    numbers = [own] if chooses == "in forward" else [0, 1]
    with pytest.raises(RuntimeError, match="different parameters of a sharded model"):
        model(torch.ones(1, 3), *numbers)[numbers.index(own)].sum().backward()


@pytest.mark.parametrize("grad", [torch.no_grad, contextlib.nullcontext])
def test_a_sharded_rank_that_calls_one_more_unit_is_an_error(grad):
    model = autotrainer.prepare(Heads(True, (2, 2)), fsdp=True)
    with grad(), pytest.raises(RuntimeError, match="different parameters of a sharded model"):
        model(torch.ones(1, 3), *range(1 + min(RANK, 1)))


def test_sharded_ranks_may_switch_heads_together_but_not_add_one():
    model, reference = autotrainer.prepare(Heads(True, (2, 7)), fsdp=True), Heads(True, (2, 7))
    for net in (model, reference):
        for head in (0, 1):
            train(net, 2, net is model, call=lambda x, net=net, head=head: net(x, head)[0])
    torch.testing.assert_close(autotrainer.state_dict(model), reference.state_dict())
    model.all[0] = nn.Linear(5, 2)
    with pytest.raises(RuntimeError, match=r"all\.0\.weight was added or replaced"):
        model(torch.ones(1, 3), 0)
