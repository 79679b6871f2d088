"""Training's fused path: new `forward` methods for the modules that it recognizes. Names and weights stay."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from atoll.kernels.base import Backend
from atoll.models.attention import IMPLEMENTATION, PackedMask, attend
from atoll.models.families import is_llama_attention
from atoll.models.linear_attention import use_packed_states
from atoll.models.projection import Projection, can_fuse_linears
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
        forward = self._fused_forward(module)
        if forward is not None:
            module.forward = forward
        elif isinstance(getattr(module, "base_layer", None), nn.Linear | nn.Embedding):
            return  # Other adapters than plain LoRA run peft's own code, which also reads their weights directly.
        for child in module.children():
            # A fused parent runs its linear layers itself, but still calls its norms.
            if forward is None or not can_fuse_linears([child]):
                self._visit(child, visited)

    def _fused_forward(self, module: Any) -> Forward | None:
        kind = type(module)
        if self.packed and is_llama_attention(module):
            return _attention_forward(module, self.backend, self.pair)
        if _has_same_forward(kind, LlamaMLP) and type(module.act_fn).__name__ in ("SiLU", "SiLUActivation"):
            return _mlp_forward(module, self.backend, self.pair)
        if _has_same_forward(kind, LlamaRMSNorm):
            return partial(_norm_forward, module, self.backend)
        if kind is nn.Embedding and module.max_norm is None and module.weight.requires_grad:
            return lambda ids: _Embedding.apply(ids, module.weight, module.padding_idx)
        return Projection([module], self.backend) if can_fuse_linears([module]) else None


def fuse_model(model: Any, backend: Backend, packed: bool, pair: MakeProjections = plain_projections) -> None:
    """Fuse a model whose `packed` is known from a trial on its dummy model."""
    if packed:
        model.set_attn_implementation(IMPLEMENTATION)
        use_packed_states(model)
    Fuse(backend, packed, pair)(model)


def has_fused_sublayers(model: nn.Module) -> bool:
    """Whether `Fuse` has taken over a whole attention or MLP."""
    return any(
        getattr(module.forward, "__module__", None) == __name__ and any(module.children()) for module in model.modules()
    )


def _has_same_forward(kind: Any, original: Any) -> bool:
    """Whether two classes have the same `forward`. Families copy Llama's modules under their own names."""
    ours = getattr(kind.forward, "__code__", None)
    theirs = original.forward.__code__
    return all(getattr(ours, part, None) == getattr(theirs, part) for part in ("co_code", "co_names", "co_consts"))


def _norm_forward(module: Any, backend: Backend, x: Tensor) -> Tensor:
    y, inverse_rms = _RmsNorm.apply(x, module.weight, module.variance_epsilon, backend)
    return rematerializable(y, lambda x, inverse_rms: (x * inverse_rms).mul_(module.weight), x, inverse_rms)


def _attention_forward(module: Any, backend: Backend, pair: MakeProjections) -> Forward | None:
    layers = [module.q_proj, module.k_proj, module.v_proj]
    if not (can_fuse_linears(layers) and can_fuse_linears([module.o_proj])):
        return None
    qkv, out = pair(module, layers, module.o_proj, backend)
    heads = [width // module.head_dim for width in qkv.widths]
    share = getattr(module, "atoll_heads", None)

    def forward(
        hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], attention_mask: PackedMask, **_: Any
    ) -> tuple[Tensor, None]:
        q, k, v = qkv(hidden_states).view(-1, sum(heads), module.head_dim).split(heads, dim=1)
        if hasattr(module, "q_norm"):
            q = module.q_norm(q).to(v.dtype)
            k = module.k_norm(k).to(v.dtype)
        cos, sin = (part.reshape(len(q), 1, -1).to(v.dtype) for part in position_embeddings)
        sin = sin[..., : module.head_dim // 2]
        q = _Rope.apply(q, cos, sin, backend)
        k = _Rope.apply(k, cos, sin, backend)
        dropout = module.attention_dropout if module.training else 0.0
        # A view of the values would keep the unrotated queries and keys alive until backward.
        attended = attend(q, k, v.contiguous(), attention_mask, module.scaling, dropout, share=share)
        return out(attended)[None], None

    return forward


def _mlp_forward(module: Any, backend: Backend, pair: MakeProjections) -> Forward | None:
    if not (can_fuse_linears([module.gate_proj, module.up_proj]) and can_fuse_linears([module.down_proj])):
        return None
    gate_up, down = pair(module, [module.gate_proj, module.up_proj], module.down_proj, backend)

    def forward(x: Tensor) -> Tensor:
        return down.gated(gate_up(x)).view(*x.shape[:-1], -1)

    return forward


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, backend: Backend) -> tuple[Tensor, Tensor]:
        y, inverse_rms = backend.rms_norm(x, weight, eps)
        ctx.backend = backend
        ctx.save_for_backward(x, weight, inverse_rms)
        ctx.mark_non_differentiable(inverse_rms)
        return y.to(torch.promote_types(x.dtype, weight.dtype)), inverse_rms

    @staticmethod
    def backward(ctx: Any, dy: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, inverse_rms = ctx.saved_tensors
        dy, flat, inverse_rms = (tensor.reshape(-1, tensor.shape[-1]) for tensor in (dy, x, inverse_rms))
        dx, d_weight = ctx.backend.rms_norm_backward(dy, flat, weight, inverse_rms)
        return dx.view(x.shape), d_weight, None, None


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, backend: Backend) -> Tensor:
        ctx.backend = backend
        ctx.save_for_backward(cos, sin)
        return backend.rope(x, cos, sin)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return ctx.backend.rope(dy, cos, -sin), None, None, None


class _Embedding(torch.autograd.Function):
    """Adds to the rows that were used, where torch would build a gradient the size of the vocabulary."""

    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding_idx: int | None) -> Tensor:
        ctx.ids = ids
        ctx.weight = weight
        ctx.padding_idx = padding_idx
        return F.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[None, None, None]:
        if ctx.padding_idx is not None:
            dy = dy.masked_fill((ctx.ids == ctx.padding_idx)[..., None], 0)
        ctx.weight.grad.index_add_(0, ctx.ids.flatten(), dy.flatten(0, -2).float())
        return None, None, None
