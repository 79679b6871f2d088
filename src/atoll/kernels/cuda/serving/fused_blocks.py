"""Whole Llama-like blocks on a GPU, in ten launches each. A residual multiplier adds two, and a quantized cache one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from atoll.kernels.base import InferenceLinear, LayerCache
from atoll.kernels.cuda.backend import CudaBackend
from atoll.kernels.cuda.serving import attention_kernels, rope_and_store
from atoll.kernels.cuda.serving.attention import attention_passes, make_planner
from atoll.kernels.cuda.serving.attention_plan import AttentionShape, is_decode_batch
from atoll.kernels.cuda.serving.graphs import DecodeGraphs
from atoll.kernels.cuda.serving.linear import SideBySide
from atoll.kernels.cuda.serving.metadata import DeviceMetadata, PassMetadata
from atoll.kernels.paged_batch import PagedBatch


@dataclass(frozen=True)
class _Attention:
    norms: tuple[Tensor, Tensor] | None
    """The weights of the queries' norm and the keys'."""
    scale: float
    window: int | None
    cache: LayerCache


@dataclass(frozen=True)
class _Sublayer:
    """A norm, a matmul, attention or SwiGLU, and the matmul whose output is added to the residual stream."""

    norm: Tensor
    first: SideBySide
    attention: _Attention | None
    last: SideBySide
    last_module: nn.Module


class TritonFusedBlocks:
    """A `FusedBlocks`. The blocks must be alike in shape, and the KV cache must have its final size."""

    def __init__(
        self,
        blocks: Sequence[Any],
        linears: Mapping[nn.Module, InferenceLinear],
        windows: Sequence[int | None],
        caches: Sequence[LayerCache],
        backend: CudaBackend,
    ) -> None:
        self._sublayers: list[_Sublayer] = []
        for block, window, cache in zip(blocks, windows, caches, strict=True):
            self._sublayers += _sublayers_of(block, linears, window, cache)
        self._windows = list(dict.fromkeys(windows))
        self._backend = backend

        block = blocks[0]
        keys = caches[0].keys
        _, num_key_heads, _, self._page_size = keys.shape
        head_size = caches[0].key_size
        num_heads = block.self_attn.q_proj.out_features // head_size
        self._device = keys.device
        self._dtype = backend.dtype
        self._shape = AttentionShape(num_heads, num_key_heads, head_size, head_size, False, backend.dtype, keys.dtype)
        self._mlp_width = block.mlp.down_proj.in_features
        self._has_head_norms = hasattr(block.self_attn, "q_norm")
        self._epsilon = block.input_layernorm.variance_epsilon
        self._factor = getattr(block, "residual_multiplier", 1.0)
        self._planner = make_planner(self._shape, self._device)
        weights = [weight for each in self._sublayers for weight in (*each.first.weights, *each.last.weights)]
        self._graphs = DecodeGraphs(self._planner, weights, self._device, backend.checks)

    def check_kernels(self) -> bool:
        """Whether the blocks may be run. It compiles and checks their kernels now, so that no request waits."""
        # The backend checks these at their first call, and has its own fallback for them.
        norm = self._sublayers[0].norm
        residual = norm.new_ones(1, len(norm))
        for delta in (None, residual.to(self._dtype)):
            self._backend.add_rms_norm(residual, delta, norm, self._epsilon, self._dtype)
        self._backend.swiglu(norm.new_ones(1, 2 * self._mlp_width, dtype=self._dtype))

        checks = self._backend.checks
        return attention_passes(checks, self._shape, self._device) and rope_and_store.rotate_and_store_passes(
            checks, self._shape, self._page_size, self._has_head_norms, self._device
        )

    def forward(self, batch: PagedBatch, cos: Tensor, sin: Tensor, hidden: Tensor) -> Tensor:
        metadata = self._metadata(batch, cos, sin)
        if is_decode_batch(batch):
            output = self._graphs.run(self._run_all, metadata, hidden)
            if output is not None:
                return output
        return self._run_all(metadata.upload(self._device), hidden)

    def prepare(self, batch: PagedBatch, cos: Tensor, sin: Tensor) -> DeviceMetadata:
        return self._metadata(batch, cos, sin).upload(self._device)

    def run(self, first: int, count: int, prepared: DeviceMetadata, hidden: Tensor) -> Tensor:
        """It overwrites `hidden` with the output."""
        rows = hidden.view(-1, hidden.shape[-1])
        residual = rows
        delta = None
        for sublayer in self._sublayers[2 * first : 2 * (first + count)]:
            residual, normed, _ = self._backend.add_rms_norm(residual, delta, sublayer.norm, self._epsilon, self._dtype)
            delta = self._scaled(sublayer.last.matmul(self._inner(sublayer, prepared, normed)))
        assert delta is not None
        torch.add(residual, delta, out=rows)
        return hidden

    def sublayer(self, block: int, index: int, prepared: DeviceMetadata, hidden: Tensor) -> Tensor:
        sublayer = self._sublayers[2 * block + index]
        rows = hidden.flatten(0, -2)
        _, normed, _ = self._backend.add_rms_norm(rows, None, sublayer.norm, self._epsilon, self._dtype)
        inner = self._inner(sublayer, prepared, normed)
        return self._scaled(sublayer.last_module(inner.view(*hidden.shape[:-1], -1)))

    def _scaled(self, delta: Tensor) -> Tensor:
        return delta if self._factor == 1 else delta * self._factor

    def _run_all(self, metadata: DeviceMetadata, hidden: Tensor) -> Tensor:
        return self.run(0, len(self._sublayers) // 2, metadata, hidden)

    def _metadata(self, batch: PagedBatch, cos: Tensor, sin: Tensor) -> PassMetadata:
        is_decode = is_decode_batch(batch)
        plans = {window: self._planner.plan(batch, window, is_decode) for window in self._windows}
        half = self._shape.key_size // 2
        return PassMetadata.of(batch, plans, torch.cat([cos[0, :, :half], sin[0, :, :half]], 1))

    def _inner(self, sublayer: _Sublayer, metadata: DeviceMetadata, normed: Tensor) -> Tensor:
        """From the input of the sublayer's first matmul to that of its last."""
        joined = sublayer.first.matmul(normed)
        attention = sublayer.attention
        if attention is None:
            return self._backend.swiglu(joined)
        qkv = joined.view(len(joined), -1, self._shape.key_size)
        queries = rope_and_store.rotate_and_store(
            qkv, metadata.rotations, metadata.slots, attention.norms, self._epsilon, attention.cache
        )
        return attention_kernels.paged_attention(
            queries, attention.cache, metadata, self._shape, attention.window, attention.scale, softcap=None
        )


def _sublayers_of(
    block: Any, linears: Mapping[nn.Module, InferenceLinear], window: int | None, cache: LayerCache
) -> tuple[_Sublayer, _Sublayer]:
    def matrix_of(*modules: nn.Module) -> SideBySide:
        return SideBySide([linears[module] for module in modules])

    module = block.self_attn
    mlp = block.mlp
    norms = (module.q_norm.weight, module.k_norm.weight) if hasattr(module, "q_norm") else None
    attention = _Attention(norms, module.scaling, window, cache)
    first_norm = block.input_layernorm.weight
    second_norm = block.post_attention_layernorm.weight
    qkv = matrix_of(module.q_proj, module.k_proj, module.v_proj)
    return (
        _Sublayer(first_norm, qkv, attention, matrix_of(module.o_proj), module.o_proj),
        _Sublayer(second_norm, matrix_of(mlp.gate_proj, mlp.up_proj), None, matrix_of(mlp.down_proj), mlp.down_proj),
    )
