"""A folder on this node's own disk."""

import os
from pathlib import Path

from autotrainer import _core
from autotrainer._log import make_log


def node_scratch() -> Path:
    """`$TMPDIR/autotrainer`, with `-<job id>` under SLURM; private to this user."""
    return _core.node_scratch()


def configure_scratch(warn: bool = True) -> Path:
    """Keep torch.compile's cache in `node_scratch()`, unless its place is set already."""
    folder = node_scratch()
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(folder / "inductor"))
    finding = _core.check_scratch(_core.probe_scratch())
    if warn and not finding.ok:
        make_log().tell(finding)
    return folder
