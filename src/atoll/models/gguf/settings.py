"""A model's config as GGUF metadata, in both directions. Keys here lack the architecture's prefix."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from atoll.models.gguf.architectures import Architecture
from atoll.models.gguf.header import Metadata
from atoll.models.gguf.rope import decode_rope, encode_rope
from atoll.models.loading.context_length import context_length, global_rope

_COUNTS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "vocab_size": "vocab_size",
}
_EPSILON = "attention.layer_norm_rms_epsilon"
_WINDOW = "attention.sliding_window"
_WINDOW_PATTERN = "attention.sliding_window_pattern"
_LOCAL_THETA = "rope.freq_base_swa"
_SLIDING = "sliding_attention"
_FULL = "full_attention"
_MAX_COUNT = 1 << 27
_MAX_LAYERS = 1024


def decode_config(
    architecture: Architecture, settings: Metadata, rope_tensors: Mapping[str, Tensor], **known: Any
) -> Any:
    """`known` has the config's values that follow from the tensors and the tokenizer."""
    values = {**_decode_counts(architecture, settings), **architecture.assumed, **known}
    values["rms_norm_eps"] = settings.required(_EPSILON, float)
    for name, (key, default) in architecture.factors.items():
        values[name] = settings.optional(key, float) or default
    if "attention_multiplier" in values:
        values["attention_multiplier"] = values["attention_multiplier"] or values["head_dim"] ** -0.5
        if not settings.or_default("rope.scaling.finetuned", True):
            raise ValueError("it is a Granite model without RoPE, which atoll does not read")
    if not settings.or_default("attention.causal", True):
        raise ValueError("its attention is not causal, so it is an encoder. atoll needs a causal language model")
    values |= _decode_positions(architecture, settings, rope_tensors, values)
    values |= _decode_windows(architecture, settings, values)
    if architecture.layers_of_27b:
        values["query_pre_attn_scalar"] = _query_scalar(architecture, values)
    return AutoConfig.for_model(architecture.model_type, **values)


def _decode_counts(architecture: Architecture, settings: Metadata) -> dict[str, int]:
    keys = {**_COUNTS, **architecture.counts}
    counts: dict[str, int] = {}
    for name, key in keys.items():
        if key in settings or name not in ("num_key_value_heads", "head_dim"):
            counts[name] = settings.required(key, int)
            if not 0 < counts[name] <= (_MAX_LAYERS if name == "num_hidden_layers" else _MAX_COUNT):
                raise ValueError(f"its {key} is {counts[name]:,}, so it is damaged")
    num_heads = counts["num_attention_heads"]
    counts.setdefault("num_key_value_heads", num_heads)
    counts.setdefault("head_dim", counts["hidden_size"] // num_heads)
    if num_heads % counts["num_key_value_heads"] or counts["head_dim"] % 2 or not counts["head_dim"]:
        raise ValueError("the numbers and sizes of its attention heads do not fit together")
    if counts.get("num_experts_per_tok", 0) > settings.or_default("expert_count", 0):
        raise ValueError("it uses more experts for a token than it has")
    return counts


def _decode_positions(
    architecture: Architecture, settings: Metadata, rope_tensors: Mapping[str, Tensor], values: Mapping[str, Any]
) -> dict[str, Any]:
    head_dim = values["head_dim"]
    context = values["max_position_embeddings"]
    rotary_dim = settings.or_default("rope.dimension_count", head_dim)
    if rope_tensors and not architecture.scales_rope_by_frequency:
        raise ValueError(f"llama.cpp has no Llama 3 RoPE or LongRoPE for {architecture.name}")
    rope = decode_rope(settings, rope_tensors, rotary_dim, context)
    decoded: dict[str, Any] = {"rope_parameters": rope}
    if architecture.name == "phi3" and 0 < rotary_dim <= head_dim and rope["rope_type"] in ("default", "longrope"):
        # transformers rounds the product with the head's size down.
        share = rotary_dim / head_dim
        rope["partial_rotary_factor"] = share if int(share * head_dim) == rotary_dim else math.nextafter(share, 1)
        decoded["original_max_position_embeddings"] = rope.get("original_max_position_embeddings", context)
    elif architecture.name == "phi3" or rotary_dim != head_dim:
        raise ValueError(f"atoll has no {architecture.name} with {rope['rope_type']} RoPE on {rotary_dim} channels")
    if architecture.name == "gemma3":
        local = {"rope_type": "default", "rope_theta": settings.optional(_LOCAL_THETA, float) or 10000.0}
        decoded["rope_parameters"] = {_FULL: rope, _SLIDING: local}
    elif settings.or_default(_LOCAL_THETA, rope["rope_theta"]) != rope["rope_theta"]:
        raise ValueError(f"its layers differ in their RoPE base, which transformers' {architecture.name} cannot")
    return decoded


def _decode_windows(architecture: Architecture, settings: Metadata, values: Mapping[str, Any]) -> dict[str, Any]:
    window = max(settings.or_default(_WINDOW, 4096 if architecture.name == "gemma2" else 0), 0)
    if not architecture.window_period:
        return {"sliding_window": window or None} if architecture.name == "phi3" else {}
    num_layers = values["num_hidden_layers"]
    pattern = settings.get(_WINDOW_PATTERN)
    if not isinstance(pattern, np.ndarray):
        pattern = _periodic(settings.or_default(_WINDOW_PATTERN, architecture.window_period), num_layers)
    if len(pattern) != num_layers:
        raise ValueError(f"its {_WINDOW_PATTERN} does not have one entry for each layer")
    layer_types = [_SLIDING if window and is_sliding else _FULL for is_sliding in pattern]
    return {"sliding_window": window or values["max_position_embeddings"], "layer_types": layer_types}


def _periodic(period: int, num_layers: int) -> list[bool]:
    return [period <= 0 or (layer + 1) % period != 0 for layer in range(num_layers)]


def _query_scalar(architecture: Architecture, values: Mapping[str, Any]) -> int:
    if values["num_hidden_layers"] == architecture.layers_of_27b:
        return values["hidden_size"] // values["num_attention_heads"]
    return values["head_dim"]


def query_correction(architecture: Architecture, config: Any, name: str) -> float:
    """The factor for a tensor that makes up for a `query_pre_attn_scalar`, which GGUF has no key for."""
    module = ".q_norm." if architecture.name == "gemma3" else ".q_proj."
    if not architecture.layers_of_27b or module not in name:
        return 1.0
    return math.sqrt(_query_scalar(architecture, config.to_dict()) / config.query_pre_attn_scalar)


def encode_config(architecture: Architecture, config: Any) -> tuple[Metadata, dict[str, Tensor]]:
    """Keys, and RoPE's tensors. Raises `ValueError` if llama.cpp would compute something else from them."""
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    if not architecture.has_free_head_dim and head_dim * config.num_attention_heads != config.hidden_size:
        raise ValueError(f"llama.cpp's {architecture.name} needs heads that add up to the hidden size")
    if architecture.name == "olmoe" and config.num_key_value_heads != config.num_attention_heads:
        raise ValueError("llama.cpp's olmoe has no grouped-query attention")
    settings = Metadata()
    for name, key in {**_COUNTS, **architecture.counts}.items():
        settings[key] = head_dim if name == "head_dim" else getattr(config, name)
    settings["attention.value_length"] = head_dim
    settings["context_length"] = context_length(config)
    settings[_EPSILON] = float(config.rms_norm_eps)
    for name, (key, _) in architecture.factors.items():
        if getattr(config, name) is not None:
            settings[key] = float(getattr(config, name))
    rope = global_rope(config)
    rotary_dim = int(head_dim * rope.get("partial_rotary_factor", 1.0))
    rope_settings, rope_tensors = encode_rope(rope, rotary_dim, config.max_position_embeddings)
    settings |= rope_settings
    settings |= _encode_windows(architecture, config, settings["context_length"])
    _require_same_computation(architecture, config, decode_config(architecture, settings, rope_tensors))
    return settings, rope_tensors


def _encode_windows(architecture: Architecture, config: Any, context: int) -> dict[str, Any]:
    window = getattr(config, "sliding_window", None)
    layer_types = getattr(config, "layer_types", None) or [_SLIDING] * config.num_hidden_layers
    pattern = [bool(window) and kind == _SLIDING for kind in layer_types]
    settings: dict[str, Any] = {_WINDOW: 0} if architecture.name == "phi3" else {}
    if not architecture.window_period:
        # llama.cpp ignores the window of such a model, which makes no difference in a context that fits the window.
        return settings | {"context_length": min(context, window) if window and any(pattern) else context}
    if any(pattern) or architecture.name == "gemma2":
        settings[_WINDOW] = window or context
        if pattern != _periodic(architecture.window_period, len(pattern)):
            settings[_WINDOW_PATTERN] = np.array(pattern)
    local = config.rope_parameters.get(_SLIDING)
    if local:
        if any(pattern) and local["rope_type"] != "default":
            raise ValueError("llama.cpp does not scale the RoPE of layers with a sliding window")
        settings[_LOCAL_THETA] = float(local["rope_theta"])
    return settings


def _require_same_computation(architecture: Architecture, config: Any, read_back: Any) -> None:
    switches = {"attention_bias", "mlp_bias", "use_bidirectional_attention"} - set(architecture.biases)
    for name in sorted(switches):
        if hasattr(read_back, name) and getattr(config, name, None):
            raise ValueError(f"its config has {name}, which llama.cpp's {architecture.name} lacks")
    for name in (*architecture.assumed, *architecture.factors, "no_rope_layers"):
        ours = getattr(config, name, None)
        theirs = getattr(read_back, name, None)
        if ours != theirs:
            raise ValueError(f"its {name} is {ours}, and llama.cpp's {architecture.name} would use {theirs}")


def tensor_shapes(config: Any) -> dict[str, tuple[int, ...]]:
    """Of the loaded model, with a tied head too."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(type(config).from_dict(config.to_dict()))
    return {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
