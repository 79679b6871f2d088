"""Islands that keep together. The real policy runs on a miniature of the model, and says what travels when."""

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
from atoll.sync.buckets import plan_buckets, span_of
from atoll.sync.presets import CODED, EXACT, FEDERATED, SyncSettings
from atoll.sync.reports import StepTiming
from atoll.sync.rounds.scheduler import RoundContext

_CPU = torch.device("cpu")
_SIDE = 64
_MINIATURE_ROWS = 1024
_CODING_PASSES, _SELECTING_PASSES, _MERGING_PASSES = 8, 60, 3
"""How often the weights go through memory to be coded, to find the largest, and to merge one message."""
_LONGEST_ROUND = 2000
_CODED_STEPS = 12
_CODED_ROWS = 12


class SimulatedIsland(NamedTuple):
    """Equal islands."""

    machine: Machine
    copies: int
    step_s: float
    overlap_s: float
    """During which gradients can travel."""
    relay_s: float
    """To bring the weights of a divided island to its first process, and back."""


@dataclass(frozen=True)
class SimulatedExchange:
    choice: SyncSettings
    step_s: float
    num_bytes: float
    """That an island sends in a mean step."""
    tracks: list[Track]


def exchange(
    work: StepWorkload, members: Sequence[SimulatedIsland], line: NetworkLink, wanted: SyncSettings | None
) -> SimulatedExchange:
    """With no choice `wanted`, as --sync auto would choose."""
    size = sum(member.copies for member in members)
    step_s = max(member.step_s for member in members)
    if work.optimizer == "zo":
        return SimulatedExchange(wanted or EXACT, step_s + 2 * line.latency_s, 0.0, [])
    layout = trained_layout(work)
    costs = _costs(min((member.machine for member in members), key=lambda each: each.product_flops), layout, size)
    if not (choice := wanted):
        auto = AutoSync(layout, size, costs, LinkSpeed(line.bytes_per_s, line.latency_s, 1.0))
        auto.observe(StepTiming(step_s, min(member.overlap_s for member in members), 0.0))
        choice = auto.choose()[0]
    if choice.kind in CODED:
        return _coded(choice, members, line, layout)
    # A site's round is priced as DiLoCo's: local steps, and then one exchange that nothing hides.
    driven = replace(choice, kind="streaming", fragments=1) if choice.kind in FEDERATED else choice
    return replace(_driven(work, driven, members, line, costs), choice=choice)


def trained_layout(work: StepWorkload) -> FlatIndex:
    """Matrices of one shape are stacked, which no codec's size depends on."""
    shape = work.shape
    stacks = Counter[tuple[int, int]]()
    for each in shape.matrices:
        for sides in ((work.lora, each.outer), (each.inner, work.lora)) if work.lora else ((each.inner, each.outer),):
            stacks[sides] += round(each.copies * shape.blocks)
    ends = dict.fromkeys(("embedding", "head")[: 2 - shape.is_tied], (shape.vocabulary, shape.width))
    inside = {f"{rows}x{columns}": (count, rows, columns) for (rows, columns), count in stacks.items() if count}
    loose = {"loose": (int(shape.loose_values),)} if shape.loose_values >= 1 and not work.lora else {}
    return FlatIndex({**(ends if work.trains_ends else {}), **inside, **loose})


def message_bytes(choice: SyncSettings, layout: FlatIndex) -> float:
    """For all of the model."""
    if choice.kind != "powersgd":
        return choice.make_codec(layout, _CPU).num_bytes
    groups, whole = find_matrices(layout, choice.rank)
    factors = sum(sum(group.counts) * choice.rank * (group.rows + group.columns) / 2 for group in groups)
    return 4 * (factors + sum(span.stop - span.start for span in whole))


def _costs(machine: Machine, layout: FlatIndex, size: int) -> CodecCosts:
    pass_s = 4 * layout.size / machine.memory_bytes_per_s
    dense_s = (_CODING_PASSES + _MERGING_PASSES * size) * pass_s
    dense = dict.fromkeys(("fp32", "e3m0", "sign", *(choice.codec for choice in DENSE_LADDER)), dense_s)
    sparse = dict.fromkeys(("topk", "mask"), _SELECTING_PASSES * pass_s)
    return CodecCosts(dense | sparse, _CODING_PASSES * pass_s, 4 * (1 + size) * layout.size / machine.product_flops)


def _miniature(work: StepWorkload) -> Replica:
    """With the model's blocks, and its share of weights outside them."""
    shape = work.shape
    outside = shape.vocabulary * shape.width * (2 - shape.is_tied) * work.trains_ends / work.trained
    rows = max(_MINIATURE_ROWS // shape.blocks, 4)
    ends = round(rows * shape.blocks * outside / max(1 - outside, 0.05))
    blocks = {f"blocks.{index}.weight": (rows, _SIDE) for index in range(shape.blocks)}
    layout = FlatIndex({**({"ends": (ends, _SIDE)} if ends else {}), **blocks})
    weights, gradients = torch.randn(2, layout.size, generator=torch.Generator().manual_seed(0))
    return Replica(layout, weights, gradients, {})


def _driven(
    work: StepWorkload, choice: SyncSettings, members: Sequence[SimulatedIsland], line: NetworkLink, costs: CodecCosts
) -> SimulatedExchange:
    layout = trained_layout(work)
    replica = _miniature(work)
    env = simpy.Environment()
    size = sum(member.copies for member in members)
    whole_bytes = message_bytes(choice, layout)
    # A very long round is shortened, and its steps count for more.
    scale = -(-max(choice.every, choice.delay) // _LONGEST_ROUND)
    short = replace(choice, every=-(-choice.every // scale), delay=choice.delay // scale)
    if short.kind == "streaming":
        short = replace(short, delay=min(short.delay, short.every - 1))
    policy = short.make_policy(replica, None)
    policy.begin_generation(0, size, same_members=False)
    # What is measured begins once everything is in flight, and lasts for whole rounds.
    warm = short.every * (2 + short.delay // short.every)
    steps = warm + max(warm, 8 // short.every * short.every)
    shares = dict[int, float]()
    for step in range(1, steps + 1):
        if (payload := policy.send(step, [])) is not None:
            shares[step] = payload.numel() / message_bytes(choice, replica.layout)
        elif policy.shared is None:
            shares[step] = 1.0
    is_exact = choice.kind == "exact"
    is_summed = is_exact or policy.sums
    copies = 2 * (size - 1) / size if is_summed else 1 if policy.pairs else size - 1
    trips = 2 * (size - 1) if is_summed else 1
    last_bucket = span_of(plan_buckets(layout)[-1], layout).stop / layout.size
    coding_s = 0.0 if is_exact else costs.of(replace(choice, codec="lowrank") if policy.sums else choice)
    arrived: defaultdict[int, list[simpy.Event]] = defaultdict(lambda: [env.event() for _ in members])
    spans: list[list[TimelineSpan]] = [[] for _ in range(2 * len(members))]
    ends: list[list[float]] = [[0.0] for _ in members]

    def busy(own: list[TimelineSpan], event: simpy.Event, kind: str) -> Generator[Any, Any, None]:
        start = env.now
        yield event
        own.append(TimelineSpan(start, env.now, kind))

    def send(index: int, link: simpy.Resource, step: int, share: float, is_last: bool) -> Generator[Any, Any, None]:
        with link.request() as turn:
            yield turn
            yield from busy(
                spans[2 * index + 1], env.timeout(share * whole_bytes * copies / line.bytes_per_s), "sending"
            )
        if is_last:
            yield env.timeout(trips * line.latency_s)
            arrived[step][index].succeed()

    def island(index: int, member: SimulatedIsland) -> Generator[Any, Any, None]:
        link = simpy.Resource(env)
        own = spans[2 * index]
        for step in range(1, steps + 1):
            share = shares.get(step, 0.0)
            toll_s = Transfer(0, share * whole_bytes * copies).toll_s(member.machine)
            # Exact gradients leave in buckets while backward runs, all but the last.
            early_s, early = (member.overlap_s, 1 - last_bucket) if is_exact and member.overlap_s else (0.0, 0.0)
            yield from busy(own, env.timeout(scale * member.step_s - early_s), "computing")
            if early:
                env.process(send(index, link, step, early, False))
            yield from busy(own, env.timeout(early_s + toll_s + share * (coding_s + member.relay_s)), "computing")
            if policy.delay and step - policy.delay in shares:
                yield from busy(own, env.all_of(arrived[step - policy.delay]), "waiting")
            if share:
                env.process(send(index, link, step, share - early, True))
                if not policy.delay:
                    yield from busy(own, env.all_of(arrived[step]), "waiting")
            ends[index].append(env.now)

    env.run(env.all_of([env.process(island(index, member)) for index, member in enumerate(members)]))
    counted = (steps - warm) * scale
    sent = sum(share for step, share in shares.items() if step > warm) * whole_bytes * copies
    names = (name for member in members for name in (member.machine.site or member.machine.name, "its link"))
    tracks = [Track(name, own) for name, own in zip(names, spans, strict=True)]
    return SimulatedExchange(choice, max(own[-1] - own[warm] for own in ends) / counted, sent / counted, tracks)


def _coded(
    choice: SyncSettings, members: Sequence[SimulatedIsland], line: NetworkLink, layout: FlatIndex
) -> SimulatedExchange:
    """The real referee, with no stalls: what the code costs when it is not needed. All islands get equal rows."""
    times = [member.step_s / _CODED_ROWS for member in members for _ in range(member.copies)]
    sent = 4.0 * layout.size * (len(times) - 1)
    rows = list(range(_CODED_ROWS * len(times)))
    exchange_s = sent / line.bytes_per_s + line.latency_s + max(member.relay_s for member in members)
    profile = DelayProfile(times, [[] for _ in times], exchange_s, 1.0)
    team = RoundContext(len(times), range(1, _CODED_STEPS + 1), _CODED_STEPS, lambda _: (rows, [1] * len(rows)))
    return SimulatedExchange(choice, seconds_under(choice, team, profile) / _CODED_STEPS, sent, [])
