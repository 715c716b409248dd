"""What scripts do to an optimizer, its options and its state."""

import copy
import gc
import pickle
import warnings
import weakref

import numpy as np
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.optim.optimizer import register_optimizer_step_post_hook

from habits.catalogue import MODEL, OPTIMIZER, Net, habit, loss_of, placed


def scheduled(script, scheduler):
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # Schedulers warn of a `step` that they do not know.
        for _ in range(3):
            script.train(1)
            scheduler.step()
    return scheduler.get_last_lr()


@habit(OPTIMIZER, on_ranks=True)
def makes_its_scheduler_first(script):
    scheduler = lr_scheduler.ExponentialLR(script.optimizer, 0.5)
    script.prepare()
    return scheduled(script, scheduler)


@habit(OPTIMIZER)
def cycles_its_rate_and_momentum(script):
    script.prepare()
    cycles = not isinstance(script.optimizer, torch.optim.Adagrad)
    scheduler = lr_scheduler.OneCycleLR(script.optimizer, 0.05, 10, cycle_momentum=cycles)
    return scheduled(script, scheduler)


@habit(OPTIMIZER)
def sets_its_rate_by_hand(script):
    script.start()
    for rate in (0, np.float32(0.02), torch.tensor(0.01), 0.03):
        script.optimizer.param_groups[0]["lr"] = rate
        script.train(1)


@habit(OPTIMIZER, raises=TypeError)
def sets_its_rate_to_text_from_a_config(script):
    script.start()
    script.optimizer.param_groups[0]["lr"] = "1e-3"
    script.train(1)


@habit(OPTIMIZER)
def changes_other_options(script):
    script.start()
    script.optimizer.param_groups[0].update(weight_decay=0.3, maximize=True)
    script.train(1)
    script.optimizer.param_groups[0].update(foreach=True)
    script.train(1)


@habit(OPTIMIZER)
def prints_its_optimizer(script):
    script.start()
    return repr(script.optimizer), script.optimizer.defaults


@habit(OPTIMIZER, MODEL, on_ranks=True)
def steps_with_a_closure(script):
    script.start()
    for batch in script.batches():
        script.optimizer.zero_grad()
        loss = script.optimizer.step(closure=lambda: script.backward(*batch))  # noqa: B023
    return loss


@habit(OPTIMIZER)
def hooks_the_step(script):
    script.start()
    calls = []

    def halve(optimizer, args, kwargs):
        calls.append((optimizer is script.optimizer, len(args), kwargs))
        script.model.head.weight.grad = script.model.head.weight.grad / 2

    script.optimizer.register_step_pre_hook(halve)
    register_optimizer_step_post_hook(lambda *_: calls.append(script.model.head.bias.clone()))
    script.train()
    return calls


def wrapped_step(optimizer, calls):
    plain = optimizer.step
    optimizer.step = lambda: calls.append(plain())


@habit(OPTIMIZER)
def wraps_the_step_first(script):
    wrapped_step(script.optimizer, calls := [])
    script.start()
    return calls


@habit(OPTIMIZER)
def wraps_the_step_later(script):
    script.start()
    wrapped_step(script.optimizer, calls := [])
    function = type(script.optimizer).step
    script.train(1)
    script.backward(*script.batch())
    function(script.optimizer)
    return calls


@habit(OPTIMIZER)
def patches_the_optimizers_class(script):
    script.start()
    kind, calls = type(script.optimizer), []
    plain = kind.step
    kind.step = lambda self: calls.append(plain(self))
    script.train()
    return calls


@habit(OPTIMIZER)
def compiles_the_step(script):
    script.start()
    step = torch.compile(script.optimizer.step, backend="aot_eager")
    script.backward(*script.batch())
    step()


@habit(OPTIMIZER, MODEL)
def copies_model_and_optimizer_and_unfreezes(script):
    script.model.stem.requires_grad_(False)
    script.start()
    script.model, script.optimizer = copy.deepcopy((script.model, script.optimizer))
    script.model.stem.requires_grad_(True)
    script.train()


@habit(OPTIMIZER, MODEL)
def pickles_model_and_optimizer(script):
    script.start()
    script.model, script.optimizer = pickle.loads(pickle.dumps((script.model, script.optimizer)))
    script.train()


@habit(OPTIMIZER)
def builds_a_new_optimizer_on_the_old_groups(script):
    script.start()
    script.optimizer = script.make_optimizer(script.optimizer.param_groups)
    script.train()


@habit(OPTIMIZER)
def frees_its_optimizer(script):
    script.start()
    gc.disable()
    old = weakref.ref(script.optimizer)
    script.use(script.model)
    return old() is None


@habit(OPTIMIZER, on_ranks=True)
def resets_the_state(script):
    script.start()
    for state in script.optimizer.state.values():
        for value in state.values():
            value.zero_()
    script.train(1)
    del script.optimizer.state[script.model.head.bias]
    script.train()


@habit(OPTIMIZER, MODEL, on_ranks=True)
def rolls_back_to_a_checkpoint(script):
    script.start()
    saved = copy.deepcopy((script.model.state_dict(), script.optimizer.state_dict()))
    script.train()
    script.model.load_state_dict(saved[0])
    script.optimizer.load_state_dict(saved[1])
    script.train()


def loads_the_state_of_another_head(script, classes):
    other = Net()
    other.head = nn.Linear(192, classes)
    optimizer = script.make_optimizer(other.parameters())
    other(script.batch()[0]).sum().backward()
    optimizer.step()
    script.start()
    script.optimizer.load_state_dict(optimizer.state_dict())
    script.train(1)


@habit(OPTIMIZER, raises=RuntimeError)
def loads_the_state_of_a_smaller_head(script):
    loads_the_state_of_another_head(script, 4)


@habit(OPTIMIZER, raises=RuntimeError)
def loads_the_state_of_a_larger_head(script):
    loads_the_state_of_another_head(script, 1000)


@habit(OPTIMIZER, raises=RuntimeError)
def grows_a_parameter_through_data(script):
    script.start()
    script.model.head.weight.data = torch.randn(500, 192)
    script.model.head.bias.data = torch.zeros(500)
    script.train(1)


@habit(OPTIMIZER)
def loads_state_in_another_layout(script):
    script.start()
    state = script.optimizer.state[script.model.head.weight]
    state.update({name: value.t().contiguous().t() for name, value in state.items()})
    script.train()


@habit(OPTIMIZER)
def assigns_expanded_and_transposed_gradients(script):
    script.start()
    script.model.head.weight.grad = placed(torch.randn(192, 5)).t()
    script.model.head.bias.grad = placed(torch.ones(1)).expand(5)
    script.optimizer.step()
    return script.model.head.weight.grad.stride(), script.model.head.bias.grad.stride()


def adds_a_parameter(script, parameter, gradient):
    script.start()
    script.optimizer.add_param_group({"params": [parameter], "weight_decay": 0})
    for _ in range(2):
        parameter.grad = gradient.clone()
        script.train(1)
    return parameter


@habit(OPTIMIZER)
def adds_a_complex_parameter(script):
    values = torch.randn(2, 9, dtype=torch.complex64)
    return adds_a_parameter(script, nn.Parameter(values[0].clone()), values[1])


@habit(OPTIMIZER)
def adds_a_half_precision_parameter(script):
    return adds_a_parameter(
        script, nn.Parameter(torch.ones(9).bfloat16()), torch.ones(9).bfloat16()
    )


@habit(OPTIMIZER)
def adds_a_strided_scalar_or_empty_parameter(script):
    tensors = torch.ones(()), torch.ones(0), torch.ones(6, 2)[:, 0]
    return [adds_a_parameter(script, nn.Parameter(t), torch.ones_like(t)) for t in tensors]


@habit(OPTIMIZER)
def meets_a_sparse_gradient(script):
    try:
        return adds_a_parameter(script, nn.Parameter(torch.ones(3, 3)), torch.eye(3).to_sparse())
    except RuntimeError as error:
        return str(error)


@habit(OPTIMIZER, on_ranks=True)
def steps_twice_and_without_gradients(script):
    script.start()
    script.optimizer.step()
    script.backward(*script.batch())
    script.optimizer.step()
    script.optimizer.step()


@habit(OPTIMIZER, MODEL, on_ranks=True)
def perturbs_its_weights_as_sam_does(script):
    script.start()
    batch = script.batch()
    script.backward(*batch)
    old = [parameter.data.clone() for parameter in script.model.parameters()]
    with torch.no_grad():
        for parameter in script.model.parameters():
            parameter += 0.05 * parameter.grad
    script.optimizer.zero_grad()
    script.backward(*batch)
    for parameter, data in zip(script.model.parameters(), old, strict=True):
        parameter.data = data
    script.update()


@habit(OPTIMIZER, MODEL)
def steps_inside_the_backward_pass(script):
    script.start()
    script.model.stem[0].weight.register_post_accumulate_grad_hook(
        lambda _: script.optimizer.step()
    )
    script.model.zero_grad()
    script.model.requires_grad_(False).stem[0].weight.requires_grad_(True)
    script.backward(*script.batch())


@habit(MODEL)
def finishes_with_lbfgs(script):
    script.use(Net(per_sample=True))
    script.model.dropout.p = 0.2
    script.start()
    script.model.dropout.p = 0  # L-BFGS needs the same loss each time.
    optimizer, (x, y) = torch.optim.LBFGS(script.model.parameters(), 0.1, 2), script.batch()

    def closure():
        optimizer.zero_grad()
        loss = loss_of(script.model(x), y)
        loss.backward()
        return loss

    optimizer.step(closure)
