"""Serving's linear layers on a GPU. Layers that read the same input are rows of one matrix, and take one matmul."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor
from torch.nn import functional as F

from atoll.kernels.base import Allocate, InferenceLinear, WeightChunks
from atoll.kernels.cuda.alignment import dense
from atoll.kernels.cuda.checks import KernelChecks
from atoll.kernels.cuda.serving import int8_matmul
from atoll.kernels.reference.linear import quantize_rows


class JoinedMatrix:
    """The weights of one layer or more, as (outputs, inputs). Streaming moves `weight`, so no view of it is kept."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        self.weight = weight
        self.bias = bias
        self.dtype = dtype

    def fill(self, first_row: int, stored: WeightChunks) -> None:
        for first, rows in stored.chunks():
            self.weight[first_row + first : first_row + first + len(rows)] = rows

    def matmul(self, x: Tensor, rows: slice | None = None) -> Tensor:
        """The outputs of `rows`, or of all. `x` is (tokens, inputs) in `dtype`."""
        return F.linear(x, _rows_of(self.weight, rows), None if self.bias is None else _rows_of(self.bias, rows))


class JoinedInt8Matrix(JoinedMatrix):
    """It has one scale for each output. Inputs are not quantized."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, device: torch.device, checks: KernelChecks
    ) -> None:
        super().__init__(weight, bias, dtype)
        self._scales = torch.zeros(len(weight), device=device)
        self._checks = checks

    def fill(self, first_row: int, stored: WeightChunks) -> None:
        rows = slice(first_row, first_row + stored.shape[0])
        self._scales[rows] = quantize_rows(stored, self.weight[rows])

    def matmul(self, x: Tensor, rows: slice | None = None) -> Tensor:
        weight = _rows_of(self.weight, rows)
        scales = _rows_of(self._scales, rows)
        bias = None if self.bias is None else _rows_of(self.bias, rows)
        if not int8_matmul.int8_matmul_passes(self._checks, len(weight), x.shape[1], self.dtype, x.device):
            return F.linear(x, weight[:, : x.shape[1]].to(self.dtype).mul_(scales[:, None]), bias)
        return int8_matmul.int8_matmul(dense(x), weight, scales, bias)


class JoinedLinear(InferenceLinear):
    """One layer's rows of a `JoinedMatrix`."""

    def __init__(self, matrix: JoinedMatrix, rows: slice, stored: WeightChunks) -> None:
        self.matrix = matrix
        self.weight = matrix.weight
        self.bias = None if matrix.bias is None else matrix.bias[rows]
        self._rows = rows
        self.fill(stored)

    def fill(self, stored: WeightChunks) -> None:
        self.matrix.fill(self._rows.start, stored)

    def matmul(self, x: Tensor) -> Tensor:
        return self.matrix.matmul(x.to(self.matrix.dtype), self._rows)


class SideBySide:
    """Layers that read the same input. Quantized ones are not joined, and take a matmul each."""

    def __init__(self, layers: Sequence[InferenceLinear]) -> None:
        parts = [layer.matrix if isinstance(layer, JoinedLinear) else layer for layer in layers]
        self._parts: list[JoinedMatrix | InferenceLinear] = list(dict.fromkeys(parts))
        self.weights = [part.weight for part in self._parts]

    def matmul(self, x: Tensor) -> Tensor:
        outputs = [part.matmul(x) for part in self._parts]
        return torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]


def join_linears(
    stored: Sequence[WeightChunks],
    biases: Sequence[Tensor | None],
    is_int8: bool,
    dtype: torch.dtype,
    device: torch.device,
    allocate: Allocate,
    checks: KernelChecks,
) -> list[InferenceLinear]:
    """Either every layer has a bias, or none has."""
    edges = [0, *accumulate(each.shape[0] for each in stored)]
    num_inputs = stored[0].shape[1]
    present = [bias for bias in biases if bias is not None]
    assert len(present) in (0, len(stored))
    bias = torch.cat(present).to(device, dtype) if present else None
    matrix: JoinedMatrix
    if is_int8:
        weight = allocate((edges[-1], num_inputs + -num_inputs % int8_matmul.INPUT_MULTIPLE), torch.int8)
        matrix = JoinedInt8Matrix(weight, bias, dtype, device, checks)
        # Compiled and checked now, so that no request waits for it.
        int8_matmul.int8_matmul_passes(checks, len(weight), num_inputs, dtype, device)
    else:
        matrix = JoinedMatrix(allocate((edges[-1], num_inputs), dtype), bias, dtype)
    return [JoinedLinear(matrix, slice(*rows), each) for rows, each in zip(pairwise(edges), stored, strict=True)]


def _rows_of(tensor: Tensor, rows: slice | None) -> Tensor:
    return tensor if rows is None else tensor[rows]
