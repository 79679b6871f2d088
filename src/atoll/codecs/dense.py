"""Codecs that send every value: as a float, or in 8, 4 or 1 bits with a scale for each block."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from atoll.codecs import bits

BLOCK = 256
# Temporaries of this many values stay in the CPU cache, and bound the memory.
_CHUNK = 512 * BLOCK


class Dense:
    """Works through the values chunk by chunk. A subclass says how one chunk is encoded."""

    def __init__(self, size: int) -> None:
        self.size = size
        num_full_chunks, rest = divmod(size, _CHUNK)
        self.num_bytes = num_full_chunks * self.chunk_bytes(_CHUNK) + self.chunk_bytes(rest)

    def chunks(self) -> Iterator[tuple[slice, slice]]:
        """Where each chunk lies among the values, and in the payload."""
        offset = 0
        for start in range(0, self.size, _CHUNK):
            count = min(_CHUNK, self.size - start)
            end = offset + self.chunk_bytes(count)
            yield slice(start, start + count), slice(offset, end)
            offset = end

    def encode(self, values: Tensor) -> Tensor:
        payload = torch.empty(self.num_bytes, dtype=torch.uint8, device=values.device)
        for values_span, payload_span in self.chunks():
            # The payload's layout assumes fp32, and ZeRO++ gathers weights in the compute dtype.
            payload[payload_span] = self.encode_chunk(values[values_span].float())
        return payload

    def decode(self, payloads: Sequence[Tensor]) -> "_DensePayloads":
        return _DensePayloads(self, payloads)

    def state(self) -> dict[str, Tensor]:
        return {}

    def chunk_bytes(self, count: int) -> int:
        raise NotImplementedError

    def encode_chunk(self, values: Tensor) -> Tensor:
        raise NotImplementedError

    def decode_chunk(self, encoded: Tensor) -> Tensor:
        """The values, possibly followed by padding."""
        raise NotImplementedError


@dataclass(frozen=True)
class _DensePayloads:
    """Decodes one chunk at a time while it adds, so that no temporary has the size of the whole tensor."""

    codec: Dense
    payloads: Sequence[Tensor]

    def add_to(self, target: Tensor, factors: Sequence[float]) -> None:
        for values_span, payload_span in self.codec.chunks():
            part = target[values_span]
            for payload, factor in zip(self.payloads, factors, strict=True):
                part.add_(self.codec.decode_chunk(payload[payload_span])[: len(part)], alpha=factor)


class Float32(Dense):
    dtype = torch.float32

    def chunk_bytes(self, count: int) -> int:
        return count * self.dtype.itemsize

    def encode_chunk(self, values: Tensor) -> Tensor:
        return values.to(self.dtype).view(torch.uint8)

    def decode_chunk(self, encoded: Tensor) -> Tensor:
        return encoded.view(self.dtype)


class BFloat16(Float32):
    dtype = torch.bfloat16


class LogByte(Dense):
    """A sign and the logarithm in steps of 1/8, for zeroth-order slopes. It is within 6.5% from 4e-4 to 2,600.

    Code 0 is zero, and -128 is whatever is not finite.
    """

    def chunk_bytes(self, count: int) -> int:
        return count

    def encode_chunk(self, values: Tensor) -> Tensor:
        steps = values.abs().log_().mul_(8).round_().clamp_(-64, 63).add_(64)
        return steps.copysign_(values).where(values.isfinite(), -128).to(torch.int8).view(torch.uint8)

    def decode_chunk(self, encoded: Tensor) -> Tensor:
        steps = encoded.view(torch.int8).float()
        return steps.abs().sub_(64).div_(8).exp_().mul_(steps.sign()).where(steps > -128, torch.nan)


class _Blockwise(Dense):
    """Block-wise quantization. A chunk holds each block's scale in fp32, then the codes of the scaled values."""

    num_bits: int

    def chunk_bytes(self, count: int) -> int:
        return -(-count // BLOCK) * (4 + BLOCK * self.num_bits // 8)

    def encode_chunk(self, values: Tensor) -> Tensor:
        blocks = F.pad(values, (0, -len(values) % BLOCK)).view(-1, BLOCK)
        scales = self.scales(blocks.abs()).clamp_min_(torch.finfo(torch.float32).tiny)
        return torch.cat([scales.view(torch.uint8).flatten(), self.quantize(blocks.div_(scales).flatten())])

    def decode_chunk(self, encoded: Tensor) -> Tensor:
        split = 4 * len(encoded) // self.chunk_bytes(BLOCK)
        scales = encoded[:split].view(torch.float32)
        return self.dequantize(encoded[split:]).view(-1, BLOCK).mul_(scales[:, None]).flatten()

    def scales(self, magnitudes: Tensor) -> Tensor:
        return magnitudes.amax(1, keepdim=True)

    def quantize(self, normalized: Tensor) -> Tensor:
        raise NotImplementedError

    def dequantize(self, codes: Tensor) -> Tensor:
        raise NotImplementedError


class Int8(_Blockwise):
    num_bits = 8

    def quantize(self, normalized: Tensor) -> Tensor:
        return normalized.mul_(127).round_().to(torch.int8).view(torch.uint8)

    def dequantize(self, codes: Tensor) -> Tensor:
        return codes.view(torch.int8).float().div_(127)


class Int4(_Blockwise):
    num_bits = 4

    def quantize(self, normalized: Tensor) -> Tensor:
        return bits.pack(normalized.mul_(7).round_().add_(7).to(torch.uint8), 4)

    def dequantize(self, codes: Tensor) -> Tensor:
        return bits.unpack(codes, 4, 2 * len(codes)).float().sub_(7).div_(7)


class E3M0(_Blockwise):
    """Streaming DiLoCo's 4-bit float: a sign, and the nearest of zero and the powers of two from 1/64 to 1."""

    num_bits = 4

    def quantize(self, normalized: Tensor) -> Tensor:
        magnitudes = normalized.abs()
        # Adding half of the mantissa's range carries into the exponent where the next power of two is nearer.
        exponents = (magnitudes.view(torch.int32).add(1 << 22) >> 23).sub_(120).clamp_(min=1).to(torch.uint8)
        return bits.pack(exponents.mul_(magnitudes >= 2**-7).add_(normalized.signbit(), alpha=8), 4)

    def dequantize(self, codes: Tensor) -> Tensor:
        magnitudes = torch.tensor([0.0] + [2.0**power for power in range(-6, 1)], device=codes.device)
        return torch.cat([magnitudes, -magnitudes]).index_select(0, bits.unpack(codes, 4, 2 * len(codes)).int())


class Sign(_Blockwise):
    """The sign, times the block's mean magnitude."""

    num_bits = 1

    def scales(self, magnitudes: Tensor) -> Tensor:
        return magnitudes.mean(1, keepdim=True)

    def quantize(self, normalized: Tensor) -> Tensor:
        return bits.pack(normalized.signbit().view(torch.uint8), 1)

    def dequantize(self, codes: Tensor) -> Tensor:
        return bits.unpack(codes, 1, 8 * len(codes)).float().mul_(-2).add_(1)


DENSE: dict[str, type[Dense]] = {"fp32": Float32, "bf16": BFloat16, "int8": Int8, "e3m0": E3M0, "sign": Sign}
