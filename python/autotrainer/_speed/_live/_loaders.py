"""Takes part in each pass over a script's DataLoaders, and gives each kind of loader a site."""

import functools
import itertools
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import IterableDataset, Subset

from autotrainer import _core
from autotrainer._base import _compat
from autotrainer._base._native import native
from autotrainer._data._image_data import holds_images
from autotrainer._data._indices import has_stock_order, length_of, read_ahead
from autotrainer._data._loader import is_native_whole, settings_of, why_not_native
from autotrainer._data._parts._fetcher import Parts
from autotrainer._data._parts._in_workers import make_switch, start_with_parts
from autotrainer._model._batches import tensors_in
from autotrainer._model._undo import is_rehearsing
from autotrainer._speed._live._context import Context
from autotrainer._speed._live._loader_pass import SWITCH, Loader, LoaderSite, TunedPass, twin_of

_MOST_SITES = 16


def _name_and_key(loader: Loader) -> tuple[str, str]:
    """Loaders that a script builds anew for each epoch must come out the same."""
    dataset = loader.dataset
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    transform = getattr(dataset, "__dict__", {}).get("transform")
    steps = getattr(transform, "transforms", None)
    parts = [loader.sampler, *(steps if isinstance(steps, list) else [transform])]
    collate = getattr(loader.collate_fn, "__qualname__", type(loader.collate_fn).__name__)
    facts = [type(each).__name__ for each in parts], collate, loader.batch_size, loader.num_workers
    name = type(dataset).__name__
    return f"the {name} loader", f"{name}-{_core.digest(ascii(facts))[:8]}"


def _traits_of(loader: Loader, batch: Any, seconds: float | None) -> _core.LoaderTraits:
    tensors, shared, for_workers = tensors_in(batch), "", ""
    if isinstance(loader.dataset, IterableDataset):
        shared = "an IterableDataset's samples come only from its own code"
    elif loader.num_workers and not getattr(loader, "in_order", True):
        shared = "its batches come in no fixed order"
    elif not has_stock_order(loader):
        for_workers = "workers would read ahead of a custom sampler"
    elif not all(tensor.is_cpu for tensor in tensors):
        for_workers = "the data set makes its samples on the GPU"
    is_whole = is_native_whole(loader)
    # With deterministic algorithms, the parts leave images to stock.
    has_exact_parts = (
        "torchvision" not in sys.modules or torch.are_deterministic_algorithms_enabled()
    )
    return _core.LoaderTraits(
        batch_bytes=sum(tensor.numel() * tensor.element_size() for tensor in tensors),
        native_obstacle=why_not_native(loader) or (shared if is_whole else ""),
        worker_obstacle=shared or for_workers,
        batch_seconds=seconds,
        batches=0 if shared else length_of(loader),
        is_native_exact=not holds_images(loader.dataset) if is_whole else has_exact_parts,
        is_native_whole=is_whole,
    )


class Loaders:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._sites: dict[str, LoaderSite] = {}
        self._switches = weakref.WeakSet[Any]()  # The iterators whose workers have a switch.
        self.has_trained = False  # Until then, a loader may well be for something else.

    def begin_pass(self, loader: Loader, stock_iter: Any) -> Any:
        """Return torch's iterator for the loader, with our pass behind it where that may help."""
        context, site, twin = self._context, None, None
        with context.contained(None):
            if not is_rehearsing() and not context.is_over:
                twin = twin_of(loader)
                site = self._site_at_start(loader, twin)
        stays_native = twin is not None and site is not None and self._needs_no_workers(twin, site)
        iterator, foreseen = (
            self._without_workers(loader, stock_iter)
            if stays_native
            else (self._started(loader, stock_iter, twin, site), None)
        )
        if twin is not None and _compat.is_plain_iterator(iterator, twin):
            # A loader holds its persistent workers, which a cycle would keep until a collection.
            find_site = functools.partial(self._site_for, weakref.ref(loader))
            tuned = TunedPass(iterator, twin, site, find_site)
            tuned.without_workers = foreseen
            _compat.set_next_batch(iterator, tuned.next_batch)
        return iterator

    def _started(
        self, loader: Loader, stock_iter: Any, twin: Loader | None, site: LoaderSite | None
    ) -> Any:
        """Return torch's iterator. Workers that it starts get a switch for the native parts."""
        is_running = vars(loader).get(_compat.LOADER_ITERATOR) is not None
        may_be_native = site is None or site.may_change or site.settings.loader.native
        switch = None
        with self._context.contained(None):
            starts_workers = twin is not None and twin.num_workers > 0 and not is_running
            if twin is not None and starts_workers and may_be_native:
                switch = None if why_not_native(twin) or is_native_whole(twin) else make_switch()
        if switch is None:
            return stock_iter(loader)
        parts = (
            site.parts if site else Parts(only_exact=torch.are_deterministic_algorithms_enabled())
        )
        switch.value = site is not None and site.settings.loader.native
        if site and switch.value and "parts" not in site.said:
            site.said.add("parts")  # The summary cannot see into the workers, so one logs.
            parts = Parts(logs=self._context.is_verbose, only_exact=parts.only_exact)
        iterator = start_with_parts(loader, parts, lambda: stock_iter(loader), switch)
        setattr(iterator, SWITCH, switch)
        self._switches.add(iterator)
        return iterator

    def _site_at_start(self, loader: Loader, twin: Loader) -> LoaderSite | None:
        is_known = self._context.is_fixed() or _name_and_key(twin)[1] in self._sites
        return self._site_for(lambda: loader, twin, None, None) if is_known else None

    @staticmethod
    def _needs_no_workers(twin: Loader, site: LoaderSite) -> bool:
        """Persistent workers draw their seed only once, so torch's own iterator must keep them."""
        has_own = twin.num_workers > 0 and not twin.persistent_workers
        is_settled = site.settings.loader.native and not site.is_on_trial
        return has_own and is_settled and is_native_whole(twin)

    @staticmethod
    def _without_workers(loader: Loader, stock_iter: Any) -> tuple[Any, Iterator[Any]]:
        """Return an iterator that draws its seed and its order when one with workers would, and
        the indices that it will yield."""
        iterator = stock_iter(twin_of(loader, num_workers=0, prefetch_factor=None, timeout=0))
        ahead = loader.num_workers * (loader.prefetch_factor or 0)
        order, foreseen = itertools.tee(_compat.order_of(iterator))
        _compat.set_order(iterator, read_ahead(order, ahead))
        return iterator, foreseen

    def _is_ours(self, loader: Loader | None) -> bool:
        scope = self._context.scope
        if not self.has_trained and not self._context.is_fixed():
            return False
        if scope is None:
            return True
        return loader is not None and (loader in scope.loaders or scope.owns_loader(loader))

    def _site_for(
        self, loader: Callable[[], Loader | None], twin: Loader, batch: Any, seconds: float | None
    ) -> LoaderSite | None:
        context = self._context
        with context.contained(None):
            if context.is_over or not self._is_ours(loader()):
                return None
            name, key = _name_and_key(twin)
            if key not in self._sites and not context.is_in_run() and not is_rehearsing():
                context.say_once(f"{name}: it stays as it is, since another thread reads it")
            elif key not in self._sites and len(self._sites) < _MOST_SITES and context.is_in_run():
                traits = native.inspect([], torch.device("cpu"))
                traits.current.loader = settings_of(twin)
                traits.loader = facts = _traits_of(
                    twin, batch, None if context.is_fixed() else seconds
                )
                number = context.add_site(_core.SiteKind.loader, name, key, traits)
                is_gathered = (
                    facts.is_native_exact and facts.is_native_whole and not facts.native_obstacle
                )
                self._sites[key] = LoaderSite(number, context, name, is_gathered)
                self._sites[key].follow_orders()
            return self._sites.get(key)
        return None

    def follow_orders(self, sites: set[int]) -> None:
        for each in self._sites.values():
            if each.site in sites:
                each.follow_orders()

    def count_skipped(self) -> None:
        for each in self._sites.values():
            skipped, each.skipped = each.skipped, 0
            self._context.run.count(each.site, skipped)

    def restore(self) -> None:
        """A pass that is under way goes back to torch's code at its next batch."""
        for iterator in self._switches:
            getattr(iterator, SWITCH).value = False
        for each in self._sites.values():
            each.advise()
            each.settings, each.is_on_trial = each.stock, False
