"""Numbers as people read them."""


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def span(first: int, last: int) -> str:
    return f"step {first:,}" if first == last else f"steps {first:,} to {last:,}"


def duration(seconds: float) -> str:
    if seconds >= 60:
        return f"{seconds / 3600:,.1f} h" if seconds >= 5400 else f"{seconds / 60:.1f} min"
    return f"{seconds * 1e3:.{3 if seconds >= 0.01 else 2}g} ms" if 0 < seconds < 0.9995 else f"{seconds:.3g} s"


def size(num_bytes: float) -> str:
    return _prefixed(num_bytes, "B")


def rate(bytes_per_s: float) -> str:
    return _prefixed(8 * bytes_per_s, "bit/s")


def _prefixed(value: float, unit: str) -> str:
    for prefix in ("", "k", "M", "G"):
        if value < 999.5:
            return f"{value:.3g} {prefix}{unit}"
        value /= 1000
    return f"{value:.3g} T{unit}"


def clipped(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit - 1]}…"
