# mypy: allow-untyped-defs
"""RMSNorm together with the residual addition before it. A program holds whole rows in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from atoll.kernels.cuda.checks import empty_output

_TILE_VALUES = 4096
_BACKWARD_ROWS = 16
"""A program of the backward kernel sums the weight's gradient over at least so many rows."""


def _tile(width: int) -> dict[str, int]:
    block = 1 << (width - 1).bit_length()
    rows = max(1, _TILE_VALUES // block)
    return {"WIDTH": width, "BLOCK": block, "ROWS": rows, "num_warps": 8 if block <= _TILE_VALUES else 16}


def forward(
    x: Tensor, term: Tensor | None, weight: Tensor, eps: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """As `Backend.add_rms_norm`."""
    width = x.shape[-1]
    num_rows = x.numel() // width
    total = x if term is None else empty_output(x.shape, torch.promote_types(x.dtype, term.dtype), x.device)
    y = empty_output(x.shape, dtype, x.device)
    inverse_rms = empty_output((*x.shape[:-1], 1), torch.float32, x.device)
    tile = _tile(width)
    grid = (-(-num_rows // tile["ROWS"]),)
    _add_rms_norm[grid](x, term, weight, total, y, inverse_rms, num_rows, float(eps), **tile)
    return total, y, inverse_rms


def backward(
    dy: Tensor,
    d_total: Tensor | None,
    total: Tensor,
    weight: Tensor,
    inverse_rms: Tensor,
    term_dtype: torch.dtype | None,
    trains_weight: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """As `Backend.add_rms_norm_backward`."""
    num_rows, width = total.shape
    device = total.device
    tile = _tile(width)
    num_steps = max(1, _BACKWARD_ROWS // tile["ROWS"]) if trains_weight else 1
    num_programs = -(-num_rows // (num_steps * tile["ROWS"]))
    dx = empty_output(total.shape, total.dtype, device)
    narrow = None if term_dtype is None or term_dtype == dx.dtype else empty_output(total.shape, term_dtype, device)
    # Each program writes its own row, since atomic additions would make the sum depend on their order.
    d_weights = empty_output((num_programs, width), torch.float32, device) if trains_weight else None
    _add_rms_norm_backward[(num_programs,)](
        dy, d_total, total, weight, inverse_rms, dx, narrow, d_weights, num_rows, STEPS=num_steps, **tile
    )
    d_term = dx if term_dtype == dx.dtype else narrow
    return dx, d_term, None if d_weights is None else d_weights.sum(0)


@triton.jit(do_not_specialize=["num_rows"])
def _add_rms_norm(
    x_ptr,
    term_ptr,
    weight_ptr,
    total_ptr,
    y_ptr,
    inverse_rms_ptr,
    num_rows,
    eps,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    mask = (rows < num_rows) & (columns < WIDTH)
    offsets = rows * WIDTH + columns
    x = tl.load(x_ptr + offsets, mask, other=0.0).to(tl.float32)
    if term_ptr is not None:
        # Backward reads the rounded sum, so that is what is normalized.
        total = (x + tl.load(term_ptr + offsets, mask, other=0.0).to(tl.float32)).to(total_ptr.dtype.element_ty)
        tl.store(total_ptr + offsets, total, mask)
        x = total.to(tl.float32)
    inverse_rms = 1.0 / tl.sqrt(tl.sum(x * x, 1)[:, None] / WIDTH + eps)
    weight = tl.load(weight_ptr + columns, columns < WIDTH, other=0.0).to(tl.float32)
    tl.store(y_ptr + offsets, (x * inverse_rms * weight).to(y_ptr.dtype.element_ty), mask)
    tl.store(inverse_rms_ptr + rows, inverse_rms, rows < num_rows)


@triton.jit(do_not_specialize=["num_rows"])
def _add_rms_norm_backward(
    dy_ptr,
    d_total_ptr,
    total_ptr,
    weight_ptr,
    inverse_rms_ptr,
    dx_ptr,
    narrow_dx_ptr,
    d_weights_ptr,
    num_rows,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    STEPS: tl.constexpr,
):
    program = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)[None, :]
    weight = tl.load(weight_ptr + columns, columns < WIDTH, other=0.0).to(tl.float32)
    d_weight = tl.zeros((ROWS, BLOCK), tl.float32)
    for step in range(STEPS):
        rows = (program * STEPS + step) * ROWS + tl.arange(0, ROWS)[:, None]
        mask = (rows < num_rows) & (columns < WIDTH)
        offsets = rows * WIDTH + columns
        inverse_rms = tl.load(inverse_rms_ptr + rows, rows < num_rows, other=0.0)
        normalized = tl.load(total_ptr + offsets, mask, other=0.0).to(tl.float32) * inverse_rms
        dy = tl.load(dy_ptr + offsets, mask, other=0.0).to(tl.float32)
        d_weight += dy * normalized
        d_normalized = dy * weight
        along_x = tl.sum(d_normalized * normalized, 1)[:, None] / WIDTH
        dx = (d_normalized - normalized * along_x) * inverse_rms
        if d_total_ptr is not None:
            dx += tl.load(d_total_ptr + offsets, mask, other=0.0).to(tl.float32)
        tl.store(dx_ptr + offsets, dx.to(dx_ptr.dtype.element_ty), mask)
        if narrow_dx_ptr is not None:
            tl.store(narrow_dx_ptr + offsets, dx.to(narrow_dx_ptr.dtype.element_ty), mask)
    if d_weights_ptr is not None:
        tl.store(d_weights_ptr + program * WIDTH + columns, tl.sum(d_weight, 0)[None, :], columns < WIDTH)
