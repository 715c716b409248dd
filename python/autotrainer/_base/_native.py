"""Imports the LibTorch extension as `native`, after checking that it was built for this torch."""

import torch

from autotrainer import _core


def _refusal(reason: str) -> ImportError:
    from autotrainer._base import _rebuild  # Reading package metadata would slow every start.

    return ImportError(f"{reason}. {_rebuild.advice(torch.__file__)}")


_match = _core.check_build(
    _core.this_build(),
    _core.TorchFacts(version=str(torch.__version__), cuda=torch.version.cuda or ""),
)
if not _match.ok:
    raise _refusal(_match.message)

try:
    from autotrainer import _torch as native  # Another torch could crash this import.
except ImportError as error:  # Builds of one version can differ in their symbols, as nightlies do.
    raise _refusal(f"{_match.message}, but cannot load beside this one ({error})") from error

__all__ = ["native"]
