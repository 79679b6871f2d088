"""One process's peak memory."""

from functools import lru_cache
from typing import NamedTuple

from atoll.parallel.pipeline import formulas
from atoll.planning.hardware.machines import Machine
from atoll.planning.cost.setup import Island, Setup, Work

_CPU_RUNTIME_BYTES, _ACCELERATOR_RUNTIME_BYTES = 420e6, 1.5e9
"""Python and its libraries; or the device's context and the collectives' buffers."""
_GAPS = 1.1
"""An allocator cannot use every byte between activations."""
_CHUNK_LOGITS, _CHUNK_TOKENS = 2**23, 256


class Memory(NamedTuple):
    """In bytes."""

    state: float
    activations: float
    buffers: float
    runtime: float


class Needs(NamedTuple):
    """Of a rank of the pipeline."""

    fixed: Memory
    per_block: Memory

    def of(self, blocks: int) -> Memory:
        return Memory(*(fixed + blocks * each for fixed, each in zip(self.fixed, self.per_block, strict=True)))


def runtime_bytes(machine: Machine) -> float:
    return _CPU_RUNTIME_BYTES if machine.is_cpu else _ACCELERATOR_RUNTIME_BYTES


def alive(setup: Setup, rank: int) -> float:
    """For how many micro-batches a rank holds its blocks' activations."""
    ranks, chunks = setup.degrees.pp, len(setup.owners) // setup.degrees.pp
    peak = formulas.peak(setup.pipeline, ranks, setup.batches, setup.chunks)
    if setup.pipeline == "1f1b" or (setup.pipeline == "interleaved" and chunks == 1):
        return min(peak, ranks - rank)
    if setup.pipeline == "interleaved":
        return min(peak, formulas.peak("interleaved", ranks, max(setup.batches, 2 * ranks), chunks) - 2 * rank) / chunks
    return peak / chunks


def needs(work: Work, island: Island, setup: Setup, machine: Machine, rank: int) -> Needs:
    shape, degrees, size = work.shape, setup.degrees, machine.itemsize
    tokens = max(-(-setup.own_rows(island) // setup.batches) * work.row, work.longest_row) / setup.row_parts
    kept, inputs, widest = _per_token(work, size, degrees.tp, setup.sequence)
    dense, experts = shape.values(degrees.tp, False), shape.values(degrees.tp, True) / degrees.ep
    state = _state(work, setup, size, dense, not work.lora) + _state(work, setup, size, experts, not work.lora, degrees.ep)
    state += (8 + (8 + 4 * work.moments) / degrees.sharers) * work.adapter_values(degrees.tp)

    is_first, is_last = (setup.spread or setup.owners[end] == rank for end in (0, -1))
    end = shape.vocabulary * shape.width / degrees.tp / (degrees.pp if setup.spread else 1)
    ends = max(is_first, is_last) if shape.is_tied else is_first + is_last
    fixed_state = _state(work, setup, size, ends * end, work.trains_ends) + 16 * shape.loose_values / degrees.pp
    if degrees.size == 1:
        fixed_state += 4 * work.trained * work.copies

    # Two units are whole at a time, and a gradient is summed while the next is made.
    whole = 2 * size * (setup.weight_shards > 1) + 8 * (setup.gradient_shards > 1 and not work.lora)
    stays = setup.pipeline == "breadth-first" and degrees.pp > 1
    chunks = len(setup.owners) // degrees.pp
    buffers = whole * max(dense + experts, end * bool(ends))
    if is_last:
        columns = end / shape.width
        chunk = max(_CHUNK_TOKENS, _CHUNK_LOGITS / columns) * (1 if machine.is_cpu else 8)
        buffers += min(chunk, tokens) * columns * (4 + size)

    if work.optimizer == "zo":
        held, working = 0.0, tokens * (inputs + widest)
    else:
        held = tokens * alive(setup, rank) * (inputs if setup.recompute else kept)
        working = tokens * (widest + kept * bool(setup.recompute))
        if setup.pipeline in ("zero-bubble", "v-half", "v-min") and degrees.pp > 1:
            # What is put off needs each product's input and the gradient of its output.
            waiting = min(rank + 1, setup.batches) if setup.pipeline == "zero-bubble" else 1
            held += tokens * waiting * (1.5 * kept if setup.recompute else 0.5 * kept)
    return Needs(
        Memory(fixed_state, _GAPS * working, buffers, runtime_bytes(machine)),
        Memory(state, _GAPS * held, stays * whole / 2 * (dense + experts) / chunks, 0.0),
    )


def _state(work: Work, setup: Setup, itemsize: int, values: float, is_trained: bool, apart: int = 1) -> float:
    counts = setup.weight_shards, setup.gradient_shards, setup.degrees.sharers
    weights, gradients, sharers = (max(count // apart, 1) for count in counts)
    if not is_trained:
        return itemsize * values / weights
    if work.optimizer == "zo" and setup.degrees.size == 1:
        return 4 * values
    apart_bytes = itemsize / weights * (weights < sharers) + 4 / gradients * (gradients < sharers)
    return values * ((8 + 4 * work.moments) / sharers + apart_bytes)


@lru_cache(maxsize=256)
def _per_token(work: Work, itemsize: int, tp: int, sequence: bool) -> tuple[float, float, float]:
    """What a block keeps for backward, its input alone, and the gradients that are alive within it."""
    shape = work.shape
    stream = shape.width / (tp if sequence else 1)
    inner = sum(each.uses * each.part(tp) for each in shape.matrices)
    routed = sum(each.uses * each.outer for each in shape.matrices if each.is_expert)
    # Under tp, each sublayer keeps its input for all tokens.
    gathered = 2 * itemsize * shape.width * (tp > 1)
    if shape.is_fused and not shape.experts:
        # The output of SwiGLU and of each norm is made again.
        remade = max(each.part(tp) for each in shape.matrices)
        kept = 8 * stream + itemsize * (inner - remade) + gathered
    else:
        kept = 8 * stream + itemsize * (1.5 * inner + 1.5 * routed) + (gathered or 2 * itemsize * stream)
    return kept + 2 * stream * work.has_dropout, 4 * stream, itemsize * inner + 8 * shape.width
