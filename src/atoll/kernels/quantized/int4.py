"""Serving's linear layer on torch's int4 matmul, which CUDA and MPS have. Activations are not quantized.

The kernel computes `(code - 8) * scale + zero`, with both numbers in the activations' type for each 32 inputs. So it
takes the codes of Q4_0, Q4_1 and Q4_K as they are, and their scales as well as that type can hold any weight.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from atoll.core import mapped
from atoll.kernels.base import InferenceLinear, Place
from atoll.kernels.quantized.block_types import Q4_0, Q4_1, Q4_K
from atoll.kernels.quantized.expanded import expanded_linear
from atoll.kernels.quantized.tensor import QuantizedTensor

GROUP_SIZE = 32
TILE_ROWS = 8
_TILE_COLUMNS = 16
_PACKED_AT_ONCE = 1 << 24


class Int4Matrix(NamedTuple):
    codes: Tensor
    """int32, in the device's own layout: (outputs / 8, inputs / (16 x inner tiles), 32, inner tiles / 2)."""
    scales: Tensor
    """(inputs / 32, outputs, 2): each group's scale and zero."""

    @classmethod
    def of(cls, memory: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> "Int4Matrix":
        """Views of flat bytes. The outputs are padded to whole tiles."""
        num_outputs, num_inputs = _padded(shape)
        code_bytes = num_outputs * num_inputs // 2
        codes = memory[:code_bytes].view(torch.int32)
        scales = memory[code_bytes:].view(dtype)
        inner = inner_tiles(num_inputs)
        return cls(codes.view(num_outputs // TILE_ROWS, -1, 32, inner // 2), scales.view(-1, num_outputs, 2))

    def matmul(self, x: Tensor) -> Tensor:
        return torch._weight_int4pack_mm(x.contiguous(), self.codes, GROUP_SIZE, self.scales)


class Expansion(NamedTuple):
    """The kernel reads the weights again for every few tokens, so many tokens take a plain matmul."""

    min_tokens: int
    expand: Callable[[Int4Matrix, slice], Tensor]
    """Gives some rows, from a multiple of 8 to another, in the type of the scales."""


def fits_int4(weight: QuantizedTensor) -> bool:
    return weight.block_type in (Q4_0, Q4_1, Q4_K)


def int4_bytes(weight: QuantizedTensor, dtype: torch.dtype) -> int:
    num_outputs, num_inputs = _padded(weight.shape)
    return num_outputs * (num_inputs // 2 + num_inputs // GROUP_SIZE * 2 * dtype.itemsize)


def _padded(shape: tuple[int, ...]) -> tuple[int, int]:
    return shape[0] + -shape[0] % TILE_ROWS, shape[1]


def inner_tiles(num_inputs: int) -> int:
    """More tiles side by side make wider loads."""
    return next(count for count in (8, 4, 2) if num_inputs % (count * _TILE_COLUMNS) == 0)


def pack_int4(
    stored: QuantizedTensor, dtype: torch.dtype, device: torch.device, max_weights: int = _PACKED_AT_ONCE
) -> Tensor:
    """The bytes of an `Int4Matrix`, on the host. Only the device can make its layout."""
    num_outputs, num_inputs = stored.shape
    memory = torch.empty(int4_bytes(stored, dtype), dtype=torch.uint8, device="cpu")
    matrix = Int4Matrix.of(memory, stored.shape, dtype)
    unpack = stored.block_type.unpack
    assert unpack
    step = max(max_weights // (num_inputs * TILE_ROWS), 1) * TILE_ROWS
    for first in range(0, num_outputs, step):
        rows = stored.blocks[first : first + step]
        blocks = F.pad(rows.to(device), (0, 0, 0, -len(rows) % TILE_ROWS))
        mapped.release(rows)
        levels, scales, offsets = unpack(blocks.reshape(-1, stored.block_type.num_bytes))
        if offsets is None:
            levels = levels + 8
            zeros = torch.zeros_like(scales)
        else:
            zeros = offsets + 8 * scales
        pairs = levels.view(torch.uint8).view(len(blocks), -1, 2)
        codes = torch._convert_weight_to_int4pack(pairs[..., 0] << 4 | pairs[..., 1], inner_tiles(num_inputs))
        numbers = torch.cat([scales, zeros], -1).view(len(blocks), -1, 2).to(dtype)
        matrix.codes[first // TILE_ROWS : (first + step) // TILE_ROWS] = codes.cpu()
        matrix.scales[:, first : first + step] = numbers.cpu().transpose(0, 1)
    return memory


class Int4Linear(InferenceLinear):
    def __init__(
        self,
        stored: QuantizedTensor,
        bias: Tensor | None,
        dtype: torch.dtype,
        device: torch.device,
        place: Place,
        expansion: Expansion | None,
    ) -> None:
        self.weight = place(pack_int4(stored, dtype, device))
        self.bias = None if bias is None else F.pad(bias, (0, -len(bias) % TILE_ROWS)).to(device, dtype)
        self._shape = tuple(stored.shape)
        self._dtype = dtype
        self._expansion = expansion

    def matmul(self, x: Tensor) -> Tensor:
        return self._padded_matmul(x.to(self._dtype))[:, : self._shape[0]].contiguous()

    def _padded_matmul(self, x: Tensor) -> Tensor:
        matrix = Int4Matrix.of(self.weight, self._shape, self._dtype)  # Streaming moves `weight`, so no view is kept.
        if self._expansion and len(x) >= self._expansion.min_tokens:
            return expanded_linear(x, matrix.scales.shape[1], partial(self._expansion.expand, matrix), self.bias)
        if not len(x):
            return x.new_empty(0, self._shape[0])  # CUDA refuses to launch no blocks.
        y = matrix.matmul(x)
        return y if self.bias is None else y.add_(self.bias)
