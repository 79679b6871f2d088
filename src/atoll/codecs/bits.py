"""Small integers packed into bytes."""

import torch
from torch import Tensor
from torch.nn import functional as F


def packed_size(count: int, bits: int) -> int:
    return -(-count * bits // 8)


def pack(codes: Tensor, bits: int) -> Tensor:
    """Pack uint8 `codes` of 1, 2, 4 or 8 bits, along the last dimension.

    A bit plane holds consecutive codes, so no access is strided.
    """
    count = codes.shape[-1]
    size = packed_size(count, bits)
    planes = F.pad(codes, (0, size * 8 // bits - count)).unflatten(-1, (8 // bits, size)).unbind(-2)
    packed = planes[0].clone()
    for index in range(1, len(planes)):
        packed.add_(planes[index], alpha=1 << (index * bits))
    return packed


def unpack(packed: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` codes, along the last dimension."""
    planes = [(packed >> shift) & ((1 << bits) - 1) for shift in range(0, 8, bits)]
    return torch.cat(planes, dim=-1)[..., :count]
