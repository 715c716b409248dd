"""Remembers what running a model or a loader can change, to put it back afterwards."""

import copy
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from autotrainer._base._native import native
from autotrainer._model._random import RandomState


def _is_unchanged(container: Any, contents: Any) -> bool:
    if len(container) != len(contents):
        return False
    if isinstance(container, dict):
        return all(key in container and container[key] is item for key, item in contents.items())
    return all(now is before for now, before in zip(container, contents, strict=True))


class SavedState:
    """Modules' tensors, gradients, modes and plain attributes, and every random stream."""

    def __init__(
        self, roots: Iterable[object], tensors: Iterable[Tensor] = (), loader: object = None
    ) -> None:
        self.modules = [m for root in roots if isinstance(root, nn.Module) for m in root.modules()]
        attributes = [value for module in self.modules for value in vars(module).values()]
        containers = [value for value in attributes if isinstance(value, dict | list | set)]
        self._containers = [(c, copy.copy(c)) for c in (*map(vars, self.modules), *containers)]
        self._modes = [module.training for module in self.modules]
        self._random = RandomState([loader, *self.modules])
        held = [*tensors, *(v for v in attributes if isinstance(v, Tensor) and v.is_leaf)]
        for module in self.modules:
            held += [*module.parameters(recurse=False), *module.buffers(recurse=False)]
        self.tensors = native.Snapshot(held)

    def restore(self) -> None:
        for container, contents in self._containers:
            if not _is_unchanged(container, contents):
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(contents)
        for module, mode in zip(self.modules, self._modes, strict=True):
            if module.training != mode:  # A scripted module keeps it outside its attributes.
                module.training = mode
        self.tensors.restore()
        self._random.restore()
