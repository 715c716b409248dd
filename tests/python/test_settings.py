"""Each setting, once applied, trains as the untouched script does."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW

import autotrainer
from autotrainer import _core
from autotrainer._base._native import native
from support import assert_same_weights, conv_net, force, images, plain_step

OPTIMIZERS = {
    "adamw": lambda p: AdamW(p, 1e-2),
    "amsgrad": lambda p: Adam(p, 1e-2, weight_decay=0.1, amsgrad=True),
    "momentum": lambda p: SGD(p, 0.05, momentum=0.9, nesterov=True),
    "sgd": lambda p: SGD(p, 0.05, weight_decay=0.1),
}
EVERYTHING = {
    "fused_optimizer": True,
    "channels_last": True,
    "memory_pool": True,
    "small_conv": True,
    "fast_dropout": True,
}


def steps(model, optimizer, count=3):
    for _ in range(count):
        plain_step(model, optimizer, *images(8))


def through_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_three_steps_then_fused_with_channels_last_then_three_more(make):
    def run(**winner):
        model = conv_net()
        optimizer = make(model.parameters())
        model[-1].bias.requires_grad = False  # Its state starts later than the others'.
        steps(model, optimizer)
        force(model, optimizer, **winner)
        model[-1].bias.requires_grad = True
        steps(model, optimizer)
        return model

    keys = "fused_optimizer", "channels_last"
    uses = list(map(_core.uses_of, keys))
    untouched, model = run(), run(**EVERYTHING)
    assert all(_core.uses_of(key) > before for key, before in zip(keys, uses, strict=True))
    assert_same_weights(model, untouched, tolerance=1e-5)


@pytest.mark.parametrize("users_fused", [None, True])
@pytest.mark.parametrize("prepared_half", ["saving", "resuming"])
def test_checkpoints_pass_between_prepared_and_plain_scripts(prepared_half, users_fused):
    def half(prepared, checkpoint=None):
        model = conv_net()
        optimizer = AdamW(model.parameters(), 1e-2, fused=users_fused)
        if prepared:
            force(model, optimizer, **EVERYTHING)
        if checkpoint:
            model.load_state_dict(checkpoint[0], strict=True)
            optimizer.load_state_dict(checkpoint[1])
        uses = _core.uses_of("fused_optimizer")
        steps(model, optimizer)
        assert (_core.uses_of("fused_optimizer") > uses) == (prepared and not users_fused)
        saved = through_file((model.state_dict(), optimizer.state_dict()))
        assert saved[1]["param_groups"][0]["fused"] is users_fused
        assert saved[1]["state"][0]["exp_avg"].is_contiguous()
        return saved

    expected = half(False, half(False))
    actual = half(prepared_half == "resuming", half(prepared_half == "saving"))
    torch.testing.assert_close(actual[0], expected[0], rtol=0, atol=1e-5)


def test_a_fused_optimizer_that_we_never_saw_survives_channels_last():
    def run(**winner):
        model = conv_net()
        optimizer = AdamW(model.parameters(), 1e-2, fused=True)
        steps(model, optimizer)
        force(model, **winner)
        steps(model, optimizer)
        return model

    assert_same_weights(run(channels_last=True), run(), tolerance=1e-5)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scheduler_first", [True, False])
def test_a_fused_optimizer_serves_schedulers_hooks_closures_and_new_groups(scheduler_first):
    def run(fused):
        model, calls = conv_net(), []
        optimizer = AdamW(model[0].parameters(), 1e-2)
        force(model, optimizer, fused_optimizer=fused and not scheduler_first)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        force(model, optimizer, fused_optimizer=fused)
        steps(model, optimizer)
        scheduler.step()
        with optimizer.register_step_post_hook(lambda *_: calls.append("hook")):
            steps(model, optimizer, 1)
        calls.append(optimizer.step(lambda: "closure"))
        optimizer.add_param_group({"params": model[-1].parameters()})
        steps(model, optimizer)
        assert calls == ["hook", "closure"]
        return model

    assert_same_weights(run(True), run(False), tolerance=1e-5)


def test_gradients_assigned_by_hand_may_have_any_strides():
    def run(fused):
        model = nn.Linear(3, 4, bias=False)
        nn.init.zeros_(model.weight)
        optimizer = SGD(model.parameters(), lr=1)
        force(model, optimizer, fused_optimizer=fused)
        model.weight.grad = torch.arange(12.0).view(3, 4).t()
        optimizer.step()
        return model

    assert_same_weights(run(True), run(False))


def test_outputs_look_like_the_plain_models():
    model, x = nn.Conv2d(3, 4, 3), torch.randn(2, 3, 9, 9)
    expected = model(x)
    force(model, precision="bf16", channels_last=True)
    _, output = model(x), model(x)  # The first call only watches the layouts.
    assert (output.dtype, output.stride()) == (torch.float32, expected.stride())
    assert 0 < (output - expected).abs().max() < 0.05


def test_a_prepared_model_copies_and_pickles_as_a_plain_one():
    model, x = conv_net(), images(4)[0]
    force(model, precision="bf16")
    for twin in (copy.deepcopy(model), through_file(model)):
        nn.init.zeros_(twin[-1].weight)
        assert torch.equal(twin(x)[0], twin[-1].bias)
    assert model[-1].weight.any()


def test_a_view_that_no_trial_reached_gets_the_plain_layout():
    class ViewsInEval(nn.Conv2d):
        def forward(self, x):
            y = super().forward(x)
            return y.flatten(1) if self.training else y.view(len(y), -1)

    model, x = ViewsInEval(3, 4, 3), images(2)[0]
    expected = model(x)
    force(model, channels_last=True)
    model(x)
    uses = _core.uses_of("channels_last")
    torch.testing.assert_close(model.eval()(x), expected)
    assert _core.uses_of("channels_last") == uses + 1


def test_tf32_leaves_the_getters_working_and_can_be_undone():
    before = torch.backends.cuda.matmul.fp32_precision
    force(conv_net(), tf32=True, cudnn_benchmark=True)
    assert torch.get_float32_matmul_precision() == "high"
    assert torch.backends.cuda.matmul.allow_tf32
    with torch.backends.cudnn.flags(enabled=True):
        assert not torch.backends.cudnn.benchmark
    assert torch.backends.cudnn.benchmark
    force(conv_net(), tf32=False)
    assert torch.get_float32_matmul_precision() == "highest"
    assert torch.backends.cuda.matmul.fp32_precision == before


def test_the_pool_leaves_loader_workers_working():
    force(conv_net(), memory_pool=True)
    rows = torch.randn(4, 100_000)
    loader = torch.utils.data.DataLoader(rows, 2, num_workers=1)
    assert native.current_backend().memory_pool
    assert torch.equal(torch.cat(list(loader)), rows)


def test_saved_weights_have_no_wrapper_in_their_keys():
    keys = list(conv_net().state_dict())
    prepared = conv_net()
    force(prepared, compile="default", channels_last=True)
    assert list(prepared.state_dict()) == keys
    partly_compiled = conv_net()
    partly_compiled[0] = torch.compile(partly_compiled[0])
    for model in (prepared, torch.compile(nn.DataParallel(prepared)), partly_compiled):
        weights = autotrainer.state_dict(model)
        assert list(weights) == keys
        assert all(value.is_contiguous() for value in weights.values())
    assert autotrainer.unwrap(torch.compile(nn.DataParallel(prepared))) is prepared


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_fast_dropout_trains_a_transformer_to_the_same_bits(precision):
    def run(fast):
        torch.manual_seed(0)
        model = torch.nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
        force(model, fast_dropout=fast, precision=precision)
        optimizer = SGD(model.parameters(), 0.1)
        for _ in range(3):
            model(torch.randn(4, 25, 32)).square().sum().backward()
            optimizer.step()
        return model.state_dict(), torch.get_rng_state()

    uses = _core.uses_of("fast_dropout")
    torch.testing.assert_close(run(True), run(False), rtol=0, atol=0)
    assert (_core.uses_of("fast_dropout") > uses) == native.bernoulli_matches_torch()


def test_cudnn_stops_timing_when_shapes_keep_changing_unless_the_script_asked(capsys):
    def convolve(sizes):
        for size in sizes:  # The guard sees the call before torch finds that there is no GPU.
            operands = torch.ones(1, 1, size, size), torch.ones(7, 1, 1, 1)
            with pytest.raises(NotImplementedError):
                torch.cudnn_convolution(*operands, [0], [1], [1], 1, True, False, False)
        return torch.backends.cudnn.benchmark

    force(nn.Identity(), cudnn_benchmark=True)
    assert convolve([*range(1, 9)] * 3)
    assert not convolve([9])
    assert capsys.readouterr().err.count("cudnn_benchmark gives way") == 1
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        assert convolve(range(10, 30))
