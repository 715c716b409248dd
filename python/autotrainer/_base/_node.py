"""Configures a cluster node: a scratch folder on its own disk, and NCCL's network interface."""

import os
from pathlib import Path

from autotrainer import _core
from autotrainer._base._log import make_log


def node_scratch() -> Path:
    """Return this user's private folder `$TMPDIR/autotrainer`, with `-<job id>` under SLURM."""
    return _core.node_scratch()


def configure_scratch(warn: bool = True) -> Path:
    """Return `node_scratch()`, and put torch.compile's cache there unless its place is set. With
    `warn`, report a network file system or a full disk."""
    folder = node_scratch()
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(folder / "inductor"))
    finding = _core.check_scratch(_core.probe_scratch())
    if warn and not finding.ok:
        make_log().tell(finding)
    return folder


def configure_nccl(*, debug: bool = False) -> str | None:
    """Point NCCL at the default route's interface, unless NCCL_SOCKET_IFNAME is set already.

    Returns that variable, or None. `debug` turns on NCCL's own log. Call it before `prepare`.
    """
    os.environ.update(_core.nccl_variables(bool(debug)))
    return os.environ.get("NCCL_SOCKET_IFNAME") or None
