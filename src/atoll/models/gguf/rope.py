"""RoPE parameters as GGUF stores them: a few keys, and for some kinds a tensor that divides each frequency."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from atoll.models.gguf.header import Metadata

_FREQUENCIES = "rope_freqs.weight"
_LONG = "rope_factors_long.weight"
_SHORT = "rope_factors_short.weight"
ROPE_TENSORS = (_FREQUENCIES, _LONG, _SHORT)
_ORIGINAL = "original_max_position_embeddings"
_LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, _ORIGINAL: 8192}
_YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "mscale": None, "mscale_all_dim": None}


def decode_rope(settings: Metadata, tensors: Mapping[str, Tensor], rotary_dim: int, context: int) -> dict[str, Any]:
    """transformers' `rope_parameters`. The keys of `settings` lack the architecture's prefix."""
    theta = settings.or_default("rope.freq_base", 10000.0)
    kind = settings.or_default("rope.scaling.type", "linear")
    factor = settings.optional("rope.scaling.factor", float) or settings.optional("rope.scale_linear", float) or 1.0
    original = settings.optional("rope.scaling.original_context_length", int) or context
    attention_factor = settings.or_default("rope.scaling.attn_factor", 1.0)
    is_scaled = factor != 1 and kind != "none"
    if kind not in ("none", "linear", "yarn", "longrope") or min(theta, factor) <= 0 or (tensors and is_scaled):
        raise ValueError(f"atoll has no RoPE with the scaling {kind[:60]!r}, the factor {factor} and the base {theta}")
    for name, divisors in tensors.items():
        if divisors.shape != (rotary_dim // 2,) or not (divisors.isfinite() & (divisors > 0)).all():
            raise ValueError(f"its {name} does not hold {rotary_dim // 2} positive numbers")
    scaling: dict[str, Any]
    if tensors.keys() == {_LONG, _SHORT}:
        scaling = _longrope(tensors[_SHORT], tensors[_LONG], original, context, attention_factor)
    elif tensors.keys() == {_FREQUENCIES}:
        divisors = tensors[_FREQUENCIES]
        scaling = _LLAMA3 | {"factor": divisors.max().item()}
        expected = _llama3_divisors(scaling | {"rope_theta": theta}, rotary_dim)
        if attention_factor != 1 or context <= 8192 or not torch.allclose(divisors, expected, rtol=1e-5):
            # LongRoPE with one set of factors can state any frequencies.
            scaling = _longrope(divisors, divisors, context, context, attention_factor)
    elif tensors or kind == "longrope":
        raise ValueError(f"its RoPE needs both {_LONG} and {_SHORT}, or else {_FREQUENCIES} alone")
    elif is_scaled and kind == "yarn":
        scaling = {"rope_type": "yarn", "factor": factor, _ORIGINAL: original}
        for name in ("beta_fast", "beta_slow"):
            scaling[name] = settings.optional(f"rope.scaling.yarn_{name}", float)
        scaling["truncate"] = settings.optional("rope.scaling.yarn_truncate", bool)
        scaling["attention_factor"] = settings.optional("rope.scaling.yarn_attn_factor", float)
        if attention_factor != 1:
            scaling["attention_factor"] = attention_factor * _yarn_attention_factor(factor)
    elif attention_factor != 1:
        raise ValueError("it has a rope.scaling.attn_factor, which atoll applies only with YaRN and LongRoPE")
    else:
        scaling = {"rope_type": "linear", "factor": factor} if is_scaled else {"rope_type": "default"}
    return {"rope_theta": theta} | {name: value for name, value in scaling.items() if value is not None}


def encode_rope(rope: Mapping[str, Any], rotary_dim: int, context: int) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Keys without the architecture's prefix, and tensors."""
    settings: dict[str, Any] = {"rope.freq_base": float(rope["rope_theta"]), "rope.dimension_count": rotary_dim}
    kind = rope["rope_type"]
    if kind == "default":
        return settings, {}
    if kind == "llama3":
        return settings, {_FREQUENCIES: _llama3_divisors(rope, rotary_dim)}
    if kind not in ("linear", "yarn", "longrope"):
        raise ValueError(f"llama.cpp has no RoPE of the type {kind}")
    original = rope.get(_ORIGINAL) or context
    factor = float(rope.get("factor") or context / original)
    scaling: dict[str, Any] = {"rope.scaling.type": kind}
    attention_factor = rope.get("attention_factor")
    if kind == "linear":
        return settings | scaling | {"rope.scaling.factor": factor}, {}
    scaling["rope.scaling.original_context_length"] = original
    if kind == "yarn":
        for name, default in _YARN_DEFAULTS.items():
            if rope.get(name) not in (None, default):
                raise ValueError(f"its YaRN has {name} {rope[name]}, which llama.cpp would ignore")
        if attention_factor:
            scaling["rope.scaling.attn_factor"] = attention_factor / _yarn_attention_factor(factor)
        return settings | scaling | {"rope.scaling.factor": factor}, {}
    short, long = (torch.tensor(rope[name], dtype=torch.float32) for name in ("short_factor", "long_factor"))
    attention_factor = attention_factor or math.sqrt(1 + math.log(max(factor, 1), original))
    scaling["rope.scaling.attn_factor"] = float(attention_factor)
    return settings | scaling, {_LONG: long, _SHORT: short}


def _longrope(short: Tensor, long: Tensor, original: int, context: int, attention_factor: float) -> dict[str, Any]:
    return {
        "rope_type": "longrope",
        "short_factor": short.tolist(),
        "long_factor": long.tolist(),
        _ORIGINAL: original,
        "factor": context / original,
        "attention_factor": attention_factor,
    }


def _llama3_divisors(rope: Mapping[str, Any], rotary_dim: int) -> Tensor:
    frequencies = rope["rope_theta"] ** -(torch.arange(0, rotary_dim, 2, dtype=torch.float64) / rotary_dim)
    rotations = rope[_ORIGINAL] * frequencies / (2 * math.pi)
    low = rope["low_freq_factor"]
    unscaled_share = ((rotations - low) / max(rope["high_freq_factor"] - low, 1e-9)).clamp(0, 1)
    return (1 / (unscaled_share + (1 - unscaled_share) / rope["factor"])).float()


def _yarn_attention_factor(factor: float) -> float:
    return 1 + 0.1 * math.log(max(factor, 1))
