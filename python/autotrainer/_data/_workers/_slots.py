"""Passes a value between two processes through a file in memory, which is used again and again.

The reader gets ordinary tensors in memory of its own. Torch's shared tensors would each hold a
descriptor and refuse to be resized. Parts of the value that share memory do so afterwards too.
"""

import ctypes
import io
import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autotrainer._base import _compat
from autotrainer._base._object_state import Uncopyable
from autotrainer._base._reach import per_class, slots_of

_Memory = ctypes.c_char * sys.maxsize
_LENGTH_BYTES = 8
_PROTOCOL = 4  # Under the next one, an array would not own its memory.


def _bytes_at(address: int, size: int) -> memoryview:
    return memoryview(_Memory.from_address(address)).cast("B")[:size]


def span_of(part: Any) -> tuple[int, int]:
    """Return the first address of a storage or an array, and the one after its last."""
    if isinstance(part, torch.UntypedStorage):
        return part.data_ptr(), part.data_ptr() + part.nbytes()
    first = part.__array_interface__["data"][0]
    reaches = [(size - 1) * step for size, step in zip(part.shape, part.strides, strict=True)]
    below = sum(reach for reach in reaches if reach < 0)
    return first + below, first + sum(reaches) - below + part.itemsize


class _Place(NamedTuple):
    """Where a storage or an array lies in one of the blocks of memory that are sent."""

    block: int
    start: int
    stop: int
    array: tuple[Any, ...] = ()

    def within(self, blocks: list[torch.UntypedStorage]) -> Any:
        block = blocks[self.block]
        if not self.array:
            is_whole = self.stop - self.start == block.nbytes()
            return block if is_whole else block[self.start : self.stop]
        shape, dtype, offset, strides, is_writable = self.array
        memory = torch.empty(0, dtype=torch.uint8, device="cpu").set_(block).numpy()
        array = sys.modules["numpy"].ndarray(shape, dtype, memory, offset, strides)
        array.flags.writeable = is_writable
        return array


def _lay_out(parts: list[Any]) -> tuple[list[Any], list[tuple[int, int]]]:
    """Return the place of each storage or array, and the spans of the blocks. Parts that overlap
    share a block. An array that overlaps nothing needs none, and stands for itself."""
    spans, places = list(map(span_of, parts)), list(parts)
    groups: list[list[int]] = []
    end = -1
    for number in sorted(range(len(parts)), key=spans.__getitem__):
        if spans[number][0] >= end:
            groups.append([])
        groups[-1].append(number)
        end = max(end, spans[number][1])
    blocks: list[tuple[int, int]] = []
    for group in groups:
        if len(group) == 1 and not isinstance(parts[group[0]], torch.UntypedStorage):
            continue
        first = spans[group[0]][0]
        for number in group:
            part, (start, stop) = parts[number], spans[number]
            places[number] = _Place(len(blocks), start - first, stop - first, _form_of(part, first))
        blocks.append((first, max(spans[number][1] for number in group)))
    return places, blocks


def _form_of(part: Any, block_start: int) -> tuple[Any, ...]:
    if isinstance(part, torch.UntypedStorage):
        return ()
    offset = part.__array_interface__["data"][0] - block_start
    return part.shape, part.dtype, offset, part.strides, part.flags.writeable


def _part(number: int) -> Any:
    """Stand for a storage or an array in a pickle. `_Unpickler` puts a look-up in its place."""
    raise NotImplementedError


def _tensor(kind: type[Tensor], dtype: torch.dtype, layout: Any, requires_grad: bool) -> Tensor:
    tensor = torch.empty(0, dtype=dtype, device="cpu").set_(*layout)
    tensor = tensor if kind is Tensor else tensor.as_subclass(kind)
    return tensor.requires_grad_() if requires_grad else tensor


def _set_attributes(tensor: Tensor, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)


@per_class
def _is_plain_tensor(kind: type) -> bool:
    """Return whether a tensor of this class is no more than its numbers and its attributes."""
    names = "__reduce_ex__", "__getstate__", "__setstate__", "__torch_dispatch__"
    is_stock = all(getattr(kind, name, None) is getattr(Tensor, name, None) for name in names)
    return is_stock and not slots_of(kind)


class _Pickler(pickle.Pickler):
    """Leaves the memory of tensors and arrays out of the pickle, and lists it in `parts`."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, _PROTOCOL)
        self.parts: list[Any] = []
        self._array = getattr(sys.modules.get("numpy"), "ndarray", None)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, Tensor):
            return self._reduce_tensor(value)
        is_array = kind is self._array and value.size and not value.dtype.hasobject
        if is_array or (kind is torch.UntypedStorage and value.device.type == "cpu"):
            self.parts.append(value)
            return _part, (len(self.parts) - 1,)
        if kind in (torch.TypedStorage, torch.UntypedStorage):
            raise Uncopyable("a batch holds a kind of tensor that they cannot send")
        return NotImplemented

    def _reduce_tensor(self, tensor: Tensor) -> Any:
        if tensor.requires_grad and (
            not tensor.is_leaf or tensor.grad is not None or any(_compat.hook_tables_of(tensor))
        ):
            raise Uncopyable("a batch holds a tensor with a graph, a gradient or hooks")
        is_dense = tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_nested
        is_marked = tensor.is_quantized or tensor.is_conj() or tensor.is_neg()
        if not is_dense or is_marked or not _is_plain_tensor(type(tensor)):
            return NotImplemented  # A sparse tensor, say, comes back here in its dense parts.
        layout = tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
        arguments = type(tensor), tensor.dtype, layout, tensor.requires_grad
        return _tensor, arguments, vars(tensor) or None, None, None, _set_attributes


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, parts: list[Any]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._parts = parts

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._parts.__getitem__ if found is _part else found


class Slot:
    """Holds one value. It is made before a fork, and the two processes must take turns."""

    def __init__(self) -> None:
        if hasattr(os, "memfd_create"):  # Unlike /dev/shm, it is not kept small in containers.
            self._file: Any = io.FileIO(os.memfd_create("autotrainer batch"), "r+")
        else:
            self._file = tempfile.TemporaryFile(buffering=0, dir="/dev/shm")  # noqa: SIM115

    def close(self) -> None:
        self._file.close()

    def write(self, value: Any) -> None:
        pickler = _Pickler(pickled := io.BytesIO())
        pickler.dump(value)
        places, blocks = _lay_out(pickler.parts)
        sizes = [stop - start for start, stop in blocks]
        head = pickle.dumps((pickled.getvalue(), places, sizes), _PROTOCOL)
        length = len(head).to_bytes(_LENGTH_BYTES, "little")
        contents = [_bytes_at(start, stop - start) for start, stop in blocks]
        self._move(os.pwritev, [length, head, *contents], 0)

    def read(self) -> Callable[[], Any]:
        """Copy the value's memory out, and return a function that builds the value. Only that
        function runs code of the value's classes."""
        self._move(os.preadv, [length := bytearray(_LENGTH_BYTES)], 0)
        self._move(os.preadv, [head := bytearray(int.from_bytes(length, "little"))], len(length))
        pickled, places, sizes = pickle.loads(head)
        blocks = [torch.empty(n, dtype=torch.uint8, device="cpu").untyped_storage() for n in sizes]
        contents = [_bytes_at(block.data_ptr(), block.nbytes()) for block in blocks]
        self._move(os.preadv, contents, len(length) + len(head))
        parts = [place.within(blocks) if type(place) is _Place else place for place in places]
        return _Unpickler(pickled, parts).load

    def _move(self, call: Callable[..., int], buffers: list[Any], position: int) -> None:
        for buffer in buffers:
            rest = memoryview(buffer)
            while rest:  # One call moves 2 GiB at most.
                if not (moved := call(self._file.fileno(), [rest], position)):
                    raise EOFError("a batch was cut short")
                rest, position = rest[moved:], position + moved
