# mypy: allow-untyped-defs
"""8-bit AdamW in one launch, with no temporaries. `kernels/reference/adamw8bit.py` describes the format."""

import triton
import triton.language as tl
from torch import Tensor

from atoll.kernels.reference.adamw8bit import MAX_RATIO_CODE, MAX_ROOT_CODE, ROOT_BITS, AdamW8bitStep

_TILE_VALUES = 2048


def update(weights: Tensor, gradients: Tensor, codes: Tensor, step: AdamW8bitStep) -> None:
    """As `Backend.adamw8bit_update`. The tensors may start at any element of their storage."""
    _adamw8bit[(triton.cdiv(len(weights), _TILE_VALUES),)](
        weights,
        gradients,
        codes,
        step.coefficients,
        len(weights),
        float(step.lr),
        float(step.gradient_scale),
        step.root.offset,
        step.root.offset_bits,
        step.root.stride,
        1 / step.root.stride,
        step.ratio.offset,
        step.ratio.offset_bits,
        step.ratio.stride,
        1 / step.ratio.stride,
        ROOT_BITS=ROOT_BITS,
        MAX_ROOT_CODE=MAX_ROOT_CODE,
        MAX_RATIO_CODE=MAX_RATIO_CODE,
        TILE=_TILE_VALUES,
        num_warps=8,
    )


@triton.jit
def _decode(code, offset_bits, stride):
    return (offset_bits + code * stride).to(tl.float32, bitcast=True)


@triton.jit
def _encode(with_offset, offset_bits, inverse_stride, dither, MAX_CODE: tl.constexpr):
    position = (with_offset.to(tl.int32, bitcast=True) - offset_bits).to(tl.float32) * inverse_stride
    return tl.minimum((position + dither).to(tl.int32), MAX_CODE)


@triton.jit(
    do_not_specialize=["size", "root_offset_bits", "root_stride", "ratio_offset_bits", "ratio_stride"],
    do_not_specialize_on_alignment=["weights_ptr", "gradients_ptr", "codes_ptr"],
)
def _adamw8bit(
    weights_ptr,
    gradients_ptr,
    codes_ptr,
    coefficients_ptr,
    size: tl.int64,
    lr,
    gradient_scale,
    root_offset,
    root_offset_bits,
    root_stride,
    root_inverse_stride,
    ratio_offset,
    ratio_offset_bits,
    ratio_stride,
    ratio_inverse_stride,
    ROOT_BITS: tl.constexpr,
    MAX_ROOT_CODE: tl.constexpr,
    MAX_RATIO_CODE: tl.constexpr,
    TILE: tl.constexpr,
):
    offsets = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    mask = offsets < size
    first_share = tl.load(coefficients_ptr)
    second_share = tl.load(coefficients_ptr + 1)
    ratio_dither = tl.load(coefficients_ptr + 2)
    root_dither = tl.load(coefficients_ptr + 3)
    weight = tl.load(weights_ptr + offsets, mask, other=0.0)
    gradient = tl.load(gradients_ptr + offsets, mask, other=0.0) * gradient_scale
    code = tl.load(codes_ptr + offsets, mask, other=0).to(tl.int32)

    ratio_code = code >> ROOT_BITS
    denominator = _decode(code & MAX_ROOT_CODE, root_offset_bits, root_stride)
    magnitude = _decode(tl.abs(ratio_code), ratio_offset_bits, ratio_stride) - ratio_offset
    first = tl.where(ratio_code < 0, -magnitude, magnitude) * denominator
    root = denominator - root_offset

    first = (1.0 - first_share) * first + first_share * gradient
    second = (1.0 - second_share) * (root * root) + second_share * (gradient * gradient)
    denominator = tl.sqrt(second) + root_offset
    ratio = first / denominator
    tl.store(weights_ptr + offsets, weight - lr * ratio, mask)

    with_offset = tl.abs(ratio) + ratio_offset
    magnitude_code = _encode(with_offset, ratio_offset_bits, ratio_inverse_stride, ratio_dither, MAX_RATIO_CODE)
    root_code = _encode(denominator, root_offset_bits, root_inverse_stride, root_dither, MAX_ROOT_CODE)
    ratio_code = tl.where(ratio < 0, -magnitude_code, magnitude_code)
    tl.store(codes_ptr + offsets, (ratio_code * (MAX_ROOT_CODE + 1) + root_code).to(tl.int16), mask)
