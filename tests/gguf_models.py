"""Tiny models and tokenizers that llama.cpp has equals of, and GGUF files of them."""

from functools import cache

import gguf
import torch
from families import FAMILIES
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from atoll.models.gguf.pre_tokenizers import trial_text
from atoll.models.gguf.write import write_gguf
from atoll.models.loading.presets import byte_tokenizer

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
SETTINGS = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": None},
    "mixtral": {"num_local_experts": 4},
    "smollm3": {"num_hidden_layers": 4},
    "granite": {key: value for key, value in FAMILIES["granite"].items() if isinstance(value, float)},
    "granitemoe": {"num_local_experts": 4, "residual_multiplier": 0.5, "tie_word_embeddings": True},
    "qwen2": {},
    "qwen3": {"head_dim": 16},
    "qwen2_moe": {**_EXPERTS, "shared_expert_intermediate_size": 96, "tie_word_embeddings": True},
    "qwen3_moe": {**_EXPERTS, "norm_topk_prob": True},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2, "num_key_value_heads": 4},
    "phi3": {"partial_rotary_factor": 0.5},
    "gemma": {},
    "gemma2": {"sliding_window": 5, "query_pre_attn_scalar": 8, "attn_logit_softcapping": 0.5},
    "gemma3_text": {
        "sliding_window": 5,
        "query_pre_attn_scalar": 8,
        "layer_types": ["sliding_attention", "full_attention"],
    },
}


def writable_model(family="llama", **changes):
    settings = FAMILIES["qwen2"] | {"intermediate_size": 64, "initializer_range": 0.1, "max_position_embeddings": 256}
    settings |= {"vocab_size": 260, "bos_token_id": None, "eos_token_id": 257, "pad_token_id": 257}
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **settings | SETTINGS.get(family, {}) | changes)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.1 * torch.randn_like(parameter))
    return model.eval()


def save_gguf(path, model=None, tensors=None, tokenizer=None, **options):
    model = model or writable_model()
    path.parent.mkdir(parents=True, exist_ok=True)
    write_gguf(path, model.config, tokenizer or byte_tokenizer(), tensors or model.state_dict(), name="m", **options)
    return path


def rewrite(path, out, keys=None, tensors=None, **writer_options):
    """A copy by the gguf package, in which keys and tensors are replaced, added, or removed with None."""
    reader = gguf.GGUFReader(path)
    keys = dict(keys or {})
    writer = gguf.GGUFWriter(out, keys.pop("general.architecture", "llama"), **writer_options)
    for name, field in reader.fields.items():
        if not name.startswith(("GGUF.", "general.architecture")) and name not in keys:
            writer.add_key_value(name, field.contents(), field.types[0], field.types[-1])
    for name, value in keys.items():
        if value is not None:
            writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    for name, values in ({tensor.name: tensor.data for tensor in reader.tensors} | (tensors or {})).items():
        if values is not None:
            writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return out


def byte_level_tokenizer(*splits, ignore_merges=False, use_regex=False):
    backend = Tokenizer(models.BPE(ignore_merges=ignore_merges))
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=use_regex)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, byte_level])
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=400, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([trial_text()[:3000]], trainer)
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    backend.add_tokens(["<think>"])
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>", chat_template=CHATML)


@cache
def sentencepiece_tokenizer(prefix):
    """`prefix` says where a space is put: before "every" piece of text, the "first", or "none"."""
    pieces = ["▁t", "he", "▁the", "th", "the", "▁a", "at", "hat", "▁▁", *"▁theaWis"]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    splits = [(piece[:cut], piece[cut:]) for piece in pieces for cut in range(1, len(piece))]
    merges = [split for split in splits if set(split) <= set(pieces)]
    ids = {token: index for index, token in enumerate(tokens)}
    backend = Tokenizer(models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True))
    if prefix == "every":
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(
            prepend_scheme={"none": "never"}.get(prefix, prefix), split=False
        )
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    backend.add_special_tokens(["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", unk_token="<unk>", chat_template=CHATML
    )
