"""Matmuls with a wider output type, and grouped matmuls."""

from functools import partial

import torch

from strict.dispatch import Kernel, lazily
from strict.memory import CPU_KEYS, poison
from strict.rules import require
from strict.settings import settings

_FUSED_GROUPED_MAJORS = (9, 10)
_ALIGNMENT_BYTES = 16


def _matmul(ndim, left, right, out_dtype, *, out=None):
    return _add_matmul(ndim, None, left, right, out_dtype, out=out)


def _add_matmul(ndim, addend, left, right, out_dtype, *, beta=1, alpha=1, out=None):
    require(left.ndim == right.ndim == ndim, f"Both operands must be {ndim}D tensors")
    require(left.dtype == right.dtype, "input dtypes must be the same")
    is_widened = out_dtype == torch.float32 and left.dtype in (torch.float16, torch.bfloat16)
    require(
        out_dtype == left.dtype or is_widened, "out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs"
    )
    require(
        addend is None or addend.dtype in (out_dtype, left.dtype),
        "self dtype must match either out_dtype or mat1 dtype",
    )
    require(out is None or out.dtype == out_dtype, "out_dtype must be the same as the dtype of the provided out tensor")
    wide = torch.promote_types(out_dtype, torch.float32)
    result = left.to(wide) @ right.to(wide) * alpha
    if addend is not None and beta != 0:
        result += addend.to(wide) * beta
    return result.to(out_dtype) if out is None else out.resize_(result.shape).copy_(result)


FORMULAS = {
    f"{name}.{overload}": partial(formula, ndim)
    for name, formula, ndim in (
        ("mm", _matmul, 2),
        ("bmm", _matmul, 3),
        ("addmm", _add_matmul, 2),
        ("baddbmm", _add_matmul, 3),
    )
    for overload in ("dtype", "dtype_out")
}


def _grouped_formula(left, right, offsets=None, bias=None, out_dtype=None):
    for operand in (left, right):
        require(operand.storage_offset() * operand.itemsize % _ALIGNMENT_BYTES == 0, "expected data_ptr to be aligned")
    result = torch._grouped_mm(left, right, offsets, bias, out_dtype)
    if offsets is None or result.is_meta:
        return result
    if left.ndim == 2 and right.ndim == 3:
        poison(result[int(offsets[-1]) :])
    return result


_fused_grouped_mm = lazily(Kernel, "_grouped_mm", _grouped_formula)


def grouped_mm(left, right, *args):
    """Elsewhere, CUDA takes the composite, which reads the offsets back and launches one matmul for each group."""
    has_kernel = settings().kind == "cuda" and settings().capability[0] in _FUSED_GROUPED_MAJORS
    if has_kernel and left.dtype == right.dtype == torch.bfloat16:
        return _fused_grouped_mm(left, right, *args)
    return torch.ops.aten._grouped_mm.default.redispatch(CPU_KEYS, left, right, *args)
