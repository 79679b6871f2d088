"""The time and memory of an island's step under one setup."""

import heapq
import math
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from atoll.parallel.pipeline import formulas
from atoll.parallel.pipeline.formulas import EMBEDDED_TOGETHER
from atoll.planning.cost.block import PassTimes, price_block, price_head
from atoll.planning.cost.links import Transfer, line_between
from atoll.planning.cost.memory import MemoryBreakdown, needs
from atoll.planning.cost.setup import IslandHardware, Setup, StepWorkload
from atoll.planning.cost.sharding import unit_moves
from atoll.planning.hardware.machines import Machine, NetworkLink


@dataclass(frozen=True)
class StepCost:
    setup: Setup
    seconds: float
    parts: dict[str, float]
    """Of `seconds`, by what they are spent on."""
    memory: MemoryBreakdown
    """Of the process that is nearest to its limit, or furthest beyond it."""
    limit_bytes: float
    stages: tuple[int, ...]
    passes: tuple[PassTimes, ...]
    """By stage."""
    head: PassTimes
    """With a spread vocabulary, each rank's part."""
    hops: tuple[NetworkLink, ...]
    """From each stage to the next."""
    hop_bytes: float
    pipeline_s: float
    """The part of `seconds` from the first pass to the last."""
    num_bytes: float
    """That a mean process sends."""

    @property
    def memory_bytes(self) -> float:
        return sum(self.memory)

    @property
    def fits(self) -> bool:
        return self.memory_bytes <= self.limit_bytes


class _Unit(NamedTuple):
    """A block or the head, on one kind of machine."""

    passes: PassTimes
    parts: dict[str, float]
    """These two are for each micro-batch."""
    first: Transfer
    last: Transfer
    """What moves once in a step, behind the first forward and behind the last backward."""
    num_bytes: float


def price_step(work: StepWorkload, island: IslandHardware, setup: Setup) -> StepCost:
    degrees = setup.degrees
    count = setup.batches
    owners = setup.owners
    places = island.places(setup.degrees.pp)
    tokens = setup.own_rows(island) * work.row / count / setup.row_parts
    chunks = len(owners) // degrees.pp
    kinds = {id(machine): machine for machine in places}
    units = {key: _units(work, island, setup, machine, tokens) for key, machine in kinds.items()}
    blocks, heads = ([units[id(machine)][index] for machine in places] for index in (0, 1))
    head = heads[owners[-1]]
    extras = [sum(heads[rank].passes) * (setup.spread or rank == owners[-1]) for rank in range(degrees.pp)]
    by_rank = {key: needs(work, island, setup, machine) for key, machine in kinds.items()}
    wants = [by_rank[id(machine)](rank) for rank, machine in enumerate(places)]
    rooms = [(m.memory_bytes - sum(want.fixed)) // sum(want.per_block) for m, want in zip(places, wants, strict=True)]
    stages = setup.stages or cut(
        work.shape.blocks, owners, *map(tuple, ([sum(b.passes) for b in blocks], extras, rooms))
    )
    held = [0] * degrees.pp
    for rank, size in zip(owners, stages, strict=True):
        held[rank] += size
    passes = [
        PassTimes(*(size * each for each in blocks[rank].passes)) for rank, size in zip(owners, stages, strict=True)
    ]
    if not setup.spread:
        passes[-1] = passes[-1]._replace(forward=passes[-1].forward + sum(head.passes))

    hop_bytes = 4 * tokens * work.shape.width / (degrees.tp if setup.sequence else 1)
    hops = tuple(_hop(island, setup, places, *pair) for pair in pairwise(owners))
    toll_s = Transfer(0, 2 * hop_bytes * len(hops) / degrees.pp).toll_s(places[0])
    loads = [size * sum(block.passes) + extra + toll_s for size, block, extra in zip(held, blocks, extras, strict=True)]
    pipeline_s = _pipeline_s(setup, loads, hops, hop_bytes)
    once_s, update_s = (
        max(each)
        for each in zip(
            *{_around(work, island, setup, m, b, n) for m, b, n in _distinct(places, blocks, held)}, strict=True
        )
    )
    ends_s, ends_bytes = _ends(work, island, setup, places, head, tokens)

    parts = dict.fromkeys(("compute", "recompute", "tp", "cp", "ep", "gradients"), 0.0)
    for unit, times in (*zip(blocks, held, strict=True), (head, degrees.pp if setup.spread else 1)):
        for name, seconds in unit.parts.items():
            parts[name] += seconds * times * count / degrees.pp
    parts["pipeline"] = max(pipeline_s - sum(parts.values()), 0.0)
    parts["gradients"] += once_s + ends_s
    parts["update"] = update_s
    if work.balances and (count * degrees.pp > 1 or island.in_fleet):
        forward_s = max(size * block.passes.forward for size, block in zip(held, blocks, strict=True))
        parts["balance"] = (count + (degrees.pp - 1) / chunks) * forward_s

    memories = [want.of(size) for want, size in zip(wants, held, strict=True)]
    tightest = max(range(degrees.pp), key=lambda rank: sum(memories[rank]) / places[rank].memory_bytes)
    sent = sum(block.num_bytes * size for block, size in zip(blocks, held, strict=True)) + head.num_bytes + ends_bytes
    sent += 2 * count * hop_bytes * sum(a != b for a, b in pairwise(owners))
    return StepCost(
        setup,
        sum(parts.values()),
        parts,
        memories[tightest],
        places[tightest].memory_bytes,
        stages,
        tuple(passes),
        head.passes,
        hops,
        hop_bytes,
        pipeline_s,
        sent / degrees.pp,
    )


@lru_cache(maxsize=1 << 12)
def cut(
    blocks: int, owners: tuple[int, ...], costs: tuple[float, ...], extras: tuple[float, ...], rooms: tuple[float, ...]
) -> tuple[int, ...]:
    """Each stage's blocks, so that the slowest rank is as quick as their `rooms` for blocks allow.

    Every further block goes to the rank that would end first. If none has room, to the one that overflows least.
    """
    chunks = len(owners) // len(costs)
    held = [chunks] * len(costs)

    def offer(rank: int) -> tuple[float, float, int]:
        return max(held[rank] + 1 - rooms[rank], 0), extras[rank] + (held[rank] + 1) * costs[rank], -rank

    offers = sorted(map(offer, range(len(costs))))
    for _ in range(blocks - len(owners)):
        held[rank := -offers[0][2]] += 1
        heapq.heapreplace(offers, offer(rank))
    stages = []
    left = [chunks] * len(costs)
    for rank in owners:
        stages.append(size := -(-held[rank] // left[rank]))
        held[rank], left[rank] = held[rank] - size, left[rank] - 1
    return tuple(stages)


def _distinct(places: list[Machine], blocks: list[_Unit], held: list[int]) -> list[tuple[Machine, _Unit, int]]:
    """Each kind of machine, with the most blocks that it holds."""
    ranks = sorted(range(len(held)), key=held.__getitem__)
    return list({id(places[rank]): (places[rank], blocks[rank], held[rank]) for rank in ranks}.values())


def _units(
    work: StepWorkload, island: IslandHardware, setup: Setup, machine: Machine, tokens: float
) -> tuple[_Unit, _Unit]:
    degrees = setup.degrees
    count = setup.batches
    is_zo = work.optimizer == "zo"
    block, (moves, end) = price_block(work, island, setup, machine, tokens), unit_moves(work, island, setup, machine)
    # The last block stays whole for backward, and the first for the next forward.
    staying = (degrees.pp == 1 and not is_zo) / work.shape.blocks
    there = moves.gather.times(1 + is_zo - staying * (count - 1) / count)
    back = Transfer() if is_zo else moves.regather.times(1 - staying) + moves.add
    first = moves.refresh
    last = moves.last_add
    if setup.pipeline == "breadth-first" and degrees.pp > 1:
        # A stage is gathered once, and holds up the first micro-batch on every rank.
        crossings = (degrees.pp + setup.chunks - 1) / setup.chunks
        sent = (first + last + there + back).num_bytes
        first = first + there.times(crossings)
        last = last + moves.regather.times(crossings) + moves.add
        there = back = Transfer()
    else:
        sent = (first + last).num_bytes + count * (there + back).num_bytes
    forward_s, backward_s, weights_s = block.passes
    waits = there.beyond(forward_s, machine), back.beyond(backward_s + weights_s, machine)
    passes = PassTimes(forward_s + waits[0], backward_s + waits[1], weights_s)
    parts = {"compute": block.useful_s, "recompute": block.recompute_s, "gradients": sum(waits), **block.waits}
    inner = _Unit(passes, parts, first, last, sent + count * block.num_bytes)

    share = degrees.pp if setup.spread else 1
    head = price_head(work, machine, tokens, degrees.tp * share)
    use = (end.gather + end.add).times(1 / share)
    borders = island.team(machine, degrees.tp, 1).all_reduce(4 * tokens * work.shape.width).times(2 + setup.sequence)
    waits = use.beyond(sum(head), machine), borders.beyond(0, machine)
    parts = {"compute": sum(head), "gradients": waits[0], "tp": waits[1]}
    outer = _Unit(
        head._replace(forward=head.forward + sum(waits)),
        parts,
        end.refresh,
        end.last_add,
        count * (use + borders).num_bytes,
    )
    return inner, outer


def _around(
    work: StepWorkload, island: IslandHardware, setup: Setup, machine: Machine, block: _Unit, held: int
) -> tuple[float, float]:
    """For a rank: the wait for what moves once in a step, and the update."""
    degrees, shape, (moves, _) = setup.degrees, work.shape, unit_moves(work, island, setup, machine)
    busy = (moves.gather, moves.regather + moves.add) if setup.pipeline != "breadth-first" else (Transfer(), Transfer())
    lengths = block.passes.forward, block.passes.backward + block.passes.weights
    once_s = 0.0
    for once, usual, length_s in zip((block.first, block.last), busy, lengths, strict=True):
        # The first block's weights have nothing to hide behind, and neither has its gradient.
        once_s += once.times(held).beyond((held - 1) * max(length_s - usual.seconds, 0.0), machine)
    once_s += (moves.gather + moves.add).seconds * (setup.pipeline != "breadth-first")

    values = held * (shape.values(degrees.tp, False) + shape.values(degrees.tp, True) / degrees.ep)
    values = work.trained / degrees.tp / degrees.pp if work.lora or degrees.pp * degrees.ep == 1 else values
    # The gradient is cleared, measured and read. The weights and the moments are read and written.
    moved = (20 + 8 * work.moments) / degrees.sharers + 4 / setup.gradient_shards * (
        setup.gradient_shards < degrees.sharers
    )
    return once_s, values * moved / machine.memory_bytes_per_s


def _ends(
    work: StepWorkload, island: IslandHardware, setup: Setup, places: list[Machine], head: _Unit, tokens: float
) -> tuple[float, float]:
    """The wait for the embedding, which comes before and after all else, and the bytes of both ends."""
    degrees = setup.degrees
    machine = places[0]
    is_tied = work.shape.is_tied
    end = unit_moves(work, island, setup, machine)[1]
    share = degrees.pp if setup.spread else 1
    once = end.refresh + end.last_add
    moved = (once + (end.gather + end.add).times(math.ceil(setup.batches / EMBEDDED_TOGETHER))).times(1 / share)
    are_apart = setup.owners[0] != setup.owners[-1] and not setup.spread
    sent = share * moved.num_bytes + once.num_bytes * (are_apart or not is_tied)
    seconds = moved.beyond(0, machine) + (
        0 if is_tied or degrees.pp > 1 else once.beyond(sum(head.passes) / 2, machine)
    )
    if is_tied and are_apart and work.trains_ends:
        line = _hop(island, setup, places, setup.owners[0], setup.owners[-1])
        twins = 4 * work.shape.vocabulary * work.shape.width / degrees.tp / degrees.sharers
        seconds = seconds + Transfer(twins / line.bytes_per_s, twins).beyond(0, machine)
        sent = sent + 2 * twins
    return seconds, sent


def _hop(island: IslandHardware, setup: Setup, places: list[Machine], source: int, target: int) -> NetworkLink:
    ranks = setup.degrees.size // setup.degrees.pp
    machine = places[source]
    if source == target:
        return NetworkLink(math.inf, 0.0)
    first = min(source, target) * ranks
    last = (max(source, target) + 1) * ranks - 1
    if places[target] is machine and first // island.per_machine == last // island.per_machine:
        return NetworkLink(machine.link_share * machine.inside.bytes_per_s, machine.inside.latency_s)
    return line_between(island.cluster, machine, places[target], ranks)


def _pipeline_s(setup: Setup, loads: list[float], hops: tuple[NetworkLink, ...], hop_bytes: float) -> float:
    """A quick estimate, from each rank's time for a micro-batch. The simulator has the last word."""
    ranks = len(loads)
    count = setup.batches
    chunks = len(setup.owners) // len(loads)
    if ranks == 1:
        return count * loads[0]
    idle = formulas.length(setup.pipeline, ranks, count, setup.chunks) / (3 * chunks) - count
    if setup.pipeline == "zero-bubble" and setup.recompute:
        idle += (ranks - 1) / 6  # The part that can be put off is a quarter, not a third.
    sending = [hop_bytes / line.bytes_per_s for line in hops]
    trips_s = 2 * (sum(sending) + sum(line.latency_s for line in hops))
    # With one stage on each rank, a micro-batch must come back before the one that is a whole pipeline behind begins.
    period_s = max(max(loads), chunks * max(sending))
    if setup.pipeline != "breadth-first":
        period_s = max(period_s, (sum(loads) + trips_s) / ranks * (chunks == 1 and setup.pipeline != "zero-bubble"))
    return count * period_s + idle * sum(loads) / ranks + trips_s / chunks
