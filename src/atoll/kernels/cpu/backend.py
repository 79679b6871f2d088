"""The backends for CPUs: `CpuBackend` needs only torch, and the others add C kernels for training and for serving."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from atoll.kernels.base import (
    Allocate,
    ExpertMlps,
    FusedBlocks,
    GetLayerCache,
    InferenceLinear,
    LayerCache,
    PackedSequences,
    PagedAttention,
    PageTensor,
    Place,
    WeightChunks,
    WeightFormat,
)
from atoll.kernels.cpu import causal_attention, library, matmul_attention, onednn, quantized
from atoll.kernels.cpu.fused_blocks import NativeFusedBlocks
from atoll.kernels.cpu.linear import PackedLinear
from atoll.kernels.cpu.paged_attention import NativePagedAttention
from atoll.kernels.paged_batch import PagedBatch
from atoll.kernels.quantized.tensor import QuantizedTensor
from atoll.kernels.reference.adamw8bit import AdamW8bitStep
from atoll.kernels.reference.backend import ReferenceBackend

_CACHE_LINE_BYTES = 64
_GRADIENT_TILE_VALUES = 2**22
"""A larger weight's gradient is made in tiles, since a temporary of its size would stay in the heap."""


class CpuBackend(ReferenceBackend):
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.onednn = onednn.faster_matmuls() if dtype == torch.float32 else frozenset()

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if isinstance(weight, QuantizedTensor):
            return self.quantized_linear(x, [weight], bias)
        matmul = onednn.linear if "output" in self.onednn else F.linear
        return matmul(x, weight.to(self.dtype), None if bias is None else bias.to(self.dtype))

    def input_gradient(self, dy: Tensor, weight: Tensor) -> Tensor:
        if isinstance(weight, QuantizedTensor):
            return self.quantized_input_gradient(dy, [weight])
        weight = weight.to(self.dtype)
        return onednn.linear(dy, weight.T) if "input" in self.onednn else dy @ weight

    def add_weight_gradient(self, total: Tensor, dy: Tensor, x: Tensor) -> None:
        add = self._add_onednn_gradient if "weight" in self.onednn else super().add_weight_gradient
        num_tiles = total.numel() // _GRADIENT_TILE_VALUES
        if num_tiles <= 1:
            add(total, dy, x)
            return
        for total_tile, dy_tile in zip(total.tensor_split(num_tiles), dy.tensor_split(num_tiles, 1), strict=True):
            add(total_tile, dy_tile, x)

    def packed_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sequences: PackedSequences,
        window: int | None,
        scale: float | None,
        dropout: float,
        softcap: float | None,
    ) -> list[Tensor]:
        lengths = sequences.lengths
        if not dropout and softcap is None and (not window or window >= max(lengths)):
            output = self._causal_attention(query, key, value, lengths, scale or query.shape[-1] ** -0.5)
            if output is not None:
                return [output]
        return super().packed_attention(query, key, value, sequences, window, scale, dropout, softcap)

    def _causal_attention(
        self, query: Tensor, key: Tensor, value: Tensor, lengths: list[int], scale: float
    ) -> Tensor | None:
        """None if torch's kernel is the best that there is."""
        if self.dtype != torch.bfloat16 or not matmul_attention.is_suited(query, key, lengths):
            return None
        q, k, v = (x.to(self.dtype) for x in (query, key, value))
        return matmul_attention.MatmulAttention.apply(q, k, v, lengths, scale)

    def _add_onednn_gradient(self, total: Tensor, dy: Tensor, x: Tensor) -> None:
        total.add_(onednn.linear(dy.T, x.T))

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """numpy's zeros take memory only once they are written, and it asks for huge pages."""
        size = math.prod(shape) * dtype.itemsize
        if not size:
            return super().zeros(shape, dtype)
        memory = np.zeros(size + _CACHE_LINE_BYTES, np.uint8)
        aligned = memory[-memory.ctypes.data % _CACHE_LINE_BYTES :][:size]
        return torch.from_numpy(aligned).view(dtype).view(tuple(shape))


class CpuTrainingBackend(CpuBackend):
    """Training's C kernels: quantized weights, 8-bit AdamW and fp32 attention. Each library is loaded at first use."""

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        get_native: Callable[[], library.NativeLibrary | None],
        get_attention: Callable[[], library.Library | None] = lambda: None,
    ) -> None:
        super().__init__(device, dtype)
        self._get_native = get_native
        self._get_attention = get_attention
        self._is_exact = False

    @contextmanager
    def exact_matmuls(self) -> Iterator[None]:
        was_exact = self._is_exact
        self._is_exact = True
        try:
            yield
        finally:
            self._is_exact = was_exact

    def quantized_linear(self, x: Tensor, weights: Sequence[QuantizedTensor], bias: Tensor | None = None) -> Tensor:
        native = self._kernels_for(x, weights)
        return quantized.linear(native, x, weights, bias) if native else super().quantized_linear(x, weights, bias)

    def quantized_input_gradient(self, dy: Tensor, weights: Sequence[QuantizedTensor]) -> Tensor:
        native = self._kernels_for(dy, weights)
        return (
            quantized.input_gradient(native, dy, weights) if native else super().quantized_input_gradient(dy, weights)
        )

    def adamw8bit_update(self, weights: Tensor, gradients: Tensor, codes: Tensor, step: AdamW8bitStep) -> None:
        native = self._get_native()
        if native is None:
            super().adamw8bit_update(weights, gradients, codes, step)
            return
        scales = library.CLogScale(*step.root), library.CLogScale(*step.ratio)
        settings = library.CAdamW8bitStep(step.lr, step.gradient_scale, *scales)
        native.call("adamw8bit", weights, gradients, codes, len(weights), step.coefficients, settings)

    def _causal_attention(
        self, query: Tensor, key: Tensor, value: Tensor, lengths: list[int], scale: float
    ) -> Tensor | None:
        is_float32 = {self.dtype, query.dtype, key.dtype, value.dtype} == {torch.float32}
        native = self._get_attention() if is_float32 and causal_attention.is_suited(query, value, lengths) else None
        if native is None:
            return super()._causal_attention(query, key, value, lengths, scale)
        return causal_attention.CausalAttention.apply(query, key, value, lengths, scale, native)

    def _kernels_for(self, x: Tensor, weights: Sequence[QuantizedTensor]) -> library.NativeLibrary | None:
        return self._get_native() if x.is_cpu and not self._is_exact and quantized.has_kernels(weights) else None


class NativeCpuBackend(CpuTrainingBackend):
    """The C kernels compute in fp32, or in int8 by groups, whatever type holds the weights."""

    def __init__(self, device: torch.device, weight_dtype: torch.dtype, native: library.NativeLibrary) -> None:
        super().__init__(device, torch.float32, lambda: native)
        self.weight_dtype = weight_dtype
        self._native = native

    def bytes_per_weight(self, stored_dtype: torch.dtype, weight_format: WeightFormat) -> float:
        if stored_dtype == torch.bfloat16 and not (weight_format.is_int8 or weight_format.is_updated):
            return 2  # The kernels widen bfloat16 as they read it, which loses nothing.
        return super().bytes_per_weight(stored_dtype, weight_format)

    def inference_linear(
        self, stored: WeightChunks, bias: Tensor | None, weight_format: WeightFormat, allocate: Allocate
    ) -> InferenceLinear:
        if weight_format.is_int8:
            kind = library.INT8
        elif self.bytes_per_weight(stored.dtype, weight_format) == 2:
            kind = library.BFLOAT16
        else:
            kind = library.FLOAT32
        return PackedLinear(stored, bias, kind, self._native, allocate)

    def quantized_bytes(self, weight: QuantizedTensor) -> int:
        return math.prod(quantized.served_type(weight.block_type).blocks_shape(weight.shape))

    def quantized_inference_linear(self, stored: QuantizedTensor, bias: Tensor | None, place: Place) -> InferenceLinear:
        return quantized.BlockLinear(stored, bias, self._native, place)

    def mix_experts(self, x: Tensor, chosen: Tensor, weights: Tensor, mlps: ExpertMlps, /) -> Tensor:
        if x.requires_grad or weights.requires_grad or not quantized.can_mix(mlps):
            return super().mix_experts(x, chosen, weights, mlps)
        return quantized.mix_experts(self._native, x, chosen, weights, mlps)

    def kv_page_tensors(
        self, page_size: int, num_heads: int, key_size: int, value_size: int, dtype: torch.dtype, keep_key_means: bool
    ) -> Sequence[PageTensor]:
        assert page_size == library.PAGE_SIZE
        return super().kv_page_tensors(page_size, num_heads, key_size, value_size, dtype, keep_key_means)

    def paged_attention(self, batch: PagedBatch, get_layer: GetLayerCache) -> PagedAttention:
        return NativePagedAttention(batch, get_layer, self._native)

    def paged_attention_bytes(self, num_heads: int, kv_width: int) -> int:
        return 0  # It reads the cache in place.

    def fuse_blocks(
        self,
        blocks: Sequence[Any],
        linears: Mapping[nn.Module, InferenceLinear],
        windows: Sequence[int | None],
        caches: Sequence[LayerCache],
    ) -> FusedBlocks | None:
        return NativeFusedBlocks(blocks, linears, windows, caches, self._native)
