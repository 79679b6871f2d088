"""Quantized weights on an NVIDIA GPU. They stay packed there, and no call waits for the device."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from atoll.kernels.cuda.checks import KernelChecks
from atoll.kernels.cuda.trials import triton_kernels
from atoll.kernels.quantized import trials
from atoll.kernels.quantized.block_types import BlockType
from atoll.kernels.quantized.expanded import ExpandRows
from atoll.kernels.quantized.int4 import Expansion, Int4Matrix
from atoll.kernels.quantized.tensor import QuantizedTensor

_MIN_EXPANDED_TOKENS = 112
"""The int4 kernel reads 0.6 bytes of each weight for every 16 tokens. Expanding and a plain matmul move 4.6 once."""


class Dequantizer:
    """Expands weights by Triton if its kernel passes, and else by torch's unpacking."""

    def __init__(self, device: torch.device, checks: KernelChecks, has_triton_kernels: bool) -> None:
        self._device = device
        self._checks = checks
        self._has_triton_kernels = has_triton_kernels

    def uses_triton(self, block_type: BlockType, dtype: torch.dtype) -> bool:
        if not (self._has_triton_kernels and block_type.unpack):
            return False
        return trials.dequantize_passes(self._checks, _dequantize, block_type, dtype, self._device)

    def expand(self, blocks: Tensor, block_type: BlockType, dtype: torch.dtype) -> Tensor:
        out = torch.empty(block_type.weights_shape(blocks.shape), dtype=dtype, device=blocks.device)
        self._fill(out, blocks, block_type)
        return out

    def rows_of(self, weights: Sequence[QuantizedTensor], dtype: torch.dtype) -> ExpandRows:
        """For the weights one below the other, so that they share a matmul."""
        return partial(self._expand_rows, [(weight.blocks, weight.block_type) for weight in weights], dtype)

    def int4_expansion(self, num_inputs: int, dtype: torch.dtype) -> Expansion | None:
        if trials.int4_expansion_passes(self._checks, _expand_int4, num_inputs, dtype, self._device):
            return Expansion(_MIN_EXPANDED_TOKENS, _expand_int4)
        return None

    def _expand_rows(self, weights: Sequence[tuple[Tensor, BlockType]], dtype: torch.dtype, span: slice) -> Tensor:
        blocks, block_type = weights[0]
        num_inputs = block_type.weights_shape(blocks.shape)[1]
        out = torch.empty(span.stop - span.start, num_inputs, dtype=dtype, device=blocks.device)
        first = 0
        for blocks, block_type in weights:
            start = max(span.start, first)
            stop = min(span.stop, first + len(blocks))
            if start < stop:
                self._fill(
                    out[start - span.start : stop - span.start], blocks[start - first : stop - first], block_type
                )
            first += len(blocks)
        return out

    def _fill(self, out: Tensor, blocks: Tensor, block_type: BlockType) -> None:
        assert not block_type.is_transposed
        if self.uses_triton(block_type, out.dtype):
            _dequantize(blocks.contiguous(), block_type, out)
            return
        rows = out.flatten(0, -2)
        for span, values in QuantizedTensor(blocks, block_type).dequantized_rows():
            rows[span] = values


def _dequantize(blocks: Tensor, block_type: BlockType, out: Tensor) -> None:
    triton_kernels().dequantize.dequantize(blocks, block_type, out)


def _expand_int4(matrix: Int4Matrix, rows: slice) -> Tensor:
    return triton_kernels().dequantize.expand_int4(matrix, rows)
