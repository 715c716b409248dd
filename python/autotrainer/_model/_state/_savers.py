"""Savers: each remembers one object's contents, tells a change and, if it can, undoes it."""

import inspect
import io
import itertools
import operator
import pickle
import sys
import types
import zlib
from collections import OrderedDict, deque
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

from autotrainer._base import _reach

MISSING = object()  # The value of an attribute, a cell or a global that is not set.
_LONGEST_PICKLE = 64 << 20


class Saver:
    """The base of all savers. By itself it stands for an object that cannot be looked into."""

    is_iterator = False  # An iterator that a step can reach is likely to be advanced.

    def changed(self) -> bool | None:
        """Return whether the object has changed, or None if that cannot be told."""
        return None

    def restore(self) -> None:
        """Put the object back as it was, in place. The default leaves it."""


def _are_same(now: Collection[Any], before: Collection[Any]) -> bool:
    return len(now) == len(before) and all(map(operator.is_, now, before))


class Items(Saver):
    """The items of a list, deque or set. The built-in methods bypass those of a subclass."""

    def __init__(self, container: Any) -> None:
        self._container = container
        self._kind: Any = next(k for k in (list, deque, set) if issubclass(type(container), k))
        self.items = self._read()

    def _read(self) -> list[Any]:
        return list(self._kind.__iter__(self._container))

    def changed(self) -> bool:
        if self._kind is set:  # A refilled set may have another order.
            return set(map(id, self._read())) != set(map(id, self.items))
        return not _are_same(self._read(), self.items)

    def restore(self) -> None:
        if self.changed():
            self._kind.clear(self._container)
            (set.update if self._kind is set else self._kind.extend)(self._container, self.items)


class Entries(Saver):
    """The entries of a dict, in their order. The built-in methods bypass those of a subclass."""

    def __init__(self, mapping: dict[Any, Any]) -> None:
        self._mapping = mapping
        self._kind: Any = OrderedDict if issubclass(type(mapping), OrderedDict) else dict
        self.keys, self.values = self._read()

    def _read(self) -> tuple[list[Any], list[Any]]:
        return list(self._kind.keys(self._mapping)), list(self._kind.values(self._mapping))

    def changed(self) -> bool:
        if not self.keys:  # Most are a module's empty tables of hooks.
            return dict.__len__(self._mapping) > 0
        return not all(map(_are_same, self._read(), (self.keys, self.values)))

    def restore(self) -> None:
        if not self.changed():
            return
        # Entries that can stay do stay, as another thread may be reading an object's attributes.
        keys, _ = self._read()
        kept = len(self.keys) if _are_same(keys[: len(self.keys)], self.keys) else 0
        for key in keys[kept:]:
            self._kind.__delitem__(self._mapping, key)
        for key, value in zip(self.keys, self.values, strict=True):
            self._kind.__setitem__(self._mapping, key, value)


class Fields(Saver):
    """Named values outside a dict of their own: slots, cells, a class's attributes or globals.
    `read` leaves out those that are not set, and `write` removes one when it is given MISSING."""

    def __init__(
        self, read: Callable[[], dict[str, Any]], write: Callable[[str, Any], object]
    ) -> None:
        self._read, self._write = read, write
        self.values = read()

    def _stale(self) -> list[str]:
        now, before = self._read(), self.values
        return [n for n in {*now, *before} if now.get(n, MISSING) is not before.get(n, MISSING)]

    def changed(self) -> bool:
        return bool(self._stale())

    def restore(self) -> None:
        for name in self._stale():
            self._write(name, self.values.get(name, MISSING))


def _descriptors(places: dict[str, tuple[Any, object]]) -> Fields:
    """Return the saver of values that each lie behind a descriptor of an object."""

    def read() -> dict[str, Any]:
        values = {}
        for name, (descriptor, owner) in places.items():
            with suppress(AttributeError, ValueError):  # The slot or the cell is empty.
                values[name] = descriptor.__get__(owner)
        return values

    def write(name: str, value: object) -> None:
        descriptor, owner = places[name]
        if value is MISSING:
            descriptor.__delete__(owner)
        else:
            descriptor.__set__(owner, value)

    return Fields(read, write)


def slots_of(instance: object) -> Fields | None:
    places = {slot.__name__: (slot, instance) for slot in _reach.slots_of(type(instance))}
    return _descriptors(places) if places else None


def cells_of(function: types.FunctionType) -> Fields:
    contents = vars(types.CellType)["cell_contents"]
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return _descriptors({name: (contents, cell) for name, cell in cells})


def attributes_of_class(kind: type) -> Fields:
    def read() -> dict[str, Any]:  # Python itself fills some special names at their first use.
        items = list(vars(kind).items())
        return {name: v for name, v in items if callable(v) or not name.startswith("__")}

    def write(name: str, value: object) -> None:
        if value is MISSING:
            delattr(kind, name)
        else:
            setattr(kind, name, value)

    return Fields(read, write)


class Value(Saver):
    """Contents that `read` copies, and that are compared by equality. Without `write`, a change
    can be told but not undone."""

    def __init__(self, read: Callable[[], Any], write: Callable[[Any], Any] | None = None) -> None:
        self._read, self._write = read, write
        self._before = read()

    def changed(self) -> bool:
        return bool(self._read() != self._before)

    def restore(self) -> None:
        if self._write and self.changed():
            self._write(self._before)


class NewHooks(Saver):
    """The tables of hooks that a tensor does not have yet. torch makes each at its first hook."""

    def __init__(self, tables: Callable[[], list[Any]]) -> None:
        self._tables, self._before = tables, tables()

    def _new(self) -> list[Any]:
        return [
            now
            for now, old in zip(self._tables(), self._before, strict=True)
            if now and old is None
        ]

    def changed(self) -> bool:
        return bool(self._new())

    def restore(self) -> None:
        for table in self._new():
            table.clear()


def _checksum(array: Any) -> tuple[object, int]:
    plain = array.tobytes() if array.dtype.hasobject else array.ravel().view("u1")
    return array.shape, zlib.crc32(plain)


def watched_array(array: Any) -> Saver:
    return Value(lambda: _checksum(array))


class ArrayCopy(Saver):
    """The values of a NumPy array."""

    def __init__(self, array: Any) -> None:
        self._array, self._copy = array, array.copy("K")

    def changed(self) -> bool:
        return bool(self._array.tobytes() != self._copy.tobytes())

    def restore(self) -> None:
        self._array[...] = self._copy


def of_bytes(buffer: Any) -> Saver:
    """Return the saver of a bytearray or an array.array."""
    return Value(lambda: buffer[:], lambda saved: buffer.__setitem__(slice(None), saved))


def _rewrite(file: Any, contents: Any, position: int) -> None:
    file.seek(0)
    file.truncate()
    file.write(contents)
    file.seek(position)


def of_file(file: Any) -> Saver | None:
    """Return the saver of an open file. What is written to a real one cannot be taken back."""
    standard = sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__
    if any(file is stream for stream in standard) or file.closed:  # What is printed can be seen.
        return None
    if isinstance(file, io.StringIO | io.BytesIO):
        return Value(lambda: (file.getvalue(), file.tell()), lambda saved: _rewrite(file, *saved))
    return Value(file.tell, None if file.writable() else file.seek)


class _GeneratorWatch(Saver):
    """A Python generator. Only one that rests at its start or its end has surely not moved."""

    is_iterator = True

    def __init__(self, generator: Any) -> None:
        self._generator, self._before = generator, inspect.getgeneratorstate(generator)

    def changed(self) -> bool | None:
        if inspect.getgeneratorstate(self._generator) != self._before:
            return True
        return None if self._before == inspect.GEN_SUSPENDED else False


class _OpaqueIterator(Saver):
    is_iterator = True


def of_iterator(iterator: Any) -> Saver:
    """Return the saver of a built-in iterator, which cannot be rewound."""
    if isinstance(iterator, types.GeneratorType):
        return _GeneratorWatch(iterator)
    if isinstance(iterator, itertools.count | itertools.repeat):
        return Value(iterator.__repr__)
    length = getattr(iterator, "__length_hint__", None)
    return Value(length) if length else _OpaqueIterator()


class _PickleSum:
    """The checksum of an object's pickle, which is never held whole."""

    def __init__(self, value: object) -> None:
        self.sum = self._length = 0
        # Read-only buffers are left out. They may map a whole data set.
        pickle.dump(value, self, 5, buffer_callback=lambda part: not part.raw().readonly)

    def write(self, part: Any) -> None:
        self._length += memoryview(part).nbytes
        if self._length > _LONGEST_PICKLE:
            raise OverflowError("The object is too large to watch.")
        self.sum = zlib.crc32(part.raw() if type(part) is pickle.PickleBuffer else part, self.sum)


def of_foreign(value: object) -> Saver:
    """Return the saver of an object that compiled code keeps. Its pickle shows a change."""
    return Value(lambda: _PickleSum(value).sum)


class Cache(Saver):
    """What `functools.cache` remembers. That can only be emptied, so it must have been empty."""

    def __init__(self, function: Any) -> None:
        self._function, self._before = function, function.cache_info()

    def changed(self) -> bool:
        now = self._function.cache_info()
        return bool(now.currsize and now.misses != self._before.misses)

    def restore(self) -> None:
        if not self._before.currsize:
            self._function.cache_clear()


def of_global(namespace: dict[str, Any], name: str) -> Fields:
    """Return the saver of a global variable, which is only ever watched."""
    return Fields(lambda: {name: namespace[name]} if name in namespace else {}, lambda *_: None)


class Copies(Fields):
    """Fields that are copied on each read, as a scripted module's are, and so always look new."""

    def changed(self) -> bool:
        return False

    def restore(self) -> None:
        for name, value in self.values.items():
            self._write(name, value)
