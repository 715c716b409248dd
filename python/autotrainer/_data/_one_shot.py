"""Reads the start of a loader, and warns if a one-shot iterator loses those samples."""

import inspect
import io
import itertools
from collections.abc import Iterator
from typing import Any

from torch.utils.data import IterableDataset

from autotrainer._base._log import make_log
from autotrainer._data._loader import Loader

_NOT_USED_UP = io.IOBase, itertools.count, itertools.cycle, itertools.repeat

# Each one-shot iterator and its passes, by id. A freed pass would close a `yield from` source.
_kept: dict[int, list[object]] = {}


def _held_iterators(loader: Loader) -> dict[str, object]:
    """Return the iterators that a pass may use up, by name. Samplers other than Python generators
    are copied, and so is a worker's data set."""
    if not isinstance(dataset := loader.dataset, IterableDataset) or loader.num_workers:
        samplers = {"the sampler": loader.sampler, "the batch sampler": loader.batch_sampler}
        return {name: part for name, part in samplers.items() if inspect.isgenerator(part)}
    return {
        f"{type(dataset).__name__}.{name}": part
        for name, part in vars(dataset).items()
        if isinstance(part, Iterator) and not isinstance(part, _NOT_USED_UP)
    }


def partial_pass(loader: Loader) -> Iterator[Any]:
    """Start a pass over the loader, and warn if what it reads is lost. A stream that can restart is
    recognised by its making a new iterator."""
    before, batches = _held_iterators(loader), iter(loader)
    first = list(itertools.islice(batches, 1))
    for source, iterator in _held_iterators(loader).items():
        if before.get(source) is not iterator:
            continue
        if id(iterator) not in _kept:
            make_log().warn(
                f"{source} is an iterator, which cannot start again: what is read from it for "
                "checks and searches is not yielded again. Make a new one in each __iter__"
            )
        kept = _kept.setdefault(id(iterator), [iterator])
        if not loader.num_workers:  # Kept workers would never end, and samplers stay open anyway.
            kept.append(batches)
    return itertools.chain(first, batches)
