# mypy: allow-untyped-defs
"""SwiGLU on the joined output of the gate and up projections."""

import triton
import triton.language as tl
from torch import Tensor

from atoll.kernels.cuda.checks import empty_output

_TILE_VALUES = 2048
_MAX_COLUMNS = 256


def forward(gate_up: Tensor) -> Tensor:
    y = empty_output((*gate_up.shape[:-1], gate_up.shape[-1] // 2), gate_up.dtype, gate_up.device)
    _launch(gate_up, y, None, None)
    return y


def backward(dy: Tensor, gate_up: Tensor) -> tuple[Tensor, Tensor]:
    """As `Backend.swiglu_backward`."""
    y = empty_output(dy.shape, gate_up.dtype, gate_up.device)
    d_gate_up = empty_output(gate_up.shape, gate_up.dtype, gate_up.device)
    _launch(gate_up, y, dy, d_gate_up)
    return d_gate_up, y


def _launch(gate_up: Tensor, y: Tensor, dy: Tensor | None, d_gate_up: Tensor | None) -> None:
    width = y.shape[-1]
    num_rows = y.numel() // width
    columns = min(_MAX_COLUMNS, 1 << (width - 1).bit_length())
    rows = _TILE_VALUES // columns
    grid = (-(-num_rows // rows), -(-width // columns))
    _swiglu[grid](gate_up, y, dy, d_gate_up, num_rows, WIDTH=width, ROWS=rows, COLUMNS=columns, num_warps=8)


@triton.jit(do_not_specialize=["num_rows"])
def _swiglu(
    gate_up_ptr, y_ptr, dy_ptr, d_gate_up_ptr, num_rows, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    mask = (rows < num_rows) & (columns < WIDTH)
    outputs = rows * WIDTH + columns
    gates = rows * (2 * WIDTH) + columns
    dtype = y_ptr.dtype.element_ty
    gate = tl.load(gate_up_ptr + gates, mask, other=0.0).to(tl.float32)
    up = tl.load(gate_up_ptr + gates + WIDTH, mask, other=0.0).to(tl.float32)
    sigmoid = 1.0 / (1.0 + tl.exp(-gate))
    activated = gate * sigmoid
    tl.store(y_ptr + outputs, (activated * up).to(dtype), mask)
    if dy_ptr is not None:
        dy = tl.load(dy_ptr + outputs, mask, other=0.0).to(tl.float32)
        slope = sigmoid + activated * (1.0 - sigmoid)
        tl.store(d_gate_up_ptr + gates, (dy * up * slope).to(dtype), mask)
        tl.store(d_gate_up_ptr + gates + WIDTH, (dy * activated).to(dtype), mask)
