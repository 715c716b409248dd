"""Times waiting and computing, without making the host wait for the GPU."""

import time
from typing import Any

import torch


class Stopwatch:
    """On a GPU a mark is an event in its queue, so the time between two is the device's own."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def mark(self) -> Any:
        if self._stream is None:
            return time.perf_counter()
        return self._stream.record_event(torch.cuda.Event(enable_timing=True))

    def has_passed(self, mark: Any) -> bool:
        return self._stream is None or bool(mark.query())

    def seconds(self, earlier: Any, later: Any) -> float:
        """Waits until the device has reached `later`."""
        if self._stream is None:
            return float(later - earlier)
        later.synchronize()
        return float(earlier.elapsed_time(later)) / 1000
