"""Codecs that send every value: as a float, or in 8, 4 or 1 bits with a scale for each block."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn import functional as F

from atoll.codecs import bits
from atoll.core.device import device_kind, device_module
from atoll.core.memory_model import CODEC_BYTES, CODEC_BYTES_PER_VALUE, FP32_BYTES
from atoll.kernels.cuda.checks import AMPERE, KernelChecks

BLOCK = 256
_CHUNK = 512 * BLOCK
"""A payload is a run of chunks of so many values, on any device. The temporaries of one stay in a CPU's cache."""


class Dense:
    """A CPU works through the chunks one at a time, and an accelerator takes as many at once as `CODEC_BYTES` allows.

    A subclass says how a batch of chunks of one length is encoded. Each chunk is a row of its tensors.
    """

    temporary_bytes = CODEC_BYTES_PER_VALUE
    """The most that its temporaries take for each fp32 value."""

    def __init__(self, size: int) -> None:
        self.size = size
        num_full_chunks, rest = divmod(size, _CHUNK)
        self.num_bytes = num_full_chunks * self.chunk_bytes(_CHUNK) + self.chunk_bytes(rest)

    def encode(self, values: Tensor) -> Tensor:
        payload = torch.empty(self.num_bytes, dtype=torch.uint8, device=values.device)
        for chunks, payload_span in self._batches(values):
            # The payload's layout assumes fp32, and ZeRO++ gathers weights in the compute dtype.
            self.encode_chunks(chunks.float(), payload[payload_span].view(len(chunks), -1))
        return payload

    def decode(self, payloads: Sequence[Tensor]) -> "_DensePayloads":
        return _DensePayloads(self, payloads)

    def add_decoded(self, target: Tensor, payloads: Sequence[Tensor], factors: Sequence[float]) -> None:
        for chunks, payload_span in self._batches(target):
            count, length = chunks.shape
            for payload, factor in zip(payloads, factors, strict=True):
                decoded = self.decode_chunks(payload[payload_span].view(count, -1))
                chunks.add_(decoded if length == _CHUNK else decoded[:, :length], alpha=factor)
                del decoded  # Or two batches would be in memory at once.

    def state(self) -> dict[str, Tensor]:
        return {}

    def chunk_bytes(self, count: int) -> int:
        raise NotImplementedError

    def encode_chunks(self, values: Tensor, encoded: Tensor) -> None:
        """Fill `encoded`."""
        raise NotImplementedError

    def decode_chunks(self, encoded: Tensor) -> Tensor:
        """Each chunk's values, possibly followed by padding."""
        raise NotImplementedError

    def _batches(self, flat: Tensor) -> Iterator[tuple[Tensor, slice]]:
        """Views of `flat` as (chunks, values), and where those chunks lie in the payload."""
        bytes_per_value = self.temporary_bytes + (0 if flat.dtype == torch.float32 else FP32_BYTES)
        batch_size = 1 if flat.is_cpu else CODEC_BYTES // (bytes_per_value * _CHUNK)
        num_full_chunks, rest = divmod(self.size, _CHUNK)
        full_bytes = self.chunk_bytes(_CHUNK)
        for first in range(0, num_full_chunks, batch_size):
            stop = min(first + batch_size, num_full_chunks)
            yield flat[first * _CHUNK : stop * _CHUNK].view(-1, _CHUNK), slice(first * full_bytes, stop * full_bytes)
        if rest:
            yield flat[None, self.size - rest : self.size], slice(num_full_chunks * full_bytes, self.num_bytes)


@dataclass(frozen=True)
class _DensePayloads:
    """They are decoded as they are added, so that no temporary has the size of the whole tensor."""

    codec: Dense
    payloads: Sequence[Tensor]

    def add_to(self, target: Tensor, factors: Sequence[float]) -> None:
        self.codec.add_decoded(target, self.payloads, factors)


class Float32(Dense):
    dtype = torch.float32
    temporary_bytes = 1

    def chunk_bytes(self, count: int) -> int:
        return count * self.dtype.itemsize

    def encode_chunks(self, values: Tensor, encoded: Tensor) -> None:
        encoded.view(self.dtype).copy_(values)

    def decode_chunks(self, encoded: Tensor) -> Tensor:
        return encoded.view(self.dtype)


class BFloat16(Float32):
    dtype = torch.bfloat16


class LogByte(Dense):
    """A sign and the logarithm in steps of 1/8, for zeroth-order slopes. It is within 6.5% from 4e-4 to 2,600.

    Code 0 is zero, and -128 is whatever is not finite.
    """

    def chunk_bytes(self, count: int) -> int:
        return count

    def encode_chunks(self, values: Tensor, encoded: Tensor) -> None:
        steps = values.abs().log_().mul_(8).round_().clamp_(-64, 63).add_(64)
        encoded.view(torch.int8).copy_(steps.copysign_(values).where(values.isfinite(), -128))

    def decode_chunks(self, encoded: Tensor) -> Tensor:
        steps = encoded.view(torch.int8).float()
        return steps.abs().sub_(64).div_(8).exp_().mul_(steps.sign()).where(steps > -128, torch.nan)


class _Blockwise(Dense):
    """Block-wise quantization. A chunk holds each block's scale in fp32, then the codes of the scaled values."""

    num_bits: int

    def chunk_bytes(self, count: int) -> int:
        return -(-count // BLOCK) * (4 + BLOCK * self.num_bits // 8)

    def encode_chunks(self, values: Tensor, encoded: Tensor) -> None:
        if padding := -values.shape[1] % BLOCK:
            values = F.pad(values, (0, padding))
        blocks = values.view(-1, BLOCK)
        scales = self.scales(blocks.abs()).clamp_min_(torch.finfo(torch.float32).tiny)
        encoded_scales, codes = self._split(encoded)
        encoded_scales.copy_(scales.view(len(values), -1))
        codes.copy_(self.quantize((blocks / scales).view(len(values), -1)))

    def decode_chunks(self, encoded: Tensor) -> Tensor:
        scales, codes = self._split(encoded)
        return self.dequantize(codes).view(len(codes), -1, BLOCK).mul_(scales[..., None]).flatten(1)

    def scales(self, magnitudes: Tensor) -> Tensor:
        return magnitudes.amax(1, keepdim=True)

    def quantize(self, normalized: Tensor) -> Tensor:
        raise NotImplementedError

    def dequantize(self, codes: Tensor) -> Tensor:
        raise NotImplementedError

    def _split(self, encoded: Tensor) -> tuple[Tensor, Tensor]:
        """Views of the chunks' scales and codes."""
        split = 4 * encoded.shape[1] // self.chunk_bytes(BLOCK)
        return encoded[:, :split].view(torch.float32), encoded[:, split:]


class _ReferenceInt8(_Blockwise):
    num_bits = 8
    temporary_bytes = 6

    def quantize(self, normalized: Tensor) -> Tensor:
        return normalized.mul_(127).round_().to(torch.int8).view(torch.uint8)

    def dequantize(self, codes: Tensor) -> Tensor:
        return codes.view(torch.int8).float().div_(127)


class Int8(_ReferenceInt8):
    """On CUDA it takes one fused kernel each way, where that has passed its check."""

    def encode(self, values: Tensor) -> Tensor:
        if not _can_fuse("int8_encode", values, torch.float32, _try_encoding):
            return super().encode(values)
        from atoll.kernels.cuda import int8_codec

        payload = torch.empty(self.num_bytes, dtype=torch.uint8, device=values.device)
        int8_codec.encode(values[: self.size], payload, BLOCK, _CHUNK // BLOCK)
        return payload

    def add_decoded(self, target: Tensor, payloads: Sequence[Tensor], factors: Sequence[float]) -> None:
        # The kernel checks no bounds, and a payload may come from a checkpoint or a peer.
        are_whole = all(len(payload) == self.num_bytes for payload in payloads)
        if not (are_whole and _can_fuse("int8_decode", target, target.dtype, _try_decoding)):
            super().add_decoded(target, payloads, factors)
            return
        from atoll.kernels.cuda import int8_codec

        for payload, factor in zip(payloads, factors, strict=True):
            int8_codec.add_decoded(target[: self.size], payload, factor, BLOCK, _CHUNK // BLOCK)


_Pairs = list[tuple[Tensor, Tensor]]


def _can_fuse(kernel: str, flat: Tensor, result_dtype: torch.dtype, trial: Callable[[Tensor], _Pairs]) -> bool:
    device = flat.device
    if device_kind(device) != "cuda" or not (len(flat) and flat.is_contiguous()):
        return False
    if device_module(device).get_device_capability(device) < AMPERE:
        return False
    return KernelChecks().passes(kernel, flat.dtype, result_dtype, partial(trial, flat))


def _trial_values(like: Tensor) -> Tensor:
    """More than one chunk, with a block of zeros and a last block that is cut short, at an odd address."""
    values = torch.randn(1 + _CHUNK + 3 * BLOCK + 5, generator=torch.Generator().manual_seed(0))
    values[1 + BLOCK : 1 + 2 * BLOCK] = 0
    return values.to(like.device, like.dtype)[1:]


def _try_encoding(like: Tensor) -> _Pairs:
    from atoll.kernels.cuda import int8_codec

    values = _trial_values(like)
    values[3 * BLOCK + 7].fill_(torch.nan)
    reference = _ReferenceInt8(len(values))
    payload = torch.full((reference.num_bytes,), 255, dtype=torch.uint8, device=like.device)
    int8_codec.encode(values, payload, BLOCK, _CHUNK // BLOCK)
    fast, expected = torch.zeros(2, len(values), device=like.device)
    reference.add_decoded(fast, [payload], [1.0])
    reference.add_decoded(expected, [reference.encode(values)], [1.0])
    return [(fast.isnan(), expected.isnan()), (fast.nan_to_num(), expected.nan_to_num())]


def _try_decoding(like: Tensor) -> _Pairs:
    from atoll.kernels.cuda import int8_codec

    fast = _trial_values(like)
    expected = fast.clone()
    reference = _ReferenceInt8(len(fast))
    payload = reference.encode(fast.flip(0))
    int8_codec.add_decoded(fast, payload, -0.75, BLOCK, _CHUNK // BLOCK)
    reference.add_decoded(expected, [payload], [-0.75])
    return [(fast, expected)]


class Int4(_Blockwise):
    num_bits = 4

    def quantize(self, normalized: Tensor) -> Tensor:
        return bits.pack(normalized.mul_(7).round_().add_(7).to(torch.uint8), 4)

    def dequantize(self, codes: Tensor) -> Tensor:
        return bits.unpack(codes, 4, 2 * codes.shape[1]).float().sub_(7).div_(7)


class E3M0(_Blockwise):
    """Streaming DiLoCo's 4-bit float: a sign, and the nearest of zero and the powers of two from 1/64 to 1."""

    num_bits = 4

    def quantize(self, normalized: Tensor) -> Tensor:
        magnitudes = normalized.abs()
        # Adding half of the mantissa's range carries into the exponent where the next power of two is nearer.
        exponents = (magnitudes.view(torch.int32).add(1 << 22) >> 23).sub_(120).clamp_(min=1).to(torch.uint8)
        return bits.pack(exponents.mul_(magnitudes >= 2**-7).add_(normalized.signbit(), alpha=8), 4)

    def dequantize(self, codes: Tensor) -> Tensor:
        indices = bits.unpack(codes, 4, 2 * codes.shape[1]).int()
        return _e3m0_levels(codes.device).index_select(0, indices.flatten())


@cache
def _e3m0_levels(device: torch.device) -> Tensor:
    """It is kept, since each upload waits for the device."""
    magnitudes = torch.tensor([0.0] + [2.0**power for power in range(-6, 1)])
    return torch.cat([magnitudes, -magnitudes]).to(device)


class Sign(_Blockwise):
    """The sign, times the block's mean magnitude."""

    num_bits = 1

    def scales(self, magnitudes: Tensor) -> Tensor:
        return magnitudes.mean(1, keepdim=True)

    def quantize(self, normalized: Tensor) -> Tensor:
        return bits.pack(normalized.signbit().view(torch.uint8), 1)

    def dequantize(self, codes: Tensor) -> Tensor:
        return bits.unpack(codes, 1, 8 * codes.shape[1]).float().mul_(-2).add_(1)


DENSE: dict[str, type[Dense]] = {"fp32": Float32, "bf16": BFloat16, "int8": Int8, "e3m0": E3M0, "sign": Sign}
