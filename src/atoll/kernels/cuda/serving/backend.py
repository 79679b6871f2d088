"""The backend for serving on NVIDIA GPUs from sm_80 on. Importing it needs Triton."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from atoll.core.device import device_module
from atoll.kernels.base import (
    Allocate,
    FusedBlocks,
    GetLayerCache,
    InferenceLinear,
    LayerCache,
    PagedAttention,
    WeightChunks,
    WeightFormat,
)
from atoll.kernels.cuda.backend import CudaBackend
from atoll.kernels.cuda.serving import graphs, linear
from atoll.kernels.cuda.serving.attention import TritonPagedAttention
from atoll.kernels.cuda.serving.fused_blocks import TritonFusedBlocks
from atoll.kernels.paged_batch import PagedBatch

_LARGE_BATCH_TOKENS = 2048
_MIN_BYTES_FOR_LARGE_BATCH = 15e9
"""On a smaller card, a large batch's activations would take too much from the KV cache."""


class CudaServingBackend(CudaBackend):
    """Its KV cache has the reference's layout, so sparse attention and every fallback can read it."""

    @property
    def default_batch_tokens(self) -> int:
        memory_bytes = device_module(self.device).get_device_properties(self.device).total_memory
        return _LARGE_BATCH_TOKENS if memory_bytes >= _MIN_BYTES_FOR_LARGE_BATCH else super().default_batch_tokens

    def inference_linear(
        self, stored: WeightChunks, bias: Tensor | None, weight_format: WeightFormat, allocate: Allocate
    ) -> InferenceLinear:
        return self.join_linears([stored], [bias], weight_format, allocate)[0]

    def join_linears(
        self,
        stored: Sequence[WeightChunks],
        biases: Sequence[Tensor | None],
        weight_format: WeightFormat,
        allocate: Allocate,
    ) -> list[InferenceLinear]:
        is_int8 = weight_format.is_int8
        return linear.join_linears(stored, biases, is_int8, self.dtype, self.device, allocate, self.checks)

    def inference_norm(self, module: Any) -> Callable[[Tensor], Tensor]:
        return lambda x: self.add_rms_norm(x, None, module.weight, module.variance_epsilon, self.dtype)[1]

    def paged_attention(self, batch: PagedBatch, get_layer: GetLayerCache) -> PagedAttention:
        if batch.top_pages and any(span.is_decode for span in batch.spans):
            return super().paged_attention(batch, get_layer)
        return TritonPagedAttention(batch, get_layer, self.device, self.dtype, self.checks)

    def fuse_blocks(
        self,
        blocks: Sequence[Any],
        linears: Mapping[nn.Module, InferenceLinear],
        windows: Sequence[int | None],
        caches: Sequence[LayerCache],
    ) -> FusedBlocks | None:
        is_sparse = caches[0].key_means.numel() > 0
        if is_sparse:
            return None
        fused = TritonFusedBlocks(blocks, linears, windows, caches, self)
        return fused if fused.check_kernels() else None

    def fused_blocks_bytes(self, width: int, widest: int) -> int:
        return graphs.graph_bytes(width, widest)
