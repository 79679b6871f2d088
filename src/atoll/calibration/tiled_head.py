"""Whole distributions over the vocabulary, from a head that lies in a file and is read a tile at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from atoll.core import mapped
from atoll.core.files import cache_dir
from atoll.kernels.quantized.tensor import QuantizedTensor
from atoll.models.head import Head
from atoll.quantization.rounding import float_rows

CPU_LOGITS = 1 << 23
_GPU_LOGITS = 1 << 26
_TILE_WEIGHTS = 1 << 22


class TiledHead:
    def __init__(self, head: Head, weight: Tensor) -> None:
        """`head` gives the bias, the scale and the soft cap."""
        self._head = head
        self._backend = head.backend
        self._weight = weight.detach()
        if isinstance(weight, QuantizedTensor) or weight.dtype != head.backend.dtype:
            # Converted once, since each chunk of tokens reads all of it.
            self._weight = mapped.MmapAllocator(cache_dir("scratch")).zeros(weight.shape, head.backend.dtype)
            for span, rows in float_rows(weight, _TILE_WEIGHTS, weight.device):
                mapped.copy(self._weight[span], rows.to(head.backend.dtype))

    def chunks(self, num_tokens: int) -> list[slice]:
        """Of as many tokens as may have logits at once."""
        num_logits = CPU_LOGITS if self._backend.device.type == "cpu" else _GPU_LOGITS
        step = max(num_logits // len(self._weight), 1)
        return [slice(first, first + step) for first in range(0, num_tokens, step)]

    def logits(self, hidden: Tensor) -> Tensor:
        hidden = hidden.to(self._backend.dtype)
        logits = hidden.new_empty(len(hidden), len(self._weight), dtype=torch.float32)
        for span, tile in self._tiles():
            logits[:, span] = self._backend.linear(hidden, tile)
        if self._head.bias is not None:
            logits += self._head.bias.detach()
        return self._head.finish(logits)

    def product_gradient(self, logits: Tensor, d_logits: Tensor) -> Tensor:
        """The gradient before the scale and the soft cap. It overwrites `d_logits`."""
        if self._head.softcap:
            d_logits *= 1 - (logits / self._head.softcap).square_()
        return d_logits if self._head.scale == 1 else d_logits.mul_(self._head.scale)

    def input_gradient(self, d_product: Tensor) -> Tensor:
        total = d_product.new_zeros(len(d_product), self._weight.shape[1])
        for span, tile in self._tiles():
            total += self._backend.input_gradient(d_product[:, span].to(self._backend.dtype).contiguous(), tile)
        return total

    def _tiles(self) -> Iterator[tuple[slice, Tensor]]:
        step = max(_TILE_WEIGHTS // self._weight.shape[1], 1)
        for first in range(0, len(self._weight), step):
            span = slice(first, first + step)
            yield span, self._weight[span].to(self._backend.device)
            mapped.release(self._weight[span])
