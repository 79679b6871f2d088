"""Each named schedule's step time and peak activations, in closed form.

The formulas assume that F, B and W take equally long on every stage, that transfers are free, and that the vocabulary
is not spread.
"""

from math import ceil

from atoll.parallel.pipeline.presets import V_KINDS, check_counts, owners

EMBEDDED_TOGETHER = 16
"""So many micro-batches share one all-gather of the embedding, and one reduce-scatter of its gradient."""


def step_time(kind: str, num_ranks: int, num_batches: int, chunks: int = 2) -> int:
    """The time of a step, in forward passes of one stage. The two V formulas are fitted to simulation, not proved."""
    chunks = _stages_per_rank(kind, num_ranks, num_batches, chunks)
    missing_batches = max(0, num_ranks - num_batches)
    if num_ranks == 1:
        idle = 0
    elif kind == "zero-bubble":
        idle = num_ranks - 1 + missing_batches
    elif kind in V_KINDS and num_ranks == 2:
        idle = 1 + 2 * missing_batches
    elif kind == "v-half":
        idle = (
            4 * (num_ranks - 1)
            - min(num_batches - 1, num_ranks // 2)
            + (2 if num_ranks % 2 == 0 and num_batches > 1 else 0)
        )
    elif kind == "v-min":
        idle = 4 * num_ranks - 5 + (2 if num_ranks % 3 == 0 and num_batches > 1 else 0)
    else:
        idle = 3 * (num_ranks - 1 + (chunks - 1) * missing_batches)
    return 3 * num_batches * chunks + idle


def bubble_fraction(kind: str, num_ranks: int, num_batches: int, chunks: int = 2) -> float:
    """The bubble: idle time over step time. Papers often divide by busy time instead, which gives s / (1 - s)."""
    busy = 3 * num_batches * _stages_per_rank(kind, num_ranks, num_batches, chunks)
    return 1 - busy / step_time(kind, num_ranks, num_batches, chunks)


def peak_activations(kind: str, num_ranks: int, num_batches: int, chunks: int = 2) -> int:
    """The most stage activations alive on any rank. With more chunks on a rank, each is smaller."""
    chunks = _stages_per_rank(kind, num_ranks, num_batches, chunks)
    if kind == "breadth-first":
        most = num_batches * chunks
    elif kind == "v-half":
        most = 2 * ceil((num_ranks + 1) / 2)
    elif kind == "v-min":
        most = 2 * ceil((num_ranks + 2) / 3)
    elif chunks > 1:
        longest_round = ceil(num_batches / max(1, num_batches // num_ranks))
        most = 2 * num_ranks - 1 + (chunks - 1) * longest_round
    else:
        most = num_ranks
    return min(most, num_batches * chunks)


def _stages_per_rank(kind: str, num_ranks: int, num_batches: int, chunks: int) -> int:
    check_counts(batches=num_batches)
    return owners(kind, num_ranks, chunks).count(0)
