"""Payloads that are several tensors, of any types, one after the other."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from atoll.core.errors import ProtocolError


def join_parts(parts: Iterable[Tensor]) -> Tensor:
    """At least one part must have values."""
    return torch.cat([part.contiguous().view(-1).view(torch.uint8) for part in parts if part.numel()])


class PayloadReader:
    """Takes the parts out of a payload that a peer has sent."""

    def __init__(self, payload: Tensor) -> None:
        if payload.dtype != torch.uint8 or payload.dim() != 1:
            raise ProtocolError(f"A payload must be flat uint8, not {payload.dtype} of shape {tuple(payload.shape)}.")
        self._remaining = payload.cpu()

    def take(self, dtype: torch.dtype, *shape: int) -> Tensor:
        """A copy, since a part need not be aligned for its type."""
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._remaining):
            raise ProtocolError(
                f"A peer sent a payload that is at least {size - len(self._remaining)} bytes too short."
            )
        part = torch.empty(shape, dtype=dtype, device="cpu")
        if size:
            part.view(-1).view(torch.uint8).copy_(self._remaining[:size])
        self._remaining = self._remaining[size:]
        return part

    def take_bytes(self, size: int) -> bytes:
        return self.take(torch.uint8, size).numpy().tobytes()

    def finish(self) -> None:
        if len(self._remaining):
            raise ProtocolError(f"A peer sent a payload that is {len(self._remaining)} bytes too long.")
