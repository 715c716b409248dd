"""`SavedState`, which puts back the state behind some objects and names what it cannot."""

import ctypes
import mmap
import zlib
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from autotrainer._base import _compat
from autotrainer._base._log import make_log
from autotrainer._base._native import native
from autotrainer._model._state import _savers
from autotrainer._model._state._walk import CUT_SHORT, Place, Scope, Walk

# A model may refer to a whole data set. Besides its own tensors, this many bytes are copied, and
# this many more are watched by a checksum.
_MOST_COPIED, _MOST_CHECKED = 128 << 20, 512 << 20
_MOST_NAMES = 6

_CHANGED = (
    "trial steps have changed {}, which cannot be restored. Reset that before training, or attach "
    "it after this call"
)
_UNKNOWN = (
    "{} can be neither checked nor restored. If a step changes that, it keeps the trial steps: "
    "reset it before training"
)
_UNCHECKED = "not checked for changes by trial steps: {}"
_CACHED = "trial steps have changed {}, which is left so, as it is probably a library's cache"


def _can_copy(tensor: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and not tensor.is_nested
    return is_plain and tensor.layout in (torch.strided, torch.sparse_coo)


def _has_plain_memory(tensor: Tensor) -> bool:
    is_dense = _can_copy(tensor) and not (tensor.is_sparse or tensor.is_quantized or tensor.is_meta)
    return is_dense and tensor.is_contiguous() and tensor.nbytes <= tensor.untyped_storage().size()


def _version_and_checksum(tensor: Tensor) -> tuple[int, int]:
    """Read the memory by its address, since `numpy()` would make the tensor unresizable."""
    checksum = 0
    parts = tensor.detach().reshape(-1).split(1 << 20) if _has_plain_memory(tensor) else ()
    for part in map(Tensor.cpu, parts):
        checksum = zlib.crc32(ctypes.string_at(part.data_ptr(), part.nbytes), checksum)
    return _compat.version_of(tensor), checksum


def _is_mapped(array: Any) -> bool:
    """Return whether an array's memory is a file's, or another process's too."""
    while (base := getattr(array, "base", None)) is not None:
        array = base
    return isinstance(array, mmap.mmap | memoryview) or "ctypes" in type(array).__module__


def _place_in_graph(tensor: Tensor) -> object:
    """Return what an in-place operation changes for autograd. A view's node follows its base."""
    return tensor.grad_fn if _compat.base_of(tensor) is tensor else tensor.is_leaf


def _listed(names: list[str]) -> str:
    more = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + (f" and {more} more" if more > 0 else "")


class SavedState:
    """All that can be reached from `roots`. The tensors in `own` are copied whatever their size.
    A caller that never `reports` is spared the checksums."""

    def __init__(
        self,
        roots: Iterable[tuple[Place, object]],
        own: Collection[Tensor] = (),
        modules: int = 0,
        *,
        reports: bool = True,
        streams: bool = False,
    ) -> None:
        walk = Walk(roots, modules, streams)
        self._versions = [(tensor, _compat.version_of(tensor)) for _, tensor in walk.tensors]
        self.generators, self._savers = walk.generators, walk.savers
        self._copied, self._left_to_check = 0, _MOST_CHECKED if reports else 0
        self._named: set[tuple[str, str]] = set()
        tensors: dict[Scope, list[Tensor]] = {Scope.TRIAL: list(own), Scope.DATA: []}
        own_ids = set(map(id, own))
        bulk = [(p, t, t.numel() * t.element_size()) for p, t in walk.tensors]
        bulk += [(place, array, array.nbytes) for place, array in walk.arrays]
        for place, value, size in sorted(bulk, key=lambda item: (item[0].scope, item[2])):
            if not isinstance(value, Tensor):
                self._add_array(place, value)
            elif self._add_tensor(place, value, size, id(value) in own_ids):
                tensors[min(place.scope, Scope.DATA)].append(value)
        self.tensors = native.Snapshot(tensors[Scope.TRIAL])
        self._data = native.Snapshot(tensors[Scope.DATA])
        self._of_trials = [saver for place, saver in self._savers if place.scope == Scope.TRIAL]

    def _may_copy(self, place: Place, size: int) -> bool:
        if place.scope > Scope.DATA or self._copied + size > _MOST_COPIED:
            return False
        self._copied += size
        return True

    def _may_check(self, size: int) -> bool:
        if fits := size <= self._left_to_check:
            self._left_to_check -= size
        return fits

    def _add_tensor(self, place: Place, tensor: Tensor, size: int, is_own: bool) -> bool:
        """Add what a tensor needs besides a copy, and return whether to copy it."""
        if tensor.is_inference():
            return False
        if tensor.requires_grad:
            self._savers.append((place, _savers.Value(lambda: _place_in_graph(tensor))))
            self._savers.append((place, _savers.NewHooks(lambda: _compat.hook_tables_of(tensor))))
        is_trained = tensor.requires_grad and tensor.is_leaf and place.scope <= Scope.DATA
        if is_own or is_trained:
            if _can_copy(tensor) or tensor.layout == torch.strided:
                return True
        elif _can_copy(tensor):
            is_shared = tensor.is_cpu and not tensor.is_sparse and tensor.is_shared()
            if not (is_shared and place.scope == Scope.DATA) and self._may_copy(place, size):
                return True
        is_summed = _has_plain_memory(tensor) and self._may_check(size)
        # A change through `.data` or by another process does not count as a new version.
        read = _version_and_checksum if is_summed else _compat.version_of
        self._savers.append((place, _savers.Value(lambda: read(tensor))))
        if not is_summed and _can_copy(tensor) and not tensor.is_meta:
            self._savers.append((place, _savers.Saver()))
        return False

    def _add_array(self, place: Place, array: Any) -> None:
        if not _is_mapped(array) and self._may_copy(place, array.nbytes):
            self._savers.append((place, _savers.ArrayCopy(array)))
        elif self._may_check(array.nbytes):
            self._savers.append((place, _savers.watched_array(array)))
        else:
            self._savers.append((place, _savers.Saver()))

    @staticmethod
    def _restore(savers: Iterable[_savers.Saver]) -> None:
        for saver in savers:
            try:
                saver.restore()
            except Exception:  # One object must not stop the rest. `report` finds it changed.
                continue

    def restore(self) -> None:
        """Put back what belongs to the model, as is needed between two trials."""
        self._restore(self._of_trials)
        self.tensors.restore()

    def restore_data(self) -> None:
        """Put back data sets. They keep their changes between trials, so that caches stay warm."""
        self._restore(saver for place, saver in self._savers if place.scope == Scope.DATA)
        self._data.restore()

    def _unsettled(self) -> Iterator[tuple[str, str]]:
        """Yield the kind of finding and the name of each object that may not be as it was."""
        for place, saver in self._savers:
            try:
                verdict = saver.changed()
            except Exception:  # A file that can no longer be read has been closed.
                verdict = True
            if verdict:
                yield _CACHED if place.scope == Scope.LIBRARY else _CHANGED, str(place)
            elif verdict is None and (place.scope != Scope.LIBRARY or saver is CUT_SHORT):
                is_models = place.scope == Scope.TRIAL or saver.is_iterator
                yield _UNKNOWN if is_models else _UNCHECKED, str(place)

    def is_restored(self) -> bool:
        """Return whether nothing is left that `report` would warn of."""
        return all(finding not in (_CHANGED, _UNKNOWN) for finding, _ in self._unsettled())

    def has_changed(self) -> bool:
        """Return whether anything is known to have changed since it was saved."""
        is_edited = any(_compat.version_of(tensor) != old for tensor, old in self._versions)
        return is_edited or any(finding in (_CHANGED, _CACHED) for finding, _ in self._unsettled())

    def report(self) -> None:
        """Name, once each, what is not as it was and what could not be checked."""
        findings: dict[str, list[str]] = {}
        for finding, name in self._unsettled():
            if (finding, name) not in self._named:
                self._named.add((finding, name))
                findings.setdefault(finding, []).append(name)
        log = make_log()
        for finding, names in findings.items():
            (log.warn if finding in (_CHANGED, _UNKNOWN) else log.info)(
                finding.format(_listed(names))
            )
