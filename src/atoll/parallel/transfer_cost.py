"""How long a transfer takes within a group of ranks."""

import math
import time
from dataclasses import dataclass

import torch

from atoll.core.device import synchronize
from atoll.net.link_timing import grow_transfer, without_latency
from atoll.parallel.group import RankGroup

_SMALL_BYTES = 1 << 10
_MAX_BYTES = 1 << 24
_LONG_ENOUGH_S = 0.02


@dataclass(frozen=True)
class TransferCost:
    """A linear model of an operation's time: a fixed part, and a part for each unit of size, such as a byte."""

    fixed_s: float
    unit_s: float

    @classmethod
    def through(cls, small: tuple[int, float], large: tuple[int, float]) -> "TransferCost":
        """Fit the model to two sizes, each with its seconds."""
        small_size, small_s = small
        large_size, large_s = large
        unit_s = without_latency(large_s, small_s) / (large_size - small_size)
        return cls(max(small_s - unit_s * small_size, 0.0), unit_s)

    def of(self, size: float) -> float:
        return self.fixed_s + self.unit_s * size


def measure_links(group: RankGroup, device: torch.device) -> TransferCost:
    """The cost of sending to the next rank while all do so. It is a collective, and all get the slowest rank's cost."""
    next_rank = (group.rank + 1) % group.size
    previous_rank = (group.rank - 1) % group.size

    def time_transfer(num_bytes: int) -> float:
        payload = torch.zeros(num_bytes, dtype=torch.uint8, device=device)
        times = []
        for _ in range(2):
            start = time.perf_counter()
            group.send_and_receive({next_rank: payload}, {previous_rank: payload.clone()}).wait()
            synchronize(device)
            times.append(time.perf_counter() - start)
        time_by_rank = torch.full((group.size, 1), min(times), device=device)
        group.all_gather(time_by_rank.unbind()).wait()
        return time_by_rank.max().item()

    bytes_before = group.stats.bytes_to.copy()
    small_s = time_transfer(_SMALL_BYTES)
    large = grow_transfer(
        time_transfer, 4 * _SMALL_BYTES, _MAX_BYTES, small_s + _LONG_ENOUGH_S, double_above_s=math.inf
    )
    group.stats.bytes_to = bytes_before  # The test does not count as the run's traffic.
    return TransferCost.through((_SMALL_BYTES, small_s), large)
