"""Serving's linear layer on the C kernels. `product.h` describes how the weights are packed."""

import torch
from torch import Tensor
from torch.nn import functional as F

from atoll.core import mapped
from atoll.kernels.base import Allocate, InferenceLinear, WeightChunks
from atoll.kernels.cpu import library


class NativeLinear(InferenceLinear):
    """`matrix` points into `weight` and `bias`, so those must stay where they are."""

    def __init__(self, matrix: library.CMatrix, bias: Tensor | None, native: library.NativeLibrary) -> None:
        self.bias = None if bias is None else F.pad(bias.float(), (0, native.panel_outputs))
        matrix.bias = None if self.bias is None else self.bias.data_ptr()
        self.matrix = matrix
        self._native = native

    def matmul(self, x: Tensor) -> Tensor:
        out = torch.empty(len(x), self.matrix.outputs)
        if len(x):
            self._native.call("linear", library.CProduct((self.matrix,), 1), x.float().contiguous(), len(x), out, 0)
        return out


class PackedLinear(NativeLinear):
    def __init__(
        self, stored: WeightChunks, bias: Tensor | None, kind: int, native: library.NativeLibrary, allocate: Allocate
    ) -> None:
        num_outputs, num_inputs = stored.shape
        matrix = library.CMatrix(outputs=num_outputs, inputs=num_inputs, kind=kind)
        self.weight = allocate([native.packed_bytes(matrix)], torch.uint8)
        matrix.data = self.weight.data_ptr()
        super().__init__(matrix, bias, native)
        self.fill(stored)

    def fill(self, stored: WeightChunks) -> None:
        for first, rows in stored.chunks():
            rounded = rows.bfloat16().float() if self.matrix.kind == library.BFLOAT16 else rows
            self._native.call("pack", self.matrix, rounded, first, len(rows))
            mapped.release(self.weight)
