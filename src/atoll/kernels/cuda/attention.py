"""Attention over sequences of any lengths in one call, by the two kernels of torch that take their offsets.

FlashAttention is the kernel behind `varlen_attn`. That function is not called, since its backward cannot be given the
merged log-sum-exps of ring attention, and its arguments for grouped-query attention differ between torch's releases.
The memory-efficient kernel serves fp32 and cards before sm_80. Tensors are (tokens, heads, head size).
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from atoll.kernels.base import PackedSequences
from atoll.kernels.cuda.alignment import with_aligned_rows
from atoll.kernels.cuda.checks import AMPERE
from atoll.kernels.reference.tiled_attention import AttentionBlock, ScoreSettings, merge_attention

MaskKind = Literal["none", "causal", "window", "shifted window"]
"""Each selects another binary. A shifted window is that of queries which all come after their keys."""

_HEAD_SIZE_MULTIPLE = 8
_MAX_FLASH_HEAD_SIZE = 256
_EFFICIENT_LSE_MULTIPLE = 32
_EFFICIENT_MAX_PADDING = 4
"""Padded to their longest, the sequences of one call have at most so many times the micro-batch's tokens."""


@dataclass(frozen=True)
class VarlenCall:
    """The arguments of one call, apart from its queries, keys and values."""

    query_offsets: Tensor
    key_offsets: Tensor
    max_queries: int
    max_keys: int
    scale: float
    mask: MaskKind
    window: int = 0
    shift: int = 0
    """How many positions the last query lies after the last key."""

    @classmethod
    def of_sequences(cls, sequences: PackedSequences, window: int | None, scale: float) -> "VarlenCall":
        longest = max(sequences.lengths)
        offsets = sequences.offsets
        mask: MaskKind = "window" if window and window < longest else "causal"
        return cls(offsets, offsets, longest, longest, scale, mask, window or 0)

    @classmethod
    def of_block(cls, block: AttentionBlock, window: int | None, scale: float, device: torch.device) -> "VarlenCall":
        """Its queries are its keys, or all come after them."""
        queries = block.queries
        keys = block.keys
        is_cut = bool(window and window <= queries[-1] - keys[0])
        mask: MaskKind
        if queries == keys:
            mask = "window" if is_cut else "causal"
        else:
            assert keys.stop <= queries.start
            mask = "shifted window" if is_cut else "none"

        def offsets(length: int) -> Tensor:
            return torch.arange(0, length + 1, length, dtype=torch.int32, device=device)

        shift = queries.stop - keys.stop
        return cls(offsets(len(queries)), offsets(len(keys)), len(queries), len(keys), scale, mask, window or 0, shift)


class VarlenKernel(ABC):
    """Its log-sum-exps (lse) have a layout of its own."""

    name: str

    @abstractmethod
    def supports(self, capability: tuple[int, int], dtype: torch.dtype, sizes: Sequence[int], mask: MaskKind) -> bool:
        """`sizes` are those of a key's head and of a value's."""

    def partition(self, sequences: PackedSequences) -> list[PackedSequences]:
        """The sequences of each call, in order."""
        return [sequences]

    @abstractmethod
    def forward(self, call: VarlenCall, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """The output and the lse."""

    @abstractmethod
    def backward(
        self, call: VarlenCall, q: Tensor, k: Tensor, v: Tensor, output: Tensor, d_output: Tensor, lse: Tensor
    ) -> Sequence[Tensor]:
        """The gradients of q, k and v."""

    @abstractmethod
    def lse_by_token(self, lse: Tensor, num_tokens: int) -> Tensor:
        """For a single sequence, from the kernel's layout to (tokens, heads)."""

    @abstractmethod
    def lse_for_backward(self, by_token: Tensor) -> Tensor:
        """The way back."""


class FlashKernel(VarlenKernel):
    name = "flash_attention"

    def supports(self, capability: tuple[int, int], dtype: torch.dtype, sizes: Sequence[int], mask: MaskKind) -> bool:
        key_size, value_size = sizes
        fits = key_size == value_size <= _MAX_FLASH_HEAD_SIZE and key_size % _HEAD_SIZE_MULTIPLE == 0
        return fits and capability >= AMPERE and dtype != torch.float32

    def forward(self, call: VarlenCall, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        inputs = map(with_aligned_rows, (q, k, v))
        arguments, options = self._arguments(call)
        output, lse, *_ = torch.ops.aten._flash_attention_forward(*inputs, *arguments, False, **options)
        return output, lse

    def backward(
        self, call: VarlenCall, q: Tensor, k: Tensor, v: Tensor, output: Tensor, d_output: Tensor, lse: Tensor
    ) -> Sequence[Tensor]:
        inputs = map(with_aligned_rows, (d_output, q, k, v, output))
        arguments, options = self._arguments(call)
        rng_state = q.new_empty(2, dtype=torch.uint64)  # Only dropout reads it.
        return torch.ops.aten._flash_attention_backward(
            *inputs, lse.contiguous(), *arguments, rng_state, rng_state[0], **options
        )

    def lse_by_token(self, lse: Tensor, num_tokens: int) -> Tensor:
        return lse.T

    def lse_for_backward(self, by_token: Tensor) -> Tensor:
        return by_token.T

    def _arguments(self, call: VarlenCall) -> tuple[tuple[Any, ...], dict[str, Any]]:
        # An upper bound will do. The kernel drops a side of the window that reaches the bound for the keys, and takes
        # a bound of one query for decoding, whose lse has another layout.
        bound = max(call.max_queries, call.max_keys) + 1
        options: dict[str, Any] = {"scale": call.scale}
        if call.mask in ("window", "shifted window"):
            # It counts both sides from the diagonal that ends at the last query and the last key.
            options["window_size_left"] = call.window - 1 - call.shift
            options["window_size_right"] = min(call.shift, call.max_queries)
        is_causal = call.mask in ("causal", "window")
        return (call.query_offsets, call.key_offsets, bound, bound, 0.0, is_causal), options


class EfficientKernel(VarlenKernel):
    """It has no grouped-query attention, so the keys and values are repeated for each call, and not kept."""

    name = "efficient_attention"

    def supports(self, capability: tuple[int, int], dtype: torch.dtype, sizes: Sequence[int], mask: MaskKind) -> bool:
        fits = not any(size % _HEAD_SIZE_MULTIPLE for size in sizes)
        return fits and mask != "shifted window" and (dtype != torch.bfloat16 or capability >= AMPERE)

    def partition(self, sequences: PackedSequences) -> list[PackedSequences]:
        """Its lse and backward's fp32 workspace pad every sequence to the longest, which could take gigabytes."""
        limit = _EFFICIENT_MAX_PADDING * sum(sequences.lengths)
        parts: list[list[int]] = [[]]
        longest = 0
        for length in sequences.lengths:
            longest = max(longest, length)
            if longest * (len(parts[-1]) + 1) > limit:
                parts.append([])
                longest = length
            parts[-1].append(length)
        return [sequences] if len(parts) == 1 else [PackedSequences(lengths, sequences.device) for lengths in parts]

    def forward(self, call: VarlenCall, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        output, lse, *_ = torch.ops.aten._efficient_attention_forward(
            *self._batched(q, k, v), None, **self._options(call), compute_log_sumexp=True
        )
        return output[0], lse

    def backward(
        self, call: VarlenCall, q: Tensor, k: Tensor, v: Tensor, output: Tensor, d_output: Tensor, lse: Tensor
    ) -> Sequence[Tensor]:
        rng_state = q.new_empty((), dtype=torch.int64)  # Only dropout reads it.
        dq, dk, dv, _ = torch.ops.aten._efficient_attention_backward(
            with_aligned_rows(d_output)[None],
            *self._batched(q, k, v),
            None,
            with_aligned_rows(output.contiguous())[None],
            **self._options(call),
            logsumexp=lse.contiguous(),
            philox_seed=rng_state,
            philox_offset=rng_state,
            bias_requires_grad=False,
        )
        if q.shape[1] == k.shape[1]:
            return dq[0], dk[0], dv[0]
        return dq[0], *(repeated[0].unflatten(1, (k.shape[1], -1)).sum(2) for repeated in (dk, dv))

    def lse_by_token(self, lse: Tensor, num_tokens: int) -> Tensor:
        return lse[0, :, :num_tokens].T

    def lse_for_backward(self, by_token: Tensor) -> Tensor:
        return F.pad(by_token.T, (0, -len(by_token) % _EFFICIENT_LSE_MULTIPLE), value=torch.inf)[None]

    def _batched(self, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        return [with_aligned_rows(repeat_heads(x, q.shape[1]))[None] for x in (q, k, v)]

    def _options(self, call: VarlenCall) -> dict[str, Any]:
        return {
            "cu_seqlens_q": call.query_offsets,
            "cu_seqlens_k": call.key_offsets,
            "max_seqlen_q": call.max_queries,
            "max_seqlen_k": call.max_keys,
            "dropout_p": 0.0,
            "custom_mask_type": 0 if call.mask == "none" else 1,
            "scale": call.scale,
            "window_size": call.window if call.mask == "window" else None,
        }


KERNELS = (FlashKernel(), EfficientKernel())
"""The faster one first."""


def repeat_heads(x: Tensor, num_heads: int) -> Tensor:
    """Each key or value head, once for each query head that reads it."""
    if x.shape[1] == num_heads:
        return x
    return x[:, :, None].expand(-1, -1, num_heads // x.shape[1], -1).contiguous().flatten(1, 2)


class VarlenAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: VarlenKernel, call: VarlenCall, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        output, lse = kernel.forward(call, q, k, v)
        ctx.kernel = kernel
        ctx.call = call
        output = output.detach()  # Not a view to autograd, since the model may change it in place.
        ctx.save_for_backward(q, k, v, output, lse)
        return output

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, lse = ctx.saved_tensors
        return None, None, *ctx.kernel.backward(ctx.call, *inputs, d_output, lse)


def attend_packed(
    kernel: VarlenKernel, call: VarlenCall, sequences: PackedSequences, q: Tensor, k: Tensor, v: Tensor
) -> list[Tensor]:
    """As `Backend.packed_attention`. `call` is that of all `sequences`."""
    parts = kernel.partition(sequences)
    if len(parts) == 1:
        return [VarlenAttention.apply(kernel, call, q, k, v)]
    sizes = [sum(part.lengths) for part in parts]
    outputs = []
    for part, *inputs in zip(parts, q.split(sizes), k.split(sizes), v.split(sizes), strict=True):
        # It keeps the kind of mask that has been checked, even if the window cuts none of its sequences.
        own_call = replace(VarlenCall.of_sequences(part, call.window, call.scale), mask=call.mask)
        outputs.append(VarlenAttention.apply(kernel, own_call, *inputs))
    return outputs


@dataclass(frozen=True)
class FusedScores(ScoreSettings):
    """Ring attention with one call for each block. A block that no kernel serves goes in the reference's tiles."""

    choose_kernel: Callable[[Tensor, Tensor, Tensor, MaskKind], VarlenKernel | None]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, blocks: Iterable[AttentionBlock], total: Tensor) -> None:
        for block in blocks:
            call = VarlenCall.of_block(block, self.window, self.scale, q.device)
            kernel = self.choose_kernel(q, k, v, call.mask)
            if kernel is None:
                super().attend(q, k, v, [block], total)
                continue
            output, lse = kernel.forward(call, q[block.query_rows], k[block.key_rows], v[block.key_rows])
            merge_attention(total[block.query_rows], output, kernel.lse_by_token(lse, len(output))[..., None])

    def backward(
        self, inputs: Iterable[Tensor], blocks: Iterable[AttentionBlock], dq: Tensor, dk: Tensor, dv: Tensor
    ) -> None:
        q, k, v, output, d_output, lse = inputs
        for block in blocks:
            call = VarlenCall.of_block(block, self.window, self.scale, q.device)
            kernel = self.choose_kernel(q, k, v, call.mask)
            if kernel is None:
                super().backward([q, k, v, output, d_output, lse], [block], dq, dk, dv)
                continue
            rows = block.query_rows
            columns = block.key_rows
            own_lse = kernel.lse_for_backward(lse[rows])
            terms = kernel.backward(call, q[rows], k[columns], v[columns], output[rows], d_output[rows], own_lse)
            for total, term in zip((dq[rows], dk[columns], dv[columns]), terms, strict=True):
                total += term
