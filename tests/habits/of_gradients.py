"""What scripts do with backward passes and gradients."""

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.func import functional_call

from habits.catalogue import MODEL, OPTIMIZER, Net, habit, loss_of, placed, samples


def flat(tensors):
    return torch.cat([each.view(-1) for each in tensors])


@habit(OPTIMIZER, MODEL, on_ranks=True)
def accumulates_gradients(script):
    script.start()
    for batch in script.batches(3):
        script.backward(*batch)
    script.update()


@habit(OPTIMIZER, MODEL, on_ranks=True)
def clips_and_keeps_zeroed_gradients(script):
    script.prepare()
    for batch in script.batches(3):
        script.optimizer.zero_grad(set_to_none=False)
        script.backward(*batch)
        nn.utils.clip_grad_norm_(script.model.parameters(), 0.5)
        script.optimizer.step()


@habit(OPTIMIZER, MODEL, on_ranks=True)
def keeps_old_gradients_to_compare(script):
    script.prepare()
    kept = []
    for batch in script.batches(3):
        script.backward(*batch)
        kept.append([parameter.grad for parameter in script.model.parameters()])
        script.update()
    with torch.no_grad():
        script.model.head.bias += flat(kept[0]).norm()
    return [flat(each) for each in kept]


@habit(OPTIMIZER, MODEL, on_ranks=True)
def adds_noise_to_gradients(script):
    script.start()
    script.backward(*script.batch())
    torch.manual_seed(1)
    for parameter in script.model.parameters():
        parameter.grad += 0.01 * torch.randn_like(parameter.grad)
    script.update()


@habit(OPTIMIZER, MODEL)
def hooks_a_parameters_gradient(script):
    script.start()
    calls, weight = [], script.model.body[1].weight
    weight.register_hook(lambda gradient: calls.append(gradient.view(-1)[0]) or gradient * 0.5)
    weight.register_post_accumulate_grad_hook(lambda _: calls.append("accumulated"))
    script.train()
    return calls


@habit(MODEL, on_ranks=True)
def penalizes_the_gradient_of_its_input(script):
    script.start()
    x, y = script.batch()
    output = script.model(x.requires_grad_())
    (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
    penalty = (slope.view(len(x), -1).norm(dim=1) - 1).square().mean()
    (loss_of(output, y) + penalty).backward()
    script.update()
    script.train(1)


@habit(MODEL)
def penalizes_after_several_forward_passes(script):
    script.start()
    (real, y), (fake, _) = script.batches(2)
    first = script.model(real.requires_grad_())
    second = script.model(fake)
    (slope,) = torch.autograd.grad(first.sum(), real, create_graph=True)
    (loss_of(first - second, y) + slope.square().sum()).backward()


@habit(MODEL)
def takes_a_hessian_vector_product(script):
    script.start()
    parameters, (x, y) = list(script.model.parameters()), script.batch()
    gradient = flat(torch.autograd.grad(loss_of(script.model(x), y), parameters, create_graph=True))
    return torch.autograd.grad(gradient @ torch.randn_like(gradient), parameters)


@habit(MODEL, on_ranks=True)
def runs_backward_twice_on_a_kept_graph(script):
    script.start()
    x, y = script.batch()
    output = script.model(x)
    loss_of(output, y).backward(retain_graph=True)
    output.square().mean().backward()
    script.update()


@habit(MODEL, raises=RuntimeError)
def runs_backward_twice_on_a_freed_graph(script):
    script.start()
    output = script.model(samples()[0])
    output.sum().backward()
    output.sum().backward()


@habit(OPTIMIZER, MODEL, raises=RuntimeError)
def steps_between_a_forward_and_its_backward(script):
    script.start()
    script.backward(*script.batch())
    output = script.model(samples()[0])
    script.optimizer.step()
    output.sum().backward()


@habit(MODEL, raises=RuntimeError)
def overwrites_its_input_before_the_backward(script):
    script.start()
    for _ in range(2):  # Autocast saves a copy, so in lower precision the second round raises.
        x, _ = samples()
        output = script.model(x)
        x.zero_()
        output.sum().backward()


@habit(MODEL, on_ranks=True)
def joins_two_forward_passes_of_unequal_size(script):
    script.start()
    torch.manual_seed(1)
    (few, _), (x, y) = samples(4), script.batch()
    (script.model(few).square().mean() + loss_of(script.model(x), y)).backward()
    script.update()


@habit(MODEL, on_ranks=True)
def changes_the_output_in_place(script):
    script.start()
    x, y = script.batch()
    output = script.model(x)
    output /= 2
    output[:, 0] = -9
    loss_of(output, y).backward()
    script.update()


@habit(MODEL, on_ranks=True)
def drops_a_forward_pass(script):
    script.start()
    script.model(samples()[0])
    script.train()


@habit(MODEL, on_ranks=True)
def trains_on_adversarial_inputs(script):
    script.start()
    x, y = script.batch()
    (slope,) = torch.autograd.grad(loss_of(script.model(x.requires_grad_()), y), x)
    rows = slope.view(len(x), -1)
    script.backward(x.detach() + (rows / rows.norm(dim=1, keepdim=True)).view_as(x), y)
    script.update()


@habit(MODEL)
def runs_backward_into_some_parameters(script):
    script.start()
    x, y = script.batch()
    loss_of(script.model(x), y).backward(inputs=list(script.model.body.parameters()))


@habit(OPTIMIZER, MODEL)
def assigns_gradients_from_autograd_grad(script):
    script.start()
    parameters, (x, y) = list(script.model.parameters()), script.batch()
    gradients = torch.autograd.grad(loss_of(script.model(x), y), parameters)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
    script.optimizer.step()
    return flat(gradients)


@habit(OPTIMIZER, MODEL)
def trains_a_generator_against_it(script):
    script.start()
    generator = placed(nn.Sequential(nn.ConvTranspose2d(4, 3, 4, 4), nn.Tanh()))
    other = script.make_optimizer(generator.parameters())
    for x, y in script.batches():
        fake = generator(placed(torch.randn(len(x), 4, 4, 4)))
        loss_of(script.model(x) - script.model(fake.detach()), y).backward()
        script.update()
        loss_of(script.model(fake), y).backward()
        other.step()
        script.model.zero_grad()
    return generator.state_dict()


@habit(MODEL)
def adapts_its_weights_as_maml_does(script):
    script.start()
    weights, (x, y) = dict(script.model.named_parameters()), script.batch()
    slopes = torch.autograd.grad(
        loss_of(script.model(x), y), [*weights.values()], create_graph=True
    )
    adapted = {name: w - 0.1 * s for (name, w), s in zip(weights.items(), slopes, strict=True)}
    loss_of(functional_call(script.model, adapted, x), y).backward()


@habit(MODEL)
def takes_a_gradient_for_each_sample(script):
    script.use(Net(per_sample=True))
    script.start()

    def loss(weights, x, y):
        return loss_of(functional_call(script.model, weights, x[None]), y[None])

    weights = {name: weight.detach() for name, weight in script.model.named_parameters()}
    return torch.vmap(torch.func.grad(loss), (None, 0, 0))(weights, *samples(4))


@habit(MODEL)
def differentiates_in_forward_mode(script):
    script.start()
    x, _ = samples()
    with forward_ad.dual_level():
        output = script.model.eval()(forward_ad.make_dual(x, torch.ones_like(x)))
        return forward_ad.unpack_dual(output).tangent


@habit(MODEL)
def takes_a_jacobian(script):
    script.start()
    x, _ = samples()
    script.model.eval()
    return torch.autograd.functional.jacobian(lambda x: script.model(x).mean(0), x)


@habit(MODEL, raises=RuntimeError)
def hunts_a_nan_with_anomaly_detection(script):
    script.start()
    script.model.head.weight.data[0, 0] = float("nan")
    with torch.autograd.set_detect_anomaly(True):
        script.model(samples()[0]).sum().backward()


@habit(MODEL)
def saves_activations_through_hooks(script):
    script.start()
    with torch.autograd.graph.save_on_cpu():
        script.train()


@habit(OPTIMIZER, MODEL, on_ranks=True)
def scales_its_loss_and_skips_an_overflow(script):
    script.start()
    scaler = torch.amp.GradScaler("cpu", init_scale=64)
    for (x, y), factor in zip(script.batches(3), (1, float("inf"), 1), strict=True):
        scaler.scale(loss_of(script.model(x), y) * factor).backward()
        scaler.step(script.optimizer)
        scaler.update()
        script.optimizer.zero_grad()
    return scaler.get_scale()
