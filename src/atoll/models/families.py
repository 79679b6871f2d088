"""The model families that the fused paths recognize. Every other model runs transformers' own code.

They are listed by name, since families differ in ways that their modules do not show, such as how RoPE pairs features.
"""

from typing import Any

from torch import nn

from atoll.models.ladder import family_of
from atoll.models.modeling_ladder import has_plain_parts

_LLAMA_LIKE = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2", "qwen3": "Qwen3", "granite": "Granite"}
"""From `model_type` to the prefix of transformers' class names."""
# Gemma has Llama's attention, but neither its norm nor its MLP.
_LLAMA_ATTENTION = {f"{prefix}Attention" for prefix in (*_LLAMA_LIKE.values(), "Gemma")}


def is_llama_attention(module: nn.Module) -> bool:
    """Whether training can fuse this module."""
    return type(module).__name__ in _LLAMA_ATTENTION and _is_from_transformers(module)


def has_llama_blocks(model: Any) -> bool:
    """Whether serving can fuse this model's whole blocks."""
    family = family_of(model.config.model_type)
    return (
        bool(family and family.model_type in _LLAMA_LIKE and model.config.hidden_act == "silu")
        and _is_from_transformers(model.base_model)
        and has_plain_parts(model)
        and getattr(model.config, "is_causal", True)
        and 2 * len(model.base_model.rotary_emb.inv_freq) == model.base_model.layers[0].self_attn.head_dim
    )


def _is_from_transformers(module: nn.Module) -> bool:
    return type(module).__module__.startswith("transformers.models.")
