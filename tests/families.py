"""Tiny models of several families, and the stock loss that atoll is compared with."""

import numpy as np
import torch
from safetensors.torch import load_file
from torch.nn import functional as F
from transformers import AutoConfig, AutoModelForCausalLM

from atoll.models.loading.presets import byte_tokenizer
from atoll.models.transforms import AddLora

_BLOCKS = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
}
FAMILIES = {
    "llama": {**_BLOCKS, "tie_word_embeddings": True},
    "mistral": {**_BLOCKS, "sliding_window": 5},
    "qwen2": _BLOCKS,
    "qwen3": {**_BLOCKS, "use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1},
    "granite": {**_BLOCKS, "embedding_multiplier": 3.0, "logits_scaling": 2.0, "attention_multiplier": 0.5},
    "gemma": _BLOCKS,
    "gemma2": {**_BLOCKS, "sliding_window": 5, "attn_logit_softcapping": 0.2, "final_logit_softcapping": 2.0},
    "phi3": _BLOCKS,
    "mixtral": {**_BLOCKS, "num_local_experts": 4},
    "qwen3_moe": {**_BLOCKS, "num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 16},
    "minimax": {**_BLOCKS, "num_local_experts": 4, "layer_types": ["linear_attention", "full_attention"]},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4},
    "gpt_neox": {key: _BLOCKS[key] for key in list(_BLOCKS)[:4]},
    "gpt_neo": {"hidden_size": 32, "num_layers": 2, "num_heads": 4, "attention_types": [[["global", "local"], 1]]},
    "phi": _BLOCKS,
    "opt": {
        **{key: _BLOCKS[key] for key in ("hidden_size", "num_hidden_layers", "num_attention_heads")},
        "ffn_dim": 48,
    },
    "gemma3_text": {**_BLOCKS, "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "lfm2": {**_BLOCKS, "layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
}
ROW_BY_ROW = {"gpt_neo", "bloom", "lfm2", "mamba"}


def tiny_model(family="llama", **changes):
    ids = {"vocab_size": 258, "bos_token_id": None, "eos_token_id": 257, "pad_token_id": 257}
    config = AutoConfig.for_model(family, **{**ids, "initializer_range": 0.1, **FAMILIES[family], **changes})
    torch.manual_seed(0)
    # Only eager attention applies a soft cap.
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.1 * torch.randn_like(parameter))
    return model.eval()


def save_model(folder, family="llama", **changes):
    tiny_model(family, **changes).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def make_rows(lengths=(9, 23, 14), prefix=0):
    random = np.random.default_rng(0)
    opening = random.integers(0, 258, prefix)
    rows = []
    for length in lengths:
        ids, scored = np.concatenate([opening, random.integers(0, 258, length)]), random.random(prefix + length) < 0.6
        ids[-2], scored[0], scored[-1] = 257, False, True
        rows.append((ids, scored))
    return rows


def with_lora(model, **options):
    model = AddLora(4, **options)(model)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.normal_(0, 0.1)
    return model.eval()


def stock_loss(model, rows):
    """The loss summed over scored tokens, one row at a time, by the model's own code."""
    total = 0
    for ids, scored in rows:
        ids, scored = torch.from_numpy(np.array(ids, dtype=np.int64)), torch.from_numpy(np.array(scored))[1:]
        logits = model(input_ids=ids[None], use_cache=False).logits[0, :-1]
        total = total + F.cross_entropy(logits[scored].float(), ids[1:][scored], reduction="sum")
    return total


def stock_balance(model, rows):
    """The model's own balancing loss, of one padded batch. Each row runs up to the token before its last target."""
    lengths = [int(np.flatnonzero(scored)[-1]) for _, scored in rows]
    ids = [torch.from_numpy(np.array(ids[:length], np.int64)) for (ids, _), length in zip(rows, lengths, strict=True)]
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    batch = torch.nn.utils.rnn.pad_sequence(ids, batch_first=True)
    return model(input_ids=batch, attention_mask=mask.long(), use_cache=False, output_router_logits=True).aux_loss


def final_weights(run):
    return load_file(run / "model" / "model.safetensors")


def assert_same_weights(first, second, tolerance=0.0):
    torch.testing.assert_close(final_weights(first), final_weights(second), rtol=0, atol=tolerance)
