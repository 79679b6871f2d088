"""Quantization that rounds each weight to its nearest level, with a searched scale for each group."""

from collections.abc import Iterator

import torch
from torch import Tensor

from atoll.core import mapped
from atoll.kernels.quantized.block_types import BlockType
from atoll.kernels.quantized.tensor import QuantizedTensor, dequantized
from atoll.quantization.encoders import ENCODERS, Encoder
from atoll.quantization.grid import Grid, in_groups

_CPU_CHUNK_WEIGHTS = 1 << 19
_GPU_CHUNK_WEIGHTS = 1 << 24


@torch.no_grad()
def quantize(weight: Tensor, block_type: BlockType, device: torch.device | None = None) -> QuantizedTensor:
    """The last dimension must be a whole number of blocks.

    A few rows at a time are read and worked on, on `device`. The result lies where `weight` does.
    """
    assert weight.shape[-1] % block_type.size == 0
    encoder = ENCODERS[block_type]
    device = device or weight.device
    blocks = torch.empty(block_type.blocks_shape(weight.shape), dtype=torch.uint8, device=weight.device)
    chunk_weights = _CPU_CHUNK_WEIGHTS if device.type == "cpu" else _GPU_CHUNK_WEIGHTS
    for span, rows in float_rows(weight, chunk_weights, device):
        grid, levels = round_to_nearest(rows, encoder)
        blocks.view(-1, blocks.shape[-1])[span].copy_(grid.pack(levels))
    return QuantizedTensor(blocks, block_type)


def round_to_nearest(rows: Tensor, encoder: Encoder, importance: Tensor | None = None) -> tuple[Grid, Tensor]:
    """The grid of these rows, and their levels on it. `importance` is as for `Grid.fit`."""
    weights = in_groups(rows.T.contiguous(), encoder)
    grid = Grid.for_weights(weights, encoder)
    grid.fit(weights, importance)
    return grid, grid.nearest(weights)


def float_rows(weight: Tensor, chunk_weights: int, device: torch.device) -> Iterator[tuple[slice, Tensor]]:
    """Equal chunks of a weight that may be mapped or quantized, in fp32. All dimensions but the last count as one."""
    rows = weight.detach().reshape(-1, weight.shape[-1])
    num_chunks = -(-rows.numel() // chunk_weights)
    step = -(-len(rows) // num_chunks)
    for first in range(0, len(rows), step):
        span = slice(first, first + step)
        yield span, dequantized(rows[span].to(device), torch.float32)
        mapped.release(rows[span])
