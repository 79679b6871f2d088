"""AdamW whose two moments share one int16, and the format of that number.

The low 9 bits hold the root of the second moment. The high 7 hold the first moment divided by AdamW's denominator,
which is the last update, and so has a known range. Both are bias-corrected, and lie on logarithmic scales. No value
shares a scale with its neighbors, so an outlier costs them nothing, and a tensor can be divided anywhere.

Rounding to the nearest code would stop a moment that changes by less than half a step, so that a weight without a
gradient would drift for ever. Codes are dithered instead, by a low-discrepancy sequence over the optimizer steps. It
does not depend on a weight's position, so every layout rounds alike.
"""

import math
import struct
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

ROOT_BITS = 9
MAX_ROOT_CODE = 2**ROOT_BITS - 1
MAX_RATIO_CODE = 2 ** (15 - ROOT_BITS) - 1
_LARGEST_ROOT = 64.0
_RATIO_OFFSET = 0.125
_LARGEST_RATIO = 8.0
_DITHER_PERIOD = 2**16
_DITHER_STRIDES = (49471, 37345)
"""The period divided by the plastic number and by its square, which spread the pairs of dithers evenly."""
_CPU_CHUNK_VALUES = 2**17
_DEVICE_CHUNK_VALUES = 2**22


def _bits_of(value: float) -> int:
    return int.from_bytes(struct.pack("<f", value), "little")


class LogScale(NamedTuple):
    """Codes for `magnitude + offset`, spaced evenly in its fp32 bits. Those grow as its logarithm does."""

    offset: float
    offset_bits: int
    stride: int
    max_code: int

    @classmethod
    def up_to(cls, largest: float, offset: float, max_code: int) -> Self:
        stride = math.ceil((_bits_of(largest + offset) - _bits_of(offset)) / max_code)
        return cls(offset, _bits_of(offset), stride, max_code)

    def decode(self, codes: Tensor) -> Tensor:
        """From int32 codes to their magnitudes plus the offset."""
        return (codes * self.stride).add_(self.offset_bits).view(torch.float32)

    def encode(self, with_offset: Tensor, dither: Tensor) -> Tensor:
        position = (with_offset.view(torch.int32) - self.offset_bits).float().mul_(1 / self.stride)
        return position.add_(dither).clamp_(max=self.max_code).int()


@dataclass(frozen=True)
class AdamW8bitStep:
    """What a kernel needs besides the flat tensors."""

    lr: float
    gradient_scale: float
    root: LogScale
    """Its offset is AdamW's epsilon, so it decodes to the denominator."""
    ratio: LogScale
    coefficients: Tensor
    """The gradient's share in each bias-corrected moment, and then the dithers of the ratio and of the root."""

    @classmethod
    def of(
        cls, lr: float, gradient_scale: float, betas: tuple[float, float], epsilon: float, num_updates: Tensor
    ) -> Self:
        """The coefficients are computed where `num_updates` lies, since reading it would wait for the device."""
        count = num_updates + 1
        shares = [(beta - 1) / torch.expm1(count * math.log(max(beta, 1e-30))) for beta in betas]
        phase = count.long()
        dithers = [(phase * stride % _DITHER_PERIOD).float() / _DITHER_PERIOD for stride in _DITHER_STRIDES]
        root = LogScale.up_to(_LARGEST_ROOT, epsilon, MAX_ROOT_CODE)
        ratio = LogScale.up_to(_largest_ratio(*betas), _RATIO_OFFSET, MAX_RATIO_CODE)
        return cls(lr, gradient_scale, root, ratio, torch.stack([*shares, *dithers]).clamp_(max=1))


def _largest_ratio(beta1: float, beta2: float) -> float:
    """The bound on AdamW's update that the Cauchy-Schwarz inequality gives, where there is one."""
    if beta1**2 >= beta2:
        return _LARGEST_RATIO
    bound = (1 - beta1) / math.sqrt((1 - beta2) * (1 - beta1**2 / beta2))
    return min(max(bound, 1.0), _LARGEST_RATIO)


def decode_moments(codes: Tensor, step: AdamW8bitStep) -> tuple[Tensor, Tensor]:
    """The bias-corrected first and second moments."""
    wide = codes.int()
    ratio_codes = wide >> ROOT_BITS
    denominator = step.root.decode(wide & MAX_ROOT_CODE)
    ratio = step.ratio.decode(ratio_codes.abs()).sub_(step.ratio.offset).mul_(ratio_codes.sign())
    first = ratio.mul_(denominator)
    return first, denominator.sub_(step.root.offset).square_()


def update(weights: Tensor, gradients: Tensor, codes: Tensor, step: AdamW8bitStep) -> None:
    first_share, second_share, ratio_dither, root_dither = step.coefficients
    chunk_values = _CPU_CHUNK_VALUES if weights.is_cpu else _DEVICE_CHUNK_VALUES
    for start in range(0, len(weights), chunk_values):
        span = slice(start, start + chunk_values)
        first, second = decode_moments(codes[span], step)
        scaled = gradients[span] * step.gradient_scale
        first.lerp_(scaled, first_share)
        second.lerp_(scaled.square_(), second_share)
        denominator = second.sqrt_().add_(step.root.offset)
        ratio = first.div_(denominator)
        weights[span].add_(ratio, alpha=-step.lr)

        magnitude_codes = step.ratio.encode(ratio.abs().add_(step.ratio.offset), ratio_dither)
        ratio_codes = torch.where(ratio < 0, -magnitude_codes, magnitude_codes)
        codes[span] = step.root.encode(denominator, root_dither).add_(ratio_codes, alpha=2**ROOT_BITS)
