"""Splits a user's DataLoader among the ranks, for training or for evaluation."""

import itertools
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    TensorDataset,
)

from autotrainer import _core
from autotrainer._base import _compat
from autotrainer._base._ranks import world_size
from autotrainer._data._added_workers import obstacle_to_copying
from autotrainer._data._indices import has_stock_order, length_of
from autotrainer._data._loader import Loader, PreparedLoader, derive
from autotrainer._data._split_order import EpochCounter, PaddedOrder, SplitOrder, samplers_of
from autotrainer._data._split_stream import SplitStream
from autotrainer._model._random import seed_behind
from autotrainer._parallel import _draws, _group


class _Verdict(NamedTuple):
    """How a loader's samples compare across the ranks, and which part of it makes them differ."""

    draws: _core.Draws | None  # None if they can be seen only by iterating over the loader.
    part: str = ""
    is_known: bool = True
    was_read: bool = True

    @property
    def is_own(self) -> bool:
        return self.draws in (_core.Draws.shares, _core.Draws.crossing)


_verdicts: "weakref.WeakKeyDictionary[Loader, _Verdict]" = weakref.WeakKeyDictionary()


def whole_of(loader: Loader) -> Loader:
    """Return the loader as it was before `split_for_training`."""
    whole = loader._whole if isinstance(loader, PreparedLoader) else None
    return loader if whole is None else whole


def unsplit(loader: Loader) -> Loader:
    """Return a loader of all the data, even if the user gave it a DistributedSampler."""
    loader = whole_of(loader)
    sampler = _declared_splitter(loader)
    if type(sampler) is not DistributedSampler or sampler is not loader.sampler:
        verdict = _compare_order(loader)
        if verdict.draws != _core.Draws.shares or verdict.part == type(loader.dataset).__name__:
            return loader
        raise ValueError(
            f"Each rank runs whole trials, and this loader's {verdict.part} gives it only a share. "
            "Pass a loader of all the data, which is split where that is needed."
        )
    rows = range(len(sampler.dataset))  # type: ignore[arg-type]
    return _derived(loader, sampler=(RandomSampler if sampler.shuffle else SequentialSampler)(rows))


def is_split(loader: Loader) -> bool:
    """Return whether the loader is known to yield only this rank's share. It asks no other rank."""
    if whole_of(loader) is not loader:
        return True
    verdict = _verdicts.get(loader)
    return verdict.is_own if verdict else _declared_splitter(loader) is not None


def _declared_splitter(loader: Loader) -> Any:
    """Return the user's sampler if it says that it takes a share, as DistributedSampler does."""
    splitting = (s for s in samplers_of(loader) if (getattr(s, "num_replicas", 1) or 1) > 1)
    return max(splitting, key=lambda s: isinstance(s, DistributedSampler), default=None)


def _is_stream(loader: Loader) -> bool:
    """Return whether the loader's batches can be had only by iterating over it."""
    if isinstance(loader, PreparedLoader):
        if loader._begun is not None:
            return True
        if loader._foreign is not None:
            return _is_stream(loader._foreign)
    elif type(loader).__iter__ is not DataLoader.__iter__:
        return True
    return isinstance(loader.dataset, IterableDataset)


def _behind_subsets(dataset: Any) -> Any:
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return dataset


def _columns(dataset: Any) -> list[Any]:
    """Return the data set's visible sequences that have a row for each sample."""
    length = length_of(dataset)
    return [rows for rows in _draws.visible_rows(dataset).values() if len(rows) == length]


def _contents(loader: Loader) -> str:
    """Return a digest of the rows that the data set visibly holds, or "" if it shows none."""
    dataset = _behind_subsets(loader.dataset)
    # HuggingFace's data sets keep a hash of how they were made.
    seen = [*map(_draws.excerpt, _columns(dataset)), getattr(dataset, "_fingerprint", None)]
    return _core.digest(repr(seen)) if any(seen) else ""


def _names_samples(rows: Any) -> bool:
    """Return whether the rows tell samples apart. Different shares may well have the same sorted
    labels, or the same row numbers."""
    first = list(map(_draws.text_of, _draws.rows_at(rows, range(min(len(rows), 32)))))
    return len(set(first)) == len(first) and not all(text.strip("[]").isdigit() for text in first)


def _shows_its_samples(loader: Loader) -> bool:
    """Return whether ranks with equal `_contents` have the same samples."""
    dataset = _behind_subsets(loader.dataset)
    is_all_visible = _draws.is_plain(dataset) or type(dataset) is TensorDataset
    has_hash = bool(getattr(dataset, "_fingerprint", None))
    return is_all_visible or has_hash or any(map(_names_samples, _columns(dataset)))


def _order_name(loader: Loader) -> str:
    stock = BatchSampler, RandomSampler, SequentialSampler
    own = [sampler for sampler in samplers_of(loader) if type(sampler) not in stock]
    return type(own[0] if own else loader.dataset).__name__


def _compare_order(loader: Loader) -> _Verdict:
    declared = _declared_splitter(loader)
    is_seen = world_size() > 1 and not _is_stream(loader)
    order = _Verdict(_draws.compare_orders(loader) if is_seen else None, _order_name(loader))
    if declared is None or order.is_own:
        return order
    # Under repeated augmentation, the ranks may all draw the same part of the data.
    is_part = declared is loader.sampler and 0 < length_of(declared) < length_of(loader.dataset)
    is_kept = is_part or order.draws != _core.Draws.same
    return _Verdict(_core.Draws.shares, type(declared).__name__) if is_kept else order


def _compare(loader: Loader) -> _Verdict:
    order = _compare_order(loader)
    if order.draws is None or order.is_own:
        return order
    signs = _group.all_gather((_contents(loader), _shows_its_samples(loader)))
    contents = {digest for digest, _ in signs}
    if len(contents) == 1 and all(map(all, signs)):
        return order
    draws, is_whole = _draws.compare_samples(loader)
    if draws is None and len(contents) > 1:
        draws = _core.Draws.unrelated
    if draws in (None, _core.Draws.same):
        return order._replace(was_read=draws is not None)
    return _Verdict(draws, type(loader.dataset).__name__, is_whole)


def _judge(loader: Loader) -> _Verdict:
    """Compare what the ranks' loaders yield. All ranks must call this."""
    _verdicts[loader] = _compare(loader)
    return _verdicts[loader]


def _shared_seed(loader: Loader) -> int:
    return int(_group.all_gather(seed_behind(_compat.index_sampler(loader), loader.dataset))[0])


def _split_order(loader: Loader) -> SplitOrder:
    return SplitOrder(loader, _group.data_split(), _shared_seed(loader), has_stock_order(loader))


def _derived(loader: Loader, **changes: Any) -> PreparedLoader:
    """Derive a loader that keeps this one's device, and an epoch that it has begun."""
    if isinstance(loader, PreparedLoader):
        return derive(loader, None, loader._device, begun=loader._begun, **changes)
    return derive(loader, **changes)


def _own_share(loader: Loader, log: _core.Log) -> PreparedLoader:
    steps = length_of(loader)
    most = _core.longest_share(_group.peers(), steps, log)
    is_short = steps < most and not _is_stream(loader)
    order = PaddedOrder(_compat.index_sampler(loader), most - steps) if is_short else None
    split = _derived(loader, order=order)
    if isinstance(sampler := _declared_splitter(loader), DistributedSampler):
        split._epochs = EpochCounter(sampler)
        if sampler is loader.sampler:  # A batch sampler may give the ranks epochs of any length.
            split._epochs.compare_ranks(_draws.SharedRows(loader.dataset))
    split._rank = _group.data_split().rank
    return split


def _share_of_stream(loader: Loader) -> PreparedLoader:
    # If workers do or could read copies of the data set, one more copy takes nothing from it.
    is_copied = isinstance(loader.dataset, IterableDataset) and (
        loader.num_workers > 0 or not obstacle_to_copying(loader.dataset)
    )
    is_own = not _group.count_ranks(not is_copied) and _draws.takes_share_without_chance(loader)
    split = _derived(loader)
    split._stream = SplitStream(_shared_seed(loader), bool(loader.drop_last), is_own)
    split._rank = _group.data_split().rank if is_own else 0
    return split


def _share_of_order(loader: Loader, is_alike: bool, log: _core.Log) -> PreparedLoader:
    _core.require_same_length(_group.peers(), length_of(loader))
    dealt = loader if loader.batch_size is None else loader.sampler
    if not loader.drop_last and length_of(dealt) % world_size():
        log.info(_core.UNEVEN_LAST_STEP)
    split = _derived(loader, order=(order := _split_order(loader)))
    split._epochs, split._rank = EpochCounter(order), _group.data_split().rank
    if is_alike:  # Otherwise the user is told now.
        split._epochs.compare_ranks(_draws.SharedRows(loader.dataset, order.source))
    return split


def split_for_training(loader: Loader, log: _core.Log) -> Loader:
    """Return this rank's share, with equal steps on all ranks and a new order in each epoch."""
    verdict = _judge(loader)
    if verdict.draws is None:
        split = _share_of_stream(loader)
    else:
        is_alike = verdict.draws == _core.Draws.same
        split = (
            _own_share(loader, log) if verdict.is_own else _share_of_order(loader, is_alike, log)
        )
        if not is_alike:
            log.tell(_core.describe_draws(verdict.draws, verdict.part, verdict.is_known))
        elif not verdict.was_read:
            log.warn(
                "the ranks' samples could not be compared, so the data is taken to be the same on "
                "all, and is split. If the data set takes its own share, leave its loader out of "
                "prepare"
            )
    if isinstance(loader, PreparedLoader):
        loader._begun = None  # The split loader has taken over the begun epoch.
    split._whole = loader
    return split


def split_for_evaluation(loader: Loader) -> Iterator[tuple[Any, bool]]:
    """Return this rank's batches, each with whether another rank counts it. They are the batches of
    a single process, so the result is the same. Ranks with different data get different counts."""
    loader = whole_of(loader)
    sampler = _declared_splitter(loader)
    if not _is_stream(loader) and type(sampler) is DistributedSampler and sampler is loader.sampler:
        rows = range(len(sampler.dataset))  # type: ignore[arg-type]
        loader = _derived(loader, sampler=rows, drop_last=False)  # Its own shares are padded.
    else:
        # The ranks' data may change between calls, which its length and its rows would show.
        signs = _group.all_gather((length_of(loader), _contents(loader), loader in _verdicts))
        is_settled = len(set(signs)) == 1 and loader in _verdicts
        verdict = _verdicts[loader] if is_settled else _judge(loader)
        if verdict.draws is None or _is_stream(loader):
            return SplitStream(_shared_seed(loader), drop_last=False).share(lambda: loader)
        if verdict.draws != _core.Draws.same or len({sign[:2] for sign in signs}) > 1:
            return zip(loader, itertools.repeat(False))
    share = _split_order(loader).for_evaluation()
    batches = _derived(loader, order=[indices for indices, _ in share])
    return zip(batches, (repeats for _, repeats in share), strict=True)
