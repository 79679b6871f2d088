# mypy: allow-untyped-defs
"""Cross-entropy in two passes over the logits, which stay in the matmul's type and become their own gradient.

Between the two, the objective weighs each token, and the slices of a vocabulary join their log-sum-exps.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from atoll.kernels.base import LogitSettings
from atoll.kernels.cuda.alignment import dense
from atoll.kernels.cuda.checks import empty_output

_TILE_VALUES = 4096


class FusedSoftmax(NamedTuple):
    """A `PartialSoftmax` that keeps the logits as the matmul gave them."""

    logits: Tensor
    own_logsumexp: Tensor

    def logsumexp(self) -> Tensor:
        return self.own_logsumexp

    def gradient(
        self, logsumexp: Tensor, targets: Tensor, settings: LogitSettings, factors: Tensor
    ) -> tuple[Tensor, None]:
        logits = dense(self.logits)
        _launch(_logits_gradient, logits, targets, settings, dense(logsumexp), dense(factors))
        return logits, None


def partial_softmax(logits: Tensor, targets: Tensor, settings: LogitSettings) -> tuple[FusedSoftmax, Tensor]:
    """As `Backend.partial_softmax`."""
    logsumexp = empty_output((len(logits), 1), torch.float32, logits.device)
    target_logits = empty_output((len(logits), 1), torch.float32, logits.device)
    _launch(_logsumexp, logits, targets, settings, logsumexp, target_logits)
    return FusedSoftmax(logits, logsumexp), target_logits


def _launch(kernel: Any, logits: Tensor, targets: Tensor, settings: LogitSettings, *by_token: Tensor) -> None:
    num_rows, width = logits.shape
    block = min(_TILE_VALUES, 1 << (width - 1).bit_length())
    rows = _TILE_VALUES // block
    kernel[(-(-num_rows // rows),)](
        logits,
        dense(targets),
        *by_token,
        num_rows,
        settings.first_token,
        float(settings.scale),
        None if settings.softcap is None else float(settings.softcap),
        1 / settings.temperature,
        WIDTH=width,
        BLOCK=block,
        ROWS=rows,
        num_warps=8,
    )


@triton.jit
def _scale_and_cap(logits, scale, softcap):
    logits = logits.to(tl.float32) * scale
    if softcap is not None:
        logits = softcap * (2.0 / (1.0 + tl.exp(logits * (-2.0 / softcap))) - 1.0)  # tanh
    return logits


@triton.jit(do_not_specialize=["num_rows", "first_token"])
def _logsumexp(
    logits_ptr,
    targets_ptr,
    logsumexp_ptr,
    target_logits_ptr,
    num_rows,
    first_token,
    scale,
    softcap,
    inverse_temperature,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    is_row = rows < num_rows
    # Finite, so that a block whose logits are all minus infinity adds zero and not NaN.
    maximum = tl.full((ROWS,), -3e38, tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)[None, :]
        stored = tl.load(logits_ptr + rows[:, None] * WIDTH + columns, is_row[:, None] & (columns < WIDTH), other=0.0)
        logits = tl.where(columns < WIDTH, _scale_and_cap(stored, scale, softcap) * inverse_temperature, -float("inf"))
        new_maximum = tl.maximum(maximum, tl.max(logits, 1))
        total = total * tl.exp(maximum - new_maximum) + tl.sum(tl.exp(logits - new_maximum[:, None]), 1)
        maximum = new_maximum
    tl.store(logsumexp_ptr + rows, maximum + tl.log(total), is_row)

    targets = tl.load(targets_ptr + rows, is_row, other=0) - first_token
    is_local = is_row & (targets >= 0) & (targets < WIDTH)
    target_logits = tl.load(logits_ptr + rows * WIDTH + targets, is_local, other=0.0)
    tl.store(target_logits_ptr + rows, _scale_and_cap(target_logits, scale, softcap) * inverse_temperature, is_row)


@triton.jit(do_not_specialize=["num_rows", "first_token"])
def _logits_gradient(
    logits_ptr,
    targets_ptr,
    logsumexp_ptr,
    factors_ptr,
    num_rows,
    first_token,
    scale,
    softcap,
    inverse_temperature,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    is_row = rows < num_rows
    targets = tl.load(targets_ptr + rows, is_row, other=0) - first_token
    logsumexp = tl.load(logsumexp_ptr + rows, is_row, other=0.0)
    factors = tl.load(factors_ptr + rows, is_row, other=0.0)
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)[None, :]
        mask = is_row & (columns < WIDTH)
        pointers = logits_ptr + rows * WIDTH + columns
        logits = _scale_and_cap(tl.load(pointers, mask, other=0.0), scale, softcap)
        gradient = tl.exp(logits * inverse_temperature - logsumexp) - tl.where(columns == targets, 1.0, 0.0)
        if softcap is not None:
            gradient *= 1.0 - (logits / softcap) * (logits / softcap)
        tl.store(pointers, (gradient * factors).to(logits_ptr.dtype.element_ty), mask)
