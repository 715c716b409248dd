"""Serves a HuggingFace Trainer. `Callback` tunes its run."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from autotrainer._workloads._hf_callback import Callback
else:

    def __getattr__(name: str) -> object:
        """Load `Callback` at its first use, since it imports transformers."""
        if name != "Callback":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from autotrainer._workloads._hf_callback import Callback

        return Callback


__all__ = ["Callback"]
