"""Whole Llama-like blocks on the C kernels, so that a decode step is one call."""

import ctypes
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from atoll.kernels.base import InferenceLinear, LayerCache
from atoll.kernels.cpu import library
from atoll.kernels.cpu.linear import NativeLinear
from atoll.kernels.cpu.paged_attention import c_attention, c_plan
from atoll.kernels.paged_batch import PagedBatch


class _Prepared(NamedTuple):
    plan: library.CPlan
    cos: Tensor
    sin: Tensor


class NativeFusedBlocks:
    """A `FusedBlocks`. It keeps pointers into the KV cache, which must have its final size."""

    def __init__(
        self,
        blocks: Sequence[Any],
        linears: Mapping[nn.Module, InferenceLinear],
        windows: Sequence[int | None],
        caches: Sequence[LayerCache],
        native: library.NativeLibrary,
    ) -> None:
        self._native = native
        self._blocks = blocks
        self._linears = linears
        self._attentions: list[library.CAttention] = []
        """The sublayers point to these."""
        self._sublayers = (library.CSublayer * (2 * len(blocks)))()
        for index, (block, window, cache) in enumerate(zip(blocks, windows, caches, strict=True)):
            self._sublayers[2 * index] = self._attention_sublayer(block, window, cache)
            self._sublayers[2 * index + 1] = self._mlp_sublayer(block)

    def forward(self, batch: PagedBatch, cos: Tensor, sin: Tensor, hidden: Tensor) -> Tensor:
        return self.run(0, len(self._blocks), self.prepare(batch, cos, sin), hidden)

    def prepare(self, batch: PagedBatch, cos: Tensor, sin: Tensor) -> _Prepared:
        return _Prepared(c_plan(batch), cos.contiguous(), sin.contiguous())

    def run(self, first: int, count: int, prepared: _Prepared, hidden: Tensor) -> Tensor:
        plan, cos, sin = prepared
        self._native.call("sublayers", self._sublayers[2 * first], 2 * count, plan, cos, sin, hidden, None)
        return hidden

    def sublayer(self, block: int, index: int, prepared: _Prepared, hidden: Tensor) -> Tensor:
        plan, cos, sin = prepared
        sublayer = self._sublayers[2 * block + index]
        last = self._blocks[block].mlp.down_proj if index else self._blocks[block].self_attn.o_proj
        inner = torch.empty(*hidden.shape[:-1], last.in_features)
        self._native.call("sublayers", sublayer, 1, plan, cos, sin, hidden.contiguous(), inner)
        return last(inner) if sublayer.factor == 1 else last(inner) * sublayer.factor

    def _attention_sublayer(self, block: Any, window: int | None, cache: LayerCache) -> library.CSublayer:
        module = block.self_attn
        num_heads = module.q_proj.out_features // module.head_dim
        attention = c_attention(cache, num_heads, module.head_dim, window, module.scaling, None)
        self._attentions.append(attention)
        return library.CSublayer(
            first=self._product(module.q_proj, module.k_proj, module.v_proj),
            last=self._product(module.o_proj),
            attention=ctypes.addressof(attention),
            norm=block.input_layernorm.weight.data_ptr(),
            query_norm=module.q_norm.weight.data_ptr() if hasattr(module, "q_norm") else None,
            key_norm=module.k_norm.weight.data_ptr() if hasattr(module, "k_norm") else None,
            epsilon=block.input_layernorm.variance_epsilon,
            factor=getattr(block, "residual_multiplier", 1.0),
        )

    def _mlp_sublayer(self, block: Any) -> library.CSublayer:
        return library.CSublayer(
            first=self._product(block.mlp.gate_proj, block.mlp.up_proj),
            last=self._product(block.mlp.down_proj),
            norm=block.post_attention_layernorm.weight.data_ptr(),
            epsilon=block.post_attention_layernorm.variance_epsilon,
            factor=getattr(block, "residual_multiplier", 1.0),
        )

    def _product(self, *modules: nn.Module) -> library.CProduct:
        matrices = []
        for module in modules:
            linear = self._linears[module]
            assert isinstance(linear, NativeLinear)
            matrices.append(linear.matrix)
        return library.CProduct(tuple(matrices), len(matrices))
