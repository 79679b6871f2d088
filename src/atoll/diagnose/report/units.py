"""Numbers as people read them."""

from atoll.core.units import scaled


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def span(first: int, last: int) -> str:
    return f"step {first:,}" if first == last else f"steps {first:,} to {last:,}"


def duration(seconds: float) -> str:
    if seconds >= 60:
        return f"{seconds / 3600:,.1f} h" if seconds >= 5400 else f"{seconds / 60:.1f} min"
    return f"{seconds * 1e3:.{3 if seconds >= 0.01 else 2}g} ms" if 0 < seconds < 0.9995 else f"{seconds:.3g} s"


def size(num_bytes: float) -> str:
    return scaled(num_bytes, "B")


def clipped(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit - 1]}…"
