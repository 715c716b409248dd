"""The kernels that make an autograd node of their own allow all that stock's nodes allow."""

import math
import threading

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from autotrainer import _core
from autotrainer._base._native import native
from support import python, script

pytestmark = pytest.mark.skipif(
    not native.bernoulli_matches_torch(), reason="this torch draws its masks in another way"
)


def attention(x):
    heads = x.unsqueeze(1)
    return functional.scaled_dot_product_attention(heads, heads, 2 * heads, dropout_p=0.2)


LAYERS = {
    "fused_dropout": lambda: nn.Dropout(0.3),
    "fused_attention": lambda: attention,
    "fused_rnn": lambda: lambda x, gru=nn.GRU(6, 5, 2, batch_first=True): gru(x)[0],  # noqa: B008
    "fused_loss": lambda: lambda x: functional.cross_entropy(x[0], torch.tensor([0, 5, -100, 2])),
    "fast_norm": lambda: nn.RMSNorm(6),
}


def slope(output, x, **options):
    return torch.autograd.grad(output.sin().sum(), x, **options)[0]


def keeps_the_graph(layer, x):
    output = layer(x)
    slope(output, x, retain_graph=True).zero_()
    return slope(output, x)


def changes_its_result(layer, x):
    return slope(layer(x).mul_(2), x)


def changes_its_input_afterwards(layer, x):
    given = x * 2
    output = layer(given)
    given.add_(1)
    return slope(output, x)


def goes_back_twice(layer, x):
    output = layer(x).sum()
    return [torch.autograd.grad(output, x) for _ in range(2)]


class Blocks(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())
    backward = staticmethod(lambda _, __: None)


def gets_no_gradient(layer, x):
    return slope(Blocks.apply(layer(x)), x, allow_unused=True)


def detaches_its_result(layer, x):
    return layer(x).detach_()


def hooks_its_input(layer, x):
    seen, given = [], x * 2
    given.register_hook(lambda grad: seen.append(grad.detach()))
    return slope(slope(layer(given), x, create_graph=True), x), seen


def batches_gradients(layer, x):
    output = layer(x)
    return torch.autograd.grad(output, x, torch.randn(2, *output.shape), is_grads_batched=True)


def overflows(layer, x):
    output = layer(x)
    return torch.autograd.grad(output, x, torch.full_like(output, math.inf))[0].isfinite()


def counts_backward_operations(layer, x):
    output = layer(x)
    with FlopCounterMode(display=False):
        return slope(output, x)


def checkpoints(layer, x):
    return slope(checkpoint(layer, x, use_reentrant=False), x)


def goes_forward(layer, x):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(layer(forward_ad.make_dual(x, torch.ones_like(x)))))


def counts_operations(layer, x):
    with FlopCounterMode(display=False) as counter:
        slope(layer(x), x)
    return counter.get_total_flops()


def is_transformed(layer, x):
    return torch.func.grad(lambda x: layer(x).sum())(x)


def is_traced(layer, x):
    return [str(node.target) for node in make_fx(lambda x: layer(x))(x).graph.nodes]


SERVED = keeps_the_graph, changes_its_result, changes_its_input_afterwards, goes_back_twice
SERVED += hooks_its_input, batches_gradients, overflows, counts_backward_operations
SERVED += gets_no_gradient, detaches_its_result
LEFT_TO_STOCK = checkpoints, goes_forward, counts_operations, is_transformed, is_traced


def outcome(habit, key, keys):
    torch.manual_seed(0)
    call = LAYERS[key](), torch.randn(3, 4, 6, requires_grad=True)
    try:
        return native.Kernels(keys, True).run(habit, call, {})
    except RuntimeError as error:
        return str(error)[:40]


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("habit", [*SERVED, *LEFT_TO_STOCK])
@pytest.mark.parametrize("key", LAYERS)
def test_a_habit_ends_as_in_stock(key, habit):
    stock, uses = outcome(habit, key, []), _core.uses_of(key)
    ours = outcome(habit, key, [key])
    if isinstance(stock, str) or habit is is_traced:
        assert ours == stock
    else:
        torch.testing.assert_close(ours, stock, rtol=1e-3, atol=1e-4)
    assert (_core.uses_of(key) > uses) == (habit in SERVED)


@pytest.mark.parametrize("key", LAYERS)
def test_timing_a_node_leaves_no_trace_and_checks_both_passes(key):
    def hooked(layer, x):
        x.register_hook(lambda _: calls.append(1))
        return slope(layer(x), x), torch.rand(3)

    calls, uses = [], _core.uses_of(key)
    stock = outcome(hooked, key, [])
    native.take_call_timings()
    torch.manual_seed(0)
    call = LAYERS[key](), torch.randn(3, 4, 6, requires_grad=True)
    ours = native.Kernels(_core.Settings(), True, {key}).run(hooked, call, {})
    torch.testing.assert_close(ours, stock, rtol=0, atol=0)
    assert (len(native.take_call_timings()), len(calls), _core.uses_of(key)) == (1, 2, uses)


def test_timing_a_node_that_draws_nothing_leaves_other_threads_their_numbers():
    def draw():
        while not is_over.wait(1e-4):
            drawn.append(torch.randint(2**62, ()).item())

    drawn, is_over, gru = [], threading.Event(), nn.GRU(64, 64)
    (thread := threading.Thread(target=draw)).start()
    timed = native.Kernels(_core.Settings(), True, {"fused_rnn"})
    while len(drawn) < 200:
        native.take_call_timings()
        timed.run(gru, (torch.ones(50, 8, 64),), {})
    is_over.set()
    thread.join()
    assert [timing.fault for timing in native.take_call_timings()] == [""]
    assert len(set(drawn)) == len(drawn)


def test_a_running_mean_that_is_all_rounding_is_no_mismatch():
    norms = nn.Sequential(nn.BatchNorm2d(24), nn.Conv2d(24, 24, 1, bias=False), nn.BatchNorm2d(24))
    native.take_call_timings()
    native.Kernels(_core.Settings(), True, {"fast_norm"}).run(
        norms, (torch.randn(8, 24, 9, 9),), {}
    )
    assert [timing.fault for timing in native.take_call_timings()] == ["", ""]


def test_the_compilers_graphs_are_the_same_once_the_kernels_are_registered(tmp_path):
    code = """
        import torch
        from torch._dynamo.backends.common import aot_autograd
        from autotrainer._base._native import native

        class Model(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.norm, self.gru = torch.nn.RMSNorm(6), torch.nn.GRU(6, 6)

            def forward(self, x):
                x = torch.nn.functional.dropout(self.norm(x), 0.2).unsqueeze(0)
                x = torch.nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=0.1)
                x = self.gru(x[0])[0]
                return torch.nn.functional.cross_entropy(x[0], torch.tensor([1, 2, 3]))

        def graphs():
            def note(graph, _inputs):
                found.append(graph.graph)
                return graph

            found, model, x = [], Model(), torch.randn(2, 3, 6)
            torch.compiler.reset()
            torch.compile(model, backend=aot_autograd(fw_compiler=note), dynamic=True)(x)
            exported = torch.export.export(model, (x,))
            found += exported.graph, exported.run_decompositions().graph
            return [[str(node.target) for node in graph.nodes] for graph in found]

        expected = graphs()
        native.Kernels(list(native.replaced_operators()), True).serve_everywhere()
        assert graphs() == expected
    """
    python(script(tmp_path, code), check=True)
