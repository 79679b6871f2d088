"""The `Trial` of each GPU kernel for quantized weights. The reference is torch's unpacking on the CPU."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from atoll.kernels.cuda.checks import KernelChecks, empty_output
from atoll.kernels.quantized.block_types import Q4_1, BlockType
from atoll.kernels.quantized.int4 import TILE_ROWS, Int4Matrix, pack_int4
from atoll.kernels.quantized.tensor import QuantizedTensor

_NUM_CANDIDATES = 2048
_NUM_WEIGHTS = 4400
"""It spans several programs, and ends inside one."""
_NUM_OUTPUTS = 3 * TILE_ROWS


def int4_matmul_passes(checks: KernelChecks, num_inputs: int, dtype: torch.dtype, device: torch.device) -> bool:
    def trial() -> Iterator[tuple[Tensor, Tensor]]:
        matrix, values = _int4_matrix(num_inputs, dtype, device)
        for num_tokens in (1, 19):
            x = torch.randn(num_tokens, num_inputs, generator=torch.Generator().manual_seed(0)).to(dtype)
            yield matrix.matmul(x.to(device)), x.float() @ values.T

    return checks.passes("int4_matmul", num_inputs, dtype, trial)


def int4_expansion_passes(
    checks: KernelChecks,
    expand: Callable[[Int4Matrix, slice], Tensor],
    num_inputs: int,
    dtype: torch.dtype,
    device: torch.device,
) -> bool:
    """torch does not promise its layout, so this also finds a release that has changed it."""

    def trial() -> Iterator[tuple[Tensor, Tensor]]:
        matrix, values = _int4_matrix(num_inputs, dtype, device)
        rows = slice(TILE_ROWS, _NUM_OUTPUTS)
        yield expand(matrix, rows), values[rows]

    return checks.passes("int4_expansion", num_inputs, dtype, trial)


def dequantize_passes(
    checks: KernelChecks,
    dequantize: Callable[[Tensor, BlockType, Tensor], None],
    block_type: BlockType,
    dtype: torch.dtype,
    device: torch.device,
) -> bool:
    trial = partial(_dequantize_trial, dequantize, block_type, dtype, device)
    return checks.passes("dequantize", block_type.name, dtype, trial)


def _dequantize_trial(
    dequantize: Callable[[Tensor, BlockType, Tensor], None],
    block_type: BlockType,
    dtype: torch.dtype,
    device: torch.device,
) -> Iterator[tuple[Tensor, Tensor]]:
    blocks = _random_blocks(block_type, _NUM_WEIGHTS // block_type.size)
    values = block_type.dequantize(blocks)
    out = empty_output(values.shape, dtype, device)
    dequantize(blocks.to(device), block_type, out)
    yield out, values


def _int4_matrix(num_inputs: int, dtype: torch.dtype, device: torch.device) -> tuple[Int4Matrix, Tensor]:
    """It is packed in two pieces, as large matrices are. Its values come second."""
    blocks = _random_blocks(Q4_1, _NUM_OUTPUTS * num_inputs // Q4_1.size).view(_NUM_OUTPUTS, -1)
    stored = QuantizedTensor(blocks, Q4_1)
    memory = pack_int4(stored, dtype, device, max_weights=2 * TILE_ROWS * num_inputs)
    return Int4Matrix.of(memory.to(device), stored.shape, dtype), stored.dequantize()


def _random_blocks(block_type: BlockType, count: int) -> Tensor:
    """Random bytes. Only blocks whose values are of one size are kept, so that an error in any of them shows."""
    generator = torch.Generator().manual_seed(0)
    blocks = torch.randint(256, (_NUM_CANDIDATES, block_type.num_bytes), generator=generator, dtype=torch.uint8)
    largest = block_type.dequantize(blocks).abs().amax(1)
    kept = blocks[(largest >= 1) & (largest < 8)]
    return kept[torch.randint(len(kept), (count,), generator=generator)]
