"""What the islands of a pool set up on a generation's link, for as long as the generation lasts."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

from atoll.net.collectives.link import Link
from atoll.net.collectives.topics import Topic
from atoll.net.collectives.traffic_meter import Traffic
from atoll.training.executors.pooled.ring import RingMessage
from atoll.training.pool.mirror import StageMirror
from atoll.training.pool.moves import StateMover

_PROBE_BYTES = (32 << 10, 128 << 10, 512 << 10, 2 << 20)
_PROBE_S = 0.3
_MIN_TIMED_BYTES = 16 << 10
FAST_BYTES_PER_S = 1e9
"""Stands for a link that is too fast to time, such as one within a machine."""


@dataclass(frozen=True)
class PoolGeneration:
    link: Link
    ring_topic: Topic[RingMessage]
    mover: StateMover
    mirror: StageMirror
    check: Callable[[], None]
    """Call it often during a wait. It raises `PeerLost` once the generation has failed."""


def incoming_rates(flows: Iterable[Traffic]) -> dict[int, float]:
    """Bytes a second from each rank that has sent enough to tell. The paths to one rank add up."""
    rates: dict[int, float] = {}
    for flow in flows:
        if flow.num_bytes >= _MIN_TIMED_BYTES:
            rate = flow.num_bytes / flow.seconds if flow.seconds else math.inf
            rates[flow.rank] = min(rates.get(flow.rank, 0.0) + rate, FAST_BYTES_PER_S)
    return rates


def measure_incoming_rates(link: Link) -> dict[int, float]:
    """All members call it together. They send each other more and more, until that takes long enough to time."""
    rates: dict[int, float] = {}
    for num_bytes in _PROBE_BYTES:
        link.take_traffic()
        transfer = link.all_gather(torch.zeros(num_bytes, dtype=torch.uint8))
        transfer.wait()
        rates = incoming_rates(link.take_traffic())
        if torch.cat(link.all_gather(torch.tensor([transfer.seconds])).wait()).max() > _PROBE_S:
            break
    return rates
