"""Reads the whole of those tables that a fingerprint covers only in parts, to see whether making a
batch writes to them. A word counter, say, is written far from the batch's own rows."""

import gc
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from torch import Tensor

from autotrainer._base._object_state import Kind, kind_of
from autotrainer._base._reach import COLLECTIONS, attributes_of, items_of
from autotrainer._data._fingerprint import checksum, is_dense

_ROOM = 32 << 20  # The bytes that one reading of all tables may cover.
_ITEM_COST, _OBJECT_COST = 64, 2048  # What an item costs in such bytes, and one that needs a call.
_DEPTH = 4


class _TooLarge(Exception):
    pass


def _size_of(table: Any) -> int:
    is_array = kind_of(type(table)) is Kind.ARRAY
    return int(table.nbytes if is_array else _base_of(table).__len__(table) * _ITEM_COST)


def _base_of(collection: Any) -> Any:
    return next(base for base in COLLECTIONS if issubclass(type(collection), base))


class _Reading:
    """Digests tables level by level, so that most of the work is done in C."""

    def __init__(self) -> None:
        self._room = _ROOM

    def _spend(self, cost: int) -> None:
        if cost > self._room:
            raise _TooLarge
        self._room -= cost

    def digest(self, table: Any) -> int:
        level, marks = [table], list[int]()
        for _ in range(_DEPTH):
            kinds, below = dict.fromkeys(map(type, level)), list[Any]()
            for kind in kinds:
                alike = level if len(kinds) == 1 else [v for v in level if type(v) is kind]
                marks.append(self._mark(kind, alike, below))
            level = below
        return hash(tuple(marks))

    def _mark(self, kind: type, values: list[Any], below: list[Any]) -> int:
        """Return a mark of values of one class, and add what they hold to `below`."""
        if kind_of(kind) is Kind.VALUE:
            return hash(tuple(values))
        if kind in COLLECTIONS:
            self._spend(sum(sizes := tuple(map(len, values))) * _ITEM_COST)
            below += gc.get_referents(*values)
            return hash(sizes)
        self._spend(len(values) * _OBJECT_COST)
        return hash(tuple(self._mark_one(value, below) for value in values))

    def _mark_one(self, value: Any, below: list[Any]) -> int:
        kind = kind_of(type(value))
        if kind is Kind.OBJECT:
            below += attributes_of(value).values()
        elif kind is Kind.COLLECTION:
            self._spend(_size_of(value))
            below += items_of(value)
        elif kind is Kind.ARRAY and getattr(value.dtype, "hasobject", False):
            self._spend(value.size * _ITEM_COST)
            below += value.ravel().tolist()
        elif kind is Kind.ARRAY and is_dense(value) and getattr(value, "is_cpu", True):
            self._spend(value.nbytes)
            return checksum(value.as_subclass(Tensor) if isinstance(value, Tensor) else value)
        return 0


class LargeTables:
    """The digests that some named tables have now. The smallest come first, and those for which
    there is no room are named in `unread`."""

    def __init__(self, tables: Iterable[tuple[str, Any]]) -> None:
        self.unread: list[str] = []
        self._digests: list[tuple[str, Any, int]] = []
        reading, began = _Reading(), time.thread_time()
        for name, table in sorted(tables, key=lambda named: _size_of(named[1])):
            try:
                self._digests.append((name, table, reading.digest(table)))
            except _TooLarge:
                self.unread.append(name)
        self.seconds = time.thread_time() - began

    def changed(self) -> str:
        """Return the name of a table that has changed since, or an empty string."""
        reading = _Reading()
        for name, table, digest in self._digests:
            with suppress(_TooLarge):  # It has grown.
                if reading.digest(table) == digest:
                    continue
            return name
        return ""
