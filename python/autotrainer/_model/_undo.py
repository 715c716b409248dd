"""`Undo`, the guard that lets a trial run a model and then restores all that it changed."""

import copy
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from autotrainer._base._native import native
from autotrainer._base._signals import uninterrupted
from autotrainer._model._modules import parameters_of
from autotrainer._model._random import Generators, gpu_in_use


def _is_unchanged(container: Any, contents: Any) -> bool:
    if len(container) != len(contents):
        return False
    if isinstance(container, dict):
        return all(key in container and container[key] is item for key, item in contents.items())
    return all(now is before for now, before in zip(container, contents, strict=True))


class Undo:
    """Saves all that a trial can change, and puts it back in `restore` or at the end of a `with`.

    That is the modules' tensors, gradients, modes and plain attributes, the optimizer's parameters,
    the process-wide settings, and the random generators, with those that `data` holds.
    """

    def __init__(
        self, *modules: object, optimizer: Optimizer | None = None, data: object = None
    ) -> None:
        self.modules = [
            m for root in modules if isinstance(root, nn.Module) for m in root.modules()
        ]
        attributes = [value for module in self.modules for value in vars(module).values()]
        containers = [value for value in attributes if isinstance(value, dict | list | set)]
        self._containers = [(c, copy.copy(c)) for c in (*map(vars, self.modules), *containers)]
        self._modes = [module.training for module in self.modules]
        self._generators = Generators([data, *self.modules], gpu_in_use())
        self._random_states = self._generators.read()
        self._backend, self._precision = native.current_backend(), native.prepared_precision()
        held = [value for value in attributes if isinstance(value, Tensor) and value.is_leaf]
        for module in self.modules:
            held += [*module.parameters(recurse=False), *module.buffers(recurse=False)]
        self.tensors = native.Snapshot([*parameters_of(optimizer), *held])

    def __enter__(self) -> "Undo":
        """Begin a trial, whose steps then find no gradients."""
        self.tensors.set_gradients_aside()
        return self

    def __exit__(self, *_: object) -> None:
        self.restore()

    @uninterrupted()
    def restore(self) -> None:
        for container, contents in self._containers:
            if not _is_unchanged(container, contents):
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(contents)
        for module, mode in zip(self.modules, self._modes, strict=True):
            if module.training != mode:  # A scripted module keeps its mode outside its attributes.
                module.training = mode
        self.tensors.restore()
        self._generators.write(self._random_states)
        native.apply_backend(self._backend)
        native.set_prepared_precision(self._precision)
