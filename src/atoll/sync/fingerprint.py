"""Fingerprints of a training state, which compare equal up to rounding errors.

Islands with different CPUs or thread counts round differently, so with a bitwise hash every check would call for a
repair. Sums with random signs preserve distances instead, so any change above rounding shows.
"""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from atoll.core import mapped
from atoll.core.seeds import derive

_TOLERANCE = 1e-4
"""Relative to a tensor's norm."""
_QUANTIZED_TOLERANCE = 2e-3
"""Quantized optimizer state turns a difference in the last bit into one of a whole level, for a few of the weights."""
_CODES_TOLERANCE = 0.05
"""For that state itself. Rounding moves its codes by under 1%, and one wrong gradient by 25% even ten steps later."""
_ROW_LENGTH = 4096
_ROWS_CONVERTED_AT_ONCE = 256
_NUM_SUMS = 8
_VALUES_PER_TENSOR = 2 + _NUM_SUMS


@cache
def _signs(count: int, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(derive("fingerprint", count))
    return (torch.randint(2, (count,), generator=generator) * 2.0 - 1).to(device)


def _fingerprint_flat(flat: Tensor) -> Tensor:
    signs = _signs(_ROW_LENGTH, flat.device)
    split = len(flat) - len(flat) % _ROW_LENGTH
    matrix = flat[:split].view(-1, _ROW_LENGTH)
    pieces = [matrix] if flat.is_floating_point() else matrix.split(_ROWS_CONVERTED_AT_ONCE)
    sums = [chunk.float() @ signs for piece in pieces for (chunk,) in mapped.chunks(piece)]
    sums += [rest * signs[: len(rest)] for (rest,) in mapped.chunks(flat[split:])]
    rows = torch.cat(sums).cpu().double()
    rows = torch.nn.functional.pad(rows, (0, -len(rows) % _NUM_SUMS))
    return torch.cat([rows.norm()[None], (rows * _signs(len(rows), rows.device)).view(-1, _NUM_SUMS).sum(0)])


def fingerprint(tensors: Sequence[Tensor]) -> list[float]:
    """For each tensor, an estimate of its norm, a few sums and their tolerance. One pass over the memory.

    Integer tensors are quantized optimizer state, and the others are fp32.
    """
    is_quantized = not all(tensor.is_floating_point() for tensor in tensors)
    float_tolerance = _QUANTIZED_TOLERANCE if is_quantized else _TOLERANCE
    values = []
    for tensor in tensors:
        tolerance = float_tolerance if tensor.is_floating_point() else _CODES_TOLERANCE
        norm, *sums = _fingerprint_flat(tensor.reshape(-1)).nan_to_num(0, 0, 0).tolist()
        values += [norm, *sums, tolerance * norm]
    return values


def fingerprints_match(one: Sequence[float], other: Sequence[float]) -> bool:
    if len(one) != len(other):
        return False
    a = torch.tensor(one, dtype=torch.float64).view(-1, _VALUES_PER_TENSOR)
    b = torch.tensor(other, dtype=torch.float64).view(-1, _VALUES_PER_TENSOR)
    return bool(((a - b).norm(dim=1) <= torch.maximum(a[:, -1], b[:, -1])).all())


def majority(fingerprints: Sequence[Sequence[float] | None], weights: Sequence[float]) -> list[int]:
    """The indices of the heaviest group that agrees. None agrees with nothing, and a tie goes to the earliest."""

    def weight(group: list[int]) -> tuple[bool, float]:
        # A NaN leaves a norm of 0, which no trained weights have.
        first = fingerprints[group[0]]
        has_norm = bool(first and first[0])
        return has_norm, sum(weights[index] for index in group)

    present = {index: found for index, found in enumerate(fingerprints) if found is not None}
    groups = [
        [index for index, other in present.items() if fingerprints_match(found, other)] for found in present.values()
    ]
    return max(groups, key=weight)
