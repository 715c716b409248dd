"""The module that `tune-loader --apply` writes."""

from pathlib import Path

from autotrainer import _core

NAME = "autotrainer_apply.py"

_FIRST_LINE = '"""Written by `autotrainer tune-loader --apply`, which replaces it.\n'
_REST = '''
    from autotrainer_apply import make_loader
    loader = make_loader(dataset, shuffle=True, device=device)
"""

import torch
from torch.utils.data import DataLoader

WORKLOAD = {name!a}
NUM_THREADS = {knobs.num_threads!r}
MEMORY_POOL = {knobs.memory_pool!r}
NATIVE = {knobs.native!r}
NON_BLOCKING = {knobs.non_blocking!r}
LOADER_OPTIONS = {{
    "batch_size": {knobs.batch_size!r},
    "num_workers": {knobs.num_workers!r},
    "prefetch_factor": {knobs.prefetch_factor!r},
    "persistent_workers": {knobs.persistent_workers!r},
    "pin_memory": {knobs.pin_memory!r},
}}


def make_loader(dataset, *, device=None, **options):
    """A loader with the measured settings, which `options` override.

    It also sets torch's threads and the memory pool. With NON_BLOCKING, give `device`, and the
    batches arrive there.
    """
    torch.set_num_threads(NUM_THREADS)
    if MEMORY_POOL:
        import autotrainer

        autotrainer.use_memory_pool()
    options = {{**LOADER_OPTIONS, **options}}
    if not options["num_workers"]:
        options.update(prefetch_factor=None, persistent_workers=False)
    loader = DataLoader(dataset, **options)
    if NATIVE or (NON_BLOCKING and device is not None):
        import autotrainer

        return autotrainer.fast_loader(loader, device=device)
    return loader
'''


def require_replaceable(path: Path) -> None:
    if path.exists() and not path.read_bytes().startswith(_FIRST_LINE.rstrip().encode()):
        raise FileExistsError(f"{path} was not written by --apply. Move it away first.")


def source_of(report: _core.LoaderReport) -> str:
    return _FIRST_LINE + _REST.format(name=report.name, knobs=report.best.knobs)
