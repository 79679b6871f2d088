"""The fast path: new `forward` methods for the modules that atoll recognises. Names and weights stay as they are."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from atoll.models.attention import IMPLEMENTATION, RowMask, attend
from atoll.models.kernels import Kernels
from atoll.models.linear_attention import use_packed_states
from atoll.models.projection import Projection, can_merge
from atoll.models.rematerialize import can_remake

Forward = Callable[..., Any]
Pair = Callable[[nn.Module, list[nn.Module], nn.Module, Kernels], tuple[Projection, Projection]]
"""The projections into and out of a module, from the layers that read its input and the one that makes its output."""

# Attention differs between families in ways that its code alone does not show, such as how rotary halves pair up.
_ROTARY_ATTENTION = {f"{family}Attention" for family in ("Llama", "Mistral", "Qwen2", "Qwen3", "Granite", "Gemma")}


def plain_pair(
    _: nn.Module, first: list[nn.Module], last: nn.Module, kernels: Kernels
) -> tuple[Projection, Projection]:
    return Projection(first, kernels), Projection([last], kernels)


@dataclass(frozen=True)
class Fuse:
    """A `Transform`. It comes after LoRA, whose adapters it merges too."""

    kernels: Kernels
    packed: bool
    """Whether the model runs with atoll's attention."""
    pair: Pair = plain_pair

    def __call__(self, model: nn.Module) -> nn.Module:
        self._visit(model, set())
        return model

    def _visit(self, module: nn.Module, done: set[nn.Module]) -> None:
        if module in done:
            return
        done.add(module)
        forward = self._replacement(module)
        if forward is not None:
            module.forward = forward
        elif isinstance(getattr(module, "base_layer", None), nn.Linear | nn.Embedding):
            return  # Other adapters than plain LoRA run peft's own code, which also reads their weights directly.
        for child in module.children():
            # A fused parent runs its linear layers itself, but still calls its norms.
            if forward is None or not can_merge([child]):
                self._visit(child, done)

    def _replacement(self, module: Any) -> Forward | None:
        kind = type(module)
        if self.packed and kind.__name__ in _ROTARY_ATTENTION and kind.__module__.startswith("transformers.models."):
            return _attention(module, self.kernels, self.pair)
        if _same_code(kind, LlamaMLP) and type(module.act_fn).__name__ in ("SiLU", "SiLUActivation"):
            return _mlp(module, self.kernels, self.pair)
        if _same_code(kind, LlamaRMSNorm):
            return partial(_norm, module, self.kernels)
        if kind is nn.Embedding and module.max_norm is None and module.weight.requires_grad:
            return lambda ids: _Embed.apply(ids, module.weight, module.padding_idx)
        return Projection([module], self.kernels) if can_merge([module]) else None


def fuse_as_tried(model: Any, kernels: Kernels, packed: bool, pair: Pair = plain_pair) -> None:
    """For a model that no `LossModel` has tried itself."""
    if packed:
        model.set_attn_implementation(IMPLEMENTATION)
        use_packed_states(model)
    Fuse(kernels, packed, pair)(model)


def has_pairs(model: nn.Module) -> bool:
    """Whether `Fuse` has taken over a whole attention or MLP."""
    return any(
        getattr(module.forward, "__module__", None) == __name__ and any(module.children()) for module in model.modules()
    )


def _same_code(kind: Any, model: Any) -> bool:
    """Families copy these modules under their own names."""
    ours = getattr(kind.forward, "__code__", None)
    theirs = model.forward.__code__
    return all(getattr(ours, part, None) == getattr(theirs, part) for part in ("co_code", "co_names", "co_consts"))


def _norm(module: Any, kernels: Kernels, x: Tensor) -> Tensor:
    y, inverse = _Norm.apply(x, module.weight, module.variance_epsilon, kernels)
    return can_remake(y, lambda x, inverse: (x * inverse).mul_(module.weight), x, inverse)


def _attention(module: Any, kernels: Kernels, pair: Pair) -> Forward | None:
    layers = [module.q_proj, module.k_proj, module.v_proj]
    if not (can_merge(layers) and can_merge([module.o_proj])):
        return None
    qkv, out = pair(module, layers, module.o_proj, kernels)
    heads = [width // module.head_dim for width in qkv.widths]
    share = getattr(module, "atoll_heads", None)

    def forward(
        hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], attention_mask: RowMask, **_: Any
    ) -> tuple[Tensor, None]:
        q, k, v = qkv(hidden_states).view(-1, sum(heads), module.head_dim).split(heads, dim=1)
        if hasattr(module, "q_norm"):
            q = module.q_norm(q).to(v.dtype)
            k = module.k_norm(k).to(v.dtype)
        cos, sin = (part.reshape(len(q), 1, -1).to(v.dtype) for part in position_embeddings)
        sin = sin[..., : module.head_dim // 2]
        q = _Rotate.apply(q, cos, sin, kernels)
        k = _Rotate.apply(k, cos, sin, kernels)
        dropout = module.attention_dropout if module.training else 0.0
        # A view of the values would keep the unrotated queries and keys alive until backward.
        mixed = attend(q, k, v.contiguous(), attention_mask, module.scaling, dropout, share=share)
        return out(mixed)[None], None

    return forward


def _mlp(module: Any, kernels: Kernels, pair: Pair) -> Forward | None:
    if not (can_merge([module.gate_proj, module.up_proj]) and can_merge([module.down_proj])):
        return None
    gate_up, down = pair(module, [module.gate_proj, module.up_proj], module.down_proj, kernels)

    def forward(x: Tensor) -> Tensor:
        return down.gated(gate_up(x)).view(*x.shape[:-1], -1)

    return forward


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, kernels: Kernels) -> tuple[Tensor, Tensor]:
        y, inverse = kernels.rms_norm(x, weight, eps)
        ctx.kernels = kernels
        ctx.save_for_backward(x, weight, inverse)
        ctx.mark_non_differentiable(inverse)
        return y.to(torch.promote_types(x.dtype, weight.dtype)), inverse

    @staticmethod
    def backward(ctx: Any, dy: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, inverse = ctx.saved_tensors
        dy, flat, inverse = (tensor.reshape(-1, tensor.shape[-1]) for tensor in (dy, x, inverse))
        dx, d_weight = ctx.kernels.rms_norm_backward(dy, flat, weight, inverse)
        return dx.view(x.shape), d_weight, None, None


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, kernels: Kernels) -> Tensor:
        ctx.kernels = kernels
        ctx.save_for_backward(cos, sin)
        return kernels.rotate(x, cos, sin)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return ctx.kernels.rotate(dy, cos, -sin), None, None, None


class _Embed(torch.autograd.Function):
    """Adds to the rows that were used, where torch would build a gradient the size of the vocabulary."""

    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding: int | None) -> Tensor:
        ctx.ids = ids
        ctx.weight = weight
        ctx.padding = padding
        return F.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[None, None, None]:
        if ctx.padding is not None:
            dy = dy.masked_fill((ctx.ids == ctx.padding)[..., None], 0)
        ctx.weight.grad.index_add_(0, ctx.ids.flatten(), dy.flatten(0, -2).float())
        return None, None, None
