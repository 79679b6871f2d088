"""Serving's linear layers in plain torch."""

import torch
from torch import Tensor
from torch.nn import functional as F

from atoll.kernels.base import Allocate, InferenceLinear, WeightChunks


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


class Int8Linear(InferenceLinear):
    """Weights have a scale for each output. An input goes as two int8 terms, or its outliers would drown the rest."""

    def __init__(self, stored: WeightChunks, bias: Tensor | None, device: torch.device, allocate: Allocate) -> None:
        self._num_outputs, num_inputs = stored.shape
        self.bias = bias
        # torch's int8 matmul on a GPU takes only multiples of 8, and more than 16 rows.
        self.weight = allocate([size + -size % 8 for size in stored.shape], torch.int8)
        self._min_rows = 0 if device.type == "cpu" else 24
        scales = []
        for first, rows in stored.chunks():
            scale = _row_scales(rows)
            self.weight[first : first + len(rows), :num_inputs] = (rows / scale).round_().to(torch.int8)
            scales.append(scale)
        self._scales = torch.cat(scales).T.to(device)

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


def _row_scales(rows: Tensor) -> Tensor:
    return rows.abs().amax(1, keepdim=True).clamp_(min=1e-30) / 127
