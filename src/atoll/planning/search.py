"""The fastest setups of an island that fit its memory.

An option that the user has given is kept. The others stay at `train`'s defaults unless changing them gains 5%, or is
needed to fit.
"""

import heapq
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import product

from atoll.config.layout import Degrees
from atoll.config.train import TrainConfig
from atoll.core.errors import UserError
from atoll.parallel.pipeline import formulas
from atoll.parallel.pipeline.presets import owners
from atoll.planning.cost.block import price_block, price_head
from atoll.planning.cost.memory import needs
from atoll.planning.cost.setup import IslandHardware, Setup, StepWorkload
from atoll.planning.cost.step import StepCost, price_step
from atoll.planning.simulate.pipeline import simulated
from atoll.training.executors.sharded import flags
from atoll.training.micro_batches import pass_tokens, wanted_batches

_GAIN = 1.05
_SCHEDULES = (("zero-bubble", 1), ("1f1b", 1), ("v-half", 2), *product(("interleaved", "breadth-first"), (2, 4)))
_SHORTEST_PART = 1024
"""Of a row under `cp`."""
_MAX_TRIED = 64
"""Families of layouts, once enough fit. They are tried in the order of a bound on their time."""


def refusal(work: StepWorkload, island: IslandHardware, config: TrainConfig, degrees: Degrees) -> str | None:
    """Why `train` would not take the layout there, as a clause."""
    shape = work.shape
    stages = len(owners(*_asked_schedule(config, degrees)[:1], degrees.pp, config.pipeline_chunks or 2))
    if degrees.tp > shape.most_tp:
        return f"the model cannot be split by tp into more than {shape.most_tp} parts"
    if stages > shape.blocks:
        return f"the model has only {shape.blocks} blocks for {stages} stages"
    if degrees.ep > max(shape.experts, 1):
        return f"the model has {f'only {shape.experts}' if shape.experts else 'no'} experts that ep can divide"
    if degrees.cp > 1 and not work.packs:
        return "cp needs rows that can be packed, and no dropout, which --no-dropout turns off"
    if len(island.places(degrees.pp)) < degrees.pp:
        return "machines of different kinds or sites must be different stages of pp, or different islands"
    if degrees.tp > 1 and config.overlap == "ladder" and not (config.ladder or config.trust_remote_code):
        return "--overlap ladder needs --ladder"
    if config.overlap in ("halves", "tiles") and not (work.packs and (shape.is_fused or config.overlap == "halves")):
        return f"--overlap {config.overlap} does not work with this model, or with its dropout"
    if config.cp_method == "ulysses" and degrees.cp > max(shape.heads // degrees.tp, 1):
        return "--cp-method ulysses needs a head for each process of cp"
    if config.cp_states == "gather" and math.isclose(sum(share for _, share in shape.windows), 1):
        return "the model has no linear attention for --cp-states"
    if (given := flags.numbers(config.stages or "")) and (len(given), sum(given)) != (stages, shape.blocks):
        return f"--stages must share {shape.blocks} blocks among {stages} stages"
    if config.stages and not given:
        return "--stages must be whole numbers from 1"
    return None


def rank_layouts(work: StepWorkload, island: IslandHardware, config: TrainConfig, top: int) -> list[StepCost]:
    """The fastest first. If none fits, the one that needs least, alone.

    A family's layouts differ only in how `dp` and `fsdp` share the copies. The one that shards most speaks for it.
    """
    members = {family: _members(work, island, config, family) for family in _families(work, island)}
    firsts = [first for own in members.values() if (first := next(own, None))]
    if not firsts:
        # The layout that suits most of the options gives the likeliest reason.
        degrees = min(members, key=lambda each: (len(flags.meaningless(config, each)), -each.fsdp))
        reason = refusal(work, island, config, flags.check_degrees(config, degrees))
        raise UserError(f"No layout of {island.size:,} devices can work. Under {degrees}, {reason}.")
    bounds = {degrees: _bound(work, island, config, degrees) for degrees in firsts}
    found = list[StepCost]()
    too_large = list[StepCost]()
    tried = 0
    for degrees in sorted(firsts, key=bounds.__getitem__):
        limit_s = found[top - 1].seconds if len(found) >= top else math.inf
        if bounds[degrees] >= limit_s or tried > _MAX_TRIED:
            break
        if not (smallest := _smallest(work, island, config, degrees)).fits:
            too_large.append(smallest)
        elif (price := tune(work, island, config, degrees, limit_s)) and (degrees.cp == 1 or price.setup.splits_rows):
            found = sorted([*found, price], key=_merit)
        tried += smallest.fits and len(found) >= top
    if not (found or too_large):  # Only layouts of cp can work, and none needs to split a row.
        return [price_layout(work, island, config, min(firsts, key=bounds.__getitem__))]
    if not found:
        return [min(too_large, key=lambda each: each.memory_bytes / each.limit_bytes)]
    bests = list[StepCost]()
    twins = list[StepCost]()
    for price in found[:top]:
        own = [price]
        limit_s = price.seconds if len(found) >= top else math.inf
        for degrees in members[_family(price.setup.degrees)]:
            if (twin := tune(work, island, config, degrees, limit_s)) and twin.setup.row_parts == degrees.cp:
                own.append(twin)
            elif not _smallest(work, island, config, degrees).fits:
                break
        own.sort(key=_merit)
        bests = bests + own[:1]
        twins = twins + own[1:]
    return sorted(map(simulated, (bests + sorted(twins, key=_merit))[:top]), key=lambda each: each.seconds)


def price_layout(work: StepWorkload, island: IslandHardware, config: TrainConfig, degrees: Degrees) -> StepCost:
    if reason := refusal(work, island, config, degrees):
        raise UserError(f"--layout {degrees} cannot work: {reason}. Leave it out, and the layouts that can are ranked.")
    price = tune(work, island, config, degrees) or _smallest(work, island, config, degrees)
    return simulated(price)


def tune(
    work: StepWorkload, island: IslandHardware, config: TrainConfig, degrees: Degrees, limit_s: float = math.inf
) -> StepCost | None:
    """None if no setup fits, or none is below `limit_s`."""
    usual = next(
        (price for setup in _defaults(work, island, config, degrees) if (price := _fitting(work, island, setup))), None
    )
    best = usual
    below_s = min(usual.seconds / _GAIN if usual else math.inf, limit_s)
    queue = [
        (_floor_s(work, island, setup), index, setup)
        for index, setup in enumerate(_variants(work, island, config, degrees))
    ]
    heapq.heapify(queue)
    while queue and queue[0][0] < below_s:
        base = heapq.heappop(queue)[2]
        for weights, gradients in _shardings(island, config, degrees):
            setup = replace(base, weight_shards=weights, gradient_shards=gradients)
            if (price := _fitting(work, island, setup)) and price.seconds < below_s:
                best = price
                below_s = price.seconds / 1.002
    return best if best and best.seconds < limit_s else None


def default_setup(work: StepWorkload, island: IslandHardware, config: TrainConfig, degrees: Degrees) -> Setup:
    """What `train` would do with memory to spare."""
    machine = island.cluster.groups[0].machine
    shape = work.shape
    splits = degrees.cp > 1 and (config.split_rows == "all" or island.rows < degrees.groups)
    setup = Setup(
        degrees,
        1,
        float(config.recompute == "all"),
        *flags.shards(config, degrees),
        *_asked_schedule(config, degrees),
        sequence=config.sequence_parallel and not work.has_dropout,
        splits_rows=splits,
        zeropp=flags.zeropp(config),
        spread=config.spread_vocabulary,
        stages=flags.numbers(config.stages or ""),
        cp_method=config.cp_method,
    )
    sides = sum(each.uses * (each.outer + each.inner) for each in shape.matrices)
    most = pass_tokens(machine.is_cpu, degrees.size > degrees.dp, machine.itemsize * sides * (shape.blocks + 1))
    return _with_passes(work, island, config, setup, config.micro_tokens or most, config.micro_batches)


def _with_passes(
    work: StepWorkload, island: IslandHardware, config: TrainConfig, setup: Setup, tokens: float, asked: int | None
) -> Setup:
    """With passes of up to so many tokens, and the overlap that `train` takes for those."""
    rows = setup.own_rows(island)
    degrees = setup.degrees
    per_pass = max(int(tokens * setup.row_parts / work.row), 1) if work.packs else 1
    count = max(-(-rows // per_pass), min(wanted_batches(degrees, asked), rows))
    overlap = config.overlap if degrees.tp > 1 and not work.has_dropout else "none"
    if overlap == "auto":
        halves = work.packs and rows >= 2 * count and degrees.cp * degrees.ep == 1
        tiles = setup.sequence and work.shape.is_fused
        overlap = "ladder" if config.ladder else "halves" if halves else "tiles" if tiles else "none"
    return replace(setup, batches=count, overlap=overlap, sequence=setup.sequence and overlap != "ladder")


def _defaults(work: StepWorkload, island: IslandHardware, config: TrainConfig, degrees: Degrees) -> Iterator[Setup]:
    """In `train`'s order: passes shrink first, then rows are split, and only then is anything recomputed."""
    usual = default_setup(work, island, config, degrees)
    for recompute in _recomputes(work, config):
        for splits in dict.fromkeys((usual.splits_rows, degrees.cp > 1)):
            setup = replace(usual, recompute=recompute, splits_rows=splits)
            rows = -(-usual.own_rows(island) // usual.batches)
            while rows:
                yield _with_passes(work, island, config, setup, rows * work.row / setup.row_parts, config.micro_batches)
                rows = 0 if config.micro_tokens else rows // 2


def _variants(work: StepWorkload, island: IslandHardware, config: TrainConfig, degrees: Degrees) -> Iterator[Setup]:
    usual = default_setup(work, island, config, degrees)
    found = dict[Setup, None]()
    schedules = [(usual.pipeline, usual.chunks)]
    if degrees.pp > 1 and not (config.pipeline != TrainConfig.pipeline or config.pipeline_chunks or config.stages):
        schedules = [each for each in _SCHEDULES if degrees.pp * each[1] <= work.shape.blocks]
    for splits in dict.fromkeys((usual.splits_rows, degrees.cp > 1)):
        setup = replace(usual, splits_rows=splits)
        sizes = [setup]
        if not (config.micro_tokens or config.micro_batches):
            counts = [1 << power for power in range(min((2 * setup.own_rows(island) - 1).bit_length(), 8))]
            sizes += [_with_passes(work, island, config, setup, n * work.row / setup.row_parts, 1) for n in counts]
        for each, (kind, chunks), recompute in product(dict.fromkeys(sizes), schedules, _recomputes(work, config)):
            found[setup := replace(each, pipeline=kind, chunks=chunks, recompute=recompute)] = None
            if (
                config.overlap == "auto"
                and each.overlap in ("halves", "tiles")
                and island.cluster.groups[0].machine.is_cpu
            ):
                found[replace(setup, overlap="none")] = None
    return iter(found)


def _shardings(island: IslandHardware, config: TrainConfig, degrees: Degrees) -> list[tuple[int, int]]:
    usual = flags.shards(config, degrees)
    size = degrees.sharers
    if config.zero or config.shard_degrees:
        return [usual]
    near = math.gcd(max(island.per_machine // degrees.tp, 1), size)
    near = near if near % degrees.ep == 0 or degrees.ep % near == 0 else 1
    return list(dict.fromkeys([usual, (size, size), (near, near), (1, size), (1, 1)]))


def _recomputes(work: StepWorkload, config: TrainConfig) -> tuple[float, ...]:
    return (0.0,) if work.optimizer == "zo" else {"auto": (0.0, 1.0), "all": (1.0,), "none": (0.0,)}[config.recompute]


def _asked_schedule(config: TrainConfig, degrees: Degrees) -> tuple[str, int]:
    kind = config.pipeline if degrees.pp > 1 else "1f1b"
    return kind, (config.pipeline_chunks or 2) if kind in ("interleaved", "breadth-first") else 1 + kind.startswith(
        "v-"
    )


def _fitting(work: StepWorkload, island: IslandHardware, setup: Setup) -> StepCost | None:
    machine = max((g.machine for g in island.cluster.groups), key=lambda m: m.memory_bytes)
    ranks = setup.degrees.pp
    # A quick look first, at the ranks that hold least.
    wants = map(needs(work, island, setup, machine), {ranks // 2, max(ranks - 2, 0), ranks - 1})
    if not setup.stages and min(sum(want.of(work.shape.blocks // ranks)) for want in wants) > machine.memory_bytes:
        return None
    return price if (price := price_step(work, island, setup)).fits else None


def _smallest(work: StepWorkload, island: IslandHardware, config: TrainConfig, degrees: Degrees) -> StepCost:
    *_, setup = _defaults(work, island, config, degrees)
    weights, gradients = max(_shardings(island, config, degrees))
    is_free = degrees.pp > 1 and config.pipeline == TrainConfig.pipeline
    setup = replace(setup, weight_shards=weights, gradient_shards=gradients)
    return price_step(work, island, replace(setup, pipeline="1f1b") if is_free else setup)


def _floor_s(work: StepWorkload, island: IslandHardware, setup: Setup) -> float:
    """Below the step's time under any sharding."""
    degrees = setup.degrees
    count = setup.batches
    tokens = setup.own_rows(island) * work.row / count / setup.row_parts
    rate = 0.0
    for group in island.cluster.groups:
        block_s = sum(price_block(work, island, setup, group.machine, tokens).passes)
        whole_s = work.shape.blocks * block_s + sum(price_head(work, group.machine, tokens, degrees.tp))
        rate += group.devices * degrees.pp / island.size / whole_s
    chunks = len(setup.owners) // degrees.pp
    return formulas.length(setup.pipeline, degrees.pp, count, setup.chunks) / (3 * chunks) / rate


def _bound(work: StepWorkload, island: IslandHardware, config: TrainConfig, degrees: Degrees) -> float:
    """Below the time of any layout of this family: with large passes, and with the least idle time of small ones."""
    setup = replace(default_setup(work, island, config, degrees), splits_rows=degrees.cp > 1, overlap="ladder")
    rows = setup.own_rows(island)
    ranks = degrees.pp
    chunks = min(4, work.shape.blocks // ranks)
    busy_s = _floor_s(work, island, replace(setup, batches=1, pipeline="1f1b", chunks=1)) / ranks
    schedules = (each for each in _SCHEDULES if each[1] <= chunks)
    return busy_s * min(formulas.length(kind, ranks, rows, each) / (3 * each * rows) for kind, each in schedules)


def _family(degrees: Degrees) -> Degrees:
    return replace(degrees, dp=1, fsdp=degrees.dp * degrees.fsdp)


def _merit(price: StepCost) -> tuple[float, float]:
    return round(price.seconds, 9), price.memory_bytes


def _members(work: StepWorkload, island: IslandHardware, config: TrainConfig, family: Degrees) -> Iterator[Degrees]:
    """Those that `train` would take with these options."""
    for dp in _divisors(family.fsdp, family.fsdp):
        degrees = replace(family, dp=dp, fsdp=family.fsdp // dp)
        with suppress(UserError):
            if not refusal(work, island, config, flags.check_degrees(config, degrees)):
                yield degrees


def _families(work: StepWorkload, island: IslandHardware) -> Iterator[Degrees]:
    shape = work.shape
    size = island.size
    for tp in _divisors(size, shape.most_tp):
        for pp in _divisors(size // tp, shape.blocks):
            for ep in _divisors(size // tp // pp, shape.experts):
                for cp in _divisors(size // tp // pp // ep, work.packs * work.longest_row // _SHORTEST_PART):
                    yield Degrees(1, size // tp // pp // ep // cp, tp, pp, cp, ep)


def _divisors(number: int, most: int) -> list[int]:
    """1 is always among them."""
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted(each for each in {*small, *(number // each for each in small)} if each <= max(most, 1))
