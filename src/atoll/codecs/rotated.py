"""Quantizes the rows of a matrix to 4 or 8 bits, after making their values nearly Gaussian.

1. Each row is divided by its root mean square, so that rows of any size count alike.
2. A few channels are far larger than the rest. With many rows, each channel is standardized. With few rows those
   statistics would take too many bytes, and each row's largest values are sent apart instead.
3. A fixed random rotation spreads what is left evenly over the row.
4. Each value becomes the nearest of the levels that are best for a Gaussian (Lloyd-Max), with one scale for the row.
"""

import hashlib
from functools import cache

import torch
from torch import Tensor

from atoll.codecs import bits
from atoll.codecs.payload import PayloadReader
from atoll.core.errors import ProtocolError

_MIN_ROWS_TO_STANDARDIZE = 64
_VALUES_PER_PEAK = 128
_POWER = 0.5
_TINY = torch.finfo(torch.float32).tiny
_GRID_STEPS = 128
"""Values are rounded to a grid with so many steps in a standard deviation, and a table gives each step's level."""
_GRID_RADIUS = 6 * _GRID_STEPS
_LLOYD_MAX_4_BITS = (0.1284, 0.3881, 0.6568, 0.9424, 1.2562, 1.6180, 2.0690, 2.7326)


def quantize(rows: Tensor, width: int) -> list[Tensor]:
    """The parts of a payload, for fp32 rows that are finite and not all zero."""
    if not len(rows):
        return []
    largest = rows.abs().amax(1, keepdim=True).clamp_(min=_TINY)
    # The squares of the rows themselves could overflow or vanish.
    norms = (_rms(rows / largest, 1) * largest).clamp_(_TINY, torch.finfo(torch.bfloat16).max).bfloat16()
    rows = rows / norms.float()
    channel_parts = _standardize(rows) if len(rows) >= _MIN_ROWS_TO_STANDARDIZE else _remove_peaks(rows)
    rows = _hartley(rows.mul_(_signs(rows.shape[1])))
    codes, scales = _round_to_4_bits(rows) if width == 4 else _round_to_8_bits(rows)
    return [norms, scales, bits.pack(codes, width), *channel_parts]


def dequantize(reader: PayloadReader, num_rows: int, hidden: int, width: int) -> Tensor:
    if not num_rows:
        return torch.empty(0, hidden, dtype=torch.float32, device="cpu")
    norms = reader.take(torch.bfloat16, num_rows, 1).float()
    scales = reader.take(torch.bfloat16, num_rows, 1).float()
    codes = bits.unpack(reader.take(torch.uint8, num_rows, bits.packed_size(hidden, width)), width, hidden)
    rows = _look_up(_levels(), codes) if width == 4 else codes.float().sub_(128)
    rows = _hartley(rows.mul_(scales)).mul_(_signs(hidden))
    if num_rows >= _MIN_ROWS_TO_STANDARDIZE:
        _undo_standardize(rows, reader)
    else:
        _restore_peaks(rows, reader)
    return rows.mul_(norms)


def quantized_bytes(num_rows: int, hidden: int, width: int) -> int:
    if not hidden:
        return 0
    channel_bytes = 4 * hidden if num_rows >= _MIN_ROWS_TO_STANDARDIZE else 4 * num_rows * _num_peaks(hidden)
    return num_rows * (4 + bits.packed_size(hidden, width)) + channel_bytes


def _rms(values: Tensor, dim: int) -> Tensor:
    return values.square().mean(dim, keepdim=True).sqrt_()


def _standardize(rows: Tensor) -> list[Tensor]:
    means = rows.mean(0).bfloat16()
    rows.sub_(means.float())
    spreads = _rms(rows, 0).clamp_(min=1e-4).pow_(_POWER).bfloat16()
    rows.div_(spreads.float())
    return [means, spreads]


def _undo_standardize(rows: Tensor, reader: PayloadReader) -> None:
    means = reader.take(torch.bfloat16, rows.shape[1]).float()
    spreads = reader.take(torch.bfloat16, rows.shape[1]).float()
    rows.mul_(spreads).add_(means)


def _num_peaks(hidden: int) -> int:
    """A peak's channel is sent as an int16."""
    return hidden // _VALUES_PER_PEAK if hidden <= 2**15 else 0


def _remove_peaks(rows: Tensor) -> list[Tensor]:
    channels = rows.abs().topk(_num_peaks(rows.shape[1])).indices
    peaks = rows.gather(1, channels).bfloat16()
    rows.scatter_add_(1, channels, -peaks.float())
    return [channels.short(), peaks]


def _restore_peaks(rows: Tensor, reader: PayloadReader) -> None:
    num_rows, hidden = rows.shape
    channels = reader.take(torch.int16, num_rows, _num_peaks(hidden)).long()
    if ((channels < 0) | (channels >= hidden)).any():
        raise ProtocolError(f"A peer sent a value for a channel that is not one of the {hidden}.")
    rows.scatter_add_(1, channels, reader.take(torch.bfloat16, *channels.shape).float())


@cache
def _signs(hidden: int) -> Tensor:
    """From a hash, because both ends must agree whatever their version of torch."""
    noise = hashlib.shake_128(b"atoll rotation").digest(hidden)
    return torch.tensor([1.0 if byte & 1 else -1.0 for byte in noise], dtype=torch.float32, device="cpu")


def _hartley(rows: Tensor) -> Tensor:
    """An orthogonal transform that is its own inverse. It mixes as Hadamard's does, but exists for every length."""
    spectrum = torch.fft.fft(rows, norm="ortho")
    return spectrum.real - spectrum.imag


@cache
def _levels() -> Tensor:
    positive = torch.tensor(_LLOYD_MAX_4_BITS, dtype=torch.float32, device="cpu")
    return torch.cat([-positive.flip(0), positive])


@cache
def _codes_on_grid() -> Tensor:
    grid = torch.arange(-_GRID_RADIUS, _GRID_RADIUS + 1, dtype=torch.float32, device="cpu") / _GRID_STEPS
    return (grid[:, None] - _levels()).abs().argmin(1).to(torch.uint8)


def _look_up(table: Tensor, indices: Tensor) -> Tensor:
    return table.index_select(0, indices.int().flatten()).view(indices.shape)


def _round_to_4_bits(rows: Tensor) -> tuple[Tensor, Tensor]:
    rms = _rms(rows, 1).clamp_(min=1e-12)
    steps = (rows * (_GRID_STEPS / rms)).round_().clamp_(-_GRID_RADIUS, _GRID_RADIUS).add_(_GRID_RADIUS)
    codes = _look_up(_codes_on_grid(), steps)
    # With this scale the error is orthogonal to the row. The scale of least error would shrink every row by 1%.
    overlap = (rows * _look_up(_levels(), codes)).mean(1, keepdim=True).clamp_(min=1e-12)
    return codes, (rms.square() / overlap).bfloat16()


def _round_to_8_bits(rows: Tensor) -> tuple[Tensor, Tensor]:
    scales = (rows.abs().amax(1, keepdim=True) / 127).clamp_(min=1e-12).bfloat16()
    codes = (rows / scales.float()).round_().add_(128).clamp_(0, 255).to(torch.uint8)
    return codes, scales
