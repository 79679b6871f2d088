"""The time of one block, and of the head, for one micro-batch on one process."""

import math
from functools import lru_cache
from typing import NamedTuple

from atoll.planning.cost.links import Transfer
from atoll.planning.cost.setup import IslandHardware, Setup, StepWorkload
from atoll.planning.hardware.machines import Machine

_ATTENTION_BACKWARD = 2.5
"""It makes the scores again."""
_PYTHON_BACKWARD = 1.5
_CAUSAL_RING = 0.75
"""Late keys need not go all the way round."""
_ATTENTION_TILE = 256
"""A causal kernel skips whole tiles only."""


class PassTimes(NamedTuple):
    """In seconds. `weights` is the part of backward that a schedule may put off."""

    forward: float
    backward: float
    weights: float


class BlockCost(NamedTuple):
    passes: PassTimes
    """With recomputation, and with the waits for the block's own transfers."""
    useful_s: float
    recompute_s: float
    waits: dict[str, float]
    num_bytes: float


class _Key(NamedTuple):
    """All of a setup that a block's time depends on."""

    tp: int
    cp: int
    ep: int
    recompute: float
    overlap: str
    sequence: bool
    cp_method: str
    casts: bool


def price_block(work: StepWorkload, island: IslandHardware, setup: Setup, machine: Machine, tokens: float) -> BlockCost:
    degrees = setup.degrees
    casts = setup.degrees.size == 1 and machine.itemsize < 4 and not work.lora
    options = setup.recompute, setup.overlap, setup.sequence, setup.cp_method, casts
    return _block(work, island, _Key(degrees.tp, setup.row_parts, degrees.ep, *options), machine, tokens)


def price_head(work: StepWorkload, machine: Machine, tokens: float, parts: int) -> PassTimes:
    """With the loss, of which there are fp32 logits."""
    shape = work.shape
    columns = work.shape.vocabulary / parts
    product_s = _product_s(machine, tokens, shape.width, columns, 1)
    loss_s = (1 + machine.eager_passes) * 4 * tokens * columns / machine.memory_bytes_per_s
    if work.optimizer == "zo":
        return PassTimes(2 * product_s + loss_s, 0.0, 0.0)
    adding_s = 8 * shape.width * columns / machine.memory_bytes_per_s
    return PassTimes(product_s + loss_s, product_s + (product_s + adding_s) * work.trains_ends, 0.0)


def _product_s(machine: Machine, tokens: float, outer: float, inner: float, copies: float) -> float:
    moved = machine.itemsize * (copies * outer * inner + tokens * (outer + inner))
    return 2 * tokens * outer * inner / machine.product_flops + moved / machine.memory_bytes_per_s


@lru_cache(maxsize=1 << 14)
def _block(work: StepWorkload, island: IslandHardware, key: _Key, machine: Machine, tokens: float) -> BlockCost:
    (forward_s, backward_s, weights_s), attention_s, experts_s = _compute(work, key, machine, tokens)
    again = 1.0 if work.optimizer == "zo" else key.recompute
    there = forward_s
    back = (backward_s + weights_s) * (work.optimizer != "zo")
    waits = {}
    sent = 0.0
    passes = [forward_s * (1 + (work.optimizer == "zo")), 0.0, 0.0]
    if work.optimizer != "zo":
        passes[1:] = backward_s + again * forward_s, weights_s
    for name, onward, returning, cover in _transfers(work, island, key, machine, tokens):
        covers = {"attention": attention_s, "experts": experts_s, "block": forward_s, "nothing": 0.0}[cover]
        share = 1.0 if cover == "attention" or key.overlap == "ladder" else machine.hidden_share
        first_s, last_s = (
            each.beyond(min(factor * covers, share * each.seconds), machine)
            for each, factor in ((onward, 1), (returning, 1.5))
        )
        if work.optimizer == "zo":
            passes[0] += 2 * first_s
            waits[name] = 2 * first_s
            sent = sent + 2 * onward.num_bytes
            continue
        passes[0], passes[1] = passes[0] + first_s, passes[1] + again * first_s + last_s
        waits[name] = (1 + again) * first_s + last_s
        sent += (1 + again) * onward.num_bytes + returning.num_bytes
    return BlockCost(PassTimes(*passes), there + (back or there), key.recompute * forward_s, waits, sent)


def _compute(work: StepWorkload, key: _Key, machine: Machine, tokens: float) -> tuple[PassTimes, float, float]:
    """With the forward times of attention and of the experts."""
    shape = work.shape
    rate = machine.memory_bytes_per_s
    parts = 2 if key.overlap in ("halves", "tiles") else 1
    products_s = experts_s = held = sides = 0.0
    for each in shape.matrices:
        inner = each.part(key.tp)
        copies = each.copies / (key.ep if each.is_expert else 1)
        seconds = _product_s(machine, tokens * each.uses, each.outer, inner, parts * copies)
        products_s = products_s + seconds
        experts_s = experts_s + seconds * each.is_expert
        held += copies * each.outer * inner
        sides += each.uses * (inner + each.outer / (key.tp if key.sequence and not each.is_expert else 1))
    passes = machine.compiled_passes if work.is_compiled else machine.eager_passes
    pointwise_s = passes * machine.itemsize * tokens * sides / rate
    products_s += key.casts * 6 * held / rate
    adapters_s = 0.0
    if work.lora:
        adapters_s = (
            2 * tokens * work.lora * sides / machine.product_flops + 2 * machine.itemsize * tokens * sides / rate
        )

    pairs = min(shape.pairs(work.reach) + _ATTENTION_TILE / 2, 2 * shape.pairs(work.reach))
    attention_s = 4 * tokens * pairs * shape.widths(key.tp)[0] / machine.attention_flops
    attention_s *= machine.ring_slowdown if key.cp > 1 else 1
    forward_s = products_s + adapters_s + pointwise_s + attention_s
    backward_s = products_s + adapters_s + 2 * pointwise_s + _ATTENTION_BACKWARD * attention_s
    weights_s = adapters_s if work.lora else products_s + parts * 8 * held / rate

    python_s = machine.block_s * parts * (1 + shape.sparse_share * shape.experts / key.ep / 8 + bool(work.lora))
    if machine.is_cpu:
        return (
            PassTimes(forward_s + python_s, backward_s + _PYTHON_BACKWARD * python_s, weights_s),
            attention_s,
            experts_s,
        )
    # An accelerator computes while Python queues the next kernels.
    backward_s = max(backward_s, _PYTHON_BACKWARD * python_s - weights_s)
    return PassTimes(max(forward_s, python_s), backward_s, weights_s), attention_s, experts_s


def _transfers(
    work: StepWorkload, island: IslandHardware, key: _Key, machine: Machine, tokens: float
) -> list[tuple[str, Transfer, Transfer, str]]:
    """Each dimension's, in forward and in backward, and what it can hide behind."""
    shape = work.shape
    hidden = tokens * work.shape.width * machine.itemsize
    found = []
    if key.tp > 1:
        both = island.team(machine, key.tp, 1).all_reduce(hidden).times(2)
        found.append(("tp", both, both, "nothing" if key.overlap == "none" else "block"))
    if key.ep > 1:
        elsewhere = shape.experts - shape.experts / key.ep
        reached = 1 - math.prod(
            max(elsewhere - n, 0) / (shape.experts - n) for n in range(min(shape.top_experts, shape.experts))
        )
        trips = island.team(machine, key.ep, key.tp).all_to_all(hidden * reached).times(2 * shape.sparse_share)
        found.append(("ep", trips, trips, "experts"))
    if key.cp > 1:
        team, (queries, keys) = island.team(machine, key.cp, key.tp * key.ep), shape.widths(key.tp)
        size = tokens * machine.itemsize * sum(share for _, share in shape.windows)
        seen = _CAUSAL_RING * min(4 * shape.pairs(work.reach) / work.reach, 1.0)
        ring = team.ring(2 * (queries if key.cp_method == "token-ring" else keys) * size * seen)
        trades = team.all_to_all(2 * (queries / key.cp + max(keys / key.cp, shape.head_size)) * size)
        may_trade = key.cp_method == "auto" and keys % (key.cp * shape.head_size) == 0
        if "ulysses" in key.cp_method or (may_trade and 2 * trades.num_bytes < 3 * ring.num_bytes):
            found.append(("cp", trades, trades, "nothing"))
        else:
            found.append(("cp", ring, ring.times(2), "attention"))
    return found
