"""A linear layer's weight in the model's files, read a few MB at a time."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from atoll.core import mapped
from atoll.kernels.quantized.tensor import QuantizedTensor, dequantized
from atoll.parallel.tensor_cut import TensorCut

_ROW_MULTIPLE = 64
_GPU_CHUNK_BYTES = 256 << 20
"""For a trainer's new weights, which are on the GPU already. Each chunk takes a few launches."""


@dataclass(frozen=True)
class StoredWeight:
    """The `WeightChunks` of this rank's `cut` of `whole`, which is (outputs, inputs)."""

    whole: Tensor
    cut: TensorCut | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.cut.shape(tuple(self.whole.shape)) if self.cut else tuple(self.whole.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.whole.dtype

    @property
    def is_packed(self) -> bool:
        """Whether it is quantized, and the cut leaves its blocks whole."""
        if not isinstance(self.whole, QuantizedTensor):
            return False
        if not self.cut or self.cut.dim == 0:
            return True
        return all(edge % self.whole.block_type.size == 0 for edges in self.cut.ranges for edge in edges)

    def packed(self) -> QuantizedTensor:
        own = self.cut.take(self.whole) if self.cut else self.whole
        assert isinstance(own, QuantizedTensor)
        return own

    def chunks(self) -> Iterator[tuple[int, Tensor]]:
        rows = torch.arange(len(self.whole), device=self.whole.device)
        if self.cut and self.cut.dim == 0:
            rows = self.cut.take(rows)
        chunk_bytes = mapped.CHUNK_BYTES if self.whole.is_cpu else _GPU_CHUNK_BYTES
        step = max(chunk_bytes // (4 * self.whole.shape[1] * _ROW_MULTIPLE), 1) * _ROW_MULTIPLE
        for first in range(0, len(rows), step):
            chunk = dequantized(self.whole.index_select(0, rows[first : first + step]))
            mapped.release(self.whole)
            if self.cut and self.cut.dim != 0:
                chunk = self.cut.take(chunk)
            yield first, chunk.float().contiguous()
