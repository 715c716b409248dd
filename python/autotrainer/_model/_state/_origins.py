"""Tells what kind of code an object comes from, which decides how far it is safe to undo."""

import datetime
import dis
import enum
import functools
import io
import numbers
import pathlib
import re
import socket
import sys
import sysconfig
import threading
import types
from collections.abc import Iterable

import torch

_CONSTANTS = (
    *(type(None), str, bytes, range, slice, numbers.Number, enum.Enum, re.Pattern),
    *(pathlib.PurePath, datetime.date, datetime.timedelta, types.CodeType),
    *(torch.dtype, torch.device, torch.Size, torch.layout, torch.memory_format),
)
# These modules' objects run the process rather than describe a model, and must not be rolled back.
_MACHINERY = (
    *("autotrainer", "logging", "typing", "_abc", "importlib", "_frozen_importlib"),
    *("torch.distributed", "torch.fx", "torch.jit", "torch.cuda", "torch.autograd"),
)
# Other threads, processes or the garbage collector also change these packages' objects.
_SHARED = {"threading", "queue", "multiprocessing", "concurrent", "asyncio", "weakref", "tqdm"}
# These packages' compiled types keep nothing that a step changes.
_STATELESS = {"builtins", "_thread", "torch", "types", "functools", "_contextvars", "weakref"}


def package_of(thing: object) -> str:
    return str(getattr(thing, "__module__", "")).partition(".")[0]


@functools.lru_cache(maxsize=1024)
def is_constant(kind: type) -> bool:
    numpy = sys.modules.get("numpy")
    return issubclass(kind, (*_CONSTANTS, *((numpy.generic, numpy.dtype) if numpy else ())))


def is_machinery(kind: type) -> bool:
    module = f"{kind.__module__}."
    is_compiler = package_of(kind) == "torch" and module.split(".")[1].startswith("_")
    return is_compiler or module.startswith(tuple(f"{name}." for name in _MACHINERY))


def _is_users_file(path: str) -> bool:
    is_installed = any(folder in path for folder in ("site-packages", "dist-packages"))
    return not is_installed and not path.startswith((sysconfig.get_path("stdlib"), "<frozen"))


@functools.lru_cache(maxsize=1024)
def is_users_module(name: str) -> bool:
    """Return whether a module is the user's own, and neither Python's nor an installed one."""
    if name.partition(".")[0] in (*sys.stdlib_module_names, "autotrainer", "torch"):
        return name == "__main__"
    return _is_users_file(str(getattr(sys.modules.get(name), "__file__", "")))


def is_users(thing: object) -> bool:
    """Return whether a class or a function is the user's own."""
    if type(thing) is types.FunctionType:  # A decorator's wrapper copies `__module__`.
        return is_users_module(str(thing.__globals__.get("__name__")))
    return is_users_module(str(thing.__module__))


def is_shared(kind: type, parts: Iterable[object]) -> bool:
    """Return whether an object with these attributes keeps in step with something outside Python's
    objects, such as a thread, or a library's file."""
    if package_of(kind) in _SHARED or (hasattr(kind, "__next__") and not is_users(kind)):
        return True
    outside = (threading.Thread, *(() if is_users(kind) else (io.IOBase, socket.socket)))
    return any(issubclass(type(part), outside) for part in parts)


def hides_state(kind: type) -> bool:
    """Return whether compiled code keeps state for objects of this class."""

    def is_compiled(base: type) -> bool:
        members = vars(base)
        if isinstance(members.get("__new__"), types.BuiltinFunctionType):
            return True
        return not (base.__dictoffset__ or "__slots__" in members or is_users(base))

    plain = {*_STATELESS, "collections", "typing", "abc"}
    return any(package_of(base) not in plain and is_compiled(base) for base in kind.__mro__)


@functools.lru_cache(maxsize=4096)
def globals_named_in(code: types.CodeType) -> frozenset[str]:
    names = {step.argval for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL")}
    inner = (globals_named_in(c) for c in code.co_consts if isinstance(c, types.CodeType))
    return frozenset(names.union(*inner))
