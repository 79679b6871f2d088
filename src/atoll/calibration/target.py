"""What a quantized model should be like."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from atoll.kernels.quantized.block_types import Q6_K
from atoll.kernels.quantized.tensor import QuantizedTensor


@dataclass(frozen=True)
class QuantizationTarget:
    mix: str = "int4"
    """A key of `quantization.mixes.MIXES`."""
    max_bytes: int | None = None
    """For all tensors, with 4 bytes for each value that is not quantized. By default, the mix's own size."""
    base: Path | None = None
    """The quantized model that was fine-tuned. Its types and scales are used again, which adds little new error."""
    tunes: bool | None = None
    """Whether calibration ends by tuning the scales. By default it does, unless that would take too long."""


def is_four_bit(tensors: Mapping[str, Tensor]) -> bool:
    """Whether the quantized weights are under 6 bits, apart from a head and some layers that may be wider."""
    packed = [tensor for tensor in tensors.values() if isinstance(tensor, QuantizedTensor)]
    narrow = [tensor for tensor in packed if tensor.block_type.bits_per_weight < Q6_K.bits_per_weight]
    return 3 * sum(tensor.numel() for tensor in narrow) > sum(tensor.numel() for tensor in packed)
