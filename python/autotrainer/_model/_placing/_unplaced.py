"""Finds out whether a script that has put its model on the GPU also moves its batches there.

A stock script does, and may need some of a batch's tensors on the host. A script that was written
for `prepare` may leave the moving to the loader. So each pass begins with a batch in host memory
whose tensors note what is done with them, and which serves both kinds of script.
"""

import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.weak import WeakIdKeyDictionary

from autotrainer._base import _compat
from autotrainer._base._log import make_log
from autotrainer._model._batches import map_tensors, tensors_in, to_device
from autotrainer._model._placing._host_inputs import is_about_devices

_HOST = torch.device("cpu")
# These modules only compute beside a tensor, wherever it is. torch's layers have weights to meet.
_WORKS_ANYWHERE = re.compile(r"(?!torch\.nn\.modules)(torch|torchvision|autotrainer)\b")
_MOVES = Tensor.to, Tensor.cuda, Tensor.type, Tensor.type_as, Tensor.copy_, torch.as_tensor
# These never mix devices. A failed attempt would confuse checkpointing, and autocast its error.
_LAYERS = {
    *(getattr(functional, f"{kind}{n}d") for kind in ("conv", "conv_transpose") for n in "123"),
    *(functional.linear, functional.embedding, functional.batch_norm, functional.layer_norm),
    *(functional.group_norm, torch.matmul, Tensor.matmul),
}


@dataclass
class Placement:
    """What is known of the script that reads one loader."""

    device: torch.device
    loader_moves: bool = False  # This is for good, since some loop has needed it.
    script_has_moved: bool = False
    was_asked: bool = False

    def leave_to_loader(self, reason: str = "the script does not move its batches") -> None:
        if not self.loader_moves:
            make_log().info(f"{reason}, so the loader puts each batch on the GPU")
        self.loader_moves = True

    def device_to_tell(self, asker: str) -> torch.device:
        """Return the device that the module of this name is told. That is the GPU while the script
        may be counting on the loader, so that it makes its own tensors there."""
        if self.loader_moves:
            return self.device
        if self.script_has_moved or _WORKS_ANYWHERE.match(asker):
            return _HOST
        if not self.was_asked:
            make_log().info(
                "the script asks for a batch's device before it has moved any, and is told the "
                "GPU. Once it moves one itself, it gets stock PyTorch's answer"
            )
        self.was_asked = True
        return self.device


def _alias_of(tensor: Tensor) -> Tensor:
    """Return another object for the same memory, since the tensor may be the data set's own."""
    alias = tensor.as_subclass(Tensor) if tensor.requires_grad else tensor.detach()
    vars(alias).update(vars(tensor))
    return alias


class PlacingPass:
    """Takes the batches of one pass, and returns each where the script needs it."""

    def __init__(self, placement: Placement) -> None:
        self.placement = placement
        self.has_reached_gpu = self.script_moves = self._is_settled = False

    def __call__(self, batch: Any) -> Any:
        if not self._is_settled:
            self._settle(batch)
        if self.placement.loader_moves:
            return to_device(batch, self.placement.device)
        return batch if self._is_settled else map_tensors(self._watched_alias, batch)

    def _settle(self, batch: Any) -> None:
        """Draw the conclusion from the steps so far, if they allow one."""
        if any(each.is_cpu and type(each) not in (Tensor, Unplaced) for each in tensors_in(batch)):
            self.placement.leave_to_loader("what the script does with a subclass cannot be seen")
        self._is_settled = self.has_reached_gpu or self.placement.loader_moves
        if self.script_moves and not self.placement.loader_moves:
            for tensor in [each for each, note in _notes.items() if note.owner is self]:
                tensor.__class__ = Tensor
                del _notes[tensor]

    def _watched_alias(self, tensor: Tensor) -> Tensor:
        is_plain = type(tensor) is Tensor and tensor.is_cpu
        return self.watched(_alias_of(tensor)) if is_plain else tensor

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
    if function not in _LAYERS or all(each.is_cpu for each in tensors_in(arguments)):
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


def _asks_for_host(function: Callable[..., Any], arguments: Any) -> bool:
    args, kwargs = arguments
    places = (str(each) for each in (*args, *kwargs.values()) if type(each) in (str, torch.device))
    return function is Tensor.cpu or (function is Tensor.to and "cpu" in places)


def _note_move(function: Callable[..., Any], passes: list[PlacingPass]) -> None:
    """An index, or a move inside a model or DDP, shows nothing of how the loop treats the rest."""
    callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    is_by_script = function in _MOVES and torch.nn.Module.__module__ not in callers
    for each in passes:
        each.has_reached_gpu = True
        each.script_moves |= is_by_script
        each.placement.script_has_moved |= is_by_script


def _run(function: Callable[..., Any], arguments: Any, watched: list[Tensor]) -> Any:
    for tensor in watched:
        if _notes[tensor].owner.placement.loader_moves:
            _give_twin(tensor)
    result = _call_or_move(function, arguments, watched)
    if _asks_for_host(function, arguments):  # This one must stay there, whatever the others do.
        return _alias_of(result) if result in _notes else result
    passes = [note.owner for note in map(_notes.get, watched) if note.twin is None]
    given = set(map(id, tensors_in(arguments)))
    for made in tensors_in(result) if passes else ():
        if not made.is_cpu:
            _note_move(function, passes)
        elif id(made) not in given:
            passes[0].watched(made)
    return result


def _is_watched(tensor: Tensor) -> bool:
    """The compiler must see an input as it is, since its graph will get that very tensor."""
    return tensor in _notes and not _compat.is_compiler_at_work()


@_compat.outside_compiler
def _run_eagerly(function: Callable[..., Any], arguments: Any) -> Any:
    unplaced: list[Tensor] = [each for each in tensors_in(arguments) if type(each) is Unplaced]
    with _plain(unplaced), _compat.subclasses_ignored():
        return _run(function, arguments, [each for each in unplaced if _is_watched(each)])


@_compat.run_while_compiling
def _device_in_whole_graph() -> str:
    """Return the GPU if the script compiles with `fullgraph`, which lets nothing be watched."""
    placements = [note.owner.placement for note in _notes.values()]
    if not placements or not _compat.is_compiling_whole_graph():
        return ""
    for placement in placements:
        placement.leave_to_loader("a batch is given to code that is compiled with fullgraph")
    return str(placements[0].device)


def _run_on(device: str, function: Callable[..., Any], arguments: Any) -> Any:
    def moved(value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)([moved(each) for each in value])
        return value.to(device) if isinstance(value, Unplaced) else value

    args, kwargs = arguments
    with _compat.subclasses_ignored():
        return function(*moved(args), **{name: moved(value) for name, value in kwargs.items()})


@_compat.outside_compiler
def _device_told(tensor: Tensor, asker: str) -> torch.device:
    return _notes[tensor].owner.placement.device_to_tell(asker) if _is_watched(tensor) else _HOST


def _answering(answer: Callable[[torch.device], Any]) -> Any:
    """Return a property that answers a question about a tensor's device."""

    def get(tensor: Tensor) -> Any:
        if torch.compiler.is_dynamo_compiling() and (device := _device_in_whole_graph()):
            return answer(torch.device(device))
        return answer(_device_told(tensor, sys._getframe(1).f_globals.get("__name__", "")))

    return property(get)


class Unplaced(Tensor):
    """A tensor in host memory that is, or was computed from, part of a pass's first batch."""

    device = _answering(lambda device: device)
    is_cpu = _answering(lambda device: device.type == "cpu")
    is_cuda = _answering(lambda device: device.type == "cuda")
    is_meta = _answering(lambda device: device.type == "meta")

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        _types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        arguments = args, kwargs or {}
        if torch.compiler.is_dynamo_compiling() and (device := _device_in_whole_graph()):
            return _run_on(device, function, arguments)
        return _run_eagerly(function, arguments)
