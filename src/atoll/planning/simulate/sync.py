"""Simulates synchronization between islands. The real policy, on a miniature model, says what is sent when."""

from collections import Counter, defaultdict
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import simpy
import torch

from atoll.codecs.matrices import find_matrices
from atoll.core.flat_index import FlatIndex
from atoll.methods.gradient_coding.replay import DelayProfile
from atoll.methods.gradient_coding.tuning import seconds_under
from atoll.planning.cost.links import Transfer
from atoll.planning.cost.setup import StepWorkload
from atoll.planning.hardware.machines import Machine, NetworkLink
from atoll.planning.simulate.timeline import TimelineSpan, Track
from atoll.sync.auto import DENSE_LADDER, AutoSync, CodecCosts, LinkSpeed
from atoll.sync.base import Replica
from atoll.sync.buckets import bucket_span, plan_buckets
from atoll.sync.presets import CODED, EXACT, FEDERATED, SyncSettings
from atoll.sync.reports import StepTiming
from atoll.sync.rounds.scheduler import RoundContext

_CPU = torch.device("cpu")
_MINIATURE_COLUMNS = 64
_MINIATURE_ROWS = 1024
# How often the weights go through memory to be encoded, to select the largest, and to merge one message.
_ENCODE_PASSES = 8
_SELECT_PASSES = 60
_MERGE_PASSES = 3
_MAX_ROUND_STEPS = 2000
_CODED_STEPS = 12
_CODED_SAMPLES = 12


class SimulatedIsland(NamedTuple):
    """One kind of island, of which a fleet has `replicas`."""

    machine: Machine
    replicas: int
    step_s: float
    overlap_s: float
    """The part of a step during which gradients can be sent."""
    relay_s: float
    """The time to bring a sharded island's weights to its first rank, and back."""


@dataclass(frozen=True)
class SimulatedExchange:
    settings: SyncSettings
    step_s: float
    num_bytes: float
    """What an island sends in a mean step."""
    tracks: list[Track]


@dataclass(frozen=True)
class _Traffic:
    """What a policy makes each island send."""

    shares: dict[int, float]
    """By step, the share of the model that is sent."""
    delay: int
    """For how many steps a message may be in flight."""
    num_steps: int
    warmup_steps: int
    step_scale: int
    """How many real steps a simulated one stands for."""
    model_bytes: float
    """What an island sends to all its peers for the whole model."""
    latency_hops: int
    encode_s: float
    early_share: float
    """The share that can be sent while the backward pass runs."""


def simulate_exchange(
    work: StepWorkload, islands: Sequence[SimulatedIsland], link: NetworkLink, settings: SyncSettings | None
) -> SimulatedExchange:
    """Without `settings`, they are chosen as --sync auto would."""
    num_islands = sum(island.replicas for island in islands)
    step_s = max(island.step_s for island in islands)
    if work.is_zeroth_order:
        return SimulatedExchange(settings or EXACT, step_s + 2 * link.latency_s, 0.0, [])
    layout = trained_layout(work)
    slowest = min((island.machine for island in islands), key=lambda machine: machine.matmul_flops)
    costs = _codec_costs(slowest, layout, num_islands)
    if not settings:
        auto = AutoSync(layout, num_islands, costs, LinkSpeed(link.bytes_per_s, link.latency_s, 1.0))
        auto.observe(StepTiming(step_s, min(island.overlap_s for island in islands), 0.0))
        settings = auto.choose()[0]
    if settings.kind in CODED:
        return _simulate_gradient_coding(settings, islands, link, layout)
    # A federated round costs what DiLoCo's does: local steps, and then one exchange that nothing hides.
    equivalent = replace(settings, kind="streaming", fragments=1) if settings.kind in FEDERATED else settings
    return _simulate_traffic(settings, _record_traffic(work, equivalent, num_islands, costs), islands, link)


def trained_layout(work: StepWorkload) -> FlatIndex:
    """Matrices of one shape are stacked, which no codec's size depends on."""
    shape = work.shape
    rank = work.lora_rank
    tensors: dict[str, tuple[int, ...]] = {}
    if work.trains_embeddings:
        tensors["embedding"] = (shape.vocab_size, shape.hidden_size)
        if not shape.is_tied:
            tensors["head"] = tensors["embedding"]
    counts = Counter[tuple[int, int]]()
    for matrix in shape.matrices:
        trained = [(rank, matrix.outer), (matrix.inner, rank)] if rank else [(matrix.inner, matrix.outer)]
        for dimensions in trained:
            counts[dimensions] += round(matrix.count * shape.num_blocks)
    tensors |= {f"{rows}x{columns}": (count, rows, columns) for (rows, columns), count in counts.items() if count}
    if shape.other_weights >= 1 and not rank:
        tensors["other"] = (int(shape.other_weights),)
    return FlatIndex(tensors)


def message_bytes(settings: SyncSettings, layout: FlatIndex) -> float:
    """For the whole model."""
    if settings.kind != "powersgd":
        return settings.make_codec(layout, _CPU).num_bytes
    groups, uncompressed = find_matrices(layout, settings.rank)
    factors = sum(sum(group.counts) * settings.rank * (group.rows + group.columns) / 2 for group in groups)
    return 4 * (factors + sum(span.stop - span.start for span in uncompressed))


def _codec_costs(machine: Machine, layout: FlatIndex, num_islands: int) -> CodecCosts:
    pass_s = 4 * layout.size / machine.memory_bytes_per_s
    dense_s = (_ENCODE_PASSES + _MERGE_PASSES * num_islands) * pass_s
    dense = dict.fromkeys(("fp32", "e3m0", "sign", *(settings.codec for settings in DENSE_LADDER)), dense_s)
    sparse = dict.fromkeys(("topk", "mask"), _SELECT_PASSES * pass_s)
    per_rank_s = 4 * (1 + num_islands) * layout.size / machine.matmul_flops
    return CodecCosts(dense | sparse, _ENCODE_PASSES * pass_s, per_rank_s)


def _miniature(work: StepWorkload) -> Replica:
    """A tiny model with as many blocks as the real one, and the same share of its weights outside them."""
    shape = work.shape
    rows = max(_MINIATURE_ROWS // shape.num_blocks, 4)
    outside_share = shape.embedding_and_head_weights / work.num_trainable if work.trains_embeddings else 0.0
    outside_rows = round(rows * shape.num_blocks * outside_share / max(1 - outside_share, 0.05))
    tensors: dict[str, tuple[int, ...]] = {"embeddings": (outside_rows, _MINIATURE_COLUMNS)} if outside_rows else {}
    tensors |= {f"blocks.{index}.weight": (rows, _MINIATURE_COLUMNS) for index in range(shape.num_blocks)}
    layout = FlatIndex(tensors)
    weights, gradients = torch.randn(2, layout.size, generator=torch.Generator().manual_seed(0))
    return Replica(layout, weights, gradients, {})


def _record_traffic(work: StepWorkload, settings: SyncSettings, num_islands: int, costs: CodecCosts) -> _Traffic:
    """Runs the real policy on the miniature."""
    # A very long round is shortened, and its steps count for more.
    step_scale = -(-max(settings.every, settings.delay) // _MAX_ROUND_STEPS)
    short = replace(settings, every=-(-settings.every // step_scale), delay=settings.delay // step_scale)
    if short.kind == "streaming":
        short = replace(short, delay=min(short.delay, short.every - 1))
    replica = _miniature(work)
    policy = short.make_policy(replica, None)
    policy.begin_generation(0, num_islands, same_members=False)

    # What is measured begins once everything is in flight, and lasts for whole rounds.
    warmup_steps = short.every * (2 + short.delay // short.every)
    num_steps = warmup_steps + max(warmup_steps, 8 // short.every * short.every)
    shares = {}
    for step in range(1, num_steps + 1):
        payload = policy.send(step, [])
        if payload is not None:
            shares[step] = payload.numel() / message_bytes(settings, replica.layout)
        elif policy.shared is None:
            shares[step] = 1.0

    layout = trained_layout(work)
    is_exact = settings.kind == "exact"
    if is_exact or policy.sums:  # A ring all-reduce.
        num_messages = 2 * (num_islands - 1) / num_islands
        latency_hops = 2 * (num_islands - 1)
    else:
        num_messages = 1 if policy.pairs else num_islands - 1
        latency_hops = 1
    if is_exact:  # All buckets but the last leave during the backward pass.
        encode_s = 0.0
        early_share = 1 - bucket_span(plan_buckets(layout)[-1], layout).stop / layout.size
    else:
        encode_s = costs.of(replace(settings, codec="lowrank") if policy.sums else settings)
        early_share = 0.0
    return _Traffic(
        shares=shares,
        delay=policy.delay,
        num_steps=num_steps,
        warmup_steps=warmup_steps,
        step_scale=step_scale,
        model_bytes=message_bytes(settings, layout) * num_messages,
        latency_hops=latency_hops,
        encode_s=encode_s,
        early_share=early_share,
    )


def _simulate_traffic(
    settings: SyncSettings, traffic: _Traffic, islands: Sequence[SimulatedIsland], link: NetworkLink
) -> SimulatedExchange:
    env = simpy.Environment()
    delivered: defaultdict[int, list[simpy.Event]] = defaultdict(lambda: [env.event() for _ in islands])
    uplinks = [simpy.Resource(env) for _ in islands]
    island_spans: list[list[TimelineSpan]] = [[] for _ in islands]
    link_spans: list[list[TimelineSpan]] = [[] for _ in islands]
    step_ends = [[0.0] for _ in islands]

    def record(spans: list[TimelineSpan], event: simpy.Event, kind: str) -> Generator[Any, Any, None]:
        start = env.now
        yield event
        spans.append(TimelineSpan(start, env.now, kind))

    def send(index: int, step: int, share: float, is_last: bool) -> Generator[Any, Any, None]:
        with uplinks[index].request() as turn:
            yield turn
            yield from record(link_spans[index], env.timeout(share * traffic.model_bytes / link.bytes_per_s), "sending")
        if is_last:
            yield env.timeout(traffic.latency_hops * link.latency_s)
            delivered[step][index].succeed()

    def train(index: int, island: SimulatedIsland) -> Generator[Any, Any, None]:
        spans = island_spans[index]
        early_share = traffic.early_share if island.overlap_s else 0.0
        overlap_s = island.overlap_s if early_share else 0.0
        for step in range(1, traffic.num_steps + 1):
            share = traffic.shares.get(step, 0.0)
            copying_s = Transfer(0, share * traffic.model_bytes).cpu_s(island.machine)
            preparing_s = share * (traffic.encode_s + island.relay_s)
            yield from record(spans, env.timeout(traffic.step_scale * island.step_s - overlap_s), "computing")
            if early_share:
                env.process(send(index, step, early_share, is_last=False))
            yield from record(spans, env.timeout(overlap_s + copying_s + preparing_s), "computing")
            if traffic.delay and step - traffic.delay in traffic.shares:
                yield from record(spans, env.all_of(delivered[step - traffic.delay]), "waiting")
            if share:
                env.process(send(index, step, share - early_share, is_last=True))
                if not traffic.delay:
                    yield from record(spans, env.all_of(delivered[step]), "waiting")
            step_ends[index].append(env.now)

    env.run(env.all_of([env.process(train(index, island)) for index, island in enumerate(islands)]))
    num_measured = (traffic.num_steps - traffic.warmup_steps) * traffic.step_scale
    measured_s = max(ends[-1] - ends[traffic.warmup_steps] for ends in step_ends)
    models_sent = sum(share for step, share in traffic.shares.items() if step > traffic.warmup_steps)
    tracks = []
    for island, computing, sending in zip(islands, island_spans, link_spans, strict=True):
        tracks += [Track(island.machine.site or island.machine.name, computing), Track("its link", sending)]
    num_bytes = models_sent * traffic.model_bytes / num_measured
    return SimulatedExchange(settings, measured_s / num_measured, num_bytes, tracks)


def _simulate_gradient_coding(
    settings: SyncSettings, islands: Sequence[SimulatedIsland], link: NetworkLink, layout: FlatIndex
) -> SimulatedExchange:
    """The real round scheduler with no stragglers, which gives the code's overhead. All islands get equal batches."""
    sample_s = [island.step_s / _CODED_SAMPLES for island in islands for _ in range(island.replicas)]
    num_islands = len(sample_s)
    num_bytes = 4.0 * layout.size * (num_islands - 1)
    exchange_s = num_bytes / link.bytes_per_s + link.latency_s + max(island.relay_s for island in islands)
    profile = DelayProfile(sample_s, [[] for _ in sample_s], exchange_s, 1.0)
    samples = list(range(_CODED_SAMPLES * num_islands))
    steps = range(1, _CODED_STEPS + 1)
    context = RoundContext(num_islands, steps, _CODED_STEPS, lambda _: (samples, [1] * len(samples)))
    return SimulatedExchange(settings, seconds_under(settings, context, profile) / _CODED_STEPS, num_bytes, [])
