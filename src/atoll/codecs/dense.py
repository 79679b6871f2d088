"""Codecs that send every value: as a float, or in 8, 4 or 1 bits with a scale for each block."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from atoll.codecs import bits

BLOCK = 256
# Temporaries of this many values stay in the cache, and bound the memory.
_CHUNK = 512 * BLOCK


class Dense:
    """Works through the values chunk by chunk. A kind of dense codec says how one chunk is coded."""

    def __init__(self, size: int) -> None:
        self.size = size
        whole, rest = divmod(size, _CHUNK)
        self.num_bytes = whole * self.chunk_bytes(_CHUNK) + (rest and self.chunk_bytes(rest))

    def chunks(self) -> Iterator[tuple[slice, slice]]:
        """Where each chunk lies among the values, and in the payload."""
        offset = 0
        for start in range(0, self.size, _CHUNK):
            count = min(_CHUNK, self.size - start)
            yield slice(start, start + count), slice(offset, offset := offset + self.chunk_bytes(count))

    def encode(self, values: Tensor) -> Tensor:
        payload = torch.empty(self.num_bytes, dtype=torch.uint8, device=values.device)
        for plain, coded in self.chunks():
            # The payload's layout assumes fp32, and ZeRO++ gathers weights in the compute dtype.
            payload[coded] = self.encode_chunk(values[plain].float())
        return payload

    def decode(self, payloads: Sequence[Tensor]) -> "_Lazy":
        return _Lazy(self, payloads)

    def state(self) -> dict[str, Tensor]:
        return {}

    def chunk_bytes(self, count: int) -> int:
        raise NotImplementedError

    def encode_chunk(self, values: Tensor) -> Tensor:
        raise NotImplementedError

    def decode_chunk(self, coded: Tensor) -> Tensor:
        """The values, possibly followed by padding."""
        raise NotImplementedError


@dataclass(frozen=True)
class _Lazy:
    codec: Dense
    payloads: Sequence[Tensor]

    def add_to(self, target: Tensor, factors: Sequence[float]) -> None:
        for plain, coded in self.codec.chunks():
            part = target[plain]
            for payload, factor in zip(self.payloads, factors, strict=True):
                part.add_(self.codec.decode_chunk(payload[coded])[: len(part)], alpha=factor)


class Float32(Dense):
    dtype = torch.float32

    def chunk_bytes(self, count: int) -> int:
        return count * self.dtype.itemsize

    def encode_chunk(self, values: Tensor) -> Tensor:
        return values.to(self.dtype).view(torch.uint8)

    def decode_chunk(self, coded: Tensor) -> Tensor:
        return coded.view(self.dtype)


class BFloat16(Float32):
    dtype = torch.bfloat16


class LogByte(Dense):
    """A sign and an eighth of the logarithm, for a few slopes: within 6.5% from 4e-4 to 2,600.

    Code 0 is zero, and -128 is whatever is not finite.
    """

    def chunk_bytes(self, count: int) -> int:
        return count

    def encode_chunk(self, values: Tensor) -> Tensor:
        steps = values.abs().log_().mul_(8).round_().clamp_(-64, 63).add_(64)
        return steps.copysign_(values).where(values.isfinite(), -128).to(torch.int8).view(torch.uint8)

    def decode_chunk(self, coded: Tensor) -> Tensor:
        steps = coded.view(torch.int8).float()
        return steps.abs().sub_(64).div_(8).exp_().mul_(steps.sign()).where(steps > -128, torch.nan)


class _Blockwise(Dense):
    """Each block's scale in fp32, then the codes of the values divided by it."""

    width: int

    def chunk_bytes(self, count: int) -> int:
        return -(-count // BLOCK) * (4 + BLOCK * self.width // 8)

    def encode_chunk(self, values: Tensor) -> Tensor:
        blocks = F.pad(values, (0, -len(values) % BLOCK)).view(-1, BLOCK)
        scales = self.scales(blocks.abs()).clamp_min_(torch.finfo(torch.float32).tiny)
        return torch.cat([scales.view(torch.uint8).flatten(), self.codes(blocks.div_(scales).flatten())])

    def decode_chunk(self, coded: Tensor) -> Tensor:
        split = 4 * len(coded) // self.chunk_bytes(BLOCK)
        return self.levels(coded[split:]).view(-1, BLOCK).mul_(coded[:split].view(torch.float32)[:, None]).flatten()

    def scales(self, sizes: Tensor) -> Tensor:
        return sizes.amax(1, keepdim=True)

    def codes(self, unit: Tensor) -> Tensor:
        raise NotImplementedError

    def levels(self, codes: Tensor) -> Tensor:
        raise NotImplementedError


class Int8(_Blockwise):
    width = 8

    def codes(self, unit: Tensor) -> Tensor:
        return unit.mul_(127).round_().to(torch.int8).view(torch.uint8)

    def levels(self, codes: Tensor) -> Tensor:
        return codes.view(torch.int8).float().div_(127)


class Int4(_Blockwise):
    width = 4

    def codes(self, unit: Tensor) -> Tensor:
        return bits.pack(unit.mul_(7).round_().add_(7).to(torch.uint8), 4)

    def levels(self, codes: Tensor) -> Tensor:
        return bits.unpack(codes, 4, 2 * len(codes)).float().sub_(7).div_(7)


class E3M0(_Blockwise):
    """Streaming DiLoCo's 4-bit float: a sign, and the nearest of zero and the powers of two from 1/64 to 1."""

    width = 4

    def codes(self, unit: Tensor) -> Tensor:
        size = unit.abs()
        # Adding half of the mantissa's range carries into the exponent where the next power of two is nearer.
        exponents = (size.view(torch.int32).add(1 << 22) >> 23).sub_(120).clamp_(min=1).to(torch.uint8)
        return bits.pack(exponents.mul_(size >= 2**-7).add_(unit.signbit(), alpha=8), 4)

    def levels(self, codes: Tensor) -> Tensor:
        sizes = torch.tensor([0.0] + [2.0**power for power in range(-6, 1)], device=codes.device)
        return torch.cat([sizes, -sizes]).index_select(0, bits.unpack(codes, 4, 2 * len(codes)).int())


class Sign(_Blockwise):
    """The sign, times the block's mean magnitude."""

    width = 1

    def scales(self, sizes: Tensor) -> Tensor:
        return sizes.mean(1, keepdim=True)

    def codes(self, unit: Tensor) -> Tensor:
        return bits.pack(unit.signbit().view(torch.uint8), 1)

    def levels(self, codes: Tensor) -> Tensor:
        return bits.unpack(codes, 1, 8 * len(codes)).float().mul_(-2).add_(1)


DENSE: dict[str, type[Dense]] = {"fp32": Float32, "bf16": BFloat16, "int8": Int8, "e3m0": E3M0, "sign": Sign}
