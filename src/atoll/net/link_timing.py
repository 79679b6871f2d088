"""The method behind every timing of a link by whole transfers: grow the payload, then take the latency off.

Callers bring the transfer, be it a request on one connection or a collective. Nothing here does I/O or reads a clock,
so ranks whose transfers return the same times choose the same sizes.
"""

from collections.abc import Callable


def grow_transfer(
    time_transfer: Callable[[int], float],
    first_bytes: int,
    max_bytes: int,
    long_enough_s: float,
    double_above_s: float = 0.01,
) -> tuple[int, float]:
    """Time ever larger transfers, and return the bytes and the seconds of the last.

    The last is the first that takes `long_enough_s`, or that reaches or passes `max_bytes`. The size quadruples, but
    only doubles after a transfer that took more than `double_above_s`, so that a slow link is not kept busy for long.
    """
    num_bytes = first_bytes
    seconds = time_transfer(num_bytes)
    while seconds < long_enough_s and num_bytes < max_bytes:
        num_bytes *= 2 if seconds > double_above_s else 4
        seconds = time_transfer(num_bytes)
    return num_bytes, seconds


def without_latency(seconds: float, latency_s: float) -> float:
    """The part of a transfer's time that grows with its size. It is at least half, since both timings are noisy."""
    return max(seconds - latency_s, seconds / 2)
