"""Codecs that send only the largest values, and where they lie."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from atoll.codecs import bits
from atoll.core.flat_index import FlatIndex

_SIDE = 64
_CHUNK = _SIDE * _SIDE
UNQUANTISED = 16


@dataclass(frozen=True)
class _Entries:
    """Payloads, and the way to add one of them."""

    add: Callable[[Tensor, Tensor, float], None]
    payloads: Sequence[Tensor]

    def add_to(self, target: Tensor, factors: Sequence[float]) -> None:
        for payload, factor in zip(self.payloads, factors, strict=True):
            self.add(target, payload, factor)


@dataclass(frozen=True)
class _Chunks:
    """One tensor, as square tiles if they fit its sides, and otherwise as runs of values."""

    span: slice
    columns: int | None
    """If it is tiled."""
    count: int
    kept: int
    """In each chunk."""

    @classmethod
    def of(cls, span: slice, shape: tuple[int, ...], density: float) -> "_Chunks":
        size = span.stop - span.start
        tiled = len(shape) > 1 and not (shape[-1] % _SIDE or shape[-2] % _SIDE)
        count = -(-size // _CHUNK)
        return cls(span, shape[-1] if tiled else None, count, math.ceil(density * min(size, _CHUNK)))

    def cut(self, flat: Tensor) -> Tensor:
        part = flat[self.span]
        if self.columns:
            return part.view(-1, _SIDE, self.columns // _SIDE, _SIDE).transpose(1, 2).reshape(-1, _CHUNK)
        return part[None] if self.count == 1 else F.pad(part, (0, -len(part) % _CHUNK)).view(-1, _CHUNK)

    def places(self, within: Tensor) -> Tensor:
        """From places within the chunks to places within the tensor. Those in the padding lie beyond it."""
        chunk = torch.arange(self.count, device=within.device)[:, None]
        if not self.columns:
            return (chunk * _CHUNK + within).flatten()
        across = self.columns // _SIDE
        rows = chunk // across * _SIDE + within // _SIDE
        columns = chunk % across * _SIDE + within % _SIDE
        return (rows * self.columns + columns).flatten()


class TopK:
    """The largest values of each chunk of 4,096, with places of 12 bits (SparseLoCo).

    A tensor's kept values are cut into bins that together span six standard deviations, and a table gives each bin's
    mean. With a `width` of 16 they are sent as bf16 instead.
    """

    def __init__(self, layout: FlatIndex, density: float, width: int) -> None:
        self._width = width
        self._tensors = [_Chunks.of(span, layout.shapes[name], density) for name, span in layout.spans.items()]
        self._counts = [chunks.count * chunks.kept for chunks in self._tensors]
        self._total = total = sum(self._counts)
        floats, codes = (total, 0) if width == UNQUANTISED else (len(self._tensors) << width, total)
        self._sizes = [2 * floats, total, bits.packed_size(total, 4), bits.packed_size(codes, width)]
        self.num_bytes = sum(self._sizes)

    def encode(self, values: Tensor) -> Tensor:
        places = []
        floats = []
        codes = []
        for chunks in self._tensors:
            cut = chunks.cut(values)
            within = cut.abs().topk(chunks.kept, sorted=False).indices
            kept = cut.gather(1, within).flatten()
            places.append(within.flatten())
            if self._width != UNQUANTISED:
                kept, bins = _binned(kept, 1 << self._width)
                codes.append(bins)
            floats.append(kept)
        high, low = (part.to(torch.uint8) for part in (torch.cat(places) >> 8, torch.cat(places) & 255))
        packed = [bits.pack(torch.cat(codes).to(torch.uint8), self._width)] if codes else []
        return torch.cat([torch.cat(floats).bfloat16().view(torch.uint8), low, bits.pack(high, 4), *packed])

    def decode(self, payloads: Sequence[Tensor]) -> _Entries:
        return _Entries(self._add, payloads)

    def state(self) -> dict[str, Tensor]:
        return {}

    def _add(self, target: Tensor, payload: Tensor, factor: float) -> None:
        floats, low, high, codes = payload.split(self._sizes)
        places = (bits.unpack(high, 4, self._total).long() << 8 | low).split(self._counts)
        floats = floats.view(torch.bfloat16).float()
        if self._width == UNQUANTISED:
            kept = list(floats.split(self._counts))
        else:
            bins = bits.unpack(codes, self._width, self._total).long().split(self._counts)
            kept = list(map(torch.take, floats.split(1 << self._width), bins))
        for chunks, within, values in zip(self._tensors, places, kept, strict=True):
            part = target[chunks.span]
            at = chunks.places(within.view(chunks.count, -1))
            part.index_add_(0, at.clamp(max=len(part) - 1), values * (at < len(part)), alpha=factor)


def _binned(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each bin's mean, and each value's bin."""
    deviation, mean = torch.std_mean(values, correction=0)
    width = (6 * deviation / count).clamp_min(1e-30)
    bins = ((values - mean) / width + count / 2).nan_to_num_().clamp_(0, count - 1).long()
    sums = values.new_zeros(count).index_add_(0, bins, values)
    return sums / torch.bincount(bins, minlength=count).clamp_min(1), bins


class RandomMask:
    """The largest values of the whole tensor, as bf16, and a bit for each place. It beats `TopK` when many are kept."""

    def __init__(self, size: int, density: float) -> None:
        self._size = size
        self._kept = math.ceil(density * size)
        self.num_bytes = 2 * self._kept + bits.packed_size(size, 1)

    def encode(self, values: Tensor) -> Tensor:
        mask = torch.zeros_like(values, dtype=torch.bool)
        mask[values.abs().topk(self._kept, sorted=False).indices] = True
        return torch.cat([values[mask].bfloat16().view(torch.uint8), bits.pack(mask.view(torch.uint8), 1)])

    def decode(self, payloads: Sequence[Tensor]) -> _Entries:
        return _Entries(self._add, payloads)

    def state(self) -> dict[str, Tensor]:
        return {}

    def _add(self, target: Tensor, payload: Tensor, factor: float) -> None:
        places = bits.unpack(payload[2 * self._kept :], 1, self._size).nonzero().flatten()
        target.index_add_(0, places, payload[: 2 * self._kept].view(torch.bfloat16).float(), alpha=factor)
