"""Quantizes the rows of a matrix to about 4 or 8 bits, after making their values nearly Gaussian.

1. Each row is divided by its root mean square, so that rows of any size count alike.
2. A few channels and directions are far larger than the rest. With many rows, the first principal components are sent
   apart and each channel is standardized. With few rows that would take too many bytes, and each row's largest values
   are sent apart instead.
3. A fixed random rotation spreads what is left evenly over the row.
4. Values are rounded to equal steps, with one scale for the row. For 4 bits they are then Huffman-coded.
"""

import hashlib
import math
import zlib
from functools import cache

import torch
from torch import Tensor

from atoll.codecs.payload import PayloadReader
from atoll.core.errors import ProtocolError

_MIN_ROWS_TO_STANDARDIZE = 64
_VALUES_PER_PEAK = 128
_MAX_COMPONENTS = 4
_LENGTH_PER_COMPONENT = 128
"""A principal component pays for its bytes only if both sides of the matrix are at least this long."""
_POWER_ITERATIONS = 3
_SPREAD_POWER = 0.5
"""A channel is divided by this power of its standard deviation. The square root gives the least total error."""
_TINY = torch.finfo(torch.float32).tiny

_INT4_BITS = 4.5
"""For each value, with all else that the payload holds."""
_MIN_ENTROPY_BITS = 3.75
"""Very small matrices exceed `_INT4_BITS` rather than go below this."""
_HUFFMAN_LOSS_BITS = 0.04
_LENGTH_BYTES = 4
_TABLE_BYTES = 28
"""About what the Huffman code's table and length take."""


@torch.autocast("cpu", enabled=False)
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
    return [norms, scales, codes, *channel_parts]


@torch.autocast("cpu", enabled=False)
def dequantize(reader: PayloadReader, num_rows: int, hidden: int, width: int) -> Tensor:
    if not num_rows:
        return torch.empty(0, hidden, dtype=torch.float32, device="cpu")
    norms = reader.take(torch.bfloat16, num_rows, 1).float()
    scales = reader.take(torch.bfloat16, num_rows, 1).float()
    codes = _huffman_decode(reader, num_rows, hidden) if width == 4 else reader.take(torch.int8, num_rows, hidden)
    rows = _hartley(codes.float().mul_(scales)).mul_(_signs(hidden))
    if num_rows >= _MIN_ROWS_TO_STANDARDIZE:
        _undo_standardize(rows, reader)
    else:
        _restore_peaks(rows, reader)
    return rows.mul_(norms)


def quantized_bytes(num_rows: int, hidden: int, width: int) -> int:
    """Exact for 8 bits. For 4 it is what the Huffman code is expected to reach."""
    if not (num_rows and hidden):
        return 0
    if width == 8:
        return _side_bytes(num_rows, hidden) + num_rows * hidden
    code_bytes = (_code_entropy(num_rows, hidden) + _HUFFMAN_LOSS_BITS) * num_rows * hidden / 8
    return _side_bytes(num_rows, hidden) + _TABLE_BYTES + math.ceil(code_bytes)


def _side_bytes(num_rows: int, hidden: int) -> int:
    """Of all but the codes."""
    if num_rows < _MIN_ROWS_TO_STANDARDIZE:
        return 4 * num_rows * (1 + _num_peaks(hidden))
    return 4 * (num_rows + hidden) + _num_components(num_rows, hidden) * (num_rows + hidden + 2)


def _code_entropy(num_rows: int, hidden: int) -> float:
    """The bits that `_INT4_BITS` leaves for each code."""
    side_bits = 8 * (_side_bytes(num_rows, hidden) + _TABLE_BYTES) / (num_rows * hidden)
    return max(_INT4_BITS - _HUFFMAN_LOSS_BITS - side_bits, _MIN_ENTROPY_BITS)


def _rms(values: Tensor, dim: int) -> Tensor:
    return values.square().mean(dim, keepdim=True).sqrt_()


def _standardize(rows: Tensor) -> list[Tensor]:
    means = rows.mean(0).bfloat16()
    rows.sub_(means.float())
    components = _remove_components(rows)
    spreads = _rms(rows, 0).clamp_(min=1e-4).pow_(_SPREAD_POWER).bfloat16()
    rows.div_(spreads.float())
    return [means, spreads, *components]


def _undo_standardize(rows: Tensor, reader: PayloadReader) -> None:
    means = reader.take(torch.bfloat16, rows.shape[1]).float()
    spreads = reader.take(torch.bfloat16, rows.shape[1]).float()
    rows.mul_(spreads).add_(means)
    _restore_components(rows, reader)


def _num_components(num_rows: int, hidden: int) -> int:
    return min(_MAX_COMPONENTS, min(num_rows, hidden) // _LENGTH_PER_COMPONENT)


def _remove_components(rows: Tensor) -> list[Tensor]:
    """They need not be exact, since whatever they miss stays in the rows."""
    count = _num_components(*rows.shape)
    if not count:
        return []
    directions = rows[:: len(rows) // count][:count]
    for _ in range(_POWER_ITERATIONS):
        directions = torch.linalg.qr((directions @ rows.T @ rows).T).Q.T
    weight_codes, weight_scales = _round_to_8_bits(directions @ rows.T)
    direction_codes, direction_scales = _round_to_8_bits(directions)
    scales = weight_scales * direction_scales
    rows.addmm_(weight_codes.float().T, direction_codes.float() * scales.float(), alpha=-1)
    return [weight_codes, direction_codes, scales]


def _restore_components(rows: Tensor, reader: PayloadReader) -> None:
    num_rows, hidden = rows.shape
    count = _num_components(num_rows, hidden)
    weights = reader.take(torch.int8, count, num_rows).float()
    directions = reader.take(torch.int8, count, hidden).float()
    rows.addmm_(weights.T, directions * reader.take(torch.bfloat16, count, 1).float())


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


def _round_to_4_bits(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Equal steps and a Huffman code have about a third of the error that the best 16 levels would have."""
    # This step, in standard deviations, gives a Gaussian that entropy.
    step = math.sqrt(2 * math.pi * math.e) / 2 ** _code_entropy(*rows.shape)
    codes, scales = _round(rows, _rms(rows, 1) * step)
    return _huffman_encode(codes), scales


def _round_to_8_bits(rows: Tensor) -> tuple[Tensor, Tensor]:
    return _round(rows, rows.abs().amax(1, keepdim=True) / 127)


def _round(rows: Tensor, steps: Tensor) -> tuple[Tensor, Tensor]:
    scales = steps.clamp(min=1e-12).bfloat16()
    return rows.div_(scales.float()).round_().clamp_(-127, 127).to(torch.int8), scales


def _huffman_encode(codes: Tensor) -> Tensor:
    compressor = zlib.compressobj(wbits=-zlib.MAX_WBITS, memLevel=9, strategy=zlib.Z_HUFFMAN_ONLY)
    # Codes that lie side by side make a shorter table.
    data = compressor.compress((codes.view(torch.uint8) ^ 128).numpy().tobytes()) + compressor.flush()
    return torch.frombuffer(bytearray(len(data).to_bytes(_LENGTH_BYTES, "little") + data), dtype=torch.uint8)


def _huffman_decode(reader: PayloadReader, num_rows: int, hidden: int) -> Tensor:
    data = reader.take_bytes(int.from_bytes(reader.take_bytes(_LENGTH_BYTES), "little"))
    decompressor = zlib.decompressobj(-zlib.MAX_WBITS)
    try:
        codes = decompressor.decompress(data, num_rows * hidden + 1)
    except zlib.error as error:
        raise ProtocolError(f"A peer sent damaged activations: {error}") from None
    if len(codes) != num_rows * hidden or not decompressor.eof or decompressor.unused_data:
        raise ProtocolError(f"A peer sent activations that are not {num_rows} tokens of {hidden} values.")
    return (torch.frombuffer(bytearray(codes), dtype=torch.uint8) ^ 128).view(torch.int8).view(num_rows, hidden)
