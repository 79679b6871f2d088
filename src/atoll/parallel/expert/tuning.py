"""How many chunks tokens travel in, and which experts are worth copying. Pure arithmetic."""

from collections import deque
from collections.abc import Sequence

from torch import Tensor

from atoll.parallel.transfer_cost import TransferCost

_MAX_CHUNKS = 8
_REMEMBERED_STEPS = 5


def best_chunks(link: TransferCost, compute: TransferCost, num_tokens: int, token_bytes: int) -> int:
    """FSMoE: the way out and the way back share the link, and the first and last transfers hide under nothing."""

    def seconds(chunks: int) -> float:
        transfer_s = link.of(num_tokens * token_bytes / chunks)
        return max(
            2 * chunks * transfer_s + compute.of(num_tokens / chunks),
            2 * transfer_s + chunks * compute.of(num_tokens / chunks),
        )

    return min(range(1, _MAX_CHUNKS + 1), key=seconds)


def hottest(loads: Sequence[float], break_even: float, most: int) -> list[int]:
    """Hecate: of the experts with more than `break_even` tokens, the `most` busiest."""
    ranked = sorted(range(len(loads)), key=lambda number: -loads[number])
    return sorted(number for number in ranked[:most] if loads[number] > break_even)


class LoadForecast:
    """Of each expert's load, from the last few steps."""

    def __init__(self) -> None:
        self._per_token = deque[Tensor](maxlen=_REMEMBERED_STEPS)

    def add(self, loads: Tensor, num_tokens: float) -> None:
        self._per_token.append(loads / num_tokens)

    def loads(self, num_tokens: float) -> list[list[float]]:
        """For each layer. It is empty before the first step."""
        known = list(self._per_token)
        return (sum(known[1:], known[0]) * (num_tokens / len(known))).tolist() if known else []
