"""The memory that quantization needs. Weights, activations and results lie in files, so one block sets it."""

from collections import Counter
from collections.abc import Sequence

import torch

from atoll.calibration.matrices import WeightMatrix
from atoll.calibration.quantizer import MOMENT_TOKENS
from atoll.calibration.streamed_model import BATCH_TOKENS
from atoll.calibration.tiled_head import CPU_LOGITS
from atoll.quantization.gptq import CHUNK_WEIGHTS

_SEARCH_BYTES = 32 << 20
_FP32 = 4


def rounding_bytes(matrices: Sequence[WeightMatrix]) -> int:
    """One matrix's blocks at a byte for each weight, and the search for scales."""
    return max(matrix.num_weights // matrix.num_experts for matrix in matrices) + _SEARCH_BYTES


def calibration_bytes(matrices: Sequence[WeightMatrix], dtype: torch.dtype) -> int:
    """The most that any stage takes: a block's backward pass, the logits, or the rounding of one matrix."""
    block_weights: Counter[int] = Counter()
    block_widths: Counter[int] = Counter()
    for matrix in matrices:
        if matrix.block is not None:
            block_weights[matrix.block] += matrix.num_weights
            block_widths[matrix.block] += sum(matrix.shape[-2:]) * min(matrix.num_experts, 8)
    # A block that is converted is there twice, and tuning adds the gradient of one matrix.
    weights = max(block_weights.values(), default=0) * (dtype.itemsize + 2)
    backward = weights + max(block_widths.values(), default=0) * BATCH_TOKENS * 2 * _FP32
    logits = max(
        (5 * _FP32 * min(CPU_LOGITS, each.shape[0] * BATCH_TOKENS) for each in matrices if each.is_head), default=0
    )
    return max(backward, logits, *(_gptq_bytes(matrix, dtype) for matrix in matrices)) + _SEARCH_BYTES


def _gptq_bytes(matrix: WeightMatrix, dtype: torch.dtype) -> int:
    num_weights = matrix.num_weights // matrix.num_experts
    factoring = matrix.width**2 * (2 * _FP32 + (dtype != torch.float32) * dtype.itemsize)
    hessian = matrix.width**2 * (_FP32 + dtype.itemsize)
    inputs = 3 * MOMENT_TOKENS * matrix.width * dtype.itemsize
    return max(factoring, hessian + 6 * _FP32 * min(num_weights, CHUNK_WEIGHTS) + num_weights) + inputs
