"""Timing the link and the codecs. Every island calls these together, and all get the same figures."""

import time
from functools import partial

import torch

from atoll.core.device import best_seconds
from atoll.core.flat_index import FlatIndex
from atoll.net.collectives.link import Link
from atoll.sync.auto import DENSE_LADDER, CodecCosts, LinkSpeed, low_rank
from atoll.sync.base import Replica
from atoll.sync.delta import Delta
from atoll.sync.presets import SyncSettings

_FIRST_BYTES = 2**13
_MAX_BYTES = 2**23
_LONG_ENOUGH_S = 0.1
_SAMPLE_VALUES = 2**22


def _over_islands(link: Link, values: list[float]) -> torch.Tensor:
    return torch.stack(link.all_gather(torch.tensor(values, dtype=torch.float64)).wait())


def measure_link(link: Link) -> LinkSpeed:
    """Send ever larger messages until one takes long enough to time."""

    def transfers(num_bytes: int) -> torch.Tensor:
        # Random, since a tunnel may compress.
        pending = link.all_gather(torch.empty(num_bytes // 8, dtype=torch.int64).random_())
        pending.wait()
        return _over_islands(link, [pending.seconds])

    def transfer(num_bytes: int) -> float:
        # One slow link among fast ones shows only at its far end. The islands begin together, to within its latency.
        return transfers(num_bytes).max().item()

    transfers(8)
    start = time.perf_counter()
    # The island that came last waited for nobody.
    latency_s = min(transfers(8).min().item() for _ in range(2))
    num_bytes = _FIRST_BYTES
    while (seconds := transfer(num_bytes)) < _LONG_ENOUGH_S + 2 * latency_s and num_bytes < _MAX_BYTES:
        num_bytes *= 2 if seconds > 0.01 else 4
    # The first long one may have met a shaper with credit to spare; the second meets the steady rate. If neither is
    # long, the link is fast, and only a busy core can have slowed one of them.
    again = transfer(num_bytes)
    seconds = again if num_bytes < _MAX_BYTES else min(seconds, again)
    cost_s = _over_islands(link, [time.perf_counter() - start]).max().item()
    return LinkSpeed(num_bytes * (link.size - 1) / max(seconds - latency_s, seconds / 2), latency_s, cost_s)


def measure_codecs(link: Link, replica: Replica) -> CodecCosts:
    """Time whole exchanges, less the transfer, on a sample of the model's shapes."""
    shapes = {}
    size = 0
    for name, shape in reversed(replica.layout.shapes.items()):
        if size < _SAMPLE_VALUES:
            shapes[name] = (min(shape[0], 4096), *shape[1:]) if shape else shape
            size = FlatIndex(shapes).size
    layout = FlatIndex(shapes)
    device = replica.weights.device
    weights = torch.empty(size, device=device).uniform_(-1, 1)
    sample = Replica(layout, weights, torch.empty_like(weights), {})

    def exchange(policy: Delta) -> None:
        payload = policy.send(1, [])
        assert payload is not None
        policy.merge(1, [payload] * link.size, 0)

    def seconds(choice: SyncSettings) -> float:
        policy = Delta(sample, torch.zeros_like(weights), choice.make_codec(layout, device), 1, 0)
        return best_seconds(partial(exchange, policy), device, repeats=1) * replica.layout.size / size

    choices = [*DENSE_LADDER, low_rank(4, 4), low_rank(32, 4)]
    *dense_s, rank_4_s, rank_32_s = _over_islands(link, [seconds(choice) for choice in choices]).amax(0).tolist()
    per_rank_s = max(rank_32_s - rank_4_s, 0.0) / 28
    dense = {choice.codec: cost_s for choice, cost_s in zip(DENSE_LADDER, dense_s, strict=True)}
    return CodecCosts(dense, max(rank_4_s - 4 * per_rank_s, 0.0), per_rank_s)
