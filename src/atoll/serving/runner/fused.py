"""The fast path: the blocks of the families that atoll recognises, run by the native kernels with no Python between."""

import ctypes
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from atoll.kernels.cpu import library
from atoll.models.ladder import family_of
from atoll.models.modeling_ladder import has_plain_parts
from atoll.serving.kv_cache.cache import KVCache
from atoll.serving.runner.linear import PackedLinear
from atoll.serving.runner.native import attention_of

# Families differ in ways that their modules do not show, such as how rotary halves pair up.
_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "granite")


def is_recognised(model: Any) -> bool:
    family = family_of(model.config.model_type)
    return (
        bool(family and family.model_type in _FAMILIES and model.config.hidden_act == "silu")
        and type(model.base_model).__module__.startswith("transformers.models.")
        and has_plain_parts(model)
        and getattr(model.config, "is_causal", True)
        and 2 * len(model.base_model.rotary_emb.inv_freq) == model.base_model.layers[0].self_attn.head_dim
    )


@dataclass(frozen=True)
class FusedPosition:
    """What the kernels need to know of a pass."""

    plan: Any
    cos: Tensor
    sin: Tensor


class FusedBlocks:
    """Make it once the cache has its final size."""

    def __init__(
        self,
        blocks: Sequence[Any],
        linears: Mapping[nn.Module, Any],
        windows: Sequence[int | None],
        cache: KVCache,
        code: library.NativeLibrary,
    ) -> None:
        self._code = code
        self._blocks = blocks
        self._attentions = []
        self._sublayers = (library.Sublayer * (2 * len(blocks)))()

        def product(*layers: nn.Module) -> Any:
            assert all(isinstance(linears[layer], PackedLinear) for layer in layers)
            return library.Product(tuple(linears[layer].matrix for layer in layers), len(layers))

        for index, (block, window, layer) in enumerate(zip(blocks, windows, cache.layers, strict=True)):
            mixer = block.self_attn
            mlp = block.mlp
            factor = getattr(block, "residual_multiplier", 1.0)
            heads = mixer.q_proj.out_features // mixer.head_dim
            self._attentions.append(
                attention := attention_of(layer, heads, mixer.head_dim, window, mixer.scaling, None)
            )
            first = block.input_layernorm
            second = block.post_attention_layernorm
            norms = [getattr(mixer, n).weight.data_ptr() if hasattr(mixer, n) else None for n in ("q_norm", "k_norm")]
            self._sublayers[2 * index] = library.Sublayer(
                *(product(mixer.q_proj, mixer.k_proj, mixer.v_proj), product(mixer.o_proj)),
                *(ctypes.addressof(attention), first.weight.data_ptr(), *norms, first.variance_epsilon, factor),
            )
            self._sublayers[2 * index + 1] = library.Sublayer(
                *(product(mlp.gate_proj, mlp.up_proj), product(mlp.down_proj)),
                *(None, second.weight.data_ptr(), None, None, second.variance_epsilon, factor),
            )

    def run(self, first: int, count: int, place: FusedPosition, x: Tensor) -> Tensor:
        """So many of this stage's blocks, in place."""
        self._code.call("sublayers", self._sublayers[2 * first], 2 * count, place.plan, place.cos, place.sin, x, None)
        return x

    def term(self, index: int, half: int, place: FusedPosition, x: Tensor) -> Tensor:
        """What a block's attention (0) or MLP (1) adds. Its last layer is called as a module, which may sum it."""
        block = self._blocks[index]
        sublayer = self._sublayers[2 * index + half]
        last = block.mlp.down_proj if half else block.self_attn.o_proj
        inner = torch.empty(*x.shape[:-1], last.in_features)
        self._code.call("sublayers", sublayer, 1, place.plan, place.cos, place.sin, x.contiguous(), inner)
        return last(inner) if sublayer.factor == 1 else last(inner) * sublayer.factor
