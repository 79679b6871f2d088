"""A hash of a state that forgives rounding.

Islands with other CPUs or thread counts round differently, so equal bits would be too much to ask: every check would
call for a repair. Sums with random signs keep distances instead, so any change above rounding shows.
"""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from atoll.core import mapped
from atoll.core.seeds import derive

TOLERANCE = 1e-4
"""Of a tensor's norm."""
_ROW = 4096
_SUMS = 8
SIZE = 1 + _SUMS


@cache
def _signs(count: int, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(derive("fingerprint", count))
    return (torch.randint(2, (count,), generator=generator) * 2.0 - 1).to(device)


def _of_flat(flat: Tensor) -> Tensor:
    signs = _signs(_ROW, flat.device)
    split = len(flat) - len(flat) % _ROW
    sums = [chunk @ signs for (chunk,) in mapped.chunks(flat[:split].view(-1, _ROW))]
    sums += [rest * signs[: len(rest)] for (rest,) in mapped.chunks(flat[split:])]
    rows = torch.cat(sums).cpu().double()
    rows = torch.nn.functional.pad(rows, (0, -len(rows) % _SUMS))
    return torch.cat([rows.norm()[None], (rows * _signs(len(rows), rows.device)).view(-1, _SUMS).sum(0)])


def fingerprint(tensors: Sequence[Tensor]) -> list[float]:
    """For each fp32 tensor, an estimate of its norm and a few sums. One pass over the memory."""
    return [value for tensor in tensors for value in _of_flat(tensor.reshape(-1)).nan_to_num(0, 0, 0).tolist()]


def alike(one: Sequence[float], other: Sequence[float]) -> bool:
    if len(one) != len(other):
        return False
    a, b = (torch.tensor(values, dtype=torch.float64).view(-1, SIZE) for values in (one, other))
    return bool(((a - b).norm(dim=1) <= TOLERANCE * torch.maximum(a[:, 0], b[:, 0])).all())


def majority(prints: Sequence[Sequence[float] | None], weights: Sequence[float]) -> list[int]:
    """The indices of the heaviest group that agrees. None agrees with nothing, and a tie goes to the earliest."""

    def weight(group: list[int]) -> tuple[bool, float]:
        # A NaN leaves a norm of 0, which no trained weights have.
        return bool((prints[group[0]] or [0])[0]), sum(weights[index] for index in group)

    present = {index: found for index, found in enumerate(prints) if found is not None}
    return max(([i for i, other in present.items() if alike(found, other)] for found in present.values()), key=weight)
