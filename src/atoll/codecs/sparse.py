"""Top-k sparsification: codecs that send only the largest values, and their indices."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from atoll.codecs import bits
from atoll.core.flat_index import FlatIndex
from atoll.core.memory_model import CODEC_BYTES, CODEC_BYTES_PER_VALUE

_TILE_SIDE = 64
_CHUNK = _TILE_SIDE * _TILE_SIDE
_BATCH_VALUES = CODEC_BYTES // CODEC_BYTES_PER_VALUE
UNQUANTIZED = 16
"""The number of bits at which values are sent as bf16."""


@dataclass(frozen=True)
class _SparsePayloads:
    """Payloads, and the function that adds one of them to a target."""

    add: Callable[[Tensor, Tensor, float], None]
    payloads: Sequence[Tensor]

    def add_to(self, target: Tensor, factors: Sequence[float]) -> None:
        for payload, factor in zip(self.payloads, factors, strict=True):
            self.add(target, payload, factor)


@dataclass(frozen=True)
class _ChunkedTensor:
    """One tensor, as square tiles if they fit its sides, and otherwise as runs of values."""

    span: slice
    columns: int | None
    """None unless it is tiled."""
    count: int
    kept: int
    """How many values of each chunk are sent."""

    @classmethod
    def of(cls, span: slice, shape: tuple[int, ...], density: float) -> "_ChunkedTensor":
        size = span.stop - span.start
        tiled = len(shape) > 1 and not (shape[-1] % _TILE_SIDE or shape[-2] % _TILE_SIDE)
        count = -(-size // _CHUNK)
        return cls(span, shape[-1] if tiled else None, count, math.ceil(density * min(size, _CHUNK)))

    def batches(self, flat: Tensor) -> Iterator[Tensor]:
        """Its chunks as the rows of a few tensors, so that no temporary has the size of a large embedding."""
        band = _TILE_SIDE * self.columns if self.columns else _CHUNK
        return map(self._as_chunks, flat[self.span].split(max(_BATCH_VALUES // band, 1) * band))

    def _as_chunks(self, part: Tensor) -> Tensor:
        if self.columns:
            return part.view(-1, _TILE_SIDE, self.columns // _TILE_SIDE, _TILE_SIDE).transpose(1, 2).reshape(-1, _CHUNK)
        return part[None] if self.count == 1 else F.pad(part, (0, -len(part) % _CHUNK)).view(-1, _CHUNK)

    def indices(self, chunk_indices: Tensor) -> Tensor:
        """From indices within the chunks to indices within the tensor. Those in the padding lie beyond it."""
        chunk = torch.arange(self.count, device=chunk_indices.device)[:, None]
        if not self.columns:
            return (chunk * _CHUNK + chunk_indices).flatten()
        across = self.columns // _TILE_SIDE
        rows = chunk // across * _TILE_SIDE + chunk_indices // _TILE_SIDE
        columns = chunk % across * _TILE_SIDE + chunk_indices % _TILE_SIDE
        return (rows * self.columns + columns).flatten()


class TopK:
    """The largest values of each chunk of 4,096, with indices of 12 bits (SparseLoCo).

    A tensor's kept values are cut into bins that together span six standard deviations, and a table gives each bin's
    mean. With 16 bits they are sent as bf16 instead.
    """

    def __init__(self, layout: FlatIndex, density: float, num_bits: int) -> None:
        self._num_bits = num_bits
        self._tensors = [_ChunkedTensor.of(span, layout.shapes[name], density) for name, span in layout.spans.items()]
        self._counts = [chunks.count * chunks.kept for chunks in self._tensors]
        self._num_kept = sum(self._counts)
        if num_bits == UNQUANTIZED:
            num_floats = self._num_kept
            code_bytes = 0
        else:
            num_floats = len(self._tensors) << num_bits
            code_bytes = bits.packed_size(self._num_kept, num_bits)
        self._section_bytes = [2 * num_floats, self._num_kept, bits.packed_size(self._num_kept, 4), code_bytes]
        """A payload holds the floats, the indices' low 8 bits, their high 4 bits, and the bins' codes."""
        self.num_bytes = sum(self._section_bytes)

    def encode(self, values: Tensor) -> Tensor:
        indices = []
        floats = []
        codes = []
        for chunks in self._tensors:
            parts = []
            for batch in chunks.batches(values):
                chunk_indices = batch.abs().topk(chunks.kept, sorted=False).indices
                parts.append(batch.gather(1, chunk_indices).flatten())
                indices.append(chunk_indices.flatten())
            kept = parts[0] if len(parts) == 1 else torch.cat(parts)
            if self._num_bits != UNQUANTIZED:
                kept, bins = _quantize_to_bins(kept, 1 << self._num_bits)
                codes.append(bins)
            floats.append(kept)
        all_indices = torch.cat(indices)
        sections = [
            torch.cat(floats).bfloat16().view(torch.uint8),
            (all_indices & 255).to(torch.uint8),
            bits.pack((all_indices >> 8).to(torch.uint8), 4),
        ]
        if codes:
            sections.append(bits.pack(torch.cat(codes).to(torch.uint8), self._num_bits))
        return torch.cat(sections)

    def decode(self, payloads: Sequence[Tensor]) -> _SparsePayloads:
        return _SparsePayloads(self._add, payloads)

    def state(self) -> dict[str, Tensor]:
        return {}

    def _add(self, target: Tensor, payload: Tensor, factor: float) -> None:
        floats, low, high, codes = payload.split(self._section_bytes)
        indices = (bits.unpack(high, 4, self._num_kept).long() << 8 | low).split(self._counts)
        floats = floats.view(torch.bfloat16).float()
        if self._num_bits == UNQUANTIZED:
            kept = list(floats.split(self._counts))
        else:
            bins = bits.unpack(codes, self._num_bits, self._num_kept).long().split(self._counts)
            tables = floats.split(1 << self._num_bits)
            kept = [table.index_select(0, own_bins) for table, own_bins in zip(tables, bins, strict=True)]
        for chunks, chunk_indices, values in zip(self._tensors, indices, kept, strict=True):
            part = target[chunks.span]
            positions = chunks.indices(chunk_indices.view(chunks.count, -1))
            # Entries in the padding add zero to the last value, since masking them out would wait for the device.
            part.index_add_(0, positions.clamp(max=len(part) - 1), values * (positions < len(part)), alpha=factor)


def _quantize_to_bins(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each bin's mean, and each value's bin."""
    deviation, mean = torch.std_mean(values, correction=0)
    bin_width = (6 * deviation / count).clamp_min(1e-30)
    bins = ((values - mean) / bin_width + count / 2).nan_to_num_().clamp_(0, count - 1).long()
    sums = values.new_zeros(count).index_add_(0, bins, values)
    # `bincount` would wait for the device.
    ones = torch.ones_like(bins, dtype=torch.int32)
    sizes = ones.new_zeros(count).scatter_add_(0, bins, ones)
    return sums / sizes.clamp_min(1), bins


class BitmaskTopK:
    """The largest values of the whole tensor, as bf16, with a bit mask. It beats `TopK` when many are kept."""

    def __init__(self, size: int, density: float) -> None:
        self._size = size
        self._kept = math.ceil(density * size)
        self.num_bytes = 2 * self._kept + bits.packed_size(size, 1)

    def encode(self, values: Tensor) -> Tensor:
        mask = torch.zeros_like(values, dtype=torch.bool)
        mask.index_fill_(0, values.abs().topk(self._kept, sorted=False).indices, True)
        return torch.cat([values[mask].bfloat16().view(torch.uint8), bits.pack(mask.view(torch.uint8), 1)])

    def decode(self, payloads: Sequence[Tensor]) -> _SparsePayloads:
        return _SparsePayloads(self._add, payloads)

    def state(self) -> dict[str, Tensor]:
        return {}

    def _add(self, target: Tensor, payload: Tensor, factor: float) -> None:
        indices = bits.unpack(payload[2 * self._kept :], 1, self._size).nonzero().flatten()
        target.index_add_(0, indices, payload[: 2 * self._kept].view(torch.bfloat16).float(), alpha=factor)
