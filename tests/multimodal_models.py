"""Tiny multimodal models with random weights."""

import json

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from atoll.models.loading.presets import byte_tokenizer

_TEXT = {
    "vocab_size": 264,
    "bos_token_id": None,
    "eos_token_id": 257,
    "pad_token_id": 257,
    "initializer_range": 0.1,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 512,
}
# The towers are larger than the language models, as in the smallest released ones.
_VIT = {
    "hidden_size": 48,
    "intermediate_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "image_size": 16,
    "patch_size": 4,
}
_QWEN_VIT = {"hidden_size": 48, "intermediate_size": 64, "depth": 3, "num_heads": 2, "out_hidden_size": 32}
_QWEN_VIT |= {"patch_size": 4, "num_position_embeddings": 16}
_MROPE = {"rope_type": "default", "rope_theta": 5e4, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": _MROPE | {"partial_rotary_factor": 1.0},
}
MULTIMODAL = {
    "gemma3": {
        "text_config": _TEXT | {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
        "vision_config": _VIT,
        "mm_tokens_per_image": 4,
    },
    "qwen3_5": {"text_config": _TEXT | _DELTA_NET, "vision_config": _QWEN_VIT},
    "mistral3": {
        "text_config": _TEXT | {"model_type": "mistral"},
        "vision_config": _VIT | {"model_type": "pixtral", "head_dim": 24},
    },
    "qwen3_vl": {
        "text_config": _TEXT | {"rope_parameters": _MROPE},
        "vision_config": _QWEN_VIT | {"deepstack_visual_indexes": [1]},
    },
    "idefics3": {"text_config": _TEXT | {"model_type": "llama"}, "vision_config": _VIT, "pad_token_id": 257},
    # It has a parameter for images outside its tower and its projector.
    "llava_next": {
        "text_config": _TEXT | {"model_type": "llama"},
        "vision_config": _VIT | {"model_type": "clip_vision_model"},
    },
}
PROCESSOR = {"image_mean": [0.1, 0.2, 0.3]}


def save_multimodal(folder, family):
    """In bf16, as such models are released."""
    config = AutoConfig.for_model(family, **json.loads(json.dumps(MULTIMODAL[family])))
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    model.bfloat16().save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    return folder


def load_whole(folder):
    model, info = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not (info["missing_keys"] or info["unexpected_keys"])
    return model.eval()
