"""The backend for training on NVIDIA GPUs. Each method runs its fast kernel if that passes, and else the reference."""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, partial

import torch
from torch import Tensor

from atoll.core.device import device_module
from atoll.kernels.base import (
    ExpertMlps,
    InferenceLinear,
    LogitSettings,
    LogitsGradient,
    PackedSequences,
    PartialSoftmax,
    Place,
)
from atoll.kernels.cuda import attention, experts, trials
from atoll.kernels.cuda.alignment import ALIGNMENT_BYTES, dense, with_aligned_rows
from atoll.kernels.cuda.checks import AMPERE, KernelChecks
from atoll.kernels.cuda.quantized import Dequantizer
from atoll.kernels.cuda.trials import triton_kernels
from atoll.kernels.quantized.expanded import expanded_input_gradient, expanded_linear
from atoll.kernels.quantized.int4 import Int4Linear, fits_int4, int4_bytes
from atoll.kernels.quantized.tensor import QuantizedTensor
from atoll.kernels.quantized.trials import int4_matmul_passes
from atoll.kernels.reference.adamw8bit import AdamW8bitStep
from atoll.kernels.reference.backend import ReferenceBackend
from atoll.kernels.reference.tiled_attention import ScoreSettings

_MAX_NORM_WIDTH = 8192
"""A wider row would not fit in registers."""


class CudaBackend(ReferenceBackend):
    groups_experts = True

    def __init__(self, device: torch.device, dtype: torch.dtype, checks: KernelChecks) -> None:
        super().__init__(device, dtype)
        self.checks = checks
        # cuDNN's attention takes some 30 ms to plan each new shape, and packed sequences rarely repeat one.
        torch.backends.cuda.enable_cudnn_sdp(False)

    @cached_property
    def capability(self) -> tuple[int, int]:
        """Asked for late, since that starts CUDA in this process."""
        return device_module(self.device).get_device_capability(self.device)

    @cached_property
    def dequantizer(self) -> Dequantizer:
        return Dequantizer(self.device, self.checks, has_triton_kernels=self.capability >= AMPERE)

    def quantized_linear(self, x: Tensor, weights: Sequence[QuantizedTensor], bias: Tensor | None = None) -> Tensor:
        num_outputs = sum(len(weight.blocks) for weight in weights)
        return expanded_linear(x, num_outputs, self.dequantizer.rows_of(weights, x.dtype), bias)

    def quantized_input_gradient(self, dy: Tensor, weights: Sequence[QuantizedTensor]) -> Tensor:
        return expanded_input_gradient(dy, weights[0].shape[1], self.dequantizer.rows_of(weights, dy.dtype))

    def add_weight_gradient(self, total: Tensor, dy: Tensor, x: Tensor) -> None:
        if total.dtype != dy.dtype and self._passes("addmm_to_fp32", trials.weight_gradient, dy.dtype):
            torch.addmm(total, dy.T, x, out_dtype=total.dtype, out=total)
        else:
            super().add_weight_gradient(total, dy, x)

    def lora_matmuls(self, inputs: Sequence[Tensor], matrices: Sequence[Tensor], scale: float) -> Tensor:
        widths = [matrix.shape[1] for matrix in matrices]
        y = inputs[0].new_empty(len(inputs[0]), sum(widths))
        for part, x, matrix in zip(y.split(widths, 1), inputs, matrices, strict=True):
            part.addmm_(x, matrix, beta=0, alpha=scale)
        return y

    def add_lora_gradient(self, total: Tensor, dy: Tensor, x: Tensor) -> None:
        if total.is_contiguous():
            self.add_weight_gradient(total, dy, x)
        else:
            self.add_weight_gradient(total.T, x, dy)

    def select_rows(self, x: Tensor, indices: Tensor) -> Tensor:
        return x[indices]  # Its backward is `index_put_`.

    def add_rows(self, total: Tensor, indices: Tensor, rows: Tensor) -> None:
        # This sorts the indices, where `index_add_` adds atomically, in any order.
        total.index_put_((indices,), rows, accumulate=True)

    def add_rms_norm(
        self, x: Tensor, term: Tensor | None, weight: Tensor, eps: float, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor, Tensor]:
        width = x.shape[-1]
        variant = width, x.dtype, _dtype_of(term), weight.dtype, dtype
        if width > _MAX_NORM_WIDTH or not self._triton_passes("rms_norm", trials.rms_norm, *variant):
            return super().add_rms_norm(x, term, weight, eps, dtype)
        total, y, inverse_rms = triton_kernels().norm.forward(dense(x), _dense_or_none(term), dense(weight), eps, dtype)
        return x if term is None else total, y, inverse_rms

    def recompute_rms_norm(
        self, weight: Tensor, eps: float, dtype: torch.dtype, total: Tensor, inverse_rms: Tensor
    ) -> Tensor:
        return self.add_rms_norm(total, None, weight, eps, dtype)[1]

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
        width = total.shape[-1]
        variant = width, dy.dtype, _dtype_of(d_total), total.dtype, weight.dtype, term_dtype, trains_weight
        if width > _MAX_NORM_WIDTH or not self._triton_passes("rms_norm_backward", trials.rms_norm_backward, *variant):
            return super().add_rms_norm_backward(dy, d_total, total, weight, inverse_rms, term_dtype, trains_weight)
        tensors = map(_dense_or_none, (dy, d_total, total, weight, inverse_rms))
        return triton_kernels().norm.backward(*tensors, term_dtype, trains_weight)

    def rope_qkv(self, qkv: Sequence[Tensor], cos: Tensor, sin: Tensor, is_backward: bool) -> Sequence[Tensor]:
        if self.capability >= AMPERE and cos.shape[-1] * cos.itemsize % ALIGNMENT_BYTES == 0:
            tensors = [with_aligned_rows(x) for x in (*qkv, cos, sin)]
            layouts = tuple((x.dtype, x.shape[1:], x.stride()) for x in tensors)
            if self._passes("rope", trials.rope, layouts, is_backward):
                return triton_kernels().rope.rotate(tensors[:3], tensors[3], tensors[4], is_backward)
        return super().rope_qkv(qkv, cos, sin, is_backward)

    def swiglu(self, gate_up: Tensor) -> Tensor:
        if self._triton_passes("swiglu", trials.swiglu, gate_up.shape[-1], gate_up.dtype):
            return triton_kernels().swiglu.forward(dense(gate_up))
        return super().swiglu(gate_up)

    def swiglu_backward(self, dy: Tensor, gate_up: Tensor) -> tuple[Tensor, Tensor]:
        if self._triton_passes("swiglu_backward", trials.swiglu_backward, gate_up.shape[-1], dy.dtype, gate_up.dtype):
            return triton_kernels().swiglu.backward(dense(dy), dense(gate_up))
        return super().swiglu_backward(dy, gate_up)

    def partial_softmax(
        self, logits: Tensor, targets: Tensor, settings: LogitSettings
    ) -> tuple[PartialSoftmax, Tensor]:
        if self._fuses_cross_entropy(logits, settings):
            return triton_kernels().softmax.partial_softmax(dense(logits), targets, settings)
        return super().partial_softmax(logits, targets, settings)

    def target_logprobs(
        self, logits: Tensor, targets: Tensor, settings: LogitSettings
    ) -> tuple[Tensor, LogitsGradient]:
        if not self._fuses_cross_entropy(logits, settings):
            return super().target_logprobs(logits, targets, settings)
        softmax, target_logits = self.partial_softmax(logits, targets, settings)
        logsumexp = softmax.logsumexp()
        return (target_logits - logsumexp)[:, 0], partial(softmax.gradient, logsumexp, targets, settings)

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
        if softcap is not None:
            return super().packed_attention(query, key, value, sequences, window, scale, dropout, softcap)
        q, k, v = (x.to(self.dtype) for x in (query, key, value))
        # No trial can check dropout. Its samples come one at a time, so the reference makes one call too.
        if not dropout:
            call = attention.VarlenCall.of_sequences(sequences, window, scale or q.shape[-1] ** -0.5)
            kernel = self._attention_kernel(q, k, v, call.mask)
            if kernel:
                return attention.attend_packed(kernel, call, sequences, q, k, v)
        # Without FlashAttention, grouped queries would send torch to the kernel that keeps all scores.
        k, v = (attention.repeat_heads(x, q.shape[1]) for x in (k, v))
        return super().packed_attention(q, k, v, sequences, window, scale, dropout, None)

    def block_attention(self, window: int | None, scale: float, softcap: float | None) -> ScoreSettings:
        if softcap is not None:
            return super().block_attention(window, scale, softcap)
        return attention.FusedScores(window, scale, None, self._attention_kernel)

    def mix_experts(self, x: Tensor, chosen: Tensor, weights: Tensor, mlps: ExpertMlps) -> Tensor:
        fits = self.capability >= AMPERE and experts.fits_grouped_mm(mlps, self.dtype)
        if fits and self._passes("grouped_mm", trials.grouped_mm, self.dtype):
            return experts.mix_experts(self, self.dequantizer, x, chosen, weights, mlps)
        return super().mix_experts(x, chosen, weights, mlps)

    def adamw8bit_update(self, weights: Tensor, gradients: Tensor, codes: Tensor, step: AdamW8bitStep) -> None:
        trial = partial(trials.adamw8bit, self.device)
        if self.capability >= AMPERE and self.checks.passes("adamw8bit", (), torch.float32, trial):
            triton_kernels().adamw8bit.update(weights, gradients, codes, step)
        else:
            super().adamw8bit_update(weights, gradients, codes, step)

    def try_compiling(self) -> None:
        """Nothing is left to compile: wherever `torch.compile` could run, the Triton kernels do."""

    def quantized_bytes(self, weight: QuantizedTensor) -> int:
        return int4_bytes(weight, self.dtype) if self._fits_int4(weight) else weight.nbytes

    def quantized_inference_linear(self, stored: QuantizedTensor, bias: Tensor | None, place: Place) -> InferenceLinear:
        num_inputs = stored.shape[1]
        if self._fits_int4(stored) and int4_matmul_passes(self.checks, num_inputs, self.dtype, self.device):
            expansion = self.dequantizer.int4_expansion(num_inputs, self.dtype)
            return Int4Linear(stored, bias, self.dtype, self.device, place, expansion)
        # Compiled and checked now, so that no request waits for it.
        self.dequantizer.uses_triton(stored.block_type, self.dtype)
        return super().quantized_inference_linear(stored, bias, place)

    def _fits_int4(self, weight: QuantizedTensor) -> bool:
        return self.dtype == torch.bfloat16 and self.capability >= AMPERE and fits_int4(weight)

    def _attention_kernel(
        self, q: Tensor, k: Tensor, v: Tensor, mask: attention.MaskKind
    ) -> attention.VarlenKernel | None:
        sizes = k.shape[-1], v.shape[-1]
        for kernel in attention.KERNELS:
            if kernel.supports(self.capability, v.dtype, sizes, mask):
                variant = kernel, v.dtype, sizes, q.shape[1] != k.shape[1], mask
                if self._passes(kernel.name, trials.attention, *variant):
                    return kernel
        return None

    def _fuses_cross_entropy(self, logits: Tensor, settings: LogitSettings) -> bool:
        variant = logits.shape[1], logits.dtype, settings.softcap is not None
        return self._triton_passes("cross_entropy", trials.cross_entropy, *variant)

    def _triton_passes(self, kernel: str, trial: Callable[..., trials.Pairs], *variant: Hashable) -> bool:
        return self.capability >= AMPERE and self._passes(kernel, trial, *variant)

    def _passes(self, kernel: str, trial: Callable[..., trials.Pairs], *variant: Hashable) -> bool:
        return self.checks.passes(kernel, variant, self.dtype, partial(trial, self.device, *variant))


def _dtype_of(x: Tensor | None) -> torch.dtype | None:
    return None if x is None else x.dtype


def _dense_or_none(x: Tensor | None) -> Tensor | None:
    return None if x is None else dense(x)
