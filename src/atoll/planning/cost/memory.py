"""One process's peak memory."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from atoll.parallel.pipeline import formulas
from atoll.planning.cost.setup import IslandHardware, Setup, StepWorkload
from atoll.planning.hardware.machines import Machine

_CPU_RUNTIME_BYTES, _ACCELERATOR_RUNTIME_BYTES = 420e6, 1.5e9
"""Python and its libraries; or the device's context and the collectives' buffers."""
_GAPS = 1.1
"""An allocator cannot use every byte between activations."""
_CHUNK_LOGITS = 2**23
_CHUNK_TOKENS = 256


class MemoryBreakdown(NamedTuple):
    """In bytes."""

    state: float
    activations: float
    buffers: float
    runtime: float


class MemoryNeeds(NamedTuple):
    """Of a rank of the pipeline."""

    fixed: MemoryBreakdown
    per_block: MemoryBreakdown

    def of(self, blocks: int) -> MemoryBreakdown:
        (state, activations, buffers, runtime), each = self.fixed, self.per_block
        return MemoryBreakdown(
            state + blocks * each[0], activations + blocks * each[1], buffers + blocks * each[2], runtime
        )


def runtime_bytes(machine: Machine) -> float:
    return _CPU_RUNTIME_BYTES if machine.is_cpu else _ACCELERATOR_RUNTIME_BYTES


@lru_cache(maxsize=1 << 10)
def _alive(kind: str, ranks: int, batches: int, chunks: int) -> tuple[float, ...]:
    """For how many micro-batches each rank holds its blocks' activations."""
    peak = formulas.peak(kind, ranks, batches, chunks)
    if kind == "1f1b" or (kind == "interleaved" and chunks == 1):
        return tuple(min(peak, ranks - rank) for rank in range(ranks))
    if kind == "interleaved":
        first = formulas.peak(kind, ranks, max(batches, 2 * ranks), chunks)
        return tuple(min(peak, first - 2 * rank) / chunks for rank in range(ranks))
    return (peak / chunks,) * ranks


def needs(work: StepWorkload, island: IslandHardware, setup: Setup, machine: Machine) -> Callable[[int], MemoryNeeds]:
    """By rank of the pipeline."""
    shape = work.shape
    degrees = setup.degrees
    size = machine.itemsize
    chunks = len(setup.owners) // setup.degrees.pp
    tokens = max(-(-setup.own_rows(island) // setup.batches) * work.row, work.longest_row) / setup.row_parts
    kept, inputs, widest = _per_token(work, size, degrees.tp, setup.sequence)
    dense = shape.values(degrees.tp, False)
    experts = shape.values(degrees.tp, True) / degrees.ep
    state = _state(work, setup, size, dense, not work.lora)
    state += _state(work, setup, size, experts, not work.lora, degrees.ep)
    state += (8 + (8 + 4 * work.moments) / degrees.sharers) * work.adapter_values(degrees.tp)

    end = shape.vocabulary * shape.width / degrees.tp / (degrees.pp if setup.spread else 1)
    end_state = _state(work, setup, size, end, work.trains_ends)
    other_state = 16 * shape.loose_values / degrees.pp
    other_state += 4 * work.trained * work.copies * (degrees.size == 1)

    # Two units are whole at a time, and a gradient is summed while the next is made.
    whole = 2 * size * (setup.weight_shards > 1) + 8 * (setup.gradient_shards > 1 and not work.lora)
    staying = (setup.pipeline == "breadth-first" and degrees.pp > 1) * whole / 2 * (dense + experts) / chunks
    columns = end / shape.width
    chunk = max(_CHUNK_TOKENS, _CHUNK_LOGITS / columns) * (1 if machine.is_cpu else 8)
    logits = min(chunk, tokens) * columns * (4 + size)

    is_zo = work.optimizer == "zo"
    alive = _alive(setup.pipeline, degrees.pp, setup.batches, chunks)
    each = 0.0 if is_zo else _GAPS * tokens * (inputs if setup.recompute else kept)
    working = _GAPS * tokens * (widest + (inputs if is_zo else kept * bool(setup.recompute)))
    # What is put off needs each product's input and the gradient of its output.
    puts_off = setup.pipeline in ("zero-bubble", "v-half", "v-min") and degrees.pp > 1 and not is_zo
    put_off = puts_off * _GAPS * tokens * kept * (1.5 if setup.recompute else 0.5)

    def of(rank: int) -> MemoryNeeds:
        is_first = setup.spread or setup.owners[0] == rank
        is_last = setup.spread or setup.owners[-1] == rank
        ends = max(is_first, is_last) if shape.is_tied else is_first + is_last
        buffers = whole * max(dense + experts, end * bool(ends)) + logits * is_last
        waiting = min(rank + 1, setup.batches) if setup.pipeline == "zero-bubble" else 1
        return MemoryNeeds(
            MemoryBreakdown(other_state + ends * end_state, working, buffers, runtime_bytes(machine)),
            MemoryBreakdown(state, alive[rank] * each + waiting * put_off, staying, 0.0),
        )

    return of


def _state(work: StepWorkload, setup: Setup, itemsize: int, values: float, is_trained: bool, apart: int = 1) -> float:
    counts = setup.weight_shards, setup.gradient_shards, setup.degrees.sharers
    weights, gradients, sharers = (max(count // apart, 1) for count in counts)
    if not is_trained:
        return itemsize * values / weights
    if work.optimizer == "zo" and setup.degrees.size == 1:
        return 4 * values
    apart_bytes = itemsize / weights * (weights < sharers) + 4 / gradients * (gradients < sharers)
    return values * ((8 + 4 * work.moments) / sharers + apart_bytes)


@lru_cache(maxsize=256)
def _per_token(work: StepWorkload, itemsize: int, tp: int, sequence: bool) -> tuple[float, float, float]:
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
