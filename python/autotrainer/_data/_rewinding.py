"""Lets checks read from a stream that cannot start again, and gives it back what they took."""

import copy
import inspect
import io
import itertools
import queue
import socket
import threading
import types
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset

from autotrainer._base._log import make_log
from autotrainer._base._reach import is_library, package_of
from autotrainer._model._undo import SavedData

_ENDLESS = itertools.repeat, itertools.count, itertools.cycle
# The passes that were left unfinished. A freed one could close the source that it reads from.
_unfinished: list[object] = []
_named: set[int] = set()


class _Replay(Iterator[Any]):
    """Stands for an iterator, and yields first what has been read from that ahead of time."""

    def __init__(self, items: Iterator[Any], source: Any) -> None:
        self._items, self._source = items, source

    def __next__(self) -> Any:
        return next(self._items)

    def __getattr__(self, name: str) -> Any:
        if name not in ("close", "send", "throw"):
            raise AttributeError(name)
        return getattr(self._source, name)


def _copied(item: Any) -> Any:
    try:
        return copy.deepcopy(item)
    except Exception:
        return item


class _Fork:
    """Splits an iterator in two. Items are copied while `early` is read, since the source may reuse
    a buffer and the data set may change an item in place."""

    def __init__(self, source: Iterator[Any]) -> None:
        state = self._state = types.SimpleNamespace(is_early=True, was_read=False)

        def kept(item: Any) -> Any:
            state.was_read = True
            return _copied(item) if state.is_early else item

        early, self._late = itertools.tee(map(kept, source))
        never_closed = types.SimpleNamespace(close=lambda: None)
        self._source, self.early = source, _Replay(map(_copied, early), never_closed)

    @property
    def was_read(self) -> bool:
        return bool(self._state.was_read)

    def rewound(self) -> Iterator[Any]:
        self._state.is_early = False
        return _Replay(self._late, self._source) if self.was_read else self._source


class _Place(NamedTuple):
    """A variable, as a key in a table or as a closure's cell, with the value that it had."""

    name: str
    value: Any
    holder: Any
    key: str = ""

    def get(self) -> Any:
        return self.holder.get(self.key) if self.key else self.holder.cell_contents

    def put(self, value: Any) -> None:
        if self.key:
            self.holder[self.key] = value
        else:
            self.holder.cell_contents = value


def _places_in(table: dict[str, Any], keys: Any, owner: str) -> list[_Place]:
    return [_Place(f"{owner}{key}", table[key], table, key) for key in keys if key in table]


def _places_of_code(function: Any) -> Iterator[_Place]:
    if isinstance(function, types.FunctionType) and not is_library(package_of(function)):
        yield from _places_in(function.__globals__, function.__code__.co_names, "")
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            with suppress(ValueError):  # The variable is not assigned yet.
                yield _Place(name, cell.cell_contents, cell)


def _places_of_stream(value: Any, depth: int = 3) -> Iterator[_Place]:
    """Yield the variables of a stream, of the streams and objects in it, and of their code."""
    is_own = not is_library(package_of(value)) and not isinstance(value, type | types.ModuleType)
    places: list[_Place] = list(_places_of_code(value))
    if is_own or isinstance(value, IterableDataset):
        attributes = getattr(value, "__dict__", {})
        places += _places_in(attributes, attributes, f"{type(value).__name__}.")
        for method in "__iter__", "__next__":
            places += _places_of_code(getattr(type(value), method, None))
    yield from places
    items = value[:64] if type(value) in (list, tuple) else []
    for part in [*items, *(place.value for place in places)] if depth else ():
        yield from _places_of_stream(part, depth - 1)


def _is_stream_here(loader: DataLoader[Any]) -> bool:
    """Workers read copies of the data set."""
    return isinstance(loader.dataset, IterableDataset) and not loader.num_workers


def _places_of(loader: DataLoader[Any]) -> list[_Place]:
    if _is_stream_here(loader):
        return list(_places_of_stream(loader.dataset))
    tables = vars(loader), getattr(loader.batch_sampler, "__dict__", {})
    places = (
        p for table in tables for p in _places_in(table, ("sampler", "batch_sampler"), "the ")
    )
    return [p for p in places if inspect.isgenerator(p.value) or isinstance(p.value, _Replay)]


def _goes_only_forward(value: Any) -> bool:
    """An iterator of any other class may start again, as a cursor does with a new query."""
    is_builtin = type(value).__module__ in ("builtins", "itertools", "torch.utils.data.dataloader")
    is_finite = isinstance(value, Iterator) and not isinstance(value, _ENDLESS)
    return is_finite and (is_builtin or isinstance(value, _Replay))


def _may_lose_items(value: Any) -> bool:
    if isinstance(value, io.IOBase):
        return not value.closed and value.readable() and not value.seekable()
    is_queue = isinstance(value, queue.Queue) or type(value).__module__ == "multiprocessing.queues"
    is_foreign = isinstance(value, Iterator) and is_library(package_of(value))
    return (
        is_queue
        or isinstance(value, socket.socket)
        or (is_foreign and not isinstance(value, _ENDLESS))
    )


def _name_once(place: _Place, consequence: str) -> None:
    if id(place.value) not in _named:
        _named.add(id(place.value))
        _unfinished.append(place.value)  # This keeps its id from being reused.
        make_log().warn(
            f"{place.name} cannot start again: {consequence}. Make a new one in each __iter__"
        )


def _name_losses(places: list[_Place], passes: list[object]) -> None:
    for place in places:
        if _may_lose_items(place.value) and place.get() is place.value:
            _name_once(place, "what checks and searches read from it is not yielded again")
            _unfinished.extend(passes)


def name_single_pass(loader: DataLoader[Any]) -> None:
    """Warn, before a search, if the checks have found that the loader has only one pass."""
    for place in _places_of(loader):
        if isinstance(place.value, _Replay):
            _name_once(place, "what a trial reads from it is not yielded again")


@contextmanager
def rewinding(loader: DataLoader[Any]) -> Iterator[list[object]]:
    """Afterwards, the loader yields again what the block has read from it. The block adds the
    passes that it begins to the list that it is given."""
    places = _places_of(loader)
    forks = {id(p.value): _Fork(p.value) for p in places if _goes_only_forward(p.value)}
    forked = [(place, forks[id(place.value)]) for place in places if id(place.value) in forks]
    for place, fork in forked:
        place.put(fork.early)
    unread = SavedData(loader, streams=True) if _is_stream_here(loader) else None
    threads, passes = set(threading.enumerate()), list[object]()
    try:
        yield passes
    finally:
        _name_losses([p for p in places if passes and id(p.value) not in forks], passes)
        if any(fork.was_read for fork in forks.values()):
            # The data set's state stays as it is, since the iterator may go on from that.
            _unfinished.extend(passes if unread else ())
        elif unread and threads.issuperset(threading.enumerate()):  # A stream's thread would go on.
            unread.put_back()
        rewound = {id(fork): fork.rewound() for fork in forks.values()}
        for place, fork in forked:
            if place.get() is fork.early:
                place.put(rewound[id(fork)])
