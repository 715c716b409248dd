"""Tells where an object keeps its state, and reads the state that its attributes do not show."""

import array
import copyreg
import ctypes
import enum
import functools
import io
import logging
import pathlib
import pickle
import re
import sys
import threading
import types
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from autotrainer._base._reach import CODE, COLLECTIONS, is_library, per_class, slots_of

_VALUES = (
    *(type(None), type(...), int, float, complex, str, bytes, range, pathlib.PurePath),
    *(re.Pattern, enum.Enum, torch.dtype, torch.device, torch.layout, torch.memory_format),
)
LOCKS = type(threading.Lock()), type(threading.RLock())
_STATELESS = logging.Logger, logging.LoggerAdapter, *LOCKS
BOUND = (
    *(types.MethodType, types.BuiltinMethodType, types.MethodWrapperType),
    *(functools.partial, property, staticmethod, classmethod),
)
CACHED_FUNCTION = type(functools.cache(len))


class Uncopyable(Exception):
    """Raised, with the reason, for state that a worker's copy cannot be shown to follow."""


class Kind(enum.Enum):
    VALUE = enum.auto()  # It cannot change, and equal values have equal hashes.
    STATELESS = enum.auto()  # Nothing in it affects a sample.
    ARRAY = enum.auto()
    COLLECTION = enum.auto()
    CODE = enum.auto()
    OBJECT = enum.auto()
    OPAQUE = enum.auto()  # Its state is seen only in what it would pickle.


def hides_state(kind: type) -> bool:
    """Return whether instances are larger than their attributes explain, as those from C are."""
    pointers = len(slots_of(kind)) + (kind.__dictoffset__ > 0) + (kind.__weakrefoffset__ > 0)
    size = object.__basicsize__ + pointers * ctypes.sizeof(ctypes.c_void_p)
    return kind.__basicsize__ > size or kind.__itemsize__ > 0


def _pickles_itself(kind: type) -> bool:
    """Return whether a library's class says what its state is, as opposed to its caches."""
    names = "__reduce_ex__", "__reduce__", "__getstate__"
    is_own = any(getattr(kind, name, None) is not getattr(object, name, None) for name in names)
    return is_own and is_library(kind.__module__) and not issubclass(kind, nn.Module)


@per_class
def kind_of(kind: type) -> Kind:
    numpy = sys.modules.get("numpy")
    scalars = (numpy.number, numpy.bool_, numpy.dtype) if numpy else ()
    for found, classes in (
        (Kind.VALUE, (*_VALUES, *scalars)),
        (Kind.STATELESS, _STATELESS),
        (Kind.ARRAY, (Tensor, numpy.ndarray) if numpy else Tensor),
        (Kind.COLLECTION, COLLECTIONS),
        (Kind.CODE, CODE),
        (Kind.OBJECT, (*BOUND, types.SimpleNamespace)),
    ):
        if issubclass(kind, classes):
            return found
    return Kind.OPAQUE if hides_state(kind) or _pickles_itself(kind) else Kind.OBJECT


def pickled_state(value: Any) -> list[Any]:
    """Return the parts from which pickle would rebuild an object whose attributes do not tell."""
    kind: Any = type(value)
    if kind is CACHED_FUNCTION:
        is_own = not is_library(value.__module__)
        return [value.__wrapped__, value.cache_info() if is_own else None]
    if issubclass(kind, weakref.ref):
        return [value()]
    if kind in (pickle.PickleBuffer, memoryview, bytearray, array.array):
        numpy = sys.modules.get("numpy")  # Its arrays can be compared in parts, with no copy.
        return [numpy.asarray(memoryview(value)) if numpy else bytes(value)]
    if kind is types.MappingProxyType:
        return [dict(value)]
    if issubclass(kind, io.IOBase):  # It is closed.
        return []
    try:
        if hasattr(kind, "__next__"):
            raise TypeError("An iterator has a position.")
        reduce = copyreg.dispatch_table.get(kind)
        parts = reduce(value) if reduce else kind.__reduce_ex__(value, 5)
    except Exception:
        name = f"{kind.__module__}.{kind.__name__}".removeprefix("builtins.")
        raise Uncopyable(f"the data set holds a {name}, which workers cannot share") from None
    if isinstance(parts, str):
        return [parts]
    return [*parts[:3], *(list(items or ()) for items in parts[3:5])]
