"""The table of architectures: for each, how llama.cpp names its settings and tensors, and what it assumes."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
FUSED_EXPERTS = "ffn_gate_up_exps"
"""Files have this tensor, or more often its halves."""

_OUTSIDE_BLOCKS = {EMBEDDING: "token_embd.weight", "model.norm.weight": "output_norm.weight", HEAD: "output.weight"}
_IN_BLOCK = re.compile(r"model\.layers\.(?P<layer>\d+)\.(?P<module>.+?)(\.(?P<kind>weight|bias))?")
_MODULES = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.qkv_proj": "attn_qkv",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.gate_up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
    "mlp.experts.gate_up_proj": FUSED_EXPERTS,
    "mlp.experts.down_proj": "ffn_down_exps",
    "mlp.shared_expert.gate_proj": "ffn_gate_shexp",
    "mlp.shared_expert.up_proj": "ffn_up_shexp",
    "mlp.shared_expert.down_proj": "ffn_down_shexp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "block_sparse_moe.router": "ffn_gate_inp",
    "block_sparse_moe.experts.gate_up_proj": FUSED_EXPERTS,
    "block_sparse_moe.experts.down_proj": "ffn_down_exps",
}
_SANDWICH_NORMS = _MODULES | {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}


@dataclass(frozen=True)
class Architecture:
    name: str
    """llama.cpp's `general.architecture`."""
    model_type: str
    counts: Mapping[str, str] = field(default_factory=dict)
    """Config attributes beyond the common ones that are integers, with their GGUF keys."""
    factors: Mapping[str, tuple[str, float | None]] = field(default_factory=dict)
    """Config attributes that are floats, with their keys and llama.cpp's defaults."""
    assumed: Mapping[str, Any] = field(default_factory=dict)
    """Config values that have no key, since llama.cpp always computes this way."""
    biases: Mapping[str, str] = field(default_factory=dict)
    """Config switches, each with the tensor of a block that shows that it is on."""
    modules: Mapping[str, str] = field(default_factory=lambda: _MODULES)
    head: Literal["optional", "required", "tied"] = "optional"
    interleaves_rope: bool = False
    scales_rope_by_frequency: bool = False
    """Whether llama.cpp reads the tensors of Llama 3's RoPE and LongRoPE."""
    has_free_head_dim: bool = True
    """Whether the heads may add up to another width than the hidden size."""
    norm_offset: float = 0.0
    """What the model adds to the weights of its norms. A GGUF file holds the sum."""
    window_period: int = 0
    """By default, each last one of so many layers has no sliding window. With 0, llama.cpp has no window at all."""
    layers_of_27b: int = 0
    """With so many layers, llama.cpp scales Gemma's queries by the hidden size per head, and not by `head_dim`."""

    def tensor_name(self, name: str) -> str | None:
        """llama.cpp's name for a tensor of the loaded model."""
        match = _IN_BLOCK.fullmatch(name)
        if not match or match["module"] not in self.modules:
            return _OUTSIDE_BLOCKS.get(name)
        return f"blk.{match['layer']}.{self.modules[match['module']]}.{match['kind'] or 'weight'}"

    def interleaved_heads(self, name: str, config: Any) -> int:
        """How many heads a tensor has whose rows llama.cpp orders differently. It is 0 for any other."""
        if self.interleaves_rope and ".q_proj." in name:
            return config.num_attention_heads
        if self.interleaves_rope and ".k_proj." in name:
            return config.num_key_value_heads
        return 0

    def added_to(self, name: str) -> float:
        return self.norm_offset if name.endswith("norm.weight") else 0.0


def expert_halves(fused_name: str) -> list[str]:
    return [fused_name.replace(FUSED_EXPERTS, half) for half in ("ffn_gate_exps", "ffn_up_exps")]


_SILU = {"hidden_act": "silu"}
_GELU = {"hidden_activation": "gelu_pytorch_tanh"}
_ALL_BIASES = {"attention_bias": "attn_q.bias", "mlp_bias": "ffn_up.bias"}
_EXPERTS = {"num_local_experts": "expert_count", "num_experts_per_tok": "expert_used_count"}
_QWEN_EXPERTS = {"num_experts": "expert_count", "num_experts_per_tok": "expert_used_count"}
_NARROW_EXPERTS = _QWEN_EXPERTS | {"moe_intermediate_size": "expert_feed_forward_length"}
_ALL_SPARSE = {"decoder_sparse_step": 1, "mlp_only_layers": []}

_LLAMA = Architecture(
    "llama", "llama", assumed=_SILU, biases=_ALL_BIASES, interleaves_rope=True, scales_rope_by_frequency=True
)
_GRANITE = replace(
    _LLAMA,
    name="granite",
    model_type="granite",
    factors={
        "logits_scaling": ("logit_scale", 1.0),
        "residual_multiplier": ("residual_scale", 1.0),
        "embedding_multiplier": ("embedding_scale", 1.0),
        "attention_multiplier": ("attention.scale", None),
    },
)

ARCHITECTURES = (
    _LLAMA,
    replace(_LLAMA, model_type="mistral", biases={}),
    replace(_LLAMA, model_type="mixtral", biases={}, counts=_EXPERTS),
    replace(_LLAMA, name="smollm3", model_type="smollm3", biases={}, scales_rope_by_frequency=False),
    _GRANITE,
    replace(
        _GRANITE, name="granitemoe", model_type="granitemoe", counts=_EXPERTS, biases={"attention_bias": "attn_q.bias"}
    ),
    Architecture("qwen2", "qwen2", assumed=_SILU, has_free_head_dim=False),
    Architecture("qwen3", "qwen3", assumed=_SILU),
    Architecture(
        "qwen2moe",
        "qwen2_moe",
        counts=_NARROW_EXPERTS | {"shared_expert_intermediate_size": "expert_shared_feed_forward_length"},
        assumed={**_SILU, **_ALL_SPARSE, "norm_topk_prob": False},
        biases={"qkv_bias": "attn_q.bias"},
        head="required",
        has_free_head_dim=False,
    ),
    Architecture(
        "qwen3moe", "qwen3_moe", counts=_NARROW_EXPERTS, assumed={**_SILU, **_ALL_SPARSE, "norm_topk_prob": True}
    ),
    Architecture(
        "olmoe",
        "olmoe",
        counts=_QWEN_EXPERTS,
        assumed={**_SILU, "norm_topk_prob": False, "clip_qkv": None},
        head="required",
        has_free_head_dim=False,
    ),
    Architecture("phi3", "phi3", assumed=_SILU, scales_rope_by_frequency=True, has_free_head_dim=False),
    Architecture("gemma", "gemma", assumed={"hidden_act": "gelu_pytorch_tanh"}, head="tied", norm_offset=1.0),
    Architecture(
        "gemma2",
        "gemma2",
        factors={
            "attn_logit_softcapping": ("attn_logit_softcapping", 50.0),
            "final_logit_softcapping": ("final_logit_softcapping", 30.0),
        },
        assumed=_GELU,
        modules=_SANDWICH_NORMS,
        head="tied",
        norm_offset=1.0,
        window_period=2,
        layers_of_27b=46,
    ),
    Architecture(
        "gemma3",
        "gemma3_text",
        factors={"final_logit_softcapping": ("final_logit_softcapping", None)},
        assumed={**_GELU, "attn_logit_softcapping": None},
        modules=_SANDWICH_NORMS,
        norm_offset=1.0,
        window_period=6,
        layers_of_27b=62,
    ),
)


def architecture_named(name: str, has_experts: bool) -> Architecture:
    found = [each for each in ARCHITECTURES if each.name == name]
    if not found:
        known = ", ".join(sorted({each.name for each in ARCHITECTURES}))
        raise ValueError(f"its architecture is {name[:60]!r}, and atoll reads these: {known}")
    return next((each for each in found if bool(each.counts) == has_experts), found[0])


def architecture_of(config: Any) -> Architecture:
    for architecture in ARCHITECTURES:
        if architecture.model_type == config.model_type:
            return architecture
    known = ", ".join(sorted(each.model_type for each in ARCHITECTURES))
    raise ValueError(f"its model type is {config.model_type}, and atoll writes these: {known}")
