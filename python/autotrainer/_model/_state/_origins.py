"""Tells what kind of code an object comes from, which decides how far it is safe to undo."""

import datetime
import io
import numbers
import socket
import sys
import threading
import types
from collections.abc import Iterable

import torch

from autotrainer._base._object_state import Kind, hides_state, kind_of
from autotrainer._base._reach import is_library, package_of, per_class

_CONSTANTS = slice, numbers.Number, datetime.date, datetime.timedelta, types.CodeType, torch.Size
# These modules' objects run the process rather than describe a model, and must not be rolled back.
_MACHINERY = (
    *("autotrainer", "logging", "typing", "_abc", "importlib", "_frozen_importlib"),
    *("torch.distributed", "torch.fx", "torch.jit", "torch.cuda", "torch.autograd"),
)
# Other threads, processes or the garbage collector also change these packages' objects.
_SHARED = {"threading", "queue", "multiprocessing", "concurrent", "asyncio", "weakref", "tqdm"}
# These packages' objects are plain holders of the user's values, even inside a data set.
_PLAIN = {"builtins", "collections", "types", "argparse", "torch", "torchvision"}
# These packages' compiled types keep nothing that a step changes, or only what the walk sees.
_STATELESS = {*_PLAIN, "_thread", "_random", "functools", "_contextvars", "weakref"}


@per_class
def is_constant(kind: type) -> bool:
    numpy = sys.modules.get("numpy")
    constants = (*_CONSTANTS, numpy.generic) if numpy else _CONSTANTS
    return kind_of(kind) in (Kind.VALUE, Kind.STATELESS) or issubclass(kind, constants)


@per_class
def is_machinery(kind: type) -> bool:
    module = f"{kind.__module__}."
    is_compiler = package_of(kind) == "torch" and module.split(".")[1].startswith("_")
    return is_compiler or module.startswith(tuple(f"{name}." for name in _MACHINERY))


def is_users(thing: object) -> bool:
    """Return whether a class or a function is the user's own."""
    if type(thing) is types.FunctionType:  # A decorator's wrapper copies `__module__`.
        return not is_library(thing.__globals__.get("__name__"))
    return not is_library(thing.__module__)


@per_class
def may_load_lazily(kind: type) -> bool:
    """Return whether this is a library's class that may fill caches, as images and tables do."""
    is_known = package_of(kind) in _PLAIN | _SHARED or hasattr(kind, "__next__")
    return not is_known and not is_users(kind)


def is_shared(kind: type, parts: Iterable[object]) -> bool:
    """Return whether an object with these attributes keeps in step with something outside Python's
    objects, such as a thread, or a library's file."""
    if package_of(kind) in _SHARED or (hasattr(kind, "__next__") and not is_users(kind)):
        return True
    outside = (threading.Thread, *(() if is_users(kind) else (io.IOBase, socket.socket)))
    return any(issubclass(type(part), outside) for part in parts)


@per_class
def is_foreign(kind: type) -> bool:
    """Return whether compiled code keeps state for objects of this class."""
    compiled = [base for base in kind.__mro__ if hides_state(base)]
    return bool(compiled) and _STATELESS.isdisjoint(map(package_of, (kind, compiled[-1])))
