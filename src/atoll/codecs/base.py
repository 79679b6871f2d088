"""The interface of codecs."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor


class Decoded(Protocol):
    """Several payloads, in the form that is cheapest to add. That need not be dense."""

    def add_to(self, target: Tensor, factors: Sequence[float]) -> None:
        """target += the sum of factor x payload's values"""
        ...


class Codec(Protocol):
    """Codes flat fp32 tensors of one length. A payload is `num_bytes` of uint8, so islands need no header."""

    num_bytes: int

    def encode(self, values: Tensor) -> Tensor:
        """Leaves `values` unchanged. A codec may remember earlier calls, in `state`, to code better."""
        ...

    def decode(self, payloads: Sequence[Tensor]) -> Decoded:
        """Depends on the payloads alone."""
        ...

    def state(self) -> dict[str, Tensor]:
        """The live tensors that a checkpoint must hold."""
        ...


def with_number(payload: Tensor, number: float) -> Tensor:
    """The payload, and four more bytes."""
    return torch.cat([payload, torch.tensor([number], dtype=torch.float32, device=payload.device).view(torch.uint8)])


def split_numbers(payloads: Sequence[Tensor]) -> tuple[list[Tensor], list[float]]:
    """What `with_number` was given for each."""
    numbers = torch.cat([payload[-4:] for payload in payloads]).view(torch.float32)
    return [payload[:-4] for payload in payloads], numbers.tolist()
