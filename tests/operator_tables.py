"""Runs torch's own OpInfo and ModuleInfo tables with our kernels on and off, and prints the counts
and differences as JSON. It is a program, since importing the tables freezes torch's global flags.

It finds the entries that reach a replaced operator by running them, so a new kernel needs no edit.
"""

import copy
import itertools
import json
import warnings
from collections import Counter
from contextlib import nullcontext, suppress
from functools import partial

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from autotrainer import _core
from autotrainer._base._native import native

EXACTNESS = {row["key"]: row["exactness"] for row in json.loads(_core.techniques_json())}
TOLERANCES = {"bit for bit": 0, "rounding": 5e-5, "lower precision": 3e-2}
MODULE_TYPES = torch.float32, torch.float64, torch.bfloat16
PROBES = 4  # So many samples of each entry are searched for the replaced operators.


def tensors_in(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def with_gradients(output, leaves):
    """Returns a call's tensors, and the gradients of a random combination of them."""
    outputs = tensors_in(output)
    ends = [end for end in outputs if end.requires_grad]
    leaves = [leaf for leaf in leaves if leaf.requires_grad]
    if not (ends and leaves):
        return outputs
    slopes = [torch.randn(end.shape, dtype=end.dtype) for end in ends]
    gradients = tensors_in(torch.autograd.grad(ends, leaves, slopes, allow_unused=True))
    for gradient in gradients:
        gradient.is_gradient = True
    return outputs + gradients


def call_operator(function, sample, in_place=False):
    first = sample.input.clone() if in_place else sample.input
    output = function(first, *sample.args, **sample.kwargs)
    return with_gradients(output, tensors_in((sample.input, sample.args, sample.kwargs)))


def call_module(info, sample, training, layout=torch.contiguous_format):
    def laid(tensor):
        return tensor.contiguous(memory_format=layout) if tensor.dim() == 4 else tensor

    made, given = sample.constructor_input, sample.forward_input
    # The table has no module that drops anything, so those that could are made to.
    options = {name: 0.25 if name == "dropout" else value for name, value in made.kwargs.items()}
    module = info.module_cls(*copy.deepcopy(made.args), **options).train(training)
    args, kwargs = tree_map_only(torch.Tensor, laid, (given.args, given.kwargs))
    inputs = tensors_in((args, kwargs))
    module.to(next((each.dtype for each in inputs if each.is_floating_point()), torch.float32))
    return with_gradients(module(*args, **kwargs), [*inputs, *module.parameters()])


def operator_probes(info):
    for sample in info.sample_inputs("cpu", torch.float32, requires_grad=info.supports_autograd):
        yield partial(call_operator, info.op, sample)


def operator_cases(info):
    for dtype in sorted(info.supported_dtypes("cpu"), key=str):
        learns = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
        inputs = info.reference_inputs if dtype == torch.float32 else info.sample_inputs
        for sample in inputs("cpu", dtype, requires_grad=learns):
            yield "OpInfo samples", partial(call_operator, info.op, sample)
            if dtype == torch.float32 and "sparse" not in info.name:
                yield "OpInfo samples", partial(call_operator, info.op, sample.noncontiguous())
            if info.inplace_variant and not sample.broadcasts_input:
                yield "OpInfo samples", partial(call_operator, info.inplace_variant, sample, True)
    for error in info.error_inputs("cpu") if info.error_inputs_func else ():
        yield "OpInfo errors", partial(call_operator, info.op, error.sample_input)


def module_samples(info, dtype, training):
    samples = info.module_inputs_func(info, "cpu", dtype, requires_grad=True, training=training)
    return (sample for sample in samples if sample.forward_input is not None)


def module_probes(info):
    for sample in module_samples(info, torch.float32, True):
        yield partial(call_module, info, sample, True)


def module_cases(info):
    for dtype, training in itertools.product(MODULE_TYPES, (True, False)):
        for sample in module_samples(info, dtype, training):
            yield "ModuleInfo samples", partial(call_module, info, sample, training)
            if dtype == torch.float32:
                case = partial(call_module, info, sample, training, torch.channels_last)
                yield "ModuleInfo samples", case
    errors = info.module_error_inputs_func
    for error in errors(info, "cpu", torch.float32, True, True) if errors else ():
        yield "ModuleInfo errors", partial(call_module, info, error.module_error_input, True)


def kernels_of(*keys):
    return native.Kernels(keys, True)


class SeenOperators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        self.names.add(operator.name())
        return operator(*args, **(kwargs or {}))


def keys_reached(probes):
    """Returns the techniques whose operators these calls reach. A mode does not see an operator
    that another one calls or that is made of others, so the counts of uses are compared too."""
    replaced = native.replaced_operators()
    uses, seen = {key: _core.uses_of(key) for key in replaced}, SeenOperators()
    for probe in itertools.islice(probes, PROBES):
        for mode in (seen, nullcontext()):
            with suppress(Exception), mode:  # Some entries cannot run under a mode, or on a CPU.
                kernels_of(*replaced).run(probe, (), {})
    return [
        key
        for key, names in replaced.items()
        if seen.names.intersection(names) or _core.uses_of(key) > uses[key]
    ]


def outcome(case, kernels):
    torch.default_generator.manual_seed(0)
    try:
        return [*kernels.run(case, (), {}), torch.get_rng_state()]
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def bound_for(tensor, tolerance):
    """Our kernels compute in fp32. That can change the last bit of a result in a shorter type."""
    types = torch.float32, torch.complex64, torch.bfloat16, torch.float16
    if not tolerance or tensor.dtype not in types or not tensor.numel():
        return 0
    scale = max(1, tensor.nan_to_num(0, 0, 0).abs().max().item())
    return scale * max(tolerance, 2 * torch.finfo(tensor.dtype).eps)


def difference(ours, stock, key):
    if isinstance(ours, str) or isinstance(stock, str):
        return "" if ours == stock else f"{ours!s:.200} instead of {stock!s:.200}"
    try:
        for mine, theirs in zip(ours, stock, strict=True):
            if theirs.layout != torch.strided:
                assert mine.layout == theirs.layout
                mine, theirs = mine.to_dense(), theirs.to_dense()
            bound = bound_for(theirs, TOLERANCES[EXACTNESS[key]])
            # A node of ours may give a contiguous gradient where torch's gives a transposed one.
            is_free = key.startswith("fused") and hasattr(mine, "is_gradient")
            check_stride = not (is_free and mine.is_contiguous())
            torch.testing.assert_close(
                mine, theirs, rtol=0, atol=bound, equal_nan=True, check_stride=check_stride
            )
    except (AssertionError, ValueError) as error:
        return str(error)
    return ""


def compare(keys, name, cases, results):
    for key in keys:
        results[key]["entries"].append(name)
    for index, (kind, case) in enumerate(cases if keys else ()):
        stock = outcome(case, kernels_of())
        for key in keys:
            result, uses = results[key], _core.uses_of(key)
            ours = outcome(case, kernels_of(key))
            result["run"][kind] += 1
            result["served"][kind] += _core.uses_of(key) > uses
            result["raised"][kind] += isinstance(stock, str)
            if found := difference(ours, stock, key):
                result["differences"].append(f"{name}, case {index}: {found}")


def main():
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    counts = "run", "served", "raised"
    results = {
        key: {"entries": [], "differences": [], **{count: Counter() for count in counts}}
        for key in native.replaced_operators()
    }
    for info in (info for info in op_db if info.supports_dtype(torch.float32, "cpu")):
        compare(keys_reached(operator_probes(info)), info.full_name, operator_cases(info), results)
    for info in module_db:
        compare(keys_reached(module_probes(info)), info.name, module_cases(info), results)
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
