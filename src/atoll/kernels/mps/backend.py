"""The backend for a Mac's GPU: the reference, with torch's int4 matmul in serving."""

import torch
from torch import Tensor

from atoll.kernels.base import InferenceLinear, Place
from atoll.kernels.cuda.checks import KernelChecks
from atoll.kernels.quantized import trials
from atoll.kernels.quantized.int4 import GROUP_SIZE, Expansion, Int4Linear, Int4Matrix, fits_int4, int4_bytes
from atoll.kernels.quantized.tensor import QuantizedTensor
from atoll.kernels.reference.backend import ReferenceBackend

_MIN_EXPANDED_TOKENS = 48
"""The int4 kernel reads 0.6 bytes of each weight for every token, and expanding moves about 30 once."""


class MpsBackend(ReferenceBackend):
    def __init__(self, device: torch.device, dtype: torch.dtype, checks: KernelChecks) -> None:
        super().__init__(device, dtype)
        self._checks = checks

    def quantized_bytes(self, weight: QuantizedTensor) -> int:
        return int4_bytes(weight, self.dtype) if fits_int4(weight) else weight.nbytes

    def quantized_inference_linear(self, stored: QuantizedTensor, bias: Tensor | None, place: Place) -> InferenceLinear:
        variant = stored.shape[1], self.dtype, self.device
        if not (fits_int4(stored) and trials.int4_matmul_passes(self._checks, *variant)):
            return super().quantized_inference_linear(stored, bias, place)
        can_expand = trials.int4_expansion_passes(self._checks, _expand_int4, *variant)
        expansion = Expansion(_MIN_EXPANDED_TOKENS, _expand_int4) if can_expand else None
        return Int4Linear(stored, bias, self.dtype, self.device, place, expansion)


def _expand_int4(matrix: Int4Matrix, rows: slice) -> Tensor:
    """Here the codes lie row by row, and the first of a byte's two is the low one."""
    numbers = matrix.scales[:, rows].transpose(0, 1)
    pairs = matrix.codes.view(torch.uint8).view(matrix.scales.shape[1], -1, GROUP_SIZE // 2)[rows]
    codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(2)
    return torch.addcmul(numbers[..., 1:], codes.to(numbers.dtype).sub_(8), numbers[..., :1]).flatten(1)
