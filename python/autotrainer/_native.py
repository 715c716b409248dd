"""The LibTorch half of the library, loaded only beside a torch that it was built for."""

import torch

from autotrainer import _core

_match = _core.check_build(
    _core.this_build(),
    _core.TorchFacts(version=str(torch.__version__), cuda=torch.version.cuda or ""),
)
if not _match.ok:
    raise ImportError(_match.text())

from autotrainer import _torch as native  # noqa: E402  Another torch could crash this import.

__all__ = ["native"]
