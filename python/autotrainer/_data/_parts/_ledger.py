"""Records which parts of a batch were native, and what the others cost."""

from collections import defaultdict

_MOST_NAMES = 12


class Ledger:
    """The parts of one batch."""

    def __init__(self) -> None:
        self.native: dict[str, None] = {}  # The names, in the order of their first use.
        self.native_seconds = 0.0
        self.stock: dict[tuple[str, str], float] = defaultdict(float)  # Seconds by name and reason.
        self.check_seconds = 0.0  # The time of comparing with stock, which does not recur.
        self.samples = 0

    def accounted(self) -> float:
        return self.native_seconds + sum(self.stock.values()) + self.check_seconds

    def is_mostly_stock(self) -> bool:
        return sum(self.stock.values()) > 20 * self.native_seconds

    def _cost(self, seconds: float) -> str:
        return f"{1000 * seconds / max(1, self.samples):.2g} ms a sample"

    def stock_parts(self) -> list[str]:
        costliest = sorted(self.stock.items(), key=lambda part: -part[1])[:_MOST_NAMES]
        return [
            f"{name} ({self._cost(seconds)}{f'; it {reason}' if reason else ''})"
            for (name, reason), seconds in costliest
        ]

    def __str__(self) -> str:
        sentences = []
        if self.native:
            sentences.append(
                f"Native: {', '.join(self.native)} ({self._cost(self.native_seconds)})"
            )
        if self.stock:
            sentences.append(f"Not native: {', '.join(self.stock_parts())}")
        return ". ".join(sentences)
