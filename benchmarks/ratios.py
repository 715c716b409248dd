"""Computes and formats the ratios between two programs' timings from interleaved rounds."""

import statistics


def ratios(reference: list[float], other: list[float]) -> list[float]:
    return [slow / fast for slow, fast in zip(reference, other, strict=True)]


def spread(values: list[float]) -> str:
    low, middle, high = statistics.quantiles(values, n=4)
    return f"{middle:.2f}x ({low:.2f}-{high:.2f})"
