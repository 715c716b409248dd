"""Random calls of each operator that our kernels serve, with odd sizes and strides.

A case takes a random generator, and returns a function with its fp32 operands.
"""

import math
from functools import partial

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import rnn

CASES = {}


def case(key):
    def register(function):
        CASES[function.__name__] = key, function
        return function

    return register


def size(rng, most=40):
    """Returns a size that is often next to a multiple of a vector's length."""
    near = [each for each in (1, 2, 3, 7, 8, 9, 15, 16, 17, 32, 33, 64, 65, 130) if each <= most]
    return rng.choice(near) if rng.random() < 0.6 else rng.randint(1, most)


def strided(rng, *sizes):
    """Returns values that are contiguous, transposed, or a part of a larger tensor."""
    way = rng.random()
    if way < 0.25 and len(sizes) > 1:
        return torch.randn(*sizes[:-2], sizes[-1], sizes[-2]).transpose(-1, -2)
    if way < 0.35:
        return torch.randn(*sizes[:-1], sizes[-1] + 3)[..., 1:-2]
    if way < 0.4:
        return torch.randn(*sizes[:-1], 2 * sizes[-1])[..., ::2]
    return torch.randn(sizes)


def images(rng, *sizes):
    if len(sizes) == 4 and rng.random() < 0.5:
        return torch.randn(sizes).to(memory_format=torch.channels_last)
    return strided(rng, *sizes) if rng.random() < 0.2 else torch.randn(sizes)


def maybe(rng, tensor):
    return tensor if rng.random() < 0.7 else None


def pair(rng, least, most):
    return rng.randint(least, most), rng.randint(least, most)


@case("fast_matmul")
def product(rng):
    rows, depth, columns = (size(rng, rng.choice([40, 600])) for _ in range(3))
    start = rng.choice([None, torch.randn(columns), strided(rng, rows, columns)])
    operands = strided(rng, rows, depth), strided(rng, depth, columns)
    return (torch.mm, operands) if start is None else (torch.addmm, (start, *operands))


@case("fast_matmul")
def deep_product(rng):
    rows, depth, columns = size(rng), rng.randint(1000, 3000), size(rng, 140)
    return torch.mm, (strided(rng, rows, depth), strided(rng, depth, columns))


@case("fast_matmul")
def batched_product(rng):
    count, rows, depth, columns = size(rng, 9), size(rng, 70), size(rng, 70), size(rng, 70)
    right = strided(rng, rng.choice([1, count]), depth, columns).expand(count, -1, -1)
    return torch.bmm, (strided(rng, count, rows, depth), right)


def convolution(rng, pixels, channels, kernel, transposed=False, depthwise=False, **options):
    inputs, outputs = (channels[0],) * 2 if depthwise else channels
    sizes = (inputs, 1) if depthwise else (inputs, outputs) if transposed else (outputs, inputs)
    function = getattr(functional, f"conv{'_transpose' * transposed}{len(pixels)}d")
    operands = images(rng, size(rng, 9), inputs, *pixels), images(rng, *sizes, *kernel)
    return partial(function, groups=inputs if depthwise else 1, **options), (
        *operands,
        maybe(rng, torch.randn(outputs)),
    )


def geometry(rng, dimensions=2):
    choices = {"stride": [1, 1, 2, 3], "padding": [0, 1, 1, 2, 3], "dilation": [1, 1, 1, 2]}
    return {name: rng.choices(values, k=dimensions) for name, values in choices.items()}


@case("small_conv")
def tiny_convolution(rng):
    channels = size(rng, 130), size(rng, 130)
    options = {"padding": 1, "stride": rng.choice([1, 2])}
    return convolution(rng, pair(rng, 1, 4), channels, pair(rng, 1, 3), **options)


@case("fast_conv")
def plain_convolution(rng):
    channels = size(rng), size(rng, 70)
    return convolution(rng, pair(rng, 9, 24), channels, pair(rng, 1, 5), **geometry(rng))


@case("fast_conv")
def wide_convolution(rng):
    channels, side = pair(rng, 130, 200), rng.choice([1, 3])
    options = {"stride": rng.choice([1, 2]), "padding": side // 2}
    return convolution(rng, pair(rng, 9, 14), channels, (side, side), **options)


@case("fast_conv")
def three_by_three(rng):
    channels = 7 + size(rng), 7 + size(rng)
    transposed, padding = rng.random() < 0.2, pair(rng, 0, 2)
    return convolution(rng, pair(rng, 14, 40), channels, (3, 3), transposed, padding=padding)


@case("fast_conv")
def four_by_four_with_stride(rng):
    channels, transposed = (15 + size(rng), 15 + size(rng, 130)), rng.random() < 0.5
    pixels = pair(rng, 12, 20) if transposed else pair(rng, 24, 40)
    return convolution(rng, pixels, channels, (4, 4), transposed, stride=2, padding=pair(rng, 0, 3))


@case("fast_conv")
def depthwise_convolution(rng):
    channels, kernel = (1 + size(rng, 70),), pair(rng, 1, 7)
    transposed = rng.random() < 0.2
    return convolution(rng, pair(rng, 7, 24), channels, kernel, transposed, True, **geometry(rng))


@case("fast_conv")
def transposed_convolution(rng):
    options = geometry(rng)
    options["output_padding"] = [rng.randrange(each) for each in options["stride"]]
    channels = size(rng, 70), size(rng, 70)
    return convolution(rng, pair(rng, 1, 12), channels, pair(rng, 1, 5), True, **options)


@case("fast_conv")
def line_convolution(rng):
    kinds = rng.random() < 0.3, rng.random() < 0.3
    pixels, kernel = (rng.randint(5, 200),), (rng.randint(1, 9),)
    return convolution(rng, pixels, (size(rng), size(rng)), kernel, *kinds, **geometry(rng, 1))


def norm_input(rng, channels):
    pixels = [size(rng, rng.choice([9, 70])) for _ in range(rng.choice([0, 1, 2, 2, 2]))]
    return images(rng, 3 + size(rng, 9), channels, *pixels).add_(rng.choice([0, 30]))


@case("fast_norm")
def batch_norm(rng):
    def normalize(x, weight, bias):
        statistics = torch.zeros(channels, dtype=x.dtype), torch.ones(channels, dtype=x.dtype)
        return functional.batch_norm(x, *statistics, weight, bias, training=True), *statistics

    channels = size(rng)
    affine = (maybe(rng, torch.randn(channels)) for _ in range(2))
    return normalize, (norm_input(rng, channels), *affine)


@case("fast_norm")
def group_norm(rng):
    groups = size(rng, 8)
    channels = groups * (3 + size(rng, 9))
    affine = torch.randn(2, channels) if rng.random() < 0.7 else (None, None)
    return lambda x, *more: functional.group_norm(x, groups, *more), (
        norm_input(rng, channels),
        *affine,
    )


@case("fast_norm")
def layer_norm(rng):
    shape = rng.choice([(3 + size(rng, 300),), (size(rng, 9), 3 + size(rng)), (2500,)])
    affine = (maybe(rng, torch.randn(shape)) for _ in range(2))
    x = strided(rng, size(rng, 5), size(rng), *shape).add_(rng.choice([0, 30]))
    return lambda x, *more: functional.layer_norm(x, shape, *more), (x, *affine)


@case("fast_norm")
def rms_norm(rng):
    shape = rng.choice([(3 + size(rng, 300),), (size(rng, 9), 3 + size(rng))])
    epsilon = rng.choice([None, 1e-6, 0.1])
    operands = strided(rng, size(rng, 5), size(rng), *shape), maybe(rng, torch.randn(shape))
    return lambda x, weight: functional.rms_norm(x, shape, weight, epsilon), operands


def pooled_images(rng):
    return (images(rng, size(rng, 5), size(rng, 70), *pair(rng, 3, 30)),)


def window(rng):
    kernel = pair(rng, 1, 4)
    return {
        "kernel_size": kernel,
        "stride": rng.choice([None, pair(rng, 1, 3)]),
        "padding": [rng.randint(0, each // 2) for each in kernel],
        "ceil_mode": rng.random() < 0.5,
    }


@case("fast_pooling")
def max_pool(rng):
    options = {**window(rng), "dilation": rng.choice([1, 1, 2]), "return_indices": True}
    (x,) = pooled_images(rng)
    return partial(functional.max_pool2d, **options), (x.round_(),)  # Rounding makes ties.


@case("fast_pooling")
def average_pool(rng):
    options = {**window(rng), "count_include_pad": rng.random() < 0.5}
    return partial(functional.avg_pool2d, **options), pooled_images(rng)


@case("fast_pooling")
def adaptive_pool(rng):
    return partial(functional.adaptive_avg_pool2d, output_size=pair(rng, 1, 9)), pooled_images(rng)


@case("fast_pooling")
def upsampling(rng):
    options = rng.choice([{"size": pair(rng, 1, 40)}, {"scale_factor": rng.choice([0.5, 2, 2.5])}])
    corners = rng.choice([None, False, True])
    if corners is None:  # In fp64 torch would round a position on a border to the other side.
        options = {"scale_factor": rng.choice([0.5, 2, 4])}
    mode = "nearest" if corners is None else "bilinear"
    function = partial(functional.interpolate, mode=mode, align_corners=corners, **options)
    return function, pooled_images(rng)


@case("fast_activation")
def activation(rng):
    in_place = [torch.tanh_, torch.sigmoid_, partial(functional.silu, inplace=True)]
    function = rng.choice(
        [
            *(torch.tanh, torch.sigmoid, functional.silu, functional.gelu),
            partial(functional.gelu, approximate="tanh"),
            *(lambda x, each=each: each(x.clone()) for each in in_place),
        ]
    )
    x = images(rng, *(size(rng, 17) for _ in range(rng.choice([1, 2, 4]))))
    return function, (x.mul_(rng.choice([1e-3, 1, 5, 100])),)


@case("fused_dropout")
def dropout(rng):
    x = images(rng, *(size(rng, 17) for _ in range(rng.choice([1, 2, 4]))))
    return partial(functional.dropout, p=rng.choice([0.1, 0.5, 0.99])), (x,)


@case("fused_loss")
def cross_entropy(rng):
    rows, classes = size(rng), size(rng, 3000)
    ignored = rng.choice([-100, 0])
    targets = torch.randint(classes, (rows,)).where(torch.rand(rows) < 0.8, ignored)
    options = {"ignore_index": ignored, "reduction": rng.choice(["mean", "sum", "none"])}
    logits = strided(rng, rows, classes).mul_(rng.choice([1, 30]))
    return partial(functional.cross_entropy, **options), (logits, targets)


@case("fast_clipping")
def clipping(rng):
    def clip(x):
        parameter = torch.empty_like(x)
        parameter.grad = x.detach().clone()
        nn.utils.clip_grad_norm_(parameter, limit)
        return parameter.grad, torch.linalg.vector_norm(x)

    limit = rng.choice([1, 1e6])
    return clip, (strided(rng, size(rng, 300), size(rng, 300)),)


def attention_mask(rng, batch, heads, queries, keys):
    sizes = rng.choice([(queries, keys), (batch, 1, 1, keys), (batch, heads, queries, keys)])
    hidden = torch.rand(sizes) < rng.choice([0.3, 0.9])
    added = torch.randn(sizes).masked_fill(hidden, rng.choice([-math.inf, -1e30]))
    return rng.choice([~hidden, added])


@case("fused_attention")
def attention(rng):
    batch, heads, queries, keys = size(rng, 3), size(rng, 4), size(rng, 130), size(rng, 130)
    features, chance = size(rng, 65), rng.choice([0, 0.1, 0.5])
    mask = attention_mask(rng, batch, heads, queries, keys) if rng.random() < 0.5 else None
    options = {"dropout_p": chance, "scale": rng.choice([None, 0.3])}
    options["is_causal"] = mask is None and rng.random() < 0.5
    sizes = (queries, features), (keys, features), (keys, size(rng) if chance else features)
    operands = [
        torch.randn(batch, length, heads, width).transpose(1, 2)
        if rng.random() < 0.5
        else torch.randn(batch, heads, length, width)
        for length, width in sizes
    ]
    function = partial(functional.scaled_dot_product_attention, **options)
    if mask is None or (chance and rng.random() < 0.5):  # Then the mask gets a gradient too.
        return function, (*operands, mask)
    return lambda q, k, v: function(
        q, k, v, mask.to(q.dtype) if mask.is_floating_point() else mask
    ), operands


@case("fused_rnn")
def recurrent(rng):
    kind = rng.choice([nn.GRU, nn.LSTM, nn.RNN, partial(nn.RNN, nonlinearity="relu")])
    options = {name: rng.random() < 0.5 for name in ("bias", "batch_first", "bidirectional")}
    layers, width = rng.randint(1, 3), rng.choice([size(rng, 70)] * 9 + [350])
    chance = rng.choice([0, 0.3]) if layers > 1 else 0
    module = kind(size(rng), width, layers, dropout=chance, **options)
    batch, steps, is_packed = size(rng, 17), size(rng, 9), rng.random() < 0.5
    lengths = [rng.randint(1, steps) for _ in range(batch)]
    names, parameters = zip(*module.named_parameters(), strict=True)

    def run(x, hidden, cell, *weights):
        if is_packed:
            x = rnn.pack_padded_sequence(x, lengths, module.batch_first, enforce_sorted=False)
        states = (hidden, cell) if kind is nn.LSTM else hidden
        named = dict(zip(names, weights, strict=True))
        output, states = torch.func.functional_call(module, named, (x, states))
        return output.data if is_packed else output, states

    sizes = (batch, steps) if module.batch_first else (steps, batch)
    states = (strided(rng, layers * (1 + module.bidirectional), batch, width) for _ in range(2))
    return run, (strided(rng, *sizes, module.input_size), *states, *parameters)
