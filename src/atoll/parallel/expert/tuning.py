"""Chooses in how many chunks tokens are dispatched, and which experts are worth replicating."""

from collections import deque
from collections.abc import Sequence

from torch import Tensor

from atoll.parallel.transfer_cost import TransferCost

_MAX_CHUNKS = 8
_REMEMBERED_STEPS = 5


def best_chunks(link: TransferCost, compute: TransferCost, num_tokens: int, token_bytes: int) -> int:
    """Dispatch and combine share the link, and the first and last transfers overlap no compute (FSMoE)."""

    def seconds(num_chunks: int) -> float:
        transfer_s = link.of(num_tokens * token_bytes / num_chunks)
        return max(
            2 * num_chunks * transfer_s + compute.of(num_tokens / num_chunks),
            2 * transfer_s + num_chunks * compute.of(num_tokens / num_chunks),
        )

    return min(range(1, _MAX_CHUNKS + 1), key=seconds)


def hottest(loads: Sequence[float], break_even: float, max_experts: int) -> list[int]:
    """Of the experts with more than `break_even` tokens, the `max_experts` busiest (Hecate)."""
    ranked = sorted(range(len(loads)), key=lambda expert_id: -loads[expert_id])
    return sorted(expert_id for expert_id in ranked[:max_experts] if loads[expert_id] > break_even)


class LoadForecast:
    """Predicts how many tokens each expert will get, from the mean of the last few steps."""

    def __init__(self) -> None:
        self._loads_per_token = deque[Tensor](maxlen=_REMEMBERED_STEPS)

    def add(self, loads: Tensor, num_tokens: float) -> None:
        self._loads_per_token.append(loads / num_tokens)

    def loads(self, num_tokens: float) -> list[list[float]]:
        """For each layer. It is empty before the first step."""
        recent = list(self._loads_per_token)
        if not recent:
            return []
        return (sum(recent[1:], recent[0]) * (num_tokens / len(recent))).tolist()
