"""The interface of codecs."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor


class Decoded(Protocol):
    """Several payloads, in the form that is cheapest to add. That need not be dense."""

    def add_to(self, target: Tensor, factors: Sequence[float]) -> None:
        """Add each payload's values, times its factor, to `target`."""
        ...


class Codec(Protocol):
    """Compresses flat fp32 tensors of one length. A payload is `num_bytes` of uint8, so islands need no header."""

    num_bytes: int

    def encode(self, values: Tensor) -> Tensor:
        """Leaves `values` unchanged. A codec may remember earlier calls, in `state`, to compress better."""
        ...

    def decode(self, payloads: Sequence[Tensor]) -> Decoded:
        """The result depends on the payloads alone, and not on `state`."""
        ...

    def state(self) -> dict[str, Tensor]:
        """The live tensors that a checkpoint must hold."""
        ...


def append_scalar(payload: Tensor, scalar: float) -> Tensor:
    """The payload, followed by the scalar as four bytes of fp32."""
    return torch.cat([payload, torch.tensor([scalar], dtype=torch.float32, device=payload.device).view(torch.uint8)])


def split_scalars(payloads: Sequence[Tensor]) -> tuple[list[Tensor], list[float]]:
    """Undo `append_scalar` for each payload."""
    scalars = torch.cat([payload[-4:] for payload in payloads]).view(torch.float32)
    return [payload[:-4] for payload in payloads], scalars.tolist()
