"""Training's fused path: new `forward` methods for the modules that it recognizes. Names and weights stay."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaMLP, LlamaRMSNorm

from atoll.kernels.base import Backend
from atoll.models.attention import IMPLEMENTATION, PackedMask, attend
from atoll.models.experts import ExpertLayer, can_run_experts
from atoll.models.families import is_llama_attention
from atoll.models.linear_attention import use_packed_states
from atoll.models.projection import Projection, can_fuse_linears
from atoll.models.quantized_layers import has_quantized_experts, use_quantized_kernels
from atoll.models.rematerialize import rematerializable

Forward = Callable[..., Any]
MakeProjections = Callable[[nn.Module, list[nn.Module], nn.Module, Backend], tuple[Projection, Projection]]
"""Makes a module's input and output projections, from the layers that read its input and the one that ends it."""


def plain_projections(
    _: nn.Module, first: list[nn.Module], last: nn.Module, backend: Backend
) -> tuple[Projection, Projection]:
    return Projection(first, backend), Projection([last], backend)


@dataclass(frozen=True)
class Fuse:
    """A `Transform`. It comes after LoRA, since its projections run the adapters too."""

    backend: Backend
    packed: bool
    """Whether the model runs with packed attention."""
    pair: MakeProjections = plain_projections

    def __call__(self, model: nn.Module) -> nn.Module:
        self._visit(model, set())
        return model

    def _visit(self, module: nn.Module, visited: set[nn.Module]) -> None:
        if module in visited:
            return
        visited.add(module)
        if (self.backend.groups_experts and can_run_experts(module)) or has_quantized_experts(module):
            module.forward = ExpertLayer(module, self.backend).run_all
            return
        forward = self._fused_forward(module)
        if forward is not None:
            module.forward = forward
        elif isinstance(getattr(module, "base_layer", None), nn.Linear | nn.Embedding):
            # Other adapters than LoRA and DoRA run peft's own code, which also reads their weights directly.
            use_quantized_kernels(module, self.backend)
            return
        for child in module.children():
            # A fused parent runs its linear layers itself, but still calls its norms.
            if forward is None or not can_fuse_linears([child]):
                self._visit(child, visited)
        if _is_block_of_fused_parts(module):
            module.forward = partial(_block_forward, module, self.backend)

    def _fused_forward(self, module: Any) -> Forward | None:
        kind = type(module)
        if self.packed and is_llama_attention(module):
            return _attention_forward(module, self.backend, self.pair)
        if _has_same_forward(kind, LlamaMLP) and type(module.act_fn).__name__ in ("SiLU", "SiLUActivation"):
            return _mlp_forward(module, self.backend, self.pair)
        if _has_same_forward(kind, LlamaRMSNorm):
            return partial(_norm_forward, module, self.backend)
        if kind is nn.Embedding and module.max_norm is None and module.weight.requires_grad:
            return lambda ids: _Embedding.apply(ids, module.weight, module.padding_idx, self.backend)
        return Projection([module], self.backend) if can_fuse_linears([module]) else None


def fuse_model(model: Any, backend: Backend, packed: bool, pair: MakeProjections = plain_projections) -> None:
    """Fuse a model whose `packed` is known from a trial on its dummy model."""
    if packed:
        model.set_attn_implementation(IMPLEMENTATION)
        use_packed_states(model)
    Fuse(backend, packed, pair)(model)


def has_fused_sublayers(model: nn.Module) -> bool:
    """Whether `Fuse` has taken over a whole attention or MLP."""
    return any(_is_fused(module) and any(module.children()) for module in model.modules())


def _is_fused(module: nn.Module) -> bool:
    return getattr(module.forward, "__module__", None) == __name__


def _is_block_of_fused_parts(block: Any) -> bool:
    """A block whose `forward` has been replaced, as a `StagedModel`'s has, keeps that."""
    if "forward" in vars(block) or not _has_same_forward(type(block), LlamaDecoderLayer):
        return False
    norms = block.input_layernorm, block.post_attention_layernorm
    has_llama_norms = all(_has_same_forward(type(norm), LlamaRMSNorm) for norm in norms)
    return has_llama_norms and _is_fused(block.self_attn) and _is_fused(block.mlp)


def _has_same_forward(kind: Any, original: Any) -> bool:
    """Whether two classes have the same `forward`. Families copy Llama's modules under their own names."""
    ours = getattr(inspect.unwrap(kind.forward), "__code__", None)
    theirs = inspect.unwrap(original.forward).__code__
    return all(getattr(ours, part, None) == getattr(theirs, part) for part in ("co_code", "co_names", "co_consts"))


def _block_forward(block: Any, backend: Backend, hidden_states: Tensor, **options: Any) -> Tensor:
    """The norms take over the residual stream's additions, forward and backward, and the casts for the matmuls."""
    residual, normalized = _add_and_normalize(block.input_layernorm, backend, hidden_states, None, backend.dtype)
    attended, _ = block.self_attn(hidden_states=normalized, **options)
    residual, normalized = _add_and_normalize(
        block.post_attention_layernorm, backend, residual, attended, backend.dtype
    )
    del attended
    return residual + block.mlp(normalized)


def _norm_forward(module: Any, backend: Backend, x: Tensor) -> Tensor:
    return _add_and_normalize(module, backend, x, None, torch.promote_types(x.dtype, module.weight.dtype))[1]


def _add_and_normalize(
    norm: Any, backend: Backend, x: Tensor, term: Tensor | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """`x + term`, and that normalized, in `dtype`."""
    total, y, inverse_rms = _AddRmsNorm.apply(x, term, norm.weight, norm.variance_epsilon, dtype, backend)
    recompute = partial(backend.recompute_rms_norm, norm.weight, norm.variance_epsilon, dtype)
    return total, rematerializable(y, recompute, total, inverse_rms)


def _attention_forward(module: Any, backend: Backend, pair: MakeProjections) -> Forward | None:
    layers = [module.q_proj, module.k_proj, module.v_proj]
    if not (can_fuse_linears(layers) and can_fuse_linears([module.o_proj])):
        return None
    if hasattr(module, "q_norm") and not _has_same_forward(type(module.q_norm), LlamaRMSNorm):
        return None
    qkv, out = pair(module, layers, module.o_proj, backend)
    qkv.narrow_frozen_weights()
    out.narrow_frozen_weights()
    heads = [width // module.head_dim for width in qkv.widths]
    share = getattr(module, "atoll_heads", None)

    def forward(
        hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], attention_mask: PackedMask, **_: Any
    ) -> tuple[Tensor, None]:
        q, k, v = _SplitHeads.apply(qkv(hidden_states).view(-1, sum(heads), module.head_dim), heads)
        if hasattr(module, "q_norm"):
            q = _add_and_normalize(module.q_norm, backend, q, None, v.dtype)[1]
            k = _add_and_normalize(module.k_norm, backend, k, None, v.dtype)[1]
        q, k, v = _Rope.apply(q, k, v, *_rope_tables(*position_embeddings, v.dtype), backend)
        dropout = module.attention_dropout if module.training else 0.0
        return out(attend(q, k, v, attention_mask, module.scaling, dropout, share=share))[None], None

    return forward


def _rope_tables(cos: Any, sin: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """As `Backend.rope_qkv` takes them. They are kept on `cos`, so that only the first layer casts them."""
    if not hasattr(cos, "atoll_tables"):
        head_size = cos.shape[-1]
        cast_cos, cast_sin = (table.detach().reshape(-1, 1, head_size).to(dtype) for table in (cos, sin))
        cos.atoll_tables = cast_cos, cast_sin[..., : head_size // 2]
    return cos.atoll_tables


def _mlp_forward(module: Any, backend: Backend, pair: MakeProjections) -> Forward | None:
    if not (can_fuse_linears([module.gate_proj, module.up_proj]) and can_fuse_linears([module.down_proj])):
        return None
    gate_up, down = pair(module, [module.gate_proj, module.up_proj], module.down_proj, backend)
    gate_up.narrow_frozen_weights()
    down.narrow_frozen_weights()

    def forward(x: Tensor) -> Tensor:
        return down.gated(gate_up(x)).view(*x.shape[:-1], -1)

    return forward


class _AddRmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, term: Tensor | None, weight: Tensor, eps: float, dtype: torch.dtype, backend: Backend
    ) -> tuple[Tensor, Tensor, Tensor]:
        total, y, inverse_rms = backend.add_rms_norm(x, term, weight, eps, dtype)
        ctx.backend = backend
        ctx.term_dtype = None if term is None else term.dtype
        ctx.save_for_backward(total, weight, inverse_rms)
        ctx.mark_non_differentiable(inverse_rms)
        ctx.set_materialize_grads(False)
        return total, y, inverse_rms

    @staticmethod
    def backward(ctx: Any, d_total: Tensor | None, dy: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if dy is None:
            return d_total, d_total if ctx.term_dtype else None, None, None, None, None
        total, weight, inverse_rms = ctx.saved_tensors
        dx, d_term, d_weight = ctx.backend.add_rms_norm_backward(
            dy.flatten(0, -2),
            None if d_total is None else d_total.flatten(0, -2),
            total.flatten(0, -2),
            weight,
            inverse_rms.flatten(0, -2),
            ctx.term_dtype,
            ctx.needs_input_grad[2],
        )
        return dx.view(total.shape), None if d_term is None else d_term.view(total.shape), d_weight, None, None, None


class _SplitHeads(torch.autograd.Function):
    """`split`, whose backward copies nothing if the gradients are already the parts of one tensor."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, heads: list[int]) -> tuple[Tensor, ...]:
        ctx.shape = qkv.shape
        return qkv.split(heads, dim=1)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        joined = gradients[0]._base
        if joined is not None and joined.shape == ctx.shape and all(each._base is joined for each in gradients):
            return joined, None
        return torch.cat(gradients, dim=1), None


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, backend: Backend
    ) -> tuple[Tensor, ...]:
        ctx.backend = backend
        ctx.save_for_backward(cos, sin)
        return tuple(backend.rope_qkv((q, k, v), cos, sin, is_backward=False))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.backend.rope_qkv(gradients, *ctx.saved_tensors, is_backward=True), None, None, None


class _Embedding(torch.autograd.Function):
    """Adds to the rows that were used, where torch would build a gradient the size of the vocabulary."""

    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding_idx: int | None, backend: Backend) -> Tensor:
        ctx.backend = backend
        ctx.ids = ids
        ctx.weight = weight
        ctx.padding_idx = padding_idx
        return F.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[None, ...]:
        if ctx.padding_idx is not None:
            dy = dy.masked_fill((ctx.ids == ctx.padding_idx)[..., None], 0)
        ctx.backend.add_rows(ctx.weight.grad, ctx.ids.flatten(), dy.flatten(0, -2).float())
        return None, None, None, None
