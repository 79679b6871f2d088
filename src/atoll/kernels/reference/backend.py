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
    LogitSettings,
    LogitsGradient,
    PackedSequences,
    PagedAttention,
    PageTensor,
    PartialSoftmax,
    Place,
    WeightChunks,
    WeightFormat,
)
from atoll.kernels.paged_batch import PagedBatch
from atoll.kernels.quantized.tensor import QuantizedTensor, chunked_input_gradient, chunked_linear
from atoll.kernels.reference import adamw8bit, experts, kv_pages, packed_attention, paged_attention, pointwise, softmax
from atoll.kernels.reference.linear import Int8Linear, PlainLinear, QuantizedLinear, WeightOnlyInt8Linear
from atoll.kernels.reference.tiled_attention import ScoreSettings

MIN_SPEEDUP = 1.25
"""Where a kernel is chosen by timing, it must beat the plain one by more than a timing's noise."""
_COMPILABLE = ("rms_norm", "rms_norm_backward", "rope", "swiglu", "swiglu_backward")


class ReferenceBackend(Backend):
    rms_norm = staticmethod(pointwise.rms_norm)
    rms_norm_backward = staticmethod(pointwise.rms_norm_backward)
    rope = staticmethod(pointwise.rope)
    swiglu = staticmethod(pointwise.swiglu)
    swiglu_backward = staticmethod(pointwise.swiglu_backward)
    mix_experts = experts.mix_experts
    adamw8bit_update = staticmethod(adamw8bit.update)

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.compiled: list[str] = []
        """The names of the kernels that run compiled."""

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if isinstance(weight, QuantizedTensor):
            return self.quantized_linear(x, [weight], bias)
        return F.linear(x, weight.to(self.dtype), None if bias is None else bias.to(self.dtype))

    def input_gradient(self, dy: Tensor, weight: Tensor) -> Tensor:
        if isinstance(weight, QuantizedTensor):
            return self.quantized_input_gradient(dy, [weight])
        return dy @ weight.to(self.dtype)

    def quantized_linear(self, x: Tensor, weights: Sequence[QuantizedTensor], bias: Tensor | None = None) -> Tensor:
        return chunked_linear(x, weights, bias, self.linear)

    def quantized_input_gradient(self, dy: Tensor, weights: Sequence[QuantizedTensor]) -> Tensor:
        return chunked_input_gradient(dy, weights, self.input_gradient)

    def add_weight_gradient(self, total: Tensor, dy: Tensor, x: Tensor) -> None:
        if self.dtype == total.dtype:
            total.addmm_(dy.T, x)
        else:
            total.add_(dy.T @ x)

    def lora_matmuls(self, inputs: Sequence[Tensor], matrices: Sequence[Tensor], scale: float) -> Tensor:
        parts = [x @ matrix for x, matrix in zip(inputs, matrices, strict=True)]
        return (torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]).mul_(scale)

    def add_lora_gradient(self, total: Tensor, dy: Tensor, x: Tensor) -> None:
        total.add_(dy.T @ x)

    def select_rows(self, x: Tensor, indices: Tensor) -> Tensor:
        return x.index_select(0, indices)

    def add_rows(self, total: Tensor, indices: Tensor, rows: Tensor) -> None:
        total.index_add_(0, indices, rows)

    def add_rms_norm(
        self, x: Tensor, term: Tensor | None, weight: Tensor, eps: float, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor, Tensor]:
        total = x if term is None else x + term
        y, inverse_rms = self.rms_norm(total, weight, eps)
        return total, y.to(dtype), inverse_rms

    def recompute_rms_norm(
        self, weight: Tensor, eps: float, dtype: torch.dtype, total: Tensor, inverse_rms: Tensor
    ) -> Tensor:
        return (total * inverse_rms).mul_(weight).to(dtype)

    def add_rms_norm_backward(
        self,
        dy: Tensor,
        d_total: Tensor | None,
        total: Tensor,
        weight: Tensor,
        inverse_rms: Tensor,
        term_dtype: torch.dtype | None,
        trains_weight: bool,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        dx, d_weight = self.rms_norm_backward(dy, total, weight, inverse_rms)
        dx = dx.to(total.dtype)
        if d_total is not None:
            dx += d_total
        return dx, None if term_dtype is None else dx.to(term_dtype), d_weight if trains_weight else None

    def rope_qkv(self, qkv: Sequence[Tensor], cos: Tensor, sin: Tensor, is_backward: bool) -> Sequence[Tensor]:
        q, k, v = qkv
        if is_backward:
            sin = -sin
        return self.rope(q, cos, sin), self.rope(k, cos, sin), v if is_backward else v.contiguous()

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
        return packed_attention.packed_attention(query, key, value, sequences.lengths, window, scale, dropout, softcap)

    def block_attention(self, window: int | None, scale: float, softcap: float | None) -> ScoreSettings:
        return ScoreSettings(window, scale, softcap)

    def partial_softmax(
        self, logits: Tensor, targets: Tensor, settings: LogitSettings
    ) -> tuple[PartialSoftmax, Tensor]:
        logits = logits.float()  # Under its own name, which frees the narrow ones.
        return softmax.partial_softmax(logits, targets, settings)

    def target_logprobs(
        self, logits: Tensor, targets: Tensor, settings: LogitSettings
    ) -> tuple[Tensor, LogitsGradient]:
        logits = logits.float()
        return softmax.target_logprobs(logits, targets, settings)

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
        except torch._dynamo.exc.ShortenTraceback:
            pass  # The base class of all that says: no compiler, no Triton, or a GPU that is too old for it.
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

    def quantized_inference_linear(self, stored: QuantizedTensor, bias: Tensor | None, place: Place) -> InferenceLinear:
        return QuantizedLinear(stored, bias, self, place)

    def kv_page_tensors(
        self, page_size: int, num_heads: int, key_size: int, value_size: int, dtype: torch.dtype, keep_key_means: bool
    ) -> Sequence[PageTensor]:
        means_dtype = self.dtype if keep_key_means else None
        return kv_pages.page_tensors(page_size, num_heads, key_size, value_size, dtype, means_dtype)

    def kv_writer(self, slots: Sequence[int], page_size: int) -> KVWriter:
        return kv_pages.TorchKVWriter(slots, page_size, self.device)

    def paged_attention(self, batch: PagedBatch, get_layer: GetLayerCache) -> PagedAttention:
        return paged_attention.TorchPagedAttention(batch, get_layer, self.device, self.dtype)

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
