"""Walks the objects that a model leads to, and gives each a saver."""

import array
import ctypes
import enum
import functools
import gc
import io
import itertools
import sys
import threading
import types
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset, IterableDataset

from autotrainer._base import _compat
from autotrainer._base._object_state import BOUND, CACHED_FUNCTION
from autotrainer._base._reach import is_library, names_in, package_of, references_of
from autotrainer._model._random import is_generator
from autotrainer._model._state import _origins, _savers
from autotrainer._model._state._savers import Saver

_MOST_OBJECTS = 100_000  # The walk ends after this many, besides the modules' own.
_OBJECTS_OF_A_MODULE = 32
_MOST_ITEMS = 4096  # The items of a longer container are taken for data.
# These are raw memory, such as that of a `multiprocessing.Value`.
_MEMORY: tuple[Any, ...] = memoryview, ctypes.c_int.__base__, ctypes.Array, ctypes.Structure
CUT_SHORT = Saver()  # It stands for all that the walk has not reached.


class Scope(enum.IntEnum):
    """What is done for an object. One that is reached in several ways gets the first of these."""

    TRIAL = 0  # It is restored after each trial.
    DATA = 1  # It is restored once, at the end.
    WATCHED = 2  # It is not ours to roll back, so a change is reported.
    LIBRARY = 3  # It is a library's part of a data set. A change is likely a cache, and is noted.


class Place(NamedTuple):
    """How an object was reached."""

    scope: Scope
    label: str
    parent: "Place | None" = None

    def at(self, label: str) -> "Place":
        """Return the place of a part. The parts of a library's object go by its name."""
        return self if self.scope == Scope.LIBRARY else Place(self.scope, label, self)

    def within(self, scope: Scope) -> "Place":
        return Place(scope, self.label, self.parent)

    def at_least(self, scope: Scope) -> "Place":
        return self.within(max(self.scope, scope))

    def __str__(self) -> str:
        labels, place = [self.label], self
        while place.parent is not None:
            labels.append((place := place.parent).label)
        return "".join(reversed(labels))


def _is_a(value: object, *kinds: type) -> bool:
    """Test a type without `isinstance`, which asks the object for `__class__` and may fail."""
    return issubclass(type(value), kinds)


def _are_constant(items: Collection[Any], depth: int = 2) -> bool:
    """Return whether nothing in the items can change. It is quick on a million (path, label)."""
    kinds = set(map(type, items))
    if kinds == {tuple} and depth:
        return _are_constant(list(itertools.chain.from_iterable(items)), depth - 1)
    return all(map(_origins.is_constant, kinds))


def _attributes_of(value: object) -> dict[str, Any] | None:
    if _is_a(value, threading.local):
        return vars(value)
    has_dict = type(value).__dictoffset__ != 0
    return object.__getattribute__(value, "__dict__") if has_dict else None


def _links_of(value: Any) -> dict[str, Any] | None:
    """Return what an object refers to, if it has no other state that a trial can change."""
    if _is_a(value, DataLoader):  # Trials draw from a copy of its sampler.
        return {"dataset": value.dataset, "collate_fn": value.collate_fn}
    if type(value) in BOUND:
        return references_of(value)
    if type(value) is types.MappingProxyType:
        return {"mapping": gc.get_referents(value)[0]}
    if _is_a(value, weakref.ref):
        return {"referent": value()}
    if _is_a(value, *weakref.ProxyTypes):
        with suppress(ReferenceError):  # A proxy passes on its referent's bound methods.
            return {"referent": value.__repr__.__self__}
        return {}
    return None


class Walk:
    """The state behind some objects: savers, and the tensors, arrays and random generators, which
    the caller saves. Nearer objects come first, so a large graph cannot crowd them out."""

    def __init__(self, roots: Iterable[tuple[Place, object]], modules: int, streams: bool) -> None:
        self.savers: list[tuple[Place, Saver]] = []
        self.tensors: list[tuple[Place, Tensor]] = []
        self.arrays: list[tuple[Place, Any]] = []
        self.generators: list[object] = []
        self._enters_streams = streams
        self._room = _MOST_OBJECTS + _OBJECTS_OF_A_MODULE * modules
        self._seen: dict[object, object] = {}  # The values keep their ids from being reused.
        self._queues: list[deque[tuple[Place, object]]] = [deque() for _ in Scope]
        for place, root in roots:
            self._follow(place, root)
        while (queue := next(filter(None, self._queues), None)) is not None:
            place, value = queue.popleft()
            if id(value) in self._seen:
                continue
            if len(self._seen) >= self._room:
                self._save(place.at(" and what lies beyond"), CUT_SHORT)
                break
            self._seen[id(value)] = value
            try:
                self._visit(place, value)
            except Exception:  # The object has refused to be read, as a pipe does.
                self._save(place, Saver())

    def _save(self, place: Place, saver: Saver | None) -> None:
        if saver is not None:
            self.savers.append((place, saver))

    def _follow(self, place: Place, value: object) -> None:
        kind: type = type(value)
        if not _origins.is_constant(kind) and id(value) not in self._seen:
            place = self._reassigned(place, value)
            self._queues[place.scope].append((place, value))

    @staticmethod
    def _reassigned(place: Place, value: Any) -> Place:
        """Return the place with the scope that the value's own kind calls for."""
        if _is_a(value, Dataset, DataLoader):
            return place.within(Scope.DATA)
        if place.scope < Scope.WATCHED:
            return place
        # These are restored wherever they are kept, as a teacher in a global variable is.
        if _is_a(value, nn.Module, nn.Parameter, Optimizer, LRScheduler, torch.amp.GradScaler):
            return place.within(Scope.TRIAL if place.scope == Scope.WATCHED else Scope.DATA)
        code = value if type(value) is types.FunctionType else type(value)
        is_users = place.scope == Scope.LIBRARY and _origins.is_users(code)
        return place.within(Scope.DATA) if is_users else place

    def _follow_items(self, place: Place, items: Collection[Any], keys: Iterable[Any] = ()) -> None:
        if _are_constant(items):
            return
        place = place.at_least(Scope.DATA) if len(items) > _MOST_ITEMS else place
        names = itertools.chain(keys, itertools.count())
        for name, item in itertools.islice(zip(names, items, strict=False), self._room + 1):
            self._follow(place.at(f"[{name!r}]" if type(name) in (str, int) else "[...]"), item)

    def _follow_fields(self, place: Place, fields: Iterable[tuple[object, object]]) -> None:
        for name, value in fields:
            self._follow(place.at(f".{name}"), value)

    def _take_fields(self, place: Place, fields: _savers.Fields | None) -> None:
        if fields is not None:
            self._save(place, fields)
            self._follow_fields(place, fields.values.items())

    def _visit(self, place: Place, value: Any) -> None:
        numpy, kind = sys.modules.get("numpy"), type(value)
        if kind in (dict, list, tuple):  # A data set's records make these by far the most common.
            self._visit_contents(place, value)
        elif _is_a(value, types.ModuleType) or self._is_left_to_its_reader(value):
            pass
        elif is_generator(value):
            self.generators.append(value)
        elif (draws := sys.modules.get("numpy.random")) and _is_a(value, draws.BitGenerator):
            self.generators.append(draws.Generator(value))
        elif _is_a(value, Tensor):
            self._visit_tensor(place, value)
        elif numpy and _is_a(value, numpy.ndarray):
            self._visit_array(place, value, numpy.asarray(value))
        elif numpy and _is_a(value, *_MEMORY):
            self._visit_array(place, value, numpy.frombuffer(value, "u1"))
        elif _is_a(value, type):
            self._visit_class(place, value)
        elif kind is types.FunctionType:
            self._visit_function(place, value)
        elif (links := _links_of(value)) is not None:
            self._follow_fields(place, links.items())
        elif _is_a(value, io.IOBase):
            self._save(place, _savers.of_file(value))
        elif _is_a(value, bytearray, array.array):
            self._save(place, _savers.of_bytes(value))
        elif kind is CACHED_FUNCTION:
            self._visit_cached(place, value)
        elif _is_a(value, nn.Module) or not _origins.is_machinery(kind):
            self._visit_object(place, value)

    def _is_left_to_its_reader(self, value: object) -> bool:
        """A pass over a stream may still be under way, so only its reader can roll it back."""
        return not self._enters_streams and _is_a(value, IterableDataset)

    def _visit_tensor(self, place: Place, tensor: Tensor) -> None:
        if not nn.parameter.is_lazy(tensor):
            self.tensors.append((place.within(min(place.scope, Scope.WATCHED)), tensor))
            self._take_attributes(place, vars(tensor), if_empty=tensor.requires_grad)
            self._follow_items(place.at(".hooks"), _compat.hook_tables_of(tensor))

    def _visit_array(self, place: Place, value: Any, plain: Any) -> None:
        if plain.flags.writeable:
            self.arrays.append((place.within(min(place.scope, Scope.WATCHED)), plain))
            self._take_attributes(place, _attributes_of(value), if_empty=False)
        if plain.dtype == object:
            self._follow_items(place, plain.ravel())

    def _visit_cached(self, place: Place, function: Any) -> None:
        if not is_library(function.__module__):
            self._save(place.within(min(place.scope, Scope.DATA)), _savers.Cache(function))
            self._follow(place, function.__wrapped__)

    def _visit_class(self, place: Place, kind: type) -> None:
        self._follow_items(place, kind.__bases__)
        place = Place(place.scope, kind.__name__)
        if _origins.is_users(kind):
            self._take_fields(place, _savers.attributes_of_class(kind))
        elif issubclass(kind, nn.Module) and package_of(kind) != "torch":
            fields = _savers.attributes_of_class(kind)  # A library's methods lead to all of it.
            self._save(place, fields)
            self._follow_fields(
                place, [(n, v) for n, v in fields.values.items() if not callable(v)]
            )

    def _visit_function(self, place: Place, function: types.FunctionType) -> None:
        cells = _savers.cells_of(function)
        if not _origins.is_users(function):
            # A library's wrapper keeps its own affairs, and leads to the function that it wraps.
            if package_of(function) not in ("torch", "autotrainer"):
                self._take_fields(place, cells)
            self._follow_fields(place, [(n, v) for n, v in cells.values.items() if callable(v)])
            return
        place = Place(place.scope, f"{function.__name__}()")
        self._take_fields(place, cells)
        self._take_attributes(place, vars(function))
        self._follow_items(place.at(".defaults"), function.__defaults__ or ())
        self._follow_fields(place, (function.__kwdefaults__ or {}).items())
        variables, attributes = names_in(function.__code__)
        self._watch_globals(function.__globals__, variables)
        for name in variables:
            module: Any = function.__globals__.get(name, sys.modules.get(name))
            if _is_a(module, types.ModuleType) and not is_library(module.__name__):
                self._watch_globals(vars(module), attributes)

    def _watch_globals(self, namespace: dict[str, Any], names: Iterable[str]) -> None:
        """Watch global variables. They belong to the whole program, not to the model."""
        for name in sorted(names):
            if (key := (id(namespace), name)) not in self._seen:
                self._seen[key] = namespace
                place = Place(Scope.WATCHED, f"the global {name}")
                self._save(place, _savers.of_global(namespace, name))
                self._follow(place, namespace.get(name))

    def _take_attributes(
        self, place: Place, attributes: dict[str, Any] | None, if_empty: bool = True
    ) -> None:
        if attributes is not None and (attributes or if_empty):
            self._seen[id(attributes)] = attributes
            self._save(place, entries := _savers.Entries(attributes))
            self._follow_fields(place, zip(entries.keys, entries.values, strict=True))

    def _visit_object(self, place: Place, value: Any) -> None:
        kind, attributes = type(value), _attributes_of(value)
        if not _is_a(value, nn.Module, Optimizer, Dataset):
            place = self._limited(place, kind, list((attributes or {}).values()))
        if _is_a(value, torch.jit.ScriptModule):
            self._visit_scripted(place, value)
        self._visit_contents(place, value)
        self._take_attributes(place, attributes)
        self._take_fields(place, _savers.slots_of(value))
        self._follow(place, kind)

    @staticmethod
    def _limited(place: Place, kind: type, parts: list[object]) -> Place:
        """Return the place with a narrower scope if rolling the object back could break it."""
        if place.scope == Scope.DATA and _origins.may_load_lazily(kind):
            return place.within(Scope.LIBRARY)
        return place.at_least(Scope.WATCHED) if _origins.is_shared(kind, parts) else place

    def _visit_contents(self, place: Place, value: Any) -> None:
        """Visit what an object holds outside its attributes."""
        kind = type(value)
        if _is_a(value, dict):
            self._save(place, entries := _savers.Entries(value))
            self._follow_items(place, entries.values, entries.keys)
        elif _is_a(value, list, deque, set):
            self._save(place, items := _savers.Items(value))
            self._follow_items(place, items.items)
        elif _is_a(value, tuple, frozenset):
            self._follow_items(place, value)
        elif isinstance(getattr(kind, "__next__", None), types.WrapperDescriptorType):
            self._save(place, _savers.of_iterator(value))
        elif _origins.is_foreign(kind) and place.scope == Scope.TRIAL:
            self._save(place, _savers.of_foreign(value))
        elif _origins.is_foreign(kind):  # A table may be too large to pickle, but holds arrays.
            self._follow_items(place.within(Scope.LIBRARY), gc.get_referents(value))

    def _visit_scripted(self, place: Place, module: torch.jit.ScriptModule) -> None:
        read: Callable[[], dict[str, Any]] = functools.partial(_compat.scripted_attributes, module)
        self._save(place, attributes := _savers.Copies(read, functools.partial(setattr, module)))
        self._follow_fields(place, attributes.values.items())
