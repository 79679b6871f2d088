"""Timings of the link and the codecs for `--sync auto`. They are collectives, and all islands get the same figures."""

import time
from functools import partial

import torch

from atoll.core.device import best_seconds
from atoll.core.flat_index import FlatIndex
from atoll.net.collectives.link import Link
from atoll.net.link_timing import grow_transfer, without_latency
from atoll.sync.auto import DENSE_LADDER, CodecCosts, LinkSpeed, low_rank
from atoll.sync.base import Replica
from atoll.sync.delta import Delta
from atoll.sync.presets import SyncSettings

_FIRST_BYTES = 2**13
_MAX_BYTES = 2**23
_LONG_ENOUGH_S = 0.1
_SAMPLE_VALUES = 2**22
_MAX_SAMPLE_ROWS = 4096


def _gather(link: Link, values: list[float]) -> torch.Tensor:
    """One row for each island."""
    return torch.stack(link.all_gather(torch.tensor(values, dtype=torch.float64)).wait())


def measure_link(link: Link) -> LinkSpeed:
    """Time all-gathers of growing size."""

    def seconds_by_island(num_bytes: int) -> torch.Tensor:
        # Random, since a tunnel may compress.
        pending = link.all_gather(torch.empty(num_bytes // 8, dtype=torch.int64).random_())
        pending.wait()
        return _gather(link, [pending.seconds])

    def time_transfer(num_bytes: int) -> float:
        # One slow link among fast ones shows only at its far end. The islands begin together, to within its latency.
        return seconds_by_island(num_bytes).max().item()

    seconds_by_island(8)  # A warm-up, which also lines the islands up.
    start = time.perf_counter()
    # The island that came last waited for nobody.
    latency_s = min(seconds_by_island(8).min().item() for _ in range(2))
    num_bytes, first_s = grow_transfer(time_transfer, _FIRST_BYTES, _MAX_BYTES, _LONG_ENOUGH_S + 2 * latency_s)
    # The first long one may have met a shaper with credit to spare; the second meets the steady rate. If neither is
    # long, the link is fast, and only a busy core can have slowed one of them.
    second_s = time_transfer(num_bytes)
    seconds = second_s if num_bytes < _MAX_BYTES else min(first_s, second_s)
    cost_s = _gather(link, [time.perf_counter() - start]).max().item()
    bytes_per_s = num_bytes * (link.size - 1) / without_latency(seconds, latency_s)
    return LinkSpeed(bytes_per_s, latency_s, cost_s)


def _sample_of(index: FlatIndex) -> FlatIndex:
    """The model's last tensors, with their rows capped, until there are enough values to time."""
    shapes = {}
    for name, shape in reversed(index.shapes.items()):
        shapes[name] = (min(shape[0], _MAX_SAMPLE_ROWS), *shape[1:]) if shape else shape
        if FlatIndex(shapes).size >= _SAMPLE_VALUES:
            break
    return FlatIndex(shapes)


def measure_codecs(link: Link, replica: Replica) -> CodecCosts:
    """Time whole exchanges, less the transfer, on a sample of the model's shapes."""
    layout = _sample_of(replica.layout)
    size = layout.size
    device = replica.weights.device
    weights = torch.empty(size, device=device).uniform_(-1, 1)
    sample = Replica(layout, weights, torch.empty_like(weights), {})

    def exchange(policy: Delta) -> None:
        payload = policy.send(1, [])
        assert payload is not None
        policy.merge(1, [payload] * link.size, 0)

    def time_codec(choice: SyncSettings) -> float:
        policy = Delta(sample, torch.zeros_like(weights), choice.make_codec(layout, device), 1, 0)
        return best_seconds(partial(exchange, policy), device, repeats=1) * replica.layout.size / size

    choices = [*DENSE_LADDER, low_rank(4, 4), low_rank(32, 4)]
    slowest_s = _gather(link, [time_codec(choice) for choice in choices]).amax(0).tolist()
    *dense_s, rank_4_s, rank_32_s = slowest_s
    # The cost of low-rank compression is taken to be linear in its rank.
    per_rank_s = max(rank_32_s - rank_4_s, 0.0) / (32 - 4)
    dense = {choice.codec: cost_s for choice, cost_s in zip(DENSE_LADDER, dense_s, strict=True)}
    return CodecCosts(dense, max(rank_4_s - 4 * per_rank_s, 0.0), per_rank_s)
