"""Serving's linear layers in plain torch."""

import torch
from torch import Tensor
from torch.nn import functional as F

from atoll.kernels.base import Allocate, Backend, InferenceLinear, Place, WeightChunks
from atoll.kernels.quantized.tensor import QuantizedTensor


class PlainLinear(InferenceLinear):
    """The weight is kept as (inputs, outputs), with which a CPU's BLAS is twice as fast for a few tokens."""

    def __init__(self, stored: WeightChunks, bias: Tensor | None, dtype: torch.dtype, allocate: Allocate) -> None:
        self.weight = allocate(stored.shape[::-1], dtype)
        self.bias = None if bias is None else bias.to(dtype)
        self.fill(stored)

    def fill(self, stored: WeightChunks) -> None:
        for first, rows in stored.chunks():
            self.weight[:, first : first + len(rows)] = rows.T

    def matmul(self, x: Tensor) -> Tensor:
        return F.linear(x.to(self.weight.dtype), self.weight.T, self.bias)


class QuantizedLinear(InferenceLinear):
    """The blocks stay as they were stored, and the backend's `quantized_linear` reads them."""

    def __init__(self, stored: QuantizedTensor, bias: Tensor | None, backend: Backend, place: Place) -> None:
        self.weight = place(stored.blocks)
        self.bias = None if bias is None else bias.to(backend.device, backend.dtype, copy=True)
        self._block_type = stored.block_type
        self._backend = backend

    def matmul(self, x: Tensor) -> Tensor:
        weight = QuantizedTensor(self.weight, self._block_type)
        return self._backend.quantized_linear(x.to(self._backend.dtype), [weight], self.bias)


class Int8Linear(InferenceLinear):
    """Weights have a scale for each output. An input goes as two int8 terms, or its outliers would drown the rest."""

    def __init__(self, stored: WeightChunks, bias: Tensor | None, device: torch.device, allocate: Allocate) -> None:
        self._num_outputs = stored.shape[0]
        self.bias = bias
        # torch's int8 matmul on a GPU takes only multiples of 8, and more than 16 rows.
        self.weight = allocate([size + -size % 8 for size in stored.shape], torch.int8)
        self._min_rows = 0 if device.type == "cpu" else 24
        self._scales = quantize_rows(stored, self.weight).to(device)

    def matmul(self, x: Tensor) -> Tensor:
        x = x.float()
        scale = _row_scales(x)
        x = x / scale
        high = x.round()
        terms = torch.cat([high, (x - high).mul_(254).round_()]).to(torch.int8)
        padding = 0, self.weight.shape[1] - x.shape[1], 0, max(self._min_rows - len(terms), 0)
        sums = torch._int_mm(F.pad(terms, padding), self.weight.T)[: len(terms), : self._num_outputs].float()
        out = torch.add(sums[: len(x)], sums[len(x) :], alpha=1 / 254).mul_(scale).mul_(self._scales)
        return out if self.bias is None else out.add_(self.bias)


class WeightOnlyInt8Linear(InferenceLinear):
    """For MPS, which has no matmul of two int8 matrices. Its kernel widens the weights as it reads them."""

    def __init__(
        self, stored: WeightChunks, bias: Tensor | None, dtype: torch.dtype, device: torch.device, allocate: Allocate
    ) -> None:
        self._num_outputs = stored.shape[0]
        self.bias = bias
        # The kernel takes only multiples of 32.
        self.weight = allocate([size + -size % 32 for size in stored.shape], torch.int8)
        scales = quantize_rows(stored, self.weight)
        self._scales = F.pad(scales, (0, len(self.weight) - len(scales))).to(device, dtype)

    def matmul(self, x: Tensor) -> Tensor:
        x = F.pad(x.to(self._scales.dtype), (0, self.weight.shape[1] - x.shape[1])).contiguous()
        out = torch._weight_int8pack_mm(x, self.weight, self._scales)[:, : self._num_outputs].contiguous()
        return out if self.bias is None else out.add_(self.bias)


def quantize_rows(stored: WeightChunks, target: Tensor) -> Tensor:
    """Fills the int8 `target`, which may have padding, and returns each row's scale."""
    scales = []
    for first, rows in stored.chunks():
        scale = _row_scales(rows)
        target[first : first + len(rows), : rows.shape[1]] = (rows / scale).round_().to(torch.int8)
        scales.append(scale)
    return torch.cat(scales)[:, 0]


def _row_scales(rows: Tensor) -> Tensor:
    return rows.abs().amax(1, keepdim=True).clamp_(min=1e-30) / 127
