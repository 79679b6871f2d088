"""Serving's linear layer on the C kernels. `product.h` describes how the weights are packed."""

import torch
from torch import Tensor
from torch.nn import functional as F

from atoll.core import mapped
from atoll.kernels.base import Allocate, InferenceLinear, WeightChunks
from atoll.kernels.cpu import library


class PackedLinear(InferenceLinear):
    def __init__(
        self, stored: WeightChunks, bias: Tensor | None, kind: int, native: library.NativeLibrary, allocate: Allocate
    ) -> None:
        self._native = native
        self.bias = None if bias is None else F.pad(bias.float(), (0, native.panel_outputs))
        num_outputs, num_inputs = stored.shape
        self.matrix = library.CMatrix(
            bias=None if self.bias is None else self.bias.data_ptr(), outputs=num_outputs, inputs=num_inputs, kind=kind
        )
        self.weight = allocate([native.packed_bytes(self.matrix)], torch.uint8)
        self.matrix.data = self.weight.data_ptr()
        self.fill(stored)

    def fill(self, stored: WeightChunks) -> None:
        for first, rows in stored.chunks():
            rounded = rows.bfloat16().float() if self.matrix.kind == library.BFLOAT16 else rows
            self._native.call("pack", self.matrix, rounded, first, len(rows))
            mapped.release(self.weight)

    def matmul(self, x: Tensor) -> Tensor:
        out = torch.empty(len(x), self.matrix.outputs)
        if len(x):
            self._native.call("linear", self.matrix, x.float().contiguous(), len(x), out)
        return out
