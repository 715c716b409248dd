"""The public Python surface and the command line, as text. Run it to print them."""

import argparse
import inspect
import re

import autotrainer
from autotrainer import _core
from autotrainer._cli import _main
from autotrainer._loop import _step
from autotrainer._runs import _replay
from autotrainer._speed import _autotune

# What public calls return.
RESULTS = (
    *(_autotune.Tuned, _step.Accumulator, _replay.Replay),
    *(
        _core.Report,
        _core.Trial,
        _core.Settings,
        _core.Profile,
        _core.LoaderReport,
        _core.LoaderTrial,
    ),
)


def signature(function):
    try:
        full = inspect.signature(function)
    except (TypeError, ValueError):  # Of a binding.
        return ""
    parts = [part.replace(annotation=part.empty) for part in full.parameters.values()]
    return re.sub(r" at 0x\w+", "", str(inspect.Signature(parts)))


def members(name, kind):
    own = [base for base in kind.__mro__ if base.__module__.startswith("autotrainer")]
    names = {member for base in own for member in (*vars(base), *inspect.get_annotations(base))}
    for member in sorted(member for member in names if not member.startswith("_")):
        value = getattr(kind, member, None)
        yield f"{name}.{member}{signature(value) if callable(value) else ''}"


def entries(name, value):
    if inspect.ismodule(value):
        for member in value.__all__:
            yield from entries(f"{name}.{member}", getattr(value, member))
        return
    yield name + (signature(value) if callable(value) else "")
    if inspect.isclass(value):
        yield from members(name, value)


def flags():
    (commands,) = (a for a in _main._parser()._actions if isinstance(a, argparse._SubParsersAction))
    for name, command in commands.choices.items():
        for action in command._actions[1:]:
            default = "" if action.default is None else f" = {action.default!r}"
            words = " ".join(action.option_strings) or action.metavar
            yield f"$ autotrainer {name} {words}{default}"


def surface():
    results = (line for kind in RESULTS for line in members(kind.__name__, kind))
    return [*entries("autotrainer", autotrainer), *results, *flags()]


if __name__ == "__main__":
    print(*surface(), sep="\n")
