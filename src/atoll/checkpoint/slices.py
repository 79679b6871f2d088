"""Splits a checkpoint into parts, and rebuilds whole tensors from blocks of any shape (Universal Checkpointing)."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from atoll.checkpoint.base import DamagedCheckpoint, Snapshot, TensorSlice
from atoll.core import mapped

_MIN_SLICED_NUMEL = 1024


def part_of(snapshot: Snapshot, index: int, count: int) -> Snapshot:
    """One of `count` nearly equal parts, as views. Part 0 also takes the tensors that are too small to cut."""
    tensors: dict[str, dict[str, Tensor]] = {group: {} for group in snapshot.tensors}
    slices: dict[str, dict[str, TensorSlice]] = {group: {} for group in snapshot.tensors}
    for group, named in snapshot.tensors.items():
        for name, tensor in named.items():
            if count > 1 and tensor.ndim and tensor.numel() >= _MIN_SLICED_NUMEL:
                start = len(tensor) * index // count
                stop = len(tensor) * (index + 1) // count
                tensors[group][name] = tensor[start:stop]
                slices[group][name] = TensorSlice(tuple(tensor.shape), (start,) + (0,) * (tensor.ndim - 1))
            elif index == 0:
                tensors[group][name] = tensor
    return replace(snapshot, tensors=tensors, slices=slices)


def assemble(parts: Sequence[Snapshot], scratch: Path | None = None) -> Snapshot:
    """Joins parts into one snapshot, with the first part's metadata.

    Several parts may hold one block, as replicas do. Blocks are joined in files under `scratch`, or else in memory.
    """
    allocator = mapped.MmapAllocator(scratch) if scratch else None
    blocks: dict[tuple[str, str], list[tuple[TensorSlice, Tensor]]] = defaultdict(list)
    whole: dict[str, dict[str, Tensor]] = {group: {} for part in parts for group in part.tensors}
    for part in parts:
        if part.step != parts[0].step:
            raise DamagedCheckpoint(f"Parts of steps {parts[0].step} and {part.step} make no checkpoint.")
        for group, named in part.tensors.items():
            for name, tensor in named.items():
                place = part.slices.get(group, {}).get(name) or TensorSlice(tuple(tensor.shape), (0,) * tensor.ndim)
                blocks[group, name].append((place, tensor))
    for (group, name), placed in blocks.items():
        whole[group][name] = _join(placed, f"The parts of step {parts[0].step} do not make up {name}.", allocator)
    return Snapshot(parts[0].step, parts[0].metadata, whole)


def _join(
    placed: list[tuple[TensorSlice, Tensor]], error_message: str, allocator: mapped.MmapAllocator | None
) -> Tensor:
    shape = placed[0][0].shape
    first = placed[0][1]
    boxes: dict[tuple[range, ...], Tensor] = {}
    for place, block in placed:
        if (place.shape, block.dtype) != (shape, first.dtype) or not len(shape) == len(place.start) == block.ndim:
            raise DamagedCheckpoint(error_message)
        box = tuple(range(start, start + size) for start, size in zip(place.start, block.shape, strict=True))
        if any(side.stop > size for side, size in zip(box, shape, strict=True)):
            raise DamagedCheckpoint(error_message)
        if block.numel():
            boxes.setdefault(box, block)
    overlap = any(
        all(a.start < b.stop and b.start < a.stop for a, b in zip(one, other, strict=True))
        for one, other in itertools.combinations(boxes, 2)
    )
    if overlap or sum(block.numel() for block in boxes.values()) != math.prod(shape):
        raise DamagedCheckpoint(error_message)
    if len(boxes) == 1:
        return next(iter(boxes.values()))
    whole = allocator.zeros(shape, first.dtype) if allocator else first.new_empty(shape)
    for box, block in boxes.items():
        mapped.copy(whole[tuple(slice(side.start, side.stop) for side in box)], block)
    return whole
