"""The backend in plain torch."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from atoll.core.device import best_seconds, device_kind
from atoll.core.signals import abortable
from atoll.kernels.base import (
    Allocate,
    Backend,
    FusedBlocks,
    GetLayerCache,
    InferenceLinear,
    KVWriter,
    LayerCache,
    PagedAttention,
    WeightChunks,
    WeightFormat,
)
from atoll.kernels.paged_batch import PagedBatch
from atoll.kernels.reference import experts, packed_attention, paged_attention, pointwise
from atoll.kernels.reference.linear import Int8Linear, PlainLinear, WeightOnlyInt8Linear

MIN_SPEEDUP = 1.25
"""Where a kernel is chosen by timing, it must beat the plain one by more than a timing's noise."""
_COMPILABLE = ("rms_norm", "rms_norm_backward", "rope", "swiglu", "swiglu_backward")


class ReferenceBackend(Backend):
    rms_norm = staticmethod(pointwise.rms_norm)
    rms_norm_backward = staticmethod(pointwise.rms_norm_backward)
    rope = staticmethod(pointwise.rope)
    swiglu = staticmethod(pointwise.swiglu)
    swiglu_backward = staticmethod(pointwise.swiglu_backward)
    packed_attention = staticmethod(packed_attention.packed_attention)
    grouped_mlp = experts.grouped_mlp

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.compiled: list[str] = []
        """The names of the kernels that run compiled."""

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return F.linear(x, weight.to(self.dtype), None if bias is None else bias.to(self.dtype))

    def input_gradient(self, dy: Tensor, weight: Tensor) -> Tensor:
        return dy @ weight.to(self.dtype)

    def add_weight_gradient(self, total: Tensor, dy: Tensor, x: Tensor) -> None:
        if self.dtype == total.dtype:
            total.addmm_(dy.T, x)
        else:
            total.add_(dy.T @ x)

    def try_compiling(self) -> None:
        """Each pointwise kernel is compiled at its next call, and timed on that call's arguments."""
        for name in _COMPILABLE:
            setattr(self, name, partial(self._keep_faster, name, getattr(type(self), name)))

    def _keep_faster(self, name: str, eager: Callable[..., Any], *arguments: Any) -> Any:
        winner = eager
        try:
            with abortable():
                compiled = torch.compile(eager, dynamic=True)
                eager_s = best_seconds(partial(eager, *arguments), self.device, 5)
                compiled_s = best_seconds(partial(compiled, *arguments), self.device, 5)
        except torch._dynamo.exc.BackendCompilerFailed:
            pass  # The machine has no compiler.
        else:
            if compiled_s * MIN_SPEEDUP < eager_s:
                winner = compiled
                self.compiled.append(name)
        setattr(self, name, winner)
        return winner(*arguments)

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.zeros(tuple(shape), dtype=dtype, device=self.device)

    def bytes_per_weight(self, stored_dtype: torch.dtype, weight_format: WeightFormat) -> float:
        # An int8 weight is allowed one fp32 scale for 64 values.
        return 1 + 1 / 16 if weight_format.is_int8 else self.weight_dtype.itemsize

    def inference_linear(
        self, stored: WeightChunks, bias: Tensor | None, weight_format: WeightFormat, allocate: Allocate
    ) -> InferenceLinear:
        if bias is not None:
            bias = bias.to(self.device, torch.float32, copy=True)
        if weight_format.is_int8 and device_kind(self.device) == "mps":
            return WeightOnlyInt8Linear(stored, bias, self.dtype, self.device, allocate)
        if weight_format.is_int8:
            return Int8Linear(stored, bias, self.device, allocate)
        return PlainLinear(stored, bias, self.dtype, allocate)

    def kv_page_shapes(
        self, page_size: int, num_heads: int, key_size: int, value_size: int, keep_key_means: bool
    ) -> Sequence[tuple[int, ...]]:
        return paged_attention.page_shapes(page_size, num_heads, key_size, value_size, keep_key_means)

    def kv_writer(self, slots: Sequence[int], page_size: int) -> KVWriter:
        return paged_attention.TorchKVWriter(slots, page_size, self.device)

    def paged_attention(self, batch: PagedBatch, get_layer: GetLayerCache) -> PagedAttention:
        return paged_attention.TorchPagedAttention(batch, get_layer, self.device)

    def paged_attention_bytes(self, num_heads: int, kv_width: int) -> int:
        return paged_attention.working_bytes(num_heads, kv_width)

    def fuse_blocks(
        self,
        blocks: Sequence[Any],
        linears: Mapping[nn.Module, InferenceLinear],
        windows: Sequence[int | None],
        caches: Sequence[LayerCache],
    ) -> FusedBlocks | None:
        return None
