"""What each preset should cost, in closed form: F = B = W on every stage, free links, no spread vocabulary."""

from math import ceil

from atoll.parallel.pipeline.presets import V_KINDS, check_counts, owners

EMBEDDED_TOGETHER = 16
"""So many micro-batches share one gather of the embedding, and one sum of its gradient."""


def length(kind: str, ranks: int, batches: int, chunks: int = 2) -> int:
    """The time of a step, in forwards of one stage. The two V formulas are fitted to simulation, not proved."""
    chunks = _chunks(kind, ranks, batches, chunks)
    lacking = max(0, ranks - batches)
    if ranks == 1:
        idle = 0
    elif kind == "zero-bubble":
        idle = ranks - 1 + lacking
    elif kind in V_KINDS and ranks == 2:
        idle = 1 + 2 * lacking
    elif kind == "v-half":
        idle = 4 * (ranks - 1) - min(batches - 1, ranks // 2) + (2 if ranks % 2 == 0 and batches > 1 else 0)
    elif kind == "v-min":
        idle = 4 * ranks - 5 + (2 if ranks % 3 == 0 and batches > 1 else 0)
    else:
        idle = 3 * (ranks - 1 + (chunks - 1) * lacking)
    return 3 * batches * chunks + idle


def idle_share(kind: str, ranks: int, batches: int, chunks: int = 2) -> float:
    """Idle time over the step's length. Papers often divide by busy time instead, which gives s / (1 - s)."""
    busy = 3 * batches * _chunks(kind, ranks, batches, chunks)
    return 1 - busy / length(kind, ranks, batches, chunks)


def peak(kind: str, ranks: int, batches: int, chunks: int = 2) -> int:
    """The most stage activations alive on any rank. With more chunks on a rank, each is smaller."""
    chunks = _chunks(kind, ranks, batches, chunks)
    if kind == "breadth-first":
        most = batches * chunks
    elif kind == "v-half":
        most = 2 * ceil((ranks + 1) / 2)
    elif kind == "v-min":
        most = 2 * ceil((ranks + 2) / 3)
    elif chunks > 1:
        longest_round = ceil(batches / max(1, batches // ranks))
        most = 2 * ranks - 1 + (chunks - 1) * longest_round
    else:
        most = ranks
    return min(most, batches * chunks)


def _chunks(kind: str, ranks: int, batches: int, chunks: int) -> int:
    check_counts(batches=batches)
    return owners(kind, ranks, chunks).count(0)
