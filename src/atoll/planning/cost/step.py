"""The time and memory of an island's step under one setup."""

import heapq
import math
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from atoll.core.memory_model import FP32_BYTES
from atoll.parallel.pipeline import formulas
from atoll.parallel.pipeline.formulas import EMBEDDED_TOGETHER
from atoll.planning.cost.block import PassTimes, block_cost, head_times
from atoll.planning.cost.links import NO_TRANSFER, Transfer, link_between
from atoll.planning.cost.memory import MemoryBreakdown, PipelineMemory, RankMemory
from atoll.planning.cost.setup import IslandHardware, Setup, StepWorkload
from atoll.planning.cost.sharding import sharding_traffic
from atoll.planning.hardware.machines import Machine, NetworkLink


@dataclass(frozen=True)
class StepCost:
    setup: Setup
    seconds: float
    parts: dict[str, float]
    """`seconds`, by what they are spent on."""
    memory: MemoryBreakdown
    """That of the rank which is nearest to its limit, or furthest beyond it."""
    limit_bytes: float
    stages: tuple[int, ...]
    """Each stage's number of blocks."""
    passes: tuple[PassTimes, ...]
    """By stage."""
    head: PassTimes
    """With a spread vocabulary, each rank's part."""
    hops: tuple[NetworkLink, ...]
    """The link from each stage to the next."""
    hop_bytes: float
    pipeline_s: float
    """The part of `seconds` from the first forward pass to the last backward pass."""
    num_bytes: float
    """What a mean rank sends."""

    @property
    def memory_bytes(self) -> float:
        return sum(self.memory)

    @property
    def memory_share(self) -> float:
        return self.memory_bytes / self.limit_bytes

    @property
    def fits(self) -> bool:
        return self.memory_bytes <= self.limit_bytes


class _UnitCost(NamedTuple):
    """A block or the head on one kind of machine, with its sharding traffic."""

    passes: PassTimes
    parts: dict[str, float]
    """The time of `passes`, by what it is spent on."""
    first_forward: Transfer
    """What is sent once in a step, overlapping the first forward pass."""
    last_backward: Transfer
    """What is sent once in a step, overlapping the last backward pass."""
    num_bytes: float
    """In a whole step."""


class _PipelineRank(NamedTuple):
    machine: Machine
    block: _UnitCost
    head: _UnitCost
    head_s: float
    """Zero if the rank has no part of the head."""
    memory: RankMemory


def step_cost(work: StepWorkload, island: IslandHardware, setup: Setup) -> StepCost:
    degrees = setup.degrees
    owners = setup.owners
    num_micro_batches = setup.num_micro_batches
    tokens = setup.mean_tokens(work, island)
    ranks = _pipeline_ranks(work, island, setup, tokens)
    machines = [rank.machine for rank in ranks]
    head = ranks[owners[-1]].head

    stages = setup.stages or balance_stages(
        work.shape.num_blocks,
        owners,
        block_s=tuple(sum(rank.block.passes) for rank in ranks),
        head_s=tuple(rank.head_s for rank in ranks),
        max_blocks=tuple(rank.memory.max_blocks(rank.machine.memory_bytes) for rank in ranks),
    )
    block_counts = [0] * degrees.pp
    passes = []
    for owner, count in zip(owners, stages, strict=True):
        block_counts[owner] += count
        forward_s, backward_s, weights_s = ranks[owner].block.passes
        passes.append(PassTimes(count * forward_s, count * backward_s, count * weights_s))
    if not setup.spread_vocabulary:
        passes[-1] = passes[-1]._replace(forward=passes[-1].forward + sum(head.passes))
    loaded_ranks = list(zip(ranks, block_counts, strict=True))

    hop_bytes = FP32_BYTES * tokens * work.shape.hidden_size / (degrees.tp if setup.sequence_parallel else 1)
    hops = tuple(_hop(island, setup, machines, source, target) for source, target in pairwise(owners))
    copying_s = Transfer(0, 2 * hop_bytes * len(hops) / degrees.pp).cpu_s(machines[0])
    rank_s = [count * sum(rank.block.passes) + rank.head_s + copying_s for rank, count in loaded_ranks]
    pipeline_s = _estimate_pipeline_s(setup, rank_s, hops, hop_bytes)
    embedding_s, embedding_bytes = _embedding_cost(work, island, setup, machines, head)

    parts = dict.fromkeys(("compute", "recompute", "tp", "cp", "ep", "gradients"), 0.0)
    units = [(rank.block, count) for rank, count in loaded_ranks] + [(head, setup.vocabulary_stages)]
    for unit, count in units:
        for name, seconds in unit.parts.items():
            parts[name] += seconds * count * num_micro_batches / degrees.pp
    parts["pipeline"] = max(pipeline_s - sum(parts.values()), 0.0)
    fullest = _fullest_of_each_machine(loaded_ranks)
    once_per_step_s = max(_once_per_step_s(work, island, setup, rank, count) for rank, count in fullest)
    parts["gradients"] += once_per_step_s + embedding_s
    parts["update"] = max(_optimizer_s(work, setup, rank.machine, count) for rank, count in fullest)
    if work.has_balance_loss and (num_micro_batches * degrees.pp > 1 or island.in_fleet):
        # An extra forward pass counts the router's load over the whole batch.
        forward_s = max(count * rank.block.passes.forward for rank, count in loaded_ranks)
        parts["balance"] = (num_micro_batches + (degrees.pp - 1) / setup.stages_per_rank) * forward_s

    memories = [(rank.memory.with_blocks(count), rank.machine.memory_bytes) for rank, count in loaded_ranks]
    memory, limit_bytes = max(memories, key=lambda pair: sum(pair[0]) / pair[1])
    num_bytes = sum(rank.block.num_bytes * count for rank, count in loaded_ranks) + head.num_bytes + embedding_bytes
    num_bytes += 2 * num_micro_batches * hop_bytes * sum(source != target for source, target in pairwise(owners))
    return StepCost(
        setup=setup,
        seconds=sum(parts.values()),
        parts=parts,
        memory=memory,
        limit_bytes=limit_bytes,
        stages=stages,
        passes=tuple(passes),
        head=head.passes,
        hops=hops,
        hop_bytes=hop_bytes,
        pipeline_s=pipeline_s,
        num_bytes=num_bytes / degrees.pp,
    )


@lru_cache(maxsize=1 << 12)
def balance_stages(
    num_blocks: int,
    owners: tuple[int, ...],
    block_s: tuple[float, ...],
    head_s: tuple[float, ...],
    max_blocks: tuple[float, ...],
) -> tuple[int, ...]:
    """Each stage's number of blocks, so that the slowest rank is as fast as memory allows. The last three are by rank.

    Every further block goes to the rank that would finish first. If none has room, to the one that overflows least.
    """
    pp = len(block_s)
    stages_per_rank = len(owners) // pp
    counts = [stages_per_rank] * pp

    def with_one_more(rank: int) -> tuple[float, float, int]:
        overflow = max(counts[rank] + 1 - max_blocks[rank], 0)
        return overflow, head_s[rank] + (counts[rank] + 1) * block_s[rank], -rank

    heap = sorted(map(with_one_more, range(pp)))
    for _ in range(num_blocks - len(owners)):
        rank = -heap[0][2]
        counts[rank] += 1
        heapq.heapreplace(heap, with_one_more(rank))

    stages = []
    stages_left = [stages_per_rank] * pp
    for rank in owners:
        size = -(-counts[rank] // stages_left[rank])
        stages.append(size)
        counts[rank] -= size
        stages_left[rank] -= 1
    return tuple(stages)


def update_bytes_per_weight(work: StepWorkload) -> float:
    """The gradient is cleared, measured and read. The weights and the optimizer state are read and written."""
    return FP32_BYTES * (3 + 2 * (1 + work.num_optimizer_states))


def _pipeline_ranks(work: StepWorkload, island: IslandHardware, setup: Setup, tokens: float) -> list[_PipelineRank]:
    ranks: list[_PipelineRank] = []
    for index, machine in enumerate(island.pipeline_machines(setup.degrees.pp)):
        if not ranks or machine is not ranks[-1].machine:
            block = _sharded_block_cost(work, island, setup, machine, tokens)
            head = _sharded_head_cost(work, island, setup, machine, tokens)
            memory = PipelineMemory(work, island, setup, machine)
        has_head = setup.spread_vocabulary or index == setup.owners[-1]
        ranks.append(_PipelineRank(machine, block, head, sum(head.passes) if has_head else 0.0, memory.of_rank(index)))
    return ranks


def _fullest_of_each_machine(loaded_ranks: list[tuple[_PipelineRank, int]]) -> list[tuple[_PipelineRank, int]]:
    """For each kind of machine, the rank with the most blocks."""
    ascending = sorted(loaded_ranks, key=lambda pair: pair[1])
    return list({id(rank.machine): (rank, count) for rank, count in ascending}.values())


def _sharded_block_cost(
    work: StepWorkload, island: IslandHardware, setup: Setup, machine: Machine, tokens: float
) -> _UnitCost:
    pp = setup.degrees.pp
    num_micro_batches = setup.num_micro_batches
    block = block_cost(work, island, setup, machine, tokens)
    traffic = sharding_traffic(work, island, setup, machine).block
    if work.is_zeroth_order:
        in_forward = traffic.gather.times(2)
        in_backward = NO_TRANSFER
    else:
        # Without a pipeline, the last block stays gathered for backward, and the first for the next forward pass.
        stays_gathered = 1 / work.shape.num_blocks if pp == 1 else 0.0
        in_forward = traffic.gather.times(1 - stays_gathered * (num_micro_batches - 1) / num_micro_batches)
        in_backward = traffic.regather.times(1 - stays_gathered) + traffic.reduce

    first_forward = traffic.refresh
    last_backward = traffic.final_reduce
    if setup.pipeline == "breadth-first" and pp > 1:
        # A stage is gathered once, and holds up the first micro-batch on every rank.
        num_waits = (pp + setup.chunks - 1) / setup.chunks
        num_bytes = (first_forward + last_backward + in_forward + in_backward).num_bytes
        first_forward = first_forward + in_forward.times(num_waits)
        last_backward = last_backward + traffic.regather.times(num_waits) + traffic.reduce
        in_forward = in_backward = NO_TRANSFER
    else:
        num_bytes = (first_forward + last_backward).num_bytes + num_micro_batches * (in_forward + in_backward).num_bytes

    forward_s, backward_s, weights_s = block.passes
    forward_wait_s = in_forward.exposed_s(forward_s, machine)
    backward_wait_s = in_backward.exposed_s(backward_s + weights_s, machine)
    passes = PassTimes(forward_s + forward_wait_s, backward_s + backward_wait_s, weights_s)
    parts = {"compute": block.compute_s, "recompute": block.recompute_s, "gradients": forward_wait_s + backward_wait_s}
    num_bytes += num_micro_batches * block.num_bytes
    return _UnitCost(passes, parts | block.waits, first_forward, last_backward, num_bytes)


def _sharded_head_cost(
    work: StepWorkload, island: IslandHardware, setup: Setup, machine: Machine, tokens: float
) -> _UnitCost:
    tp = setup.degrees.tp
    passes = head_times(work, machine, tokens, tp * setup.vocabulary_stages)
    traffic = sharding_traffic(work, island, setup, machine).embedding
    sharding = (traffic.gather + traffic.reduce).times(1 / setup.vocabulary_stages)
    all_reduce = island.links(machine, tp, 1).all_reduce(FP32_BYTES * tokens * work.shape.hidden_size)
    all_reduces = all_reduce.times(3 if setup.sequence_parallel else 2)
    sharding_s = sharding.exposed_s(sum(passes), machine)
    tp_s = all_reduces.exposed_s(0, machine)
    return _UnitCost(
        passes=passes._replace(forward=passes.forward + (sharding_s + tp_s)),
        parts={"compute": sum(passes), "gradients": sharding_s, "tp": tp_s},
        first_forward=traffic.refresh,
        last_backward=traffic.final_reduce,
        num_bytes=setup.num_micro_batches * (sharding + all_reduces).num_bytes,
    )


def _once_per_step_s(
    work: StepWorkload, island: IslandHardware, setup: Setup, rank: _PipelineRank, num_blocks: int
) -> float:
    """A rank's wait for what its blocks send once in a step."""
    block = rank.block
    traffic = sharding_traffic(work, island, setup, rank.machine).block
    forward_s = block.passes.forward
    backward_s = block.passes.backward + block.passes.weights
    uncovered_s = 0.0
    if setup.pipeline != "breadth-first":  # Each micro-batch's own collectives take their part of the overlap.
        forward_s = max(forward_s - traffic.gather.seconds, 0.0)
        backward_s = max(backward_s - (traffic.regather + traffic.reduce).seconds, 0.0)
        uncovered_s = (traffic.gather + traffic.reduce).seconds
    # The first block's weights have no compute to overlap with, and neither has its gradient.
    wait_s = block.first_forward.times(num_blocks).exposed_s((num_blocks - 1) * forward_s, rank.machine)
    wait_s += block.last_backward.times(num_blocks).exposed_s((num_blocks - 1) * backward_s, rank.machine)
    return wait_s + uncovered_s


def _optimizer_s(work: StepWorkload, setup: Setup, machine: Machine, num_blocks: int) -> float:
    degrees = setup.degrees
    shape = work.shape
    if work.lora_rank or degrees.pp * degrees.ep == 1:
        num_weights = work.num_trainable / degrees.tp / degrees.pp
    else:
        num_weights = num_blocks * (shape.dense_weights(degrees.tp) + shape.expert_weights(degrees.tp) / degrees.ep)
    bytes_per_weight = update_bytes_per_weight(work) / degrees.sharers
    if setup.gradient_shards < degrees.sharers:
        bytes_per_weight += FP32_BYTES / setup.gradient_shards
    matmul_s = work.update_flops / degrees.size / machine.matmul_flops
    return num_weights * bytes_per_weight / machine.memory_bytes_per_s + matmul_s


def _embedding_cost(
    work: StepWorkload, island: IslandHardware, setup: Setup, machines: list[Machine], head: _UnitCost
) -> tuple[float, float]:
    """The wait for the embedding, which comes before and after all else, and the bytes that it and the head send."""
    degrees = setup.degrees
    machine = machines[0]
    is_tied = work.shape.is_tied
    traffic = sharding_traffic(work, island, setup, machine).embedding
    once_per_step = traffic.refresh + traffic.final_reduce
    num_uses = math.ceil(setup.num_micro_batches / EMBEDDED_TOGETHER)
    transfer = (once_per_step + (traffic.gather + traffic.reduce).times(num_uses)).times(1 / setup.vocabulary_stages)
    seconds = transfer.exposed_s(0, machine)
    num_bytes = setup.vocabulary_stages * transfer.num_bytes

    head_is_elsewhere = setup.owners[0] != setup.owners[-1] and not setup.spread_vocabulary
    if head_is_elsewhere or not is_tied:
        num_bytes += once_per_step.num_bytes
    if not is_tied and degrees.pp == 1:
        seconds += once_per_step.exposed_s(sum(head.passes) / 2, machine)
    if is_tied and head_is_elsewhere and work.trains_embeddings:
        # The two copies of a tied embedding exchange their gradients.
        link = _hop(island, setup, machines, setup.owners[0], setup.owners[-1])
        gradient_bytes = FP32_BYTES * work.shape.embedding_weights / degrees.tp / degrees.sharers
        seconds += Transfer(gradient_bytes / link.bytes_per_s, gradient_bytes).exposed_s(0, machine)
        num_bytes += 2 * gradient_bytes
    return seconds, num_bytes


def _hop(island: IslandHardware, setup: Setup, machines: list[Machine], source: int, target: int) -> NetworkLink:
    """The link between two pipeline ranks."""
    if source == target:
        return NetworkLink(math.inf, 0.0)
    stage_size = setup.degrees.size // setup.degrees.pp
    machine = machines[source]
    first = min(source, target) * stage_size
    last = (max(source, target) + 1) * stage_size - 1
    if machines[target] is machine and first // island.ranks_per_machine == last // island.ranks_per_machine:
        return NetworkLink(machine.link_efficiency * machine.intra_node.bytes_per_s, machine.intra_node.latency_s)
    return link_between(island.cluster, machine, machines[target], stage_size)


def _estimate_pipeline_s(setup: Setup, rank_s: list[float], hops: tuple[NetworkLink, ...], hop_bytes: float) -> float:
    """A quick estimate, from each rank's time for a micro-batch. The best setups are then simulated."""
    pp = setup.degrees.pp
    num_micro_batches = setup.num_micro_batches
    chunks = setup.stages_per_rank
    if pp == 1:
        return num_micro_batches * rank_s[0]
    bubble = formulas.step_time(setup.pipeline, pp, num_micro_batches, setup.chunks) / (3 * chunks) - num_micro_batches
    if setup.pipeline == "zero-bubble" and setup.recompute:
        bubble += (pp - 1) / 6  # The part that can be deferred is a quarter, not a third.
    send_s = [hop_bytes / link.bytes_per_s for link in hops]
    round_trip_s = 2 * (sum(send_s) + sum(link.latency_s for link in hops))
    period_s = max(max(rank_s), chunks * max(send_s))
    if chunks == 1 and setup.pipeline not in ("breadth-first", "zero-bubble"):
        # A micro-batch must come back before the one that is a whole pipeline behind it begins.
        period_s = max(period_s, (sum(rank_s) + round_trip_s) / pp)
    return num_micro_batches * period_s + bubble * sum(rank_s) / pp + round_trip_s / chunks
