"""Fingerprints a data set and all that it refers to, so that a worker's copy can be compared.

A fingerprint is valid only within one process and its forks, as it uses addresses and `hash`.
Large collections are covered at the rows of one batch, and by a part that moves on with each batch.
"""

import bisect
import ctypes
import io
import mmap
import os
import pathlib
import sys
import types
import zlib
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import ConcatDataset

from autotrainer._base import _compat
from autotrainer._base._object_state import BOUND, Kind, Uncopyable, kind_of, pickled_state
from autotrainer._base._reach import CODE, COLLECTIONS, attributes_of, items_of, references_of
from autotrainer._data._indices import as_rows
from autotrainer._model._random import is_generator, is_global_generator

_BUDGET = 256 << 10  # The bytes of one array that are compared for a batch, besides its rows.
_ROWS_BUDGET = 1 << 20  # The bytes of its rows that are compared.
_VALUE_COST, _OBJECT_COST = 256, 4096  # What an item of a collection costs, in such bytes.
_MOST_MARKS = 100_000


def is_shared_safely(value: object) -> bool:
    return value is sys.stdout or value is sys.stderr or is_global_generator(value)


def _is_writable_by_workers(array: Any) -> bool:
    """Return whether a NumPy array's memory is one that forked processes have in common."""
    owner = array
    while kind_of(type(owner)) is Kind.ARRAY and not isinstance(owner, Tensor):
        if mode := getattr(owner, "mode", None):
            return mode in ("r+", "w+")
        owner = owner.base.obj if type(owner.base) is memoryview else owner.base
    if issubclass(type(owner), Tensor):
        return bool(owner.is_shared())
    if issubclass(type(owner), ctypes.Array):  # Those of multiprocessing wrap shared memory.
        return "_wrapper" in attributes_of(owner)
    return type(owner) is mmap.mmap and array.flags.writeable


def refuse_unshareable(value: Any) -> None:
    kind = type(value)
    if issubclass(kind, Tensor):
        if not value.is_cpu or value.requires_grad:
            raise Uncopyable("the data set holds a tensor that is on a GPU or requires a gradient")
        if value.layout == torch.strided and value.is_shared():
            raise Uncopyable("the data set holds a shared tensor, which workers could write to")
    elif kind_of(kind) is Kind.ARRAY:
        if _is_writable_by_workers(value):
            raise Uncopyable(
                'the data set maps memory that workers could write to (open a file in mode "r")'
            )
    elif kind.__module__ in ("multiprocessing.managers", "multiprocessing.shared_memory"):
        raise Uncopyable(f"the data set holds a {kind.__name__}, which workers could write to")
    elif is_generator(value) or (issubclass(kind, io.IOBase) and not value.closed):
        raise Uncopyable(
            "the data set holds a random generator or an open file, which workers would share"
        )


def _process_state() -> list[Any]:
    """Return the settings of the process that any data set's code may depend on."""
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    defaults = torch.get_default_dtype(), torch.get_default_device()
    environment = hash(tuple(vars(os.environ)["_data"].items()))  # `items()` would decode each.
    return [*modes, *defaults, torch.is_autocast_enabled("cpu"), pathlib.Path.cwd(), environment]


def checksum(array: Any) -> int:
    if not isinstance(array, Tensor):
        return zlib.crc32(array.tobytes())
    dense = array.contiguous()  # `numpy()` would forbid resizing the tensor ever after.
    return zlib.crc32(ctypes.string_at(dense.data_ptr(), dense.nbytes))


def _row_budget(rows: int) -> int:
    return min(_BUDGET, max(_OBJECT_COST, _ROWS_BUDGET // max(1, rows)))


def _thinned(array: Any, row_budget: int) -> Any:
    """Return a view of evenly spaced parts of each row, which fit the budget."""
    for axis in range(1, array.ndim):
        if (step := -(-array.nbytes // (len(array) * row_budget))) > 1:
            array = array[(slice(None),) * axis + (slice(None, None, step),)]
    return array


def _within(keys: Sequence[Any], size: int) -> list[int]:
    return [key for key in keys if type(key) is int and -size <= key < size]


def _keys_through(table: Any, keys: Sequence[Any]) -> list[Any]:
    """Return what a list of indices or names makes of these keys, and nothing for other data."""
    if type(table) in (list, tuple, range):
        picked = [table[row] for row in _within(keys, len(table))]
    elif kind_of(type(table)) is Kind.ARRAY and table.ndim == 1 and is_dense(table):
        picked = table[_within(keys, len(table))].tolist()
    else:
        return []
    return picked if set(map(type, picked)) == {str} else as_rows(picked) or []


def is_dense(array: Any) -> bool:
    return not isinstance(array, Tensor) or (
        array.layout == torch.strided and not array.is_quantized and not array.is_nested
    )


class _Look(NamedTuple):
    """Which parts of a large collection are looked at."""

    keys: Sequence[Any]  # The batch's indices, and those that the data sets on the way map them to.
    turn: int  # It says which of the other parts is due.
    budget: int
    every: int = 1  # The number of batches after which the collection itself is due again.


def _text_bytes(value: Any, depth: int = 3) -> int:
    if type(value) in (str, bytes):
        return len(value)
    is_open = depth and type(value) in (list, tuple)
    return sum(_text_bytes(item, depth - 1) for item in value[:16]) if is_open else 0


class Memo:
    """What the fingerprints of one pass remember to save time. It holds each object that it knows
    by address. It learns only before a fork, so that all processes skip the same objects."""

    def __init__(self) -> None:
        self.is_learning = True
        self.turns: dict[int, tuple[int, object]] = {}
        self._keys: dict[int, tuple[list[Any], object]] = {}

    def learn(self, value: object, parts: list[Any]) -> int:
        """Return at every how many batches an object that pickles as `parts` is looked at."""
        size = _text_bytes(parts)
        if size > _BUDGET:
            self.turns[id(value)] = 16 * size // _BUDGET, value
        return self.turns.get(id(value), (1, value))[0]

    def keys_of(self, table: dict[Any, Any]) -> list[Any]:
        if dict.__len__(table) <= _BUDGET // _VALUE_COST:
            return list(dict.keys(table))
        keys, _ = self._keys.get(id(table), ([], None))
        if len(keys) != dict.__len__(table):
            keys = list(dict.keys(table))
            if self.is_learning:  # A table that is made anew for each batch must not pile up.
                self._keys[id(table)] = keys, table
        return keys


class _Values:
    """A dictionary's values as a sequence, in the order of `keys`."""

    def __init__(self, table: dict[Any, Any], keys: list[Any]) -> None:
        self._get, self._keys = types.MethodType(dict.get, table), keys

    def __len__(self) -> int:
        return len(self._keys)

    def __getitem__(self, at: Any) -> Any:
        keys = self._keys[at]
        return list(map(self._get, keys)) if isinstance(at, slice) else self._get(keys)


class Fingerprint:
    """The marks of some objects at one batch. `memo` is kept for a pass, and made before a fork."""

    def __init__(self, roots: dict[str, Any], indices: Any, number: int, memo: Memo) -> None:
        self.marks: list[int] = []
        self.names: list[str] = []  # The attribute that each mark belongs to.
        self.lag = 1, ""  # The most batches that a change can go unnoticed for, and where.
        self.held: dict[int, Any] = {}
        self.large: dict[int, tuple[str, Any]] = {}  # The tables that are covered only in parts.
        self._late: list[tuple[range, str]] = []  # The marks of their parts that were due.
        self._seen: dict[tuple[int, int], Any] = {}
        self._open: list[int] = []  # The objects on the way to the present one.
        self._memo = memo
        keys = indices if type(indices) is list else [indices]
        look = _Look(as_rows(keys) or as_rows(indices) or keys, number, _BUDGET)
        self._mark("a setting or environment variable of the process", *_process_state())
        for name, root in roots.items():
            self._visit(root, name, look)

    def difference(self, marks: list[int]) -> str:
        """Return the name of the first part that has another mark in `marks`, or ""."""
        return "" if marks == self.marks else self.names[self._first_other(marks)]

    def late_difference(self, marks: list[int]) -> str:
        """Return the name of a large table if `marks` first differ in the part of it that was due,
        where a change may be many batches old. Otherwise return ""."""
        first = self._first_other(marks)
        return next((name for due, name in self._late if first in due), "")

    def _first_other(self, marks: list[int]) -> int:
        pairs = enumerate(zip(self.marks, marks, strict=False))
        return next((at for at, (own, other) in pairs if own != other), -1)

    def _note_part(self, name: str, look: _Look, table: Any, first_mark: int) -> None:
        """Note that the marks from `first_mark` on cover only a part of a table."""
        if look.every == 1:  # Any other is inside a table that is noted.
            self.large[id(table)] = name, table
            self._late.append((range(first_mark, len(self.marks)), name))

    def _mark(self, name: str, *values: Any) -> None:
        # The rest tells apart values with equal hashes: 1 and 1.0, or -1 and -2.
        minus_ones = [v == -1 for v in values if hash(v) == -2] if -2 in map(hash, values) else ()
        self.marks.append(hash((values, *map(type, values), *minus_ones)))
        self.names.append(name)

    def _visit(self, value: Any, name: str, look: _Look) -> None:
        kind = kind_of(type(value))
        if kind is Kind.VALUE:
            return self._mark(name, value)
        if kind is Kind.STATELESS:
            self.held[id(value)] = value
            return self._mark(name, id(type(value)))
        # Two Subsets of one data set look at different rows of it.
        has_rows = hasattr(type(value), "__getitem__") and id(value) not in self._open
        visit = id(value), id(look.keys) if has_rows else 0
        if visit in self._seen:
            return self._mark(name, self._seen[visit][0])
        self._seen[visit], self.held[id(value)] = (len(self._seen), look.keys), value
        if len(self.marks) > _MOST_MARKS:
            raise Uncopyable("the data set refers to too many objects to compare them")
        if kind is Kind.ARRAY:
            return self._array(value, name, look)
        if kind is Kind.COLLECTION:
            return self._collection(value, name, look)
        if is_shared_safely(value):
            return self._mark(name, id(value))
        refuse_unshareable(value)
        if kind is Kind.OPAQUE:
            return self._opaque(value, name, look)
        return self._object(value, name, look)

    def _object(self, value: Any, name: str, look: _Look) -> None:
        kind, parts = type(value), references_of(value)
        if kind is types.FunctionType:
            self._mark(name, id(value.__code__), *parts)
            prefix = ""
        elif issubclass(kind, CODE):
            self._mark(name, id(value), *parts)
            prefix = f"{value.__name__}."
        else:
            self._mark(
                name, id(kind), getattr(value, "__name__", "") if kind in BOUND else "", *parts
            )
            prefix = f"{kind.__name__}."
        if issubclass(kind, ConcatDataset):
            self._joined(value, look)
            look = look._replace(keys=())
        elif look.keys and hasattr(kind, "__getitem__"):
            mapped = [key for part in parts.values() for key in _keys_through(part, look.keys)]
            own = [key for key in look.keys if type(key) in (int, str)]
            look = look._replace(keys=list(dict.fromkeys(own + mapped))) if mapped else look
        self._open.append(id(value))
        for attribute, part in parts.items():
            if type(part) in (dict, set, OrderedDict) and not part:  # A module has many of these.
                self.marks.append(0)
                self.names.append(prefix + attribute)
            else:
                self._visit(part, prefix + attribute, look)
        self._open.pop()

    def _joined(self, joined: Any, look: _Look) -> None:
        ends, shares = joined.cumulative_sizes, dict[int, list[int]]()
        for row in _within(look.keys, ends[-1]):
            part = bisect.bisect_right(ends, row % ends[-1])
            shares.setdefault(part, []).append(row % ends[-1] - (ends[part - 1] if part else 0))
        budget = look.budget // max(1, len(shares))
        for part, rows in shares.items():
            share = look._replace(keys=rows, budget=budget)
            self._visit(joined.datasets[part], "ConcatDataset.datasets", share)

    def _opaque(self, value: Any, name: str, look: _Look) -> None:
        """Mark what the object would pickle. A large one, such as a tokenizer, takes turns."""
        self._mark(name, id(type(value)))
        turns = self._memo.turns.get(id(value), (1, value))[0]
        if look.turn % turns == 0 or self._memo.is_learning:
            parts = pickled_state(value)
            if self._memo.is_learning and turns == 1:
                turns = self._memo.learn(value, parts)
            inner = self._narrowed(name, look, turns, look.budget)
            for part in parts:
                self._visit(part, name, inner._replace(keys=look.keys))

    def _narrowed(self, name: str, look: _Look, turns: int, budget: int) -> _Look:
        """Return how to look at the items of a collection that takes `turns` batches to cover."""
        self.lag = max(self.lag, (look.every * turns, name))
        keys = look.keys if turns == 1 else ()
        return _Look(keys, look.turn // turns, max(_OBJECT_COST, budget), look.every * turns)

    def _due(self, size: int, width: int, look: _Look) -> tuple[slice, int]:
        turns = max(1, -(-size // width))
        first = look.turn % turns * width
        return slice(first, first + width), turns

    def _array(self, array: Any, name: str, look: _Look) -> None:
        refuse_unshareable(array)
        if isinstance(array, Tensor):
            self._mark(name, id(type(array)), _compat.version_of(array))
            if not is_dense(array):
                return
            array = array.as_subclass(Tensor)
        self._mark(name, array.dtype, *array.shape)
        if getattr(array, "mode", None) == "r":  # It maps a file, which all processes see alike.
            return
        if getattr(array.dtype, "hasobject", False):
            self._items(array if array.ndim else array.reshape(1), name, look, array)
        else:
            self._numbers(array, name, look)

    def _numbers(self, array: Any, name: str, look: _Look) -> None:
        if array.nbytes <= look.budget or not array.ndim:
            return self._mark(name, checksum(array))
        row_bytes = array.nbytes // len(array)
        # Samples may lie along the longest axis, as those of a data frame do.
        for axis in {0, array.shape.index(max(array.shape))}:
            if rows := _within(look.keys, array.shape[axis]):
                samples = _thinned(array.swapaxes(0, axis), _row_budget(len(rows)))
                self._mark(name, checksum(samples[rows]))
        due, turns = self._due(len(array), max(1, look.budget // row_bytes), look)
        inner, first_mark = self._narrowed(name, look, turns, look.budget), len(self.marks)
        self._numbers(array[due.start] if row_bytes > look.budget else array[due], name, inner)
        return self._note_part(name, look, array, first_mark)

    def _collection(self, collection: Any, name: str, look: _Look) -> None:
        kind = type(collection)
        if kind not in COLLECTIONS:
            self._object(collection, name, look)
        if kind in (list, tuple):
            self._items(collection, name, look, collection)
        elif not issubclass(kind, dict):
            self._items(list(items_of(collection)), name, look, collection)
        elif keys := self._memo.keys_of(collection):
            named = [dict.get(collection, key) for key in look.keys if type(key) in (int, str)]
            self._samples(named if len(keys) > 8 else [], name, look)
            self._items(keys, name, look._replace(keys=()), collection)
            self._items(_Values(collection, keys), name, look, collection)
        else:
            self._mark(name, 0)

    def _items(self, items: Any, name: str, look: _Look, table: Any) -> None:
        size = len(items)
        self._mark(name, size)
        if not size:
            return
        is_plain = kind_of(type(items[0])) is Kind.VALUE
        width = max(16, look.budget // (_VALUE_COST if is_plain else _OBJECT_COST))
        if size > width and not is_plain:
            width = 16  # The batch's own samples cost enough.
        due, turns = self._due(size, width, look)
        if turns > 1 or (size > 8 and not is_plain):
            self._samples([items[row] for row in _within(look.keys, size)], name, look)
        budget, first_mark = look.budget * 8 // max(8, min(size, width)), len(self.marks)
        self._each(items[due], name, self._narrowed(name, look, turns, budget))
        if turns > 1:
            self._note_part(name, look, table, first_mark)

    def _samples(self, items: list[Any], name: str, look: _Look) -> None:
        """Mark the batch's own items of a collection, which have a budget of their own."""
        budget = min(look.budget, _row_budget(len(items)))
        self._each(items, name, look._replace(keys=(), budget=budget))

    def _each(self, items: Any, name: str, look: _Look) -> None:
        if all(kind_of(kind) is Kind.VALUE for kind in set(map(type, items))):
            return self._mark(name, *items)
        for item in items:
            self._visit(item, name, look)
        return None
