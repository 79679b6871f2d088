"""Compresses the activations, and their gradients, that cross between pipeline stages.

A payload names its format and shape, and depends on nothing that was sent before. int8 and int4 treat each token in
one of three ways. A token of zeros takes no bytes. An outlier, such as a sequence's first token, is sent whole in
bf16, and so is one with NaN or infinity. The others are quantized by `codecs/rotated.py`.
"""

import struct
from collections.abc import Sequence
from typing import Literal, get_args

import torch
from torch import Tensor

from atoll.codecs import bits, rotated
from atoll.codecs.payload import PayloadReader, join_parts
from atoll.core.errors import ProtocolError

ActivationFormat = Literal["fp32", "bf16", "int8", "int4"]
FORMATS: tuple[ActivationFormat, ...] = get_args(ActivationFormat)
"""From the most exact to the smallest. A payload names its format by its place here."""

_HEADER = struct.Struct("<BII")
_FLOAT_TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
_WIDTHS = {"int8": 8, "int4": 4}

_ZERO, _QUANTIZED, _WHOLE = range(3)
_KIND_BITS = 2
_OUTLIER_RATIO = 16
"""A token is an outlier if its largest value is so many times that of the median token."""
_TOKENS_PER_OUTLIER = 8
"""Limits the outliers, of which gradients with very different norms could have many."""

_BITS_PER_VALUE = {"fp32": 32.0, "bf16": 16.0, "int8": 8.5, "int4": 4.5}
_MAX_LOAD = 0.8
"""The share of a link that a format may take."""
_MAX_LOAD_TO_UPGRADE = 0.6
"""The same for a format more exact than the current one. The gap keeps noisy measurements from switching to and fro."""
_BUBBLE_HEADROOM = 4
"""With four micro-batches for each stage, a link at a fifth of its load makes a step a twentieth longer."""
_FAST_LINK_BYTES_PER_S = 50e6 / 8
"""Above it, a measured rate says as much about busy cores as about the link."""


def encode_activations(values: Tensor, format: ActivationFormat) -> Tensor:
    """Compress [tokens, hidden] values, of any float type and on any device, to flat uint8 on the CPU."""
    num_tokens, hidden = values.shape
    header = torch.tensor(
        list(_HEADER.pack(FORMATS.index(format), num_tokens, hidden)), dtype=torch.uint8, device="cpu"
    )
    values = values.detach()
    if format in _FLOAT_TYPES:
        return join_parts([header, values.to(_FLOAT_TYPES[format]).cpu()])
    values = values.cpu().float()
    kinds = _classify_tokens(values)
    whole = values[kinds == _WHOLE].bfloat16()
    quantized = rotated.quantize(values[kinds == _QUANTIZED], _WIDTHS[format])
    return join_parts([header, bits.pack(kinds, _KIND_BITS), whole, *quantized])


def decode_activations(payload: Tensor, shape: Sequence[int]) -> Tensor:
    """The values in fp32 on the CPU. A payload that does not hold values of this shape raises `ProtocolError`."""
    reader = PayloadReader(payload)
    format_index, num_tokens, hidden = _HEADER.unpack(reader.take_bytes(_HEADER.size))
    if format_index >= len(FORMATS):
        raise ProtocolError(f"A peer sent activations in the unknown format {format_index}. Install the same release.")
    if (num_tokens, hidden) != tuple(shape):
        raise ProtocolError(f"A peer sent activations of shape {(num_tokens, hidden)}; expected {tuple(shape)}.")
    format = FORMATS[format_index]
    if format in _FLOAT_TYPES:
        values = reader.take(_FLOAT_TYPES[format], num_tokens, hidden).float()
    else:
        values = _decode_tokens(reader, num_tokens, hidden, _WIDTHS[format])
    reader.finish()
    return values


def payload_bytes(format: ActivationFormat, num_tokens: int, hidden: int) -> int:
    """The size of a payload that has no outliers and no tokens of zeros. For int4 it is an estimate."""
    if format in _FLOAT_TYPES:
        return _HEADER.size + num_tokens * hidden * _FLOAT_TYPES[format].itemsize
    kinds_bytes = bits.packed_size(num_tokens, _KIND_BITS)
    return _HEADER.size + kinds_bytes + rotated.quantized_bytes(num_tokens, hidden, _WIDTHS[format])


def choose_format(
    link_bytes_per_s: float, values_per_s: float, current: ActivationFormat | None = None
) -> ActivationFormat:
    """The most exact format that the link carries with headroom, or else the smallest.

    `values_per_s` is what the stages would send in one direction if the link never made them wait.
    """
    for index, format in enumerate(FORMATS):
        is_upgrade = current is not None and index < FORMATS.index(current)
        max_load = _MAX_LOAD_TO_UPGRADE if is_upgrade else _MAX_LOAD
        if values_per_s * _BITS_PER_VALUE[format] / 8 <= max_load * link_bytes_per_s:
            return format
    return FORMATS[-1]


def choose_training_format(
    link_bytes_per_s: float, values_per_s: float, current: ActivationFormat | None = None
) -> ActivationFormat:
    """While a step's pipeline fills and drains, no compute hides the transfers. Shortening them is worth up to int8."""
    carried = choose_format(link_bytes_per_s, values_per_s, current)
    if carried == "int4" or link_bytes_per_s >= _FAST_LINK_BYTES_PER_S:
        return carried
    quicker = choose_format(link_bytes_per_s, _BUBBLE_HEADROOM * values_per_s, current)
    return "int8" if quicker == "int4" else quicker


def _classify_tokens(values: Tensor) -> Tensor:
    kinds = torch.full((len(values),), _ZERO, dtype=torch.uint8, device="cpu")
    if not values.numel():
        return kinds
    peaks = values.abs().amax(1)
    is_finite = peaks.isfinite()
    kinds[~is_finite] = _WHOLE
    ordinary = (is_finite & (peaks > 0)).nonzero().flatten()
    if len(ordinary):
        kinds[ordinary] = _QUANTIZED
        max_outliers = -(-len(ordinary) // _TOKENS_PER_OUTLIER)
        largest = ordinary[peaks[ordinary].argsort(descending=True, stable=True)[:max_outliers]]
        is_outlier = peaks[largest] > _OUTLIER_RATIO * peaks[ordinary].median()
        kinds[largest[is_outlier]] = _WHOLE
    return kinds


def _decode_tokens(reader: PayloadReader, num_tokens: int, hidden: int, width: int) -> Tensor:
    kinds = bits.unpack(reader.take(torch.uint8, bits.packed_size(num_tokens, _KIND_BITS)), _KIND_BITS, num_tokens)
    if (kinds > _WHOLE).any() or (not hidden and kinds.any()):
        raise ProtocolError("A peer sent activations with a damaged list of tokens.")
    is_whole = kinds == _WHOLE
    is_quantized = kinds == _QUANTIZED
    values = torch.zeros(num_tokens, hidden, dtype=torch.float32, device="cpu")
    values[is_whole] = reader.take(torch.bfloat16, int(is_whole.sum()), hidden).float()
    values[is_quantized] = rotated.dequantize(reader, int(is_quantized.sum()), hidden, width)
    return values
