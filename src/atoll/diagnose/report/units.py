"""Formats counts, durations and sizes for people to read."""

from atoll.core.units import scaled


def count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def span(first: int, last: int) -> str:
    return f"step {first:,}" if first == last else f"steps {first:,} to {last:,}"


def duration(seconds: float) -> str:
    if seconds >= 5400:
        return f"{seconds / 3600:,.1f} h"
    if seconds >= 60:
        return f"{seconds / 60:.1f} min"
    if 0 < seconds < 0.9995:
        digits = 3 if seconds >= 0.01 else 2
        return f"{seconds * 1e3:.{digits}g} ms"
    return f"{seconds:.3g} s"


def size(num_bytes: float) -> str:
    return scaled(num_bytes, "B")


def clipped(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit - 1]}…"
