"""The interface of codecs."""

from collections.abc import Sequence
from typing import Protocol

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
