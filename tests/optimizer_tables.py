"""Runs torch's own OptimizerInfo table with and without our optimizer techniques, and prints the
counts and differences as JSON. It is a program, since importing the table freezes torch's flags.

It finds the optimizers that we replace by trying each, so a new technique needs no edit here.
"""

import contextlib
import copy
import itertools
import json
import os
import sys
import warnings
from collections import Counter, defaultdict
from functools import partial

import torch
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.testing._internal import common_optimizers as table

import autotrainer
from autotrainer import _core
from habits.matrix import TECHNIQUES
from habits.outcomes import differences, plain

KEYS = [key for key, row in TECHNIQUES.items() if row["serves"] == "optimizer"]
TYPES = torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.complex64
TOLERANCE = 1e-5
STEPS = 4
MODEL = nn.Linear(1, 1)


def parameters(dtype):
    """Returns matrices that fill whole vector registers and parts of them, in two layouts."""
    values = torch.randn(3, 2), torch.randn(9, 37), torch.randn(8, 5).t(), torch.randn(1, 1)
    return [nn.Parameter(value.to(dtype)) for value in values]


def train(optimizer, trained, schedulers=(), sparse=False):
    def closure():
        for parameter in trained[: None if step else -1]:  # The last one's state starts late.
            gradient = torch.randn(parameter.shape).to(parameter.dtype)
            parameter.grad = gradient.to_sparse() if sparse else gradient
        return torch.tensor(1.0)

    schedulers = [make(optimizer) for make in schedulers]
    for step in range(STEPS):  # noqa: B007
        loss = optimizer.step(closure)
        for scheduler in schedulers:
            scheduler.step(*[loss] * isinstance(scheduler, ReduceLROnPlateau))
    state = optimizer.state_dict()
    return {"weights": [parameter.detach() for parameter in trained], "optimizer": state}


def run_sample(info, options, dtype, prepare, grouped=False, **how):
    trained = parameters(dtype)
    groups = [{"params": trained[:2]}, {"params": trained[2:], "lr": 0.02}] if grouped else trained
    return train(prepare(info.optim_cls(groups, **copy.deepcopy(options))), trained, **how)


def run_error(info, sample, prepare):
    given = sample.params if sample.params is not None else parameters(torch.float32)
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # The table lists some warnings as errors.
        prepare(info.optim_cls(given, **sample.kwargs)).step()


def cases(info):
    samples = info.optim_inputs_func("cpu")
    flagged = table._get_optim_inputs_including_global_cliquey_kwargs("cpu", torch.float32, info)
    for sample, dtype, grouped in itertools.product(samples, TYPES, (False, True)):
        yield "samples", partial(run_sample, info, sample.kwargs, dtype, grouped=grouped)
    for sample in flagged:
        yield "samples", partial(run_sample, info, sample.kwargs, torch.float32)
    for sample in samples:
        yield "samples", partial(run_sample, info, sample.kwargs, torch.float32, sparse=True)
    for schedulers in info.scheduler_inputs:
        yield "samples", partial(run_sample, info, {}, torch.float32, schedulers=schedulers)
    for error in info.optim_error_inputs_func("cpu", torch.float32):
        yield "errors", partial(run_error, info, error.optimizer_error_input)


def prepared(optimizer):
    autotrainer.prepare(MODEL, optimizer)
    return optimizer


def outcome(case, prepare):
    torch.manual_seed(0)
    try:
        return plain(case(prepare))
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def uses():
    return sum(map(_core.uses_of, KEYS))


def is_replaced(info):
    before = uses()
    outcome(partial(run_sample, info, {}, torch.float32), prepared)
    return uses() > before


def compare(info, result):
    for index, (kind, case) in enumerate(cases(info)):
        stock, before = outcome(case, lambda optimizer: optimizer), uses()
        ours = outcome(case, prepared)
        result["run"][kind] += 1
        result["raised"][kind] += isinstance(stock, str)
        result["served"][info.name] += uses() > before
        for found in differences(ours, stock, TOLERANCE):
            result["differences"][f"{info.name}, case {index}"] = found


def main():
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    os.environ["AUTOTRAINER_ONLY"] = ",".join(KEYS)
    result = defaultdict(Counter)
    with contextlib.redirect_stdout(sys.stderr):
        for info in filter(is_replaced, table.optim_db):
            compare(info, result)
    print(json.dumps({"differences": {}, **result}, indent=2))


if __name__ == "__main__":
    main()
