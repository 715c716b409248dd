"""Finds out whether a script that has put its model on the GPU also moves its batches there.

A stock script does, and may need some of a batch's tensors on the host. A script that was written
for `prepare` may leave the moving to the loader. So each pass begins with a batch in host memory
whose tensors note what is done with them, and which serves both kinds of script.
"""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from autotrainer._base import _compat
from autotrainer._base._log import make_log
from autotrainer._model._batches import map_tensors, tensors_in, to_device
from autotrainer._model._placing._host_inputs import is_about_devices

# These modules only compute beside a tensor, wherever it is. torch's layers have weights to meet.
_WORKS_ANYWHERE = re.compile(r"(?!torch\.nn\.modules)(torch|torchvision|autotrainer)\b")


@dataclass
class Placement:
    """What is known of the script that reads one loader."""

    device: torch.device
    loader_moves: bool = False  # This is for good, since some loop has needed it.
    script_has_moved: bool = False
    was_asked: bool = False

    def leave_to_loader(self) -> None:
        if not self.loader_moves:
            make_log().info("the script does not move its batches to the GPU, so the loader does")
        self.loader_moves = True

    def device_to_tell(self) -> torch.device | None:
        """Return the GPU, if the script may count on the loader and make its own tensors there."""
        if not (self.loader_moves or self.script_has_moved or self.was_asked):
            make_log().info(
                "the script asks for a batch's device before it moves any, so it is "
                "told the GPU. If it goes on to move them itself, later answers are stock PyTorch's"
            )
        self.was_asked = True
        return self.device if self.loader_moves or not self.script_has_moved else None


class PlacingPass:
    """Takes the batches of one pass, and returns each where the script needs it."""

    def __init__(self, placement: Placement) -> None:
        self.placement = placement
        self.script_moves = self._is_settled = False

    def __call__(self, batch: Any) -> Any:
        if not self._is_settled:
            self._settle()
        if self.placement.loader_moves:
            return to_device(batch, self.placement.device)
        return batch if self._is_settled else map_tensors(self._watched_alias, batch)

    def _settle(self) -> None:
        """Draw the conclusion from the steps so far, if they allow one."""
        self._is_settled = self.script_moves or self.placement.loader_moves
        if self.script_moves and not self.placement.loader_moves:
            for tensor in [each for each, note in _notes.items() if note.owner is self]:
                tensor.__class__ = Tensor
                del _notes[tensor]

    def _watched_alias(self, tensor: Tensor) -> Tensor:
        return self.watched(tensor.as_subclass(Tensor)) if type(tensor) is Tensor else tensor

    def watched(self, tensor: Tensor) -> Tensor:
        if type(tensor) is Tensor and tensor.is_cpu:
            _notes[tensor] = _Note(self)
            tensor.__class__ = Unplaced
        return tensor


@dataclass
class _Note:
    owner: PlacingPass
    twin: Tensor | None = None  # This copy on the GPU stands in for the tensor once it exists.


_notes = WeakIdKeyDictionary()


@contextmanager
def _plain(tensors: list[Tensor]) -> Iterator[None]:
    """Make the tensors plain for one operator, so that it prints, copies and saves plain ones."""
    for tensor in tensors:
        tensor.__class__ = Tensor
    try:
        yield
    finally:
        for tensor in tensors:
            tensor.__class__ = Unplaced


def _give_twin(tensor: Tensor) -> None:
    note = _notes[tensor]
    if note.twin is None:
        note.twin = tensor.to(note.owner.placement.device)
        if note.twin.requires_grad:
            note.twin.retain_grad()


def _twin_or_itself(tensor: Tensor) -> Tensor:
    note = _notes.get(tensor)
    return tensor if note is None or note.twin is None else note.twin


def _call(function: Callable[..., Any], arguments: Any) -> Any:
    args, kwargs = map_tensors(_twin_or_itself, arguments)
    return function(*args, **kwargs)


def _call_or_move(function: Callable[..., Any], arguments: Any, watched: list[Tensor]) -> Any:
    """Call a function as stock PyTorch would, or with the tensors on the GPU if it needs that."""
    try:
        return _call(function, arguments)
    except RuntimeError as error:
        if not is_about_devices(error):
            raise
    for tensor in watched:
        _give_twin(tensor)
    try:
        result = _call(function, arguments)
    except BaseException:  # The fault is another, so the script goes on as it would have.
        for note in map(_notes.get, watched):
            note.twin = note.twin if note.owner.placement.loader_moves else None
        raise
    for tensor in watched:
        _notes[tensor].owner.placement.leave_to_loader()
    return result


def _run(function: Callable[..., Any], arguments: Any, watched: list[Tensor]) -> Any:
    for tensor in watched:
        if _notes[tensor].owner.placement.loader_moves:
            _give_twin(tensor)
    result = _call_or_move(function, arguments, watched)
    passes = [note.owner for note in map(_notes.get, watched) if note.twin is None]
    given = set(map(id, tensors_in(arguments)))
    for made in tensors_in(result) if passes else ():
        if not made.is_cpu:
            for each in passes:
                each.script_moves = each.placement.script_has_moved = True
        elif id(made) not in given:
            passes[0].watched(made)
    return result


class Unplaced(Tensor):
    """A tensor in host memory that is, or was computed from, part of a pass's first batch."""

    def _device_for(self, asker: str) -> torch.device:
        note = _notes.get(self)
        is_told = note is not None and (
            note.owner.placement.loader_moves or not _WORKS_ANYWHERE.match(asker)
        )
        return (note.owner.placement.device_to_tell() if is_told else None) or torch.device("cpu")

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self._device_for(sys._getframe(1).f_globals.get("__name__", ""))

    @property
    def is_cuda(self) -> bool:  # type: ignore[override]
        return self._device_for(sys._getframe(1).f_globals.get("__name__", "")).type == "cuda"

    @classmethod
    @_compat.outside_compiler
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        _types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        arguments = args, kwargs or {}
        unplaced: list[Tensor] = [each for each in tensors_in(arguments) if type(each) is Unplaced]
        with _plain(unplaced), _compat.subclasses_ignored():
            return _run(function, arguments, [each for each in unplaced if each in _notes])
