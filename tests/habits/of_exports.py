"""How scripts save, export, compile and inspect a model that they have trained."""

import safetensors.torch
import torch
from torch.jit._script import script as to_script  # Newer releases have no public names for these.
from torch.jit._trace import trace
from torch.utils.flop_counter import FlopCounterMode

from habits.catalogue import MODEL, OPTIMIZER, Net, habit, samples


@habit(MODEL, on_ranks=True)
def saves_with_safetensors(script):
    script.start()
    safetensors.torch.save_file(script.model.state_dict(), script.folder / "weights")
    fresh = Net(script.per_sample)
    fresh.load_state_dict(safetensors.torch.load_file(script.folder / "weights"))
    return fresh.state_dict()


@habit(MODEL)
def saves_the_whole_model(script):
    script.start()
    torch.save(script.model, script.folder / "model")
    return torch.load(script.folder / "model", weights_only=False).eval()(samples()[0])


@habit(OPTIMIZER, MODEL, on_ranks=True)
def loads_weights_by_assignment(script):
    script.start()
    torch.manual_seed(1)
    script.model.load_state_dict(Net(script.per_sample).state_dict(), assign=True)
    script.use(script.model)
    script.train()


@habit(MODEL)
def keeps_a_live_state_dict(script):
    live = script.model.state_dict()
    script.prepare()
    script.train()
    return live


def exported(script, export):
    script.start()
    result = export(script.model.eval(), samples()[0])
    script.model.forward = None  # What was exported must not call the original.
    return result(samples()[0])


@habit(MODEL)
def traces_the_model(script):
    return exported(script, trace)


@habit(MODEL)
def scripts_the_model(script):
    return exported(script, lambda model, _: to_script(model))


@habit(MODEL)
def exports_the_model(script):
    return exported(script, lambda model, x: torch.export.export(model, (x,)).module())


@habit(MODEL)
def traces_a_larger_model_with_fx(script):
    script.model.features = lambda x: script.model.body(script.model.stem(x)).flatten(1)
    return exported(script, lambda model, _: torch.fx.symbolic_trace(torch.nn.Sequential(model)))


@habit(MODEL, on_ranks=True)
def compiles_the_model_itself(script):
    script.start()
    compiled = torch.compile(script.model, backend="aot_eager")
    x, y = script.batch()
    torch.nn.functional.cross_entropy(compiled(x), y).backward()
    script.update()


@habit(MODEL)
def compiles_one_block_later(script):
    script.start()
    script.model.dropout.compile(backend="aot_eager")
    script.train()


@habit(MODEL)
def scripts_one_block_later(script):
    script.start()
    script.model.dropout = to_script(script.model.dropout)
    script.train()


@habit(MODEL)
def counts_operations(script):
    script.start()
    with FlopCounterMode(display=False) as counter:
        script.backward(*script.batch())
    return counter.get_total_flops()


@habit(OPTIMIZER, MODEL)
def profiles_a_step(script):
    script.start()
    with torch.profiler.profile() as profile:
        script.train(1)
    return sorted({event.name for event in profile.events() if event.name.startswith("Optimizer")})
