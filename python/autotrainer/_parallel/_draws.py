"""Finds out, from what they yield, whether a loader's sampler or data set takes a rank's share by
itself. It reads only copies, so the user's random generators and iterators stay where they were."""

import copy
import hashlib
import itertools
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, Subset

from autotrainer import _core
from autotrainer._base import _compat
from autotrainer._base._reach import attributes_of
from autotrainer._model._random import seeded
from autotrainer._parallel import _group
from autotrainer._parallel._isolation import in_isolation

_MOST_INDICES = 100_000  # Of all ranks together.
_MOST_SAMPLES = 256
_MOST_ITEMS = 16
_MOST_COLUMNS = 64
_READING_SECONDS = 1
_SEEDS = 10  # Two seeds may well shuffle a few files alike.

Samples = Callable[[], Iterable[Any]]
Table = list[list[str]]  # A row for each sample, with a digest of each of its fields.


def _spare(value: Any, shared: dict[int, Any], depth: int = 3) -> Any:
    """Return a copy to draw from. It shares what cannot be copied, such as a lock, but raises
    TypeError for such an iterator, which drawing would use up."""
    parts = getattr(value, "__dict__", {})
    shared = shared | {id(p): p for p in parts.values() if isinstance(p, nn.Module | Dataset)}
    try:
        return copy.deepcopy(value, dict(shared))
    except Exception as error:
        if isinstance(value, Iterator):
            raise TypeError("the sampler holds an iterator") from error
    if not (parts and depth):
        return value
    twin = copy.copy(value)
    vars(twin).update({name: _spare(part, shared, depth - 1) for name, part in parts.items()})
    return twin


def _length(sized: Any) -> int:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return 0


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _text(value: Any) -> str:
    return re.sub(r"0x[0-9a-f]+|cuda:\d+|\s", "", repr(value))  # Addresses and GPUs differ.


def _is_array(value: Any) -> bool:
    """Return whether the value is a dense torch tensor or a NumPy array."""
    is_tensor = issubclass(type(value), Tensor)
    is_dense = not is_tensor or (value.layout == torch.strided and not value.is_nested)
    return is_dense and hasattr(type(value), "reshape") and hasattr(type(value), "tolist")


def is_plain(rows: Any) -> bool:
    """Return whether `rows` is a sequence that can be read without side effects."""
    reads = getattr(type(rows), "__getitem__", None)
    is_built_in = any(reads is kind.__getitem__ for kind in (list, tuple, range))
    return is_built_in or _is_array(rows) or hasattr(type(rows), "iloc")


def _held_by(value: Any) -> Mapping[Any, Any]:
    """Return the parts of a data set, a sampler or a container that may hold or lead to rows."""
    kind = type(value)
    if issubclass(kind, dict):
        return dict(dict.items(value)) if len(value) <= _MOST_COLUMNS else {}
    if kind in (list, tuple):
        return dict(enumerate(value)) if len(value) <= _MOST_ITEMS else {}
    is_container = hasattr(kind, "__getitem__") or hasattr(kind, "__iter__")
    is_opaque = issubclass(kind, nn.Module | Tensor) or hasattr(kind, "iloc")
    return attributes_of(value) if is_container and not is_opaque else {}


def visible_rows(holder: Any, path: str = "", depth: int = 4) -> dict[str, Any]:
    """Return the plain sequences in and near a data set or sampler, by their paths."""
    found = {path: holder} if is_plain(holder) and _length(holder) else {}
    for name, part in _held_by(holder).items() if depth else ():
        found |= visible_rows(part, f"{path}.{name}", depth - 1)
    return found


def text_of(row: Any) -> str:
    """Return the start of a row as a text, which is equal on ranks that hold the same row."""
    try:
        row = row.reshape(-1) if _is_array(row) else row
        is_long = _is_array(row) or type(row) in (list, tuple, str, bytes)
        return _text(_plain(row[:512] if is_long else row))
    except Exception:  # Sparse tensors have no list, and a user's class may have no text.
        return type(row).__name__


def rows_at(rows: Any, positions: Iterable[int]) -> list[Any]:
    return list(map(getattr(rows, "iloc", rows).__getitem__, positions))


def _spread(rows: Any) -> list[Any]:
    return rows_at(rows, range(0, len(rows), 1 + len(rows) // 32))


def excerpt(rows: Any) -> list[str]:
    return list(map(text_of, _spread(rows)))


class SharedRows:
    """The rows that a loader's data set and sampler visibly hold alike on all ranks. They must stay
    alike, since each rank takes its share by position."""

    def __init__(self, *holders: object) -> None:
        """All ranks must call this."""
        self._holders = holders
        found = dict(itertools.islice(self._rows().items(), _MOST_COLUMNS))
        texts = {path: excerpt(rows) for path, rows in found.items()}
        # A sequence that has one value throughout is a cache or a tally, which each rank fills.
        own = {path: _core.digest(repr(some)) for path, some in texts.items() if len(set(some)) > 1}
        ranks = _group.all_gather(own)
        self._texts = {p: texts[p] for p in own if all(each.get(p) == own[p] for each in ranks)}
        self._items = {p: _spread(found[p]) for p in self._texts if type(found[p]) is list}

    def _rows(self) -> dict[str, Any]:
        numbered = (visible_rows(holder, str(n)) for n, holder in enumerate(self._holders))
        return {path: rows for found in numbered for path, rows in found.items()}

    def _digest(self, path: str, rows: Any) -> str:
        texts = excerpt(rows)
        # A rank may fill in an item that it has read, or put what it has loaded in its place.
        pairs = zip(_spread(rows), items := self._items.get(path, ()), strict=False)
        for number, (now, first) in enumerate(pairs):
            if now is first or type(now) not in map(type, items):
                texts[number] = self._texts[path][number]
        return _core.digest(repr(texts))

    def digests(self) -> dict[Any, str]:
        return {p: self._digest(p, rows) for p, rows in self._rows().items() if p in self._texts}


def _indices(loader: DataLoader[Any], most: int, seeds_own: bool) -> tuple[list[Any], int]:
    """Return an epoch's first indices, and how many it has in all, or 0 if that is unknown."""
    order = _spare(_compat.index_sampler(loader), {id(loader.dataset): loader.dataset})
    indices: list[Any] = []
    with seeded(0, loader), seeded(0, *[order] * seeds_own):
        for number, batch in enumerate(map(_plain, order), 1):
            is_batch = loader.batch_sampler is not None or isinstance(batch, list)
            indices += map(_plain, batch) if is_batch else [batch]
            if len(indices) > most:
                return indices, _length(order) * len(indices) // number
    return indices, len(indices)


def _drawn_by(loader: DataLoader[Any], seeds_own: bool) -> _core.Drawn:
    """Return what the sampler draws, as positions in the data set that is behind any Subsets."""
    most = max(1000, _MOST_INDICES // _group.data_split().world)
    indices, total = _indices(loader, most, seeds_own)
    dataset: Any = loader.dataset
    while type(dataset) is Subset:
        rows = _plain(dataset.indices)
        indices, dataset = [_plain(rows[index]) for index in indices], dataset.dataset
    names = [str(index) if type(index) is int else _text(index) for index in indices]
    return _core.Drawn(samples=names, total=total, population=_length(dataset))


def compare_orders(loader: DataLoader[Any]) -> _core.Draws | None:
    """Compare the indices that the ranks draw. Return None if a sampler cannot be drawn twice."""
    try:
        drawn = _drawn_by(loader, seeds_own=True)
    except Exception:  # An error of the sampler's own comes again in the user's loop.
        drawn = None
    if _group.count_ranks(drawn is None) or drawn is None:
        return None
    draws, world = _core.compare_draws(_group.peers(), drawn), _group.data_split().world
    is_one_share = drawn.total > 0 and abs(drawn.total * world - _length(loader.dataset)) < world
    if draws != _core.Draws.same or _group.count_ranks(is_one_share) < world:
        return draws
    # It draws a share's worth, and may leave the choice to a generator that was seeded by rank.
    own = _core.compare_draws(_group.peers(), _drawn_by(loader, seeds_own=False))
    return draws if own == _core.Draws.unrelated else own


def _fields(sample: Any) -> list[Any]:
    """Take a sample apart, down to its arrays and to the items of its short lists and vectors."""
    if isinstance(sample, Mapping):
        sample = tuple(sample.values())
    if getattr(sample, "ndim", 0) == 1 and len(sample) <= _MOST_ITEMS:
        sample = _plain(sample)
    if isinstance(sample, tuple | list) and len(sample) <= _MOST_ITEMS:
        return [field for part in sample for field in _fields(part)]
    return [sample]


def _digest(field: Any) -> str:
    if isinstance(field, Tensor):
        field = field.detach().to_dense().flatten().clone().view(torch.uint8).numpy()
    has_bytes = hasattr(field, "tobytes") and getattr(field, "dtype", None) != "object"
    content = field.tobytes() if has_bytes else _text(_plain(field)).encode()
    return hashlib.blake2b(content, digest_size=8).hexdigest()


def _table(loader: DataLoader[Any], samples: Samples, seed: int) -> Table:
    """Read samples as the loader's worker would, or as its own process if it has none."""
    table, deadline = [], time.monotonic() + _READING_SECONDS
    if loader.num_workers and not getattr(loader, "_adds_workers", False):
        _compat.act_as_worker(loader.dataset, seed)
        if loader.worker_init_fn is not None:
            loader.worker_init_fn(0)
    with seeded(seed, loader.dataset):
        for sample in itertools.islice(samples(), _MOST_SAMPLES):
            table.append(list(map(_digest, _fields(sample))))
            if len(table) >= 8 and time.monotonic() > deadline:
                break
    return table


def _tables(loader: DataLoader[Any], samples: Samples, seed: int) -> list[Table]:
    """Return every rank's table, or none if a rank could not read its data."""
    tables = _group.all_gather(in_isolation(lambda: _table(loader, samples, seed)))
    return tables if all(tables) else []


def _agree(columns: Iterable[Any]) -> bool:
    """Return whether the sequences are equal as far as all of them go."""
    return all(len(set(map(repr, cells))) == 1 for cells in zip(*columns, strict=False))


def _compare_tables(first: list[Table], second: list[Table], total: int) -> _core.Draws:
    """Compare the ranks' samples by the fields that vary between samples, and not between two
    readings. A field with a rank's number, or with noise of its own, tells nothing."""
    once, again = ([list(zip(*table, strict=False)) for table in each] for each in (first, second))
    telling = [
        ranks
        for ranks, repeats in zip(zip(*once, strict=False), zip(*again, strict=False), strict=False)
        if all(map(_agree, zip(ranks, repeats, strict=True)))
        and any(len(set(c)) > 1 for c in ranks)
    ]
    if all(map(_agree, telling)):
        return _core.Draws.same
    if any(_agree(ranks) and len(set(ranks[0])) == len(ranks[0]) for ranks in telling):
        return _core.Draws.unrelated  # An identifier says that these are the same samples.
    rank = _group.data_split().rank
    names = list(map("".join, zip(*(ranks[rank] for ranks in telling), strict=True)))
    return _core.compare_draws(_group.peers(), _core.Drawn(samples=names, total=total))


def compare_samples(loader: DataLoader[Any]) -> tuple[_core.Draws | None, bool]:
    """Compare samples from all over the ranks' data sets. Return None if they cannot be read, and
    with it whether all were."""
    length = _length(loader.dataset)
    rows = range(0, length, max(1, -(-length // _MOST_SAMPLES)))

    def read() -> list[Table]:
        return _tables(loader, lambda: (loader.dataset[row] for row in rows), 0)

    if not (first := read()):
        return None, False
    is_whole = not _group.count_ranks(len(first[_group.data_split().rank]) < length)
    if _agree(first):
        return _core.Draws.same, is_whole
    return _compare_tables(first, second, length) if (second := read()) else None, is_whole


def takes_share_without_chance(loader: DataLoader[Any]) -> bool:
    """Return whether an IterableDataset gives each rank other samples, and the same ones under any
    seed. Only then may the ranks' seeds differ, since others shuffle alike before they split."""
    stream: Any = loader.dataset
    first = _tables(loader, lambda: stream, 0)

    def is_kept_under(seed: int) -> bool:
        again = _tables(loader, lambda: stream if seed == 1 else itertools.islice(stream, 8), seed)
        return bool(again) and _compare_tables(first, again, 0) == _core.Draws.shares

    return not _agree(first) and all(map(is_kept_under, range(1, _SEEDS)))
