"""How long a transfer takes within a team."""

import time
from dataclasses import dataclass

import torch

from atoll.core.device import synchronize
from atoll.parallel.group import RankGroup

_SMALLEST = 1 << 10
_LARGEST = 1 << 24
_ENOUGH_S = 0.02


@dataclass(frozen=True)
class TransferCost:
    """Of an operation, in seconds."""

    fixed_s: float
    unit_s: float

    @classmethod
    def through(cls, small: tuple[int, float], large: tuple[int, float]) -> "TransferCost":
        """From two sizes, each with its time."""
        unit_s = max(large[1] - small[1], large[1] / 2) / (large[0] - small[0])
        return cls(max(small[1] - unit_s * small[0], 0.0), unit_s)

    def of(self, size: float) -> float:
        return self.fixed_s + self.unit_s * size


def measure_links(team: RankGroup, device: torch.device) -> TransferCost:
    """By the byte, of sending to the next member while all do so. All must call it, and get the slowest's."""

    def seconds(size: int) -> float:
        sent = torch.zeros(size, dtype=torch.uint8, device=device)
        times = []
        for _ in range(2):
            start = time.perf_counter()
            team.swap({(team.rank + 1) % team.size: sent}, {(team.rank - 1) % team.size: sent.clone()}).wait()
            synchronize(device)
            times.append(time.perf_counter() - start)
        each = torch.full((team.size, 1), min(times), device=device)
        team.all_gather(each.unbind()).wait()
        return each.max().item()

    counted = team.usage.bytes_to.copy()
    small = (_SMALLEST, seconds(_SMALLEST))
    large = small
    while large[0] < _LARGEST and large[1] < small[1] + _ENOUGH_S:
        large = 4 * large[0], seconds(4 * large[0])
    team.usage.bytes_to = counted
    return TransferCost.through(small, large)
