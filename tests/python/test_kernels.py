"""Our operator kernels serve only what was prepared, and are otherwise invisible."""

import copy
import io
import itertools
import math
import random
import threading
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.jit._script import script as jit_script
from torch.jit._trace import trace
from torch.nn import functional
from torch.profiler import profile
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import autotrainer
from autotrainer import _core
from autotrainer._base._native import native
from autotrainer._speed._apply import apply_settings
from support import force, python, script

GIVES_WAY = "gives way to stock PyTorch"
draws_masks = pytest.mark.skipif(
    not native.bernoulli_matches_torch(), reason="this torch draws its masks in another way"
)


class Calls(nn.Module):
    def forward(self, function, *args, **kwargs):
        return function(*args, **kwargs)


def with_kernels(model):
    force(model, small_conv=True, fast_dropout=True)
    return model


def scoped(function, *args, **kwargs):
    """Calls a function from the forward pass of a prepared model."""
    return with_kernels(Calls())(function, *args, **kwargs)


def net(*more):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.Tanh(), nn.Conv2d(8, 8, 3), *more)


def batch(seed=1):
    return torch.randn(4, 8, 4, 4, generator=torch.Generator().manual_seed(seed))


class Served:
    """Counts the calls that a kernel serves in a block."""

    def __init__(self, key="small_conv"):
        self.key = key

    def __enter__(self):
        self.before = _core.uses_of(self.key)
        return self

    def __exit__(self, *_):
        self.calls = _core.uses_of(self.key) - self.before


def gradients(model, loss):
    return torch.autograd.grad(loss, list(model.parameters()))


def assert_close(ours, stock, **options):
    torch.testing.assert_close(ours, stock, **{"rtol": 1e-4, "atol": 1e-4, **options})


def assert_same(ours, stock):
    assert_close(ours, stock, rtol=0, atol=0, equal_nan=True, check_stride=True)


def outcome(function, *args, **kwargs):
    torch.manual_seed(0)
    try:
        return function(*args, **kwargs)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


# What was prepared, and nothing else.


def test_both_passes_of_the_prepared_model_are_served(capsys):
    model, stock = with_kernels(net()), net()
    with Served() as forward:
        loss = model(batch()).square().sum()
    with Served() as backward:
        ours = gradients(model, loss)
    assert (forward.calls, backward.calls) == (2, 2)
    assert_close(ours, gradients(stock, stock(batch()).square().sum()))
    assert capsys.readouterr().err == ""


def test_other_models_and_bare_calls_get_stock_bits():
    def others(model):
        other, x = net(nn.Dropout()), batch().requires_grad_()
        bare = functional.conv2d(x, model[0].weight)
        return bare, torch.autograd.grad(bare.sum(), x), gradients(other, other(x).sum())

    expected, model = others(net()), with_kernels(net())
    model(batch()).sum().backward()
    with Served() as convolutions, Served("fast_dropout") as masks:
        assert_same(others(model), expected)
        assert_same(copy.deepcopy(model)(batch()), net()(batch()))
    assert (convolutions.calls, masks.calls) == (0, 0)


def test_one_backward_pass_tells_the_models_apart():
    before, model, after = nn.Conv2d(8, 8, 1), with_kernels(net()), nn.Conv2d(8, 8, 1)
    loss = sum(after(model(before(batch(seed)))).sum() for seed in range(3))
    with Served() as served:
        loss.backward()
    assert served.calls == 3 * 2


def test_each_model_keeps_its_own_kernels_and_adds_those_around_it():
    inner = net(nn.Dropout())
    force(inner, small_conv=True)
    outer = nn.Sequential(nn.Conv2d(8, 8, 1), inner, nn.Conv2d(8, 8, 1))
    force(outer, fast_dropout=True)
    for model, draws in ((inner, False), (outer, native.bernoulli_matches_torch())):
        with Served() as convolutions, Served("fast_dropout") as masks:
            model(batch()).sum().backward()
        assert (convolutions.calls, masks.calls) == (4, draws)


def test_a_result_that_the_model_stores_is_served_on_another_thread():
    model, kept = with_kernels(net()), []
    model[0].register_forward_hook(lambda _module, _input, output: kept.append(output))
    model(batch())
    with Served() as served:
        thread = threading.Thread(target=kept[0].sum().backward)
        thread.start()
        thread.join()
    assert served.calls == 1


def test_the_scope_is_of_one_thread_and_ends_with_an_error():
    def fail():
        thread = threading.Thread(target=net(), args=[batch()])
        thread.start()
        thread.join()
        raise KeyboardInterrupt

    with Served() as served:
        with pytest.raises(KeyboardInterrupt):
            scoped(fail)
        net()(batch())
    assert served.calls == 0


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("where", ["inside", "around"])
def test_a_checkpoint_recomputes_with_the_kernels(where, reentrant):
    def run(call):
        model, x = net(nn.Dropout(), nn.Tanh()), batch().requires_grad_()
        with Served() as served:
            call(model, x).sum().backward()
        return [x.grad, *(parameter.grad for parameter in model.parameters())], served.calls

    def checkpointed(model, x):
        if where == "inside":
            return scoped(checkpoint, model, x, use_reentrant=reentrant)
        return checkpoint(with_kernels(model), x, use_reentrant=reentrant)

    ours, calls = run(checkpointed)
    assert calls == 3 * 2
    assert_same(ours, run(scoped)[0])


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_two_models_recomputes_the_other_with_stock(reentrant):
    both = nn.Sequential(nn.Conv2d(8, 8, 1), with_kernels(net(nn.Tanh())))
    with Served() as served:
        checkpoint(both, batch().requires_grad_(), use_reentrant=reentrant).sum().backward()
    assert served.calls == 3 * 2


def test_switching_under_threads_and_the_untouched_dispatcher(tmp_path):
    code = """
        import threading
        import torch
        from autotrainer import _core
        from autotrainer._base._native import native
        from autotrainer._speed._apply import apply_settings

        def tables():
            replaced = native.replaced_operators()
            names = replaced["small_conv"] + replaced["fast_dropout"]
            has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
            return [has_kernel(name, "BackendSelect") for name in names]

        torch.set_num_threads(1)
        model = torch.nn.Sequential(torch.nn.Conv2d(64, 64, 3, padding=1), torch.nn.Dropout(1e-12))
        x = torch.randn(32, 64, 4, 4)

        def step():
            output = model(x)
            return output, torch.autograd.grad(output.mean(), model[0].weight)

        def train():
            while not done:
                torch.testing.assert_close(step(), expected, rtol=1e-4, atol=1e-4)
                steps.release()

        apply_settings(model, None, _core.Settings(precision="bf16"), {})
        apply_settings(model, None, _core.Settings(), {})
        expected, done, steps = step(), False, threading.Semaphore(0)
        assert not any(tables())
        threads = [threading.Thread(target=train, daemon=True) for _ in range(3)]
        for thread in threads:
            thread.start()
        for turn in range(200):
            assert steps.acquire(timeout=300)
            on = turn % 2 == 1
            settings = _core.Settings(small_conv=on, fast_dropout=on, memory_pool=on)
            apply_settings(model, None, settings, {})
        assert all(thread.is_alive() for thread in threads)
        done = True
        for thread in threads:
            thread.join()
        assert all(tables()) and _core.uses_of("small_conv") and _core.uses_of("memory_pool")
    """
    python(script(tmp_path, code), check=True)


# Tracers, transforms and modes see what they see in stock.


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("traced", ["the prepared model", "another model"])
def test_a_trace_and_an_onnx_file_are_stocks(traced, capsys):
    def exported(model):
        torch.onnx.export(model, (batch(),), file := io.BytesIO(), dynamo=False)
        return file.getvalue()

    expected, prepared = exported(net()), with_kernels(net())
    prepared(batch())
    model = prepared if traced == "the prepared model" else net()
    assert_same(trace(model, batch())(batch(2)), net()(batch(2)))
    assert exported(model) == expected
    said = capsys.readouterr().err
    for key in ("small_conv", "fast_dropout"):
        assert said.count(f"{key} {GIVES_WAY}: the model is being traced") == (model is prepared)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_trace_that_the_forward_pass_makes_is_stocks(capsys):
    traced = scoped(trace, net(), batch(), check_trace=False)
    assert_same(traced(batch(2)), net()(batch(2)))
    assert capsys.readouterr().err.count("the model is being traced") == 1


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_prepared_model_can_be_scripted_and_a_scripted_one_prepared():
    assert_same(jit_script(with_kernels(net()))(batch()), net()(batch()))
    with Served() as served:
        assert_close(with_kernels(jit_script(net()))(batch()), net()(batch()))
    assert served.calls == 2


def traced_step(mode):
    def graph_of(model):
        def step(parameters, x):
            loss = torch.func.functional_call(model, parameters, x).sum()
            return torch.autograd.grad(loss, list(parameters.values()))

        return make_fx(step, tracing_mode=mode)(dict(model.named_parameters()), batch()).graph

    return graph_of


GRAPHS = {
    "make_fx": traced_step("real"),
    "symbolic make_fx": traced_step("symbolic"),
    "export": lambda model: torch.export.export(model, (batch(),), strict=False).graph,
    "strict export": lambda model: torch.export.export(model, (batch(),), strict=True).graph,
}


@pytest.mark.parametrize("graph_of", GRAPHS.values(), ids=GRAPHS)
def test_graphs_hold_stocks_operators(graph_of):
    def operators(model):
        return [node.target for node in graph_of(model).nodes if node.op == "call_function"]

    assert operators(with_kernels(net(nn.Dropout()))) == operators(net(nn.Dropout()))


class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = net()

    def forward(self, x):
        return self.layers(x)


@pytest.mark.parametrize("is_inlined", [False, True])
def test_the_users_whole_graph_compile_runs_stock(is_inlined, capsys):
    torch.compiler.reset()
    model, stock = with_kernels(Tower()), Tower()
    function = (lambda x: model(x)) if is_inlined else model
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    for _ in range(2):
        ours = gradients(model, compiled(batch()).sum())
        assert_same(ours, gradients(stock, stock(batch()).sum()))
    if not is_inlined:  # Within a function, the compiler goes straight to the model's `forward`.
        assert capsys.readouterr().err.count(f"small_conv {GIVES_WAY}: the script's own") == 1
    with Served() as served:
        model(batch())
    assert served.calls == 2


def test_a_model_that_was_compiled_before_it_was_prepared_is_served():
    model, stock = Calls(), net()
    model.compile(backend="aot_eager", fullgraph=True)
    with_kernels(model)
    with Served() as served:
        ours = gradients(stock, model(stock, batch()).sum())
    assert served.calls == 4
    assert_close(ours, gradients(stock, stock(batch()).sum()))


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators = []

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        self.operators.append(operator)
        return operator(*args, **(kwargs or {}))


def under_a_mode(model):
    with Recorder() as recorder:
        model(batch()).sum().backward()
    return recorder.operators


def counted_flops(model):
    with FlopCounterMode(display=False) as counter:
        model(batch()).sum().backward()
    return counter.get_total_flops()


def profiled(model):
    with profile(with_flops=True, record_shapes=True) as profiler:
        model(batch()).sum().backward()
    names = "aten::convolution", "aten::convolution_backward", "aten::bernoulli_", "aten::addmm"
    return [(e.name, e.flops) for e in profiler.events() if e.name in names or e.flops]


def graph_nodes(model):
    node, names = model(batch()).grad_fn, []
    while node is not None:
        names.append(node.name())
        node = node.next_functions[0][0]
    return names


@pytest.mark.parametrize("observe", [under_a_mode, counted_flops, profiled, graph_nodes])
def test_observers_see_stocks_operators_while_the_kernels_run(observe):
    expected = observe(net(nn.Dropout()))
    assert observe(with_kernels(net(nn.Dropout()))) == expected
    with Served() as served:  # A mode around the model's call switches all techniques off.
        assert scoped(observe, net(nn.Dropout())) == expected
    assert served.calls >= 2


def vmapped(model):
    return torch.vmap(model, randomness="different")(torch.stack([batch(1), batch(2)]))


def per_sample_gradients(model):
    def loss(parameters, x):
        return torch.func.functional_call(model, parameters, x[None]).square().sum()

    each = torch.vmap(torch.func.grad(loss), (None, 0), randomness="same")
    return each(dict(model.named_parameters()), batch())


def forward_derivative(model):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(model(forward_ad.make_dual(batch(), batch(2)))))


def hessian(model):
    return torch.func.hessian(lambda x: model.eval()(x).square().sum())(batch()[:1])


def functionalized(model):
    return torch.func.functionalize(model)(batch())


def in_inference(model):
    with torch.inference_mode():
        return model(batch())


def gradient_penalty(model):
    x = batch().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
    return gradients(model, slope.square().sum())


def in_anomaly_mode(model):
    with torch.autograd.set_detect_anomaly(True):
        return gradients(model, model(batch()).square().sum())


@pytest.mark.parametrize(
    "transform",
    [
        *(vmapped, per_sample_gradients, forward_derivative, hessian, functionalized),
        *(in_inference, gradient_penalty, in_anomaly_mode),
    ],
)
def test_transforms_give_stocks_results_while_the_kernels_run(transform):
    expected = transform(net(nn.Dropout()))
    assert_close(transform(with_kernels(net(nn.Dropout()))), expected)
    with Served() as served:  # A transform around the model's call switches all techniques off.
        assert_close(scoped(transform, net(nn.Dropout())), expected)
    assert served.calls >= 2


@pytest.mark.filterwarnings("ignore:Error detected in")
def test_anomaly_mode_and_version_counters_raise_as_in_stock():
    def poisoned(model):
        with torch.autograd.set_detect_anomaly(True):
            model(batch()).backward(torch.full((4, 8, 2, 2), math.nan))

    def overwritten(model):
        output = model(x := batch())
        x.add_(1)
        output.sum().backward()

    for run, message in ((poisoned, "ConvolutionBackward0"), (overwritten, "inplace operation")):
        assert message in outcome(run, net())
        assert outcome(run, with_kernels(net())) == outcome(run, net())


# The guards of the small convolution.


def laid_out(rng, *sizes):
    """Returns random numbers whose strides are of any kind."""
    last = torch.channels_last
    return rng.choice(
        [
            lambda: torch.randn(sizes),
            lambda: torch.randn(sizes).contiguous(memory_format=last),
            lambda: torch.randn(sizes).to(memory_format=last),
            lambda: torch.empty_permuted(sizes, rng.sample(range(4), 4)).normal_(),
            lambda: torch.randn([2 * n for n in sizes]).to(memory_format=last)[::2, ::2, ::2, ::2],
            lambda: torch.randn([rng.choice([1, n]) for n in sizes]).expand(sizes),
        ]
    )()


def both_passes(x, weight, bias, geometry, make_slope=torch.randn):
    output = torch.convolution(x, weight, bias, *geometry)
    arguments = make_slope(output.shape), x, weight, [len(weight)], *geometry, [True] * 3
    return output, *torch.ops.aten.convolution_backward(*arguments)


def random_convolution(seed):
    rng = random.Random(seed)
    channels, filters, pick = rng.choice([1, 3, 8]), rng.choice([1, 4]), rng.randint
    x = laid_out(rng, rng.choice([1, 2, 16]), channels, pick(1, 4), pick(1, 4))
    weight = laid_out(rng, filters, channels, pick(1, 3), pick(1, 3))
    # oneDNN itself corrupts the heap on some strided 1x1 convolutions of so few channels.
    stride = [1, 1] if weight.shape[2:] == (1, 1) else [pick(1, 2), pick(1, 2)]
    geometry = stride, [pick(0, 2), pick(0, 1)], [rng.choice([1, 1, 2]), 1], False, [0, 0], 1
    bias = rng.choice([None, torch.randn(filters), torch.randn(filters, 2)[:, 0]])
    return x, weight, bias, geometry, lambda sizes: laid_out(random.Random(seed), *sizes)


def test_random_shapes_and_strides_give_stocks_values_strides_and_errors():
    def steps(tensor):
        return [step for step, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]

    with Served() as served:
        for seed in range(600):
            case = random_convolution(seed)
            ours, stock = outcome(scoped, both_passes, *case), outcome(both_passes, *case)
            if isinstance(stock, str):
                assert ours == stock
                continue
            assert_close(ours, stock)
            assert [each.stride() for each in ours[:2]] == [each.stride() for each in stock[:2]]
            # torch's own back ends disagree on the stride of a weight's single channel.
            assert steps(ours[2]) == steps(stock[2])
            assert not any(each._is_view() for each in ours)
    assert served.calls > 600


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize(("images", "side"), [(1, 1), (1, 2), (16, 1), (16, 2)])
def test_values_that_are_not_finite_spread_as_in_stock(images, side, bad, capsys):
    geometry = [1, 1], [1, 1], [1, 1], False, [0, 0], 1
    for spoilt, place, fill in itertools.product(range(4), (0, 4, -1), (torch.randn, torch.zeros)):
        sizes = (images, 8, side, side), (8, 8, 3, 3), (8,), (images, 8, side, side)
        *operands, slope = tensors = [fill(size) for size in sizes]
        tensors[spoilt].view(-1)[place] = bad
        case = *operands, geometry, lambda _, slope=slope: slope
        assert_close(scoped(both_passes, *case), both_passes(*case), equal_nan=True)
    assert capsys.readouterr().err.count("NaN or infinity") == 1


def test_a_large_batch_is_served_in_parts():
    x, weight, bias = torch.randn(601, 64, 4, 4), torch.randn(2, 64, 3, 3), torch.randn(2)
    case = x, weight, bias, ([1, 1], [1, 1], [1, 1], False, [0, 0], 1)
    with Served() as served:
        assert_close(outcome(scoped, both_passes, *case), outcome(both_passes, *case), atol=2e-3)
    assert served.calls == 2


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    ("side", "filters", "stride"), [(8, 16, 2), (4, 16, 1), (2, 160, 1), (2, 160, 2), (1, 160, 1)]
)
def test_contiguous_weights_are_served_in_either_layout_on_threads(side, filters, stride, layout):
    x = torch.randn(32, 128, side, side).contiguous(memory_format=layout)
    geometry = [stride] * 2, [1, 1], [1, 1], False, [0, 0], 1
    case = x, torch.randn(filters, 128, 3, 3) / 32, None, geometry
    torch.set_num_threads(3)
    with Served() as served:
        ours = outcome(scoped, both_passes, *case)
    assert_close(ours, outcome(both_passes, *case), atol=1e-3, check_stride=True)
    assert served.calls == 2


def test_resnet_is_served_together_with_channels_last(capsys):
    stock = pytest.importorskip("torchvision").models.resnet18(num_classes=10).eval()
    model, x = copy.deepcopy(stock), torch.randn(20, 3, 32, 32)
    force(model, small_conv=True, channels_last=True)
    model(x)  # The first call only watches the layouts.
    with Served() as served, Served("channels_last") as relaid:
        ours = gradients(model, model(x).square().mean())
    assert (served.calls, relaid.calls, capsys.readouterr().err) == (15 * 2, 1, "")
    assert_close(ours, gradients(stock, stock(x).square().mean()), atol=1e-2, check_stride=True)


def edits_the_weights_unseen(model):
    loss = model(batch()).square().sum()
    model[2].weight.data.mul_(2)
    return gradients(model, loss)


def goes_backward_twice(model):
    loss = model(batch()).square().sum()
    loss.backward(retain_graph=True)
    loss.backward()
    return [parameter.grad for parameter in model.parameters()]


def offloads_what_is_saved(model):
    with torch.autograd.graph.save_on_cpu():
        loss = model(batch()).square().sum()
    return gradients(model, loss)


def rectifies_in_place(model):
    return gradients(model, model(batch()).relu_().sum())


def freezes_the_weights(model):
    x = batch().requires_grad_()
    return torch.autograd.grad(model.requires_grad_(False)(x).square().sum(), x)


def trains_only_a_bias(model):
    bias = model.requires_grad_(False)[2].bias.requires_grad_()
    return torch.autograd.grad(model(batch()).square().sum(), bias)


def normalizes_a_weight(model):
    nn.utils.parametrizations.spectral_norm(model[0])
    return gradients(model, model(batch()).square().sum())


def pads_by_reflection(model):
    model[0] = nn.Conv2d(8, 8, 3, padding=1, padding_mode="reflect")
    return gradients(model, model(batch()).square().sum())


def changes_the_defaults(model):
    x = batch()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            return gradients(model, model(x).square().sum())
    finally:
        torch.set_default_dtype(torch.float32)


def takes_a_jacobian(model):
    return torch.autograd.functional.jacobian(model, batch()[:1], vectorize=True)


def shares_a_lazy_copy(model):
    x = torch._lazy_clone(batch())
    return gradients(model, model(x).square().sum()), torch._C._is_cow_tensor(x)


@pytest.mark.parametrize(
    "habit",
    [
        *(edits_the_weights_unseen, goes_backward_twice, offloads_what_is_saved),
        *(rectifies_in_place, freezes_the_weights, trains_only_a_bias, normalizes_a_weight),
        *(pads_by_reflection, changes_the_defaults, takes_a_jacobian, shares_a_lazy_copy),
    ],
)
def test_both_passes_give_stocks_gradients_whatever_the_script_does(habit):
    with Served() as served:
        assert_close(habit(with_kernels(net(nn.Dropout()))), habit(net(nn.Dropout())))
    assert served.calls >= 3


def allocations(function, *args):
    """Returns the bytes of each allocation and, as negative numbers, of each release."""
    with profile(profile_memory=True) as profiler:
        function(*args)
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return [event.nbytes() for event in events if event.name() == "[memory]"]


@pytest.mark.parametrize(("images", "side"), [(16, 64), (2048, 4)])
def test_a_gradient_penalty_needs_about_stocks_memory(images, side):
    def peak(call):
        model, x = nn.Conv2d(32, 32, 3, padding=1), torch.randn(images, 32, side, side)

        def penalize():
            (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
            slope.square().sum().backward()

        x.requires_grad_()
        return max(itertools.accumulate(allocations(call, penalize)))

    # A large feature map is not served at all, and a small one within a fixed allowance.
    allowance = 0 if side > 4 else 10 << 20
    assert peak(scoped) <= peak(lambda function: function()) + allowance


X, W, B = torch.ones(2, 3, 3, 3), torch.ones(4, 3, 2, 2), torch.ones(4)
USUAL = [1, 1], [0, 0], [1, 1]
INVALID = {
    "weight's gradient": lambda: nn.grad.conv2d_weight(X, W.shape, torch.ones(2, 4, 1, 4)),
    "gradient's batch": lambda: nn.grad.conv2d_weight(X, W.shape, torch.ones(1, 4, 4, 2)),
    "input's gradient": lambda: nn.grad.conv2d_input(X.shape, W, torch.ones(2, 2, 4, 2)),
    "gradient's type": lambda: nn.grad.conv2d_input(X.shape, W, torch.ones(2, 4, 2, 2).double()),
    "channels": lambda: functional.conv2d(X[:, :2], W),
    "bias's length": lambda: functional.conv2d(X, W, B[:1]),
    "bias's shape": lambda: functional.conv2d(X, W, B[None]),
    "bias's type": lambda: functional.conv2d(X, W, B.double()),
    "weight's type": lambda: functional.conv2d(X, W.double()),
    "no stride": lambda: functional.conv2d(X, W, stride=0),
    "no dilation": lambda: functional.conv2d(X, W, dilation=0),
    "negative padding": lambda: functional.conv2d(X, W, padding=(0, -1)),
    "three strides": lambda: functional.conv2d(X, W, stride=(1, 1, 1)),
    "large filter": lambda: functional.conv2d(X, W, dilation=3),
    "no filters": lambda: functional.conv2d(X, W[:0]),
    "no pixels": lambda: functional.conv2d(X[:, :, :0], W, padding=1),
    "no groups": lambda: functional.conv2d(X, W, groups=0),
    "output padding": lambda: torch.convolution(X, W, B, *USUAL, False, [-1, 0], 1),
    "three output paddings": lambda: torch.convolution(X, W, B, *USUAL, False, [0, 0, 0], 1),
    "sparse": lambda: functional.conv2d(X.to_sparse(), W),
    "chance": lambda: torch.empty(9).bernoulli_(1.5),
    "NaN chance": lambda: torch.empty(9).bernoulli_(math.nan),
    "overlap": lambda: torch.empty(1).expand(2048).bernoulli_(0.5),
    "complex mask": lambda: torch.empty(2048, dtype=torch.complex64).bernoulli_(0.5),
    "8-bit mask": lambda: torch.empty(2048, dtype=torch.float8_e5m2).bernoulli_(0.5),
    "zero tensor": lambda: torch._efficientzerotensor(2048).bernoulli_(0.5),
    "leaf": lambda: torch.empty(2048, requires_grad=True).bernoulli_(0.5),
}


@pytest.mark.parametrize("call", INVALID.values(), ids=INVALID)
def test_an_invalid_call_raises_stocks_error_and_gets_no_message(call, capsys):
    assert isinstance(outcome(call), str)
    assert outcome(scoped, call) == outcome(call)
    assert GIVES_WAY not in capsys.readouterr().err


UNUSUAL = {
    "negated input": lambda: functional.conv2d(torch._neg_view(batch()), batch(2)),
    "negated bias": lambda: functional.conv2d(X, W, torch._neg_view(B)),
    "conjugate's part": lambda: functional.conv2d((X * 1j).conj().imag, W),
    "conjugate": lambda: functional.conv2d((X * 1j).conj(), W * 1j),
    "zero tensor": lambda: functional.conv2d(torch._efficientzerotensor(X.shape), W, B),
    "no images": lambda: functional.conv2d(X[:0], W, B),
    "no batch": lambda: functional.conv2d(X[0], W, B),
    "same padding": lambda: functional.conv2d(X, torch.ones(4, 3, 3, 3), padding="same"),
    "only padding": lambda: functional.conv2d(X[..., :1, :1], W, B, 9, 3),
    "huge stride": lambda: functional.conv2d(X, W, B, 2**15),
    "oneDNN's layout": lambda: functional.conv2d(X.to_mkldnn(), W).to_dense(),
    "meta": lambda: torch.tensor(functional.conv2d(X.to("meta"), W.to("meta")).shape),
    "negated mask": lambda: torch._neg_view(torch.empty(2048)).bernoulli_(0.5).resolve_neg(),
    "empty mask": lambda: torch.cat([torch.empty(0).bernoulli_(0.5), torch.rand(1)]),
}


@pytest.mark.parametrize("call", UNUSUAL.values(), ids=UNUSUAL)
def test_an_unusual_call_gives_stocks_result(call):
    assert_close(outcome(scoped, call), outcome(call), check_stride=True)


@pytest.mark.skipif(not hasattr(torch.Tensor, "refine_names"), reason="this torch has no names")
def test_named_tensors_are_torchs_business():
    def convolve():
        return functional.conv2d(X.refine_names("N", "C", "H", "W"), W)

    assert outcome(scoped, convolve) == outcome(convolve)
    assert scoped(torch.empty(2048).refine_names("N").bernoulli_, 0.5).names == ("N",)


@contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@contextmanager
def flag(owner, name, value):
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


ONEDNN = torch.backends.mkldnn
FLAGS = {
    "deterministic algorithms": deterministic,
    "oneDNN is switched off": lambda: flag(ONEDNN, "enabled", False),
    "precision is lowered": lambda: flag(ONEDNN.matmul, "fp32_precision", "bf16"),
    "fp32 precision": lambda: flag(ONEDNN.conv, "fp32_precision", "bf16"),
    "not in fp32": lambda: torch.autocast("cpu"),
}


@pytest.mark.parametrize("reason", FLAGS)
def test_a_flag_that_is_set_later_gives_stock_bits_and_is_named_once(reason, capsys):
    model, stock = with_kernels(net()), net()
    with FLAGS[reason](), Served() as served:
        assert_same(gradients(model, model(batch()).sum()), gradients(stock, stock(batch()).sum()))
    said = capsys.readouterr().err
    assert (served.calls, said.count(f"small_conv {GIVES_WAY}"), reason in said) == (0, 1, True)


def test_a_flag_that_is_set_before_keeps_the_kernel_from_being_chosen(monkeypatch, capsys):
    monkeypatch.setenv("AUTOTRAINER_ONLY", "small_conv")
    with deterministic():
        autotrainer.prepare(net())
    assert not _core.prepared_settings().small_conv
    assert "small_conv is ignored: deterministic algorithms" in capsys.readouterr().err


def test_other_kinds_of_convolution_and_trials_get_no_message(capsys):
    scoped(nn.Conv2d(8, 8, 3, padding=2).double(), batch().double()).sum().backward()
    scoped(nn.Conv2d(8, 8, 3, groups=2), batch()).sum().backward()
    scoped(nn.ConvTranspose2d(8, 8, 1), batch()).sum().backward()
    settings, model = native.current_backend(), net().double()
    settings.small_conv = True
    apply_settings(model, None, settings, {}, trial=True)
    model(batch().double()).sum().backward()
    assert capsys.readouterr().err == ""


# The guards of the masks.


@draws_masks
@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.bool, torch.int64]
)
def test_masks_versions_and_generators_are_stocks(dtype, capsys):
    def draw():
        own = torch.Generator().manual_seed(5)
        masks = [torch.zeros(size, dtype=dtype) for size in ((), 1, 311, 312, 70_001)]
        masks += [torch.zeros(5, 6, 7, dtype=dtype).permute(2, 0, 1)]
        masks += [torch.zeros(50, dtype=dtype)[7:], torch.zeros(50, dtype=dtype)[::2]]
        for mask, generator in itertools.product(masks, (own, None)):
            assert mask.bernoulli_(0.3, generator=generator) is mask
            torch.randn(1, generator=generator)  # It leaves a second number in the generator.
        return masks, [mask._version for mask in masks], own.get_state(), torch.get_rng_state()

    with Served("fast_dropout") as served:
        assert_same(outcome(scoped, draw), outcome(draw))
    assert served.calls == 7 * 2
    assert capsys.readouterr().err.count("a mask has gaps") == 1


# The memory pool.


@pytest.mark.parametrize("idle_blocks", [0, 1, 3])
def test_the_profiler_sees_the_pools_allocations_as_stocks(idle_blocks):
    def allocate(count=3):
        kept = [torch.empty(100_001) for _ in range(count)]
        del kept

    expected = allocations(allocate)
    force(net(), memory_pool=True)
    allocate(idle_blocks)
    with Served("memory_pool") as served:
        assert allocations(allocate) == expected == [400_004] * 3 + [-400_004] * 3
    assert served.calls == idle_blocks


def test_a_block_is_not_reused_while_anything_holds_it():
    force(net(), memory_pool=True)
    grown, shared = torch.full([100_000], 1.0), torch.full([100_000], 2.0).share_memory_()
    grown.resize_(200_000)
    held = [
        grown[:100_000],
        shared,
        torch.from_numpy(torch.full([100_000], 3.0).numpy()),
        torch.from_dlpack(torch.full([100_000], 4.0)),
        torch._lazy_clone(torch.full([100_000], 5.0)),
        torch.full([100_000], 6.0).to_mkldnn(),
    ]
    with Served("memory_pool") as served:
        for _ in range(2):
            [torch.zeros(100_000) for _ in range(10)]
    assert served.calls >= 10
    assert [each.to_dense().unique().item() for each in held] == [1, 2, 3, 4, 5, 6]


def test_the_pool_fails_with_stocks_error():
    expected = outcome(torch.empty, 2**58 + 1)
    force(net(), memory_pool=True)
    assert "allocate" in expected
    assert outcome(torch.empty, 2**58 + 1) == expected
