"""Figures as people read them."""

_PREFIXES = ("", "k", "M", "G", "T", "P")


def scaled(value: float, unit: str) -> str:
    """With an SI prefix and three significant digits, such as "1.5 GB"."""
    power = 0
    while power < len(_PREFIXES) - 1 and value >= 999.5 * 1000**power:
        power += 1
    return f"{value / 1000**power:.3g} {_PREFIXES[power]}{unit}"


def bit_rate(bytes_per_s: float) -> str:
    return scaled(8 * bytes_per_s, "bit/s")


def duration(seconds: float) -> str:
    if seconds >= 100:
        return f"{seconds:,.0f} s"
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{seconds * 1000:.3g} ms"
