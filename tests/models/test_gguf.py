"""GGUF models in both directions: against the models that were written, and against the gguf package."""

import json
import os
import random

import gguf
import numpy as np
import pytest
import torch
from gguf_models import SETTINGS, byte_level_tokenizer, rewrite, save_gguf, sentencepiece_tokenizer, writable_model
from quantized import random_blocks
from tokenizers import Regex, normalizers, pre_tokenizers
from transformers import GenerationConfig

from atoll import UserError
from atoll.core import mapped
from atoll.kernels.quantized.block_types import BLOCK_TYPES, NF4, Q4_0, Q8_0
from atoll.models.gguf import read
from atoll.models.gguf.vocabulary import Vocabulary
from atoll.models.gguf.vocabulary_export import differ_by_leading_spaces, encode_vocabulary
from atoll.models.gguf.write import check_writable, write_gguf_adapter
from atoll.models.loading import source
from atoll.models.loading.chat_template import read_chat_template
from atoll.models.loading.presets import byte_tokenizer
from atoll.models.loading.weights import resident_model, stored_tensors

IDS = torch.arange(3, 240, 9)[None]
TEXTS = ["the hat", " Hello,  wörld! It's 12345.\n\n\t日本語 😀  ", "<|im_start|>user\nthe <think> a<|im_end|>\n"]
Q_PROJ = "model.layers.0.self_attn.q_proj.weight"


def logits(model):
    model.set_attn_implementation("eager")
    with torch.no_grad():
        return model(IDS).logits


def load(path):
    return resident_model(source.resolve(str(path)), torch.float32)


def in_file(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    """The gguf package cannot copy an empty list, so the tokenizer has merges."""
    tokenizer = byte_level_tokenizer(use_regex=True)
    model = writable_model(vocab_size=len(tokenizer), num_hidden_layers=1)
    return save_gguf(tmp_path_factory.mktemp("gguf") / "good.gguf", model, tokenizer=tokenizer)


@pytest.mark.parametrize("family", SETTINGS)
def test_a_model_that_is_written_and_read_computes_the_same(family, tmp_path):
    model = writable_model(family)
    folder = source.resolve(str(save_gguf(tmp_path / "model.gguf", model)))
    assert not source.is_quantized(folder)
    torch.testing.assert_close(logits(source.load_model(folder)), logits(model), rtol=0, atol=1e-5)


LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 5e5}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.5], "long_factor": [2.0, 9.0]}


@pytest.mark.parametrize(
    ("family", "rope", "read_as"),
    [
        ("llama", LLAMA3 | {"original_max_position_embeddings": 8192}, "llama3"),
        ("llama", LLAMA3 | {"original_max_position_embeddings": 16}, "longrope"),
        ("llama", {"rope_type": "linear", "factor": 4.0}, "linear"),
        ("qwen2", {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}, "yarn"),
        ("qwen3", {"rope_type": "yarn", "factor": 2.0, "attention_factor": 1.5}, "yarn"),
        ("phi3", LONGROPE | {"original_max_position_embeddings": 16}, "longrope"),
    ],
)
def test_rope_scaling_survives(family, rope, read_as, tmp_path):
    original = {"original_max_position_embeddings": 16} if family == "phi3" else {}
    model = writable_model(family, rope_parameters=dict(rope), max_position_embeddings=16384, **original)
    loaded = load(save_gguf(tmp_path / "model.gguf", model))
    assert loaded.config.rope_parameters["rope_type"] == read_as
    torch.testing.assert_close(logits(loaded), logits(model), rtol=0, atol=1e-5)


@pytest.mark.parametrize("family", ["gemma2", "gemma3_text"])
def test_a_query_scale_that_gguf_has_no_key_for_goes_into_the_weights(family, tmp_path):
    model = writable_model(family, query_pre_attn_scalar=3)
    torch.testing.assert_close(logits(load(save_gguf(tmp_path / "m.gguf", model))), logits(model), rtol=0, atol=1e-5)


def test_the_file_has_llama_cpps_layout(tmp_path):
    model = writable_model("mixtral", tie_word_embeddings=True)
    weights = model.state_dict()
    tensors = in_file(save_gguf(tmp_path / "model.gguf", model, dtype=torch.float16))
    assert "output.weight" not in tensors
    assert tensors["blk.0.ffn_gate_inp.weight"].tensor_type == gguf.GGMLQuantizationType.F32
    # Channel i of a head is paired with i + 4 in transformers, and lies next to it in llama.cpp.
    rows = [8 * head + channel for head in range(4) for channel in (0, 4, 1, 5, 2, 6, 3, 7)]
    np.testing.assert_array_equal(tensors["blk.0.attn_q.weight"].data, weights[Q_PROJ][rows].half())
    up = weights["model.layers.1.mlp.experts.gate_up_proj"][:, 64:]
    np.testing.assert_array_equal(tensors["blk.1.ffn_up_exps.weight"].data, up.half())
    gemma = writable_model("gemma")
    norm = in_file(save_gguf(tmp_path / "gemma.gguf", gemma))["output_norm.weight"].data
    np.testing.assert_array_equal(norm, gemma.model.norm.weight.detach() + 1)


def test_quantized_tensors_keep_their_bits_and_stay_mapped(tmp_path):
    model = writable_model("mixtral", hidden_size=256, head_dim=64, num_local_experts=2, intermediate_size=256)
    tensors = model.state_dict()
    matrices = [name for name, tensor in tensors.items() if tensor.ndim > 1 and "mlp.gate." not in name]
    block_types = [each for each in BLOCK_TYPES.values() if each.name not in ("NF4", "FP8")]
    for number, name in enumerate(matrices):
        tensors[name] = random_blocks(block_types[number % len(block_types)], *tensors[name].shape, seed=number)
    path = save_gguf(tmp_path / "model.gguf", model, tensors)
    folder = source.resolve(str(path))
    assert source.is_quantized(folder)
    stored = stored_tensors(folder)
    assert all(map(mapped.is_mapped, stored.values()))
    for name in matrices:
        assert stored[name].block_type == tensors[name].block_type
        assert torch.equal(stored[name].blocks, tensors[name].blocks)
    down = in_file(path)["blk.0.ffn_down_exps.weight"]
    expected = tensors["model.layers.0.mlp.experts.down_proj"].dequantize()
    np.testing.assert_array_equal(gguf.dequantize(down.data, down.tensor_type), expected)
    assert save_gguf(tmp_path / "again.gguf", model, stored).read_bytes() == path.read_bytes()


def test_a_quantized_model_computes_with_its_values(tmp_path):
    model = writable_model()
    tensors = model.state_dict()
    tensors[Q_PROJ] = random_blocks(Q4_0, 32, 32)
    tensors["lm_head.weight"] = random_blocks(Q8_0, 260, 32)
    loaded = load(save_gguf(tmp_path / "model.gguf", model, tensors))
    model.load_state_dict({name: tensor + 0 for name, tensor in tensors.items()})
    torch.testing.assert_close(logits(loaded), logits(model))


LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def split(pattern):
    return pre_tokenizers.Split(Regex(pattern), "isolated")


def round_trip(tokenizer):
    metadata = encode_vocabulary(tokenizer, writable_model(vocab_size=len(tokenizer) + 5).config, "m")
    return metadata, Vocabulary(metadata).tokenizer()


@pytest.mark.parametrize(
    ("splits", "options", "name"),
    [
        ([], {"use_regex": True}, "gpt-2"),
        ([pre_tokenizers.Digits(individual_digits=True)], {"use_regex": True}, "smollm"),
        ([split(LLAMA3_PATTERN)], {"ignore_merges": True}, "llama-bpe"),
        ([split(LLAMA3_PATTERN)], {}, "dbrx"),
        ([split(LLAMA3_PATTERN.replace("{1,3}", ""))], {}, "qwen2"),
    ],
)
def test_the_pre_tokenizer_is_found_from_how_it_splits(splits, options, name):
    tokenizer = byte_level_tokenizer(*splits, **options)
    metadata, read_back = round_trip(tokenizer)
    assert metadata["tokenizer.ggml.pre"] == name
    assert len(read_back) == len(tokenizer)
    for text in TEXTS:
        assert read_back.encode(text) == tokenizer.encode(text)
        assert read_back.decode(read_back.encode(text)) == text


@pytest.mark.parametrize(("prefix", "texts"), [("every", TEXTS), ("none", TEXTS), ("first", TEXTS[-1:])])
def test_a_sentencepiece_vocabulary_gives_the_same_tokens(prefix, texts):
    tokenizer = sentencepiece_tokenizer(prefix)
    metadata, read_back = round_trip(tokenizer)
    assert metadata["tokenizer.ggml.add_space_prefix"] == (prefix == "every")
    assert [read_back.encode(text) for text in texts] == [tokenizer.encode(text) for text in texts]
    assert read_back.decode(read_back.encode(TEXTS[1]), skip_special_tokens=True) == TEXTS[1]


def test_only_spaces_at_the_start_and_after_special_tokens_may_differ():
    first, every = sentencepiece_tokenizer("first"), sentencepiece_tokenizer("every")
    ours = first.encode("<|im_end|>the hat")
    assert differ_by_leading_spaces(first, ours, every.encode("<|im_end|>the hat"))
    assert not differ_by_leading_spaces(first, ours, every.encode("<|im_end|>the  hat"))
    assert not differ_by_leading_spaces(first, ours, ours[:2] + first.convert_tokens_to_ids([*"the▁hat"]))


def test_templates_end_tokens_and_sampling_defaults_survive(tmp_path):
    tokenizer = byte_level_tokenizer(use_regex=True)
    tokenizer.chat_template = {"default": tokenizer.chat_template, "tool_use": "{{ tools }}"}
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|endoftext|>"]})
    generation = GenerationConfig(do_sample=True, temperature=0.7, top_k=20)
    model = writable_model(vocab_size=len(tokenizer))
    path = save_gguf(tmp_path / "m.gguf", model, tokenizer=tokenizer, end_tokens=[5, 6, 7], generation=generation)
    folder = source.resolve(str(path))
    ends = [tokenizer.eos_token_id, 5, 6, 7, len(tokenizer) - 1]
    expected = {"eos_token_id": ends, "do_sample": True, "temperature": 0.7, "top_k": 20}
    assert json.loads((folder / "generation_config.json").read_bytes()) == expected
    assert source.load_tokenizer(folder).chat_template == tokenizer.chat_template
    assert "{{ tools }}" in read_chat_template(str(path))


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("gpt_neox", {}, "model type is gpt_neox"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
        ("qwen2", {"head_dim": 16}, "add up"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("gemma2", {"tie_word_embeddings": False}, "always ties"),
        ("gemma2", {"final_logit_softcapping": None}, "final_logit_softcapping"),
    ],
)
def test_what_llama_cpp_would_compute_differently_is_not_written(family, changes, message):
    with pytest.raises(UserError, match=message):
        check_writable(writable_model(family, **changes).config, byte_tokenizer())


def test_tokenizers_and_weights_without_an_equal_are_not_written(tmp_path):
    model = writable_model(vocab_size=410)
    with pytest.raises(UserError, match="no pre-tokenizer"):
        check_writable(model.config, byte_level_tokenizer(split(r"\p{N}{1,2}"), use_regex=True))
    lowercasing = byte_level_tokenizer(use_regex=True)
    lowercasing.backend_tokenizer.normalizer = normalizers.Lowercase()
    with pytest.raises(UserError, match="would differ on"):
        check_writable(model.config, lowercasing)
    down = "model.layers.0.mlp.down_proj.weight"
    for tensor, message in [(random_blocks(NF4, 32, 64), "NF4"), (torch.full((32, 64), 1e6), "too large for float16")]:
        with pytest.raises(UserError, match=message):
            save_gguf(tmp_path / "m.gguf", model, model.state_dict() | {down: tensor}, dtype=torch.float16)


def test_a_window_that_llama_cpp_ignores_limits_the_context(tmp_path):
    path = save_gguf(tmp_path / "m.gguf", writable_model("mistral", sliding_window=100))
    assert gguf.GGUFReader(path).fields["llama.context_length"].contents() == 100


def test_an_adapter_adds_to_the_file_what_merging_would(tmp_path):
    model = writable_model("mixtral")
    weights = model.state_dict()
    names = [Q_PROJ, "model.layers.1.mlp.experts.gate_up_proj", "model.embed_tokens.weight"]
    matrices = {}
    for name in names:
        *experts, rows, columns = weights[name].shape
        matrices[name] = (torch.randn(*experts, 2, columns), torch.randn(*experts, rows, 2))
    write_gguf_adapter(tmp_path / "lora.gguf", model.config, matrices, name="lora")
    adapter = {name: tensor.data for name, tensor in in_file(tmp_path / "lora.gguf").items()}
    base = in_file(save_gguf(tmp_path / "base.gguf", model))
    merged = weights | {name: weights[name] + up @ down for name, (down, up) in matrices.items()}
    assert len(adapter) == 8
    for name, tensor in in_file(save_gguf(tmp_path / "merged.gguf", model, merged)).items():
        down, up = adapter.get(f"{name}.lora_a"), adapter.get(f"{name}.lora_b")
        change = 0 if up is None else down @ up.T if name == "token_embd.weight" else up @ down
        np.testing.assert_allclose(base[name].data + change, tensor.data, atol=1e-5)
    with pytest.raises(UserError, match="LoRA adapter"):
        source.resolve(str(tmp_path / "lora.gguf"))
    model.config.tie_word_embeddings = True
    with pytest.raises(UserError, match="tied embeddings"):
        write_gguf_adapter(tmp_path / "tied.gguf", model.config, matrices, name="lora")


def test_files_are_found_by_suffix_magic_folder_and_any_part(good, tmp_path):
    expected = logits(load(good))
    for name in ("a/MODEL.GGUF", "b/sha256-1234", "c/model.gguf", "c/mmproj-model.gguf"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(good.read_bytes())
    (tmp_path / "c" / "config.json").write_text('{"model_type": "llama"}')
    (tmp_path / "d").mkdir()
    rewrite(good, tmp_path / "d" / "m.gguf", split_max_tensors=8)
    first, second, third = sorted((tmp_path / "d").iterdir())
    for path in (tmp_path / "a", tmp_path / "b" / "sha256-1234", tmp_path / "c", tmp_path / "d", second):
        assert torch.equal(logits(load(path)), expected)
    third.rename(tmp_path / "a" / "other.gguf")
    for path, message in [
        (first, f"{third.name} is missing"),
        (tmp_path / "a", "several GGUF models: MODEL.GGUF, other.gguf"),
        (tmp_path / "a" / "other.gguf", "part 3 of 3"),
        (tmp_path / "absent.gguf", "does not exist"),
    ]:
        with pytest.raises(UserError, match=message):
            source.resolve(str(path))


def test_a_second_start_parses_nothing_and_a_change_is_noticed(tmp_path, monkeypatch):
    path = save_gguf(tmp_path / "model.gguf")
    folder = source.resolve(str(path))
    before = stored_tensors(folder)[Q_PROJ].clone()
    with monkeypatch.context() as patch:
        patch.delattr(read, "read_model")
        assert torch.equal(stored_tensors(source.resolve(str(path)))[Q_PROJ], before)
    model = writable_model()
    save_gguf(path, model, model.state_dict() | {Q_PROJ: 2 * before})
    os.utime(path, (1, 1))
    assert torch.equal(stored_tensors(source.resolve(str(path)))[Q_PROJ], 2 * before)
    assert not folder.exists()
    moved = path.rename(tmp_path / "moved.gguf")
    assert torch.equal(stored_tensors(source.resolve(str(moved)))[Q_PROJ], 2 * before)


def patched(content, after, skip, value, num_bytes):
    at = content.index(after) + len(after) + skip
    return content[:at] + value.to_bytes(num_bytes, "little") + content[at + num_bytes :]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: b"", "does not start as a GGUF"),
        (lambda content: b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (lambda content: content[:1000], "header is truncated"),
        (lambda content: content[:-100], "is truncated: it has"),
        (lambda content: patched(content, b"GGUF", 0, 3 << 24, 4), "big-endian"),
        (lambda content: patched(content, b"GGUF", 0, 1, 4), "version 1"),
        (lambda content: patched(content, b"GGUF", 4, 1 << 60, 8), "claims to have"),
        (lambda content: patched(content, b"tokenizer.ggml.tokens", 8, 1 << 40, 8), "claims to have"),
        (lambda content: patched(content, b"output_norm.weight", 12, 15, 4), "type Q8_K"),
        (lambda content: patched(content, b"output_norm.weight", 12, 999, 4), "type number 999"),
        (lambda content: patched(content, b"output_norm.weight", 16, 0, 8), "overlap"),
        (lambda content: patched(content, b"output_norm.weight", 16, 4, 8), "not aligned"),
    ],
)
def test_a_damaged_file_is_refused_by_name(damage, message, good, tmp_path):
    (tmp_path / "bad.gguf").write_bytes(damage(good.read_bytes()))
    with pytest.raises(UserError, match=f"bad.gguf: .*{message}"):
        source.resolve(str(tmp_path / "bad.gguf"))


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"general.architecture": "mamba"}, {}, "architecture is 'mamba'"),
        ({"general.architecture": "clip"}, {}, "mmproj"),
        ({"tokenizer.ggml.pre": "viking"}, {}, "pre-tokenizer is 'viking'"),
        ({"tokenizer.ggml.pre": None}, {}, "does not name its pre-tokenizer"),
        ({"tokenizer.ggml.merges": ["no such"]}, {}, "not in its vocabulary"),
        ({"llama.block_count": 1 << 30}, {}, "lacks tensors"),
        ({"llama.attention.head_count": [4, 2]}, {}, "head_count"),
        ({"llama.feed_forward_length": 96}, {}, "call for"),
        ({}, {"blk.0.attn_v.weight": None}, "lacks the tensor blk.0.attn_v.weight"),
        ({}, {"blk.0.attn_sinks.weight": np.ones(4, np.float32)}, "attn_sinks"),
    ],
)
def test_an_unsupported_file_is_refused_by_name(keys, tensors, message, good, tmp_path):
    with pytest.raises(UserError, match=message):
        source.resolve(str(rewrite(good, tmp_path / "bad.gguf", keys, tensors)))


@pytest.mark.slow
def test_random_damage_is_refused_or_harmless(tmp_path):
    content = save_gguf(tmp_path / "good.gguf", writable_model("mixtral", num_hidden_layers=1)).read_bytes()
    vocabulary = range(content.index(b"tokenizer.ggml.tokens") + 40, content.index(b"tokenizer.ggml.eos_token_id"))
    places = [at for at in range(content.rindex(b"output.weight") + 45) if at not in vocabulary or at % 16 == 0]
    generator = random.Random(0)
    refused = 0
    for trial in range(100):
        damaged = bytearray(content)
        for at in generator.sample(places, generator.choice((1, 1, 3))):
            damaged[at] = generator.choice((0, 1, 127, 255, generator.randrange(256)))
        path = tmp_path / f"{trial}.gguf"
        path.write_bytes(damaged)
        try:
            assert logits(load(path)).shape == (*IDS.shape, 260)
        except UserError:
            refused += 1
    assert 30 < refused < 100
