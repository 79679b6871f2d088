"""Folders that other libraries have quantized, against their formats' definitions and stock transformers."""

import json
import random
from functools import partial

import peft_adapters
import pytest
import torch
from families import save_model
from quantization import checkpoints
from quantization.checkpoints import awq, bnb4, fp8, gptq, int8, mxfp4, packed_integers, prequantized_twins
from rollouts import write_rows
from safetensors.torch import load_file, save_file
from served import PROMPTS, assert_greedy, stock_model, write_prompts
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import atoll
from atoll.core import mapped
from atoll.core.errors import UserError
from atoll.kernels.quantized.tensor import QuantizedTensor, dequantized
from atoll.models.loading import prequantized, source
from atoll.models.loading.presets import byte_tokenizer
from atoll.models.loading.weights import open_weights, resident_model, stored_tensors
from atoll.quantization.prequantized import base
from atoll.quantization.prequantized.methods import read_method, split_tensors

WIDTHS = {"hidden_size": 64, "head_dim": 16, "intermediate_size": 128}
BNB = {"quant_method": "bitsandbytes", "load_in_4bit": True}
AWQ = {"quant_method": "awq", "group_size": 32, "version": "GEMM"}
FLOAT16 = 1e-3
"""Of the largest weight, where a block's scale or offset, or an expanded weight, is rounded to 16 bits."""


def gptq_case(kept, tolerance=0, **settings):
    config = {"quant_method": "gptq", "bits": 4, "group_size": 32, **settings}
    return partial(gptq, **settings), config, kept, tolerance


def compressed(name, **weights):
    return {"quant_method": "compressed-tensors", "format": name, "config_groups": {"group_0": {"weights": weights}}}


def packed_case(kept, tolerance=0, **settings):
    weights = {"num_bits": 4, "group_size": 32, **settings}
    return partial(packed_integers, **settings), compressed("pack-quantized", **weights), kept, tolerance


CASES = {
    "nf4": (bnb4, BNB, "NF4", 0),
    "nf4 nested": (partial(bnb4, nested=True, blocksize=128, storage=torch.bfloat16), BNB, "NF4", 0),
    "nf4 small blocks": (partial(bnb4, blocksize=32), {"load_in_4bit": True}, None, FLOAT16),
    "fp4": (partial(bnb4, kind="fp4"), BNB, "FP8", 2e-7),
    "llm.int8": (partial(int8, suffix=".SCB"), BNB, "Q8_0", FLOAT16),
    "gptq": gptq_case("Q4_0"),
    "gptq asymmetric": gptq_case("Q4_1", FLOAT16, sym=False, group_size=128),
    "gptq v2": gptq_case("Q4_1", FLOAT16, sym=False, group_size=-1, checkpoint_format="gptq_v2"),
    "gptq 2": gptq_case("Q4_0", bits=2, sym=False),
    "gptq 3": gptq_case("Q4_0", bits=3, sym=False),
    "gptq 8": gptq_case("Q8_0", bits=8),
    "gptq 8 asymmetric": gptq_case(None, FLOAT16, bits=8, sym=False),
    "gptq desc_act": gptq_case(None, FLOAT16, desc_act=True),
    "gptq small groups": gptq_case(None, FLOAT16, group_size=16),
    "gptq dynamic": (partial(gptq, bits=8), {"quant_method": "gptq", "bits": 4, "dynamic": {"a": {}}}, "Q8_0", 0),
    "awq": (awq, AWQ, "Q4_1", FLOAT16),
    "fp8 tiles": (
        partial(fp8, suffix=".weight_scale_inv", tile=(64, 128)),
        {"quant_method": "fp8", "weight_block_size": [64, 128]},
        "FP8",
        0,
    ),
    "fp8 per tensor": (partial(fp8, tile=(999, 999)), {"quant_method": "fp8"}, "FP8", 0),
    "fbgemm": (fp8, {"quant_method": "fbgemm_fp8"}, "FP8", 0),
    "float-quantized": (fp8, compressed("float-quantized", type="float"), "FP8", 0),
    "int-quantized": (int8, compressed("int-quantized"), "Q8_0", FLOAT16),
    "pack-quantized": packed_case("Q4_0"),
    "pack-quantized asymmetric": packed_case("Q4_1", FLOAT16, symmetric=False, group_size=64),
    "pack-quantized 6": packed_case("Q8_0", num_bits=6, symmetric=False),
    "pack-quantized actorder": packed_case(None, 4e-3, actorder="group"),
    "mxfp4-pack-quantized": (mxfp4, compressed("mxfp4-pack-quantized", num_bits=4, type="float"), "MXFP4", 0),
}


def converted(settings, parts):
    method = read_method(settings)
    quantized, plain = split_tensors(method, {f"layer{suffix}": tensor for suffix, tensor in parts.items()})
    assert not plain
    conversion = method.convert(quantized["layer.weight"])
    data = torch.cat(list(conversion.pieces("layer.weight")))
    like = conversion.like()
    result = like.with_blocks(data) if isinstance(like, QuantizedTensor) else data
    assert (result.shape, result.dtype) == (like.shape, like.dtype)
    return result


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(base, "_CHUNK_WEIGHTS", 1)
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"), **WIDTHS)


@pytest.fixture(scope="module")
def nf4_twins(llama, tmp_path_factory):
    return prequantized_twins(llama, tmp_path_factory.mktemp("nf4"), partial(bnb4, nested=True), BNB)


@pytest.mark.parametrize("name", CASES)
def test_a_matrix_keeps_its_values_in_the_smallest_type_that_holds_them(name):
    write, settings, kept, tolerance = CASES[name]
    parts, values = write((96, 192))  # Rows end inside a tile, a group of 128 and a block of bitsandbytes.
    weight = converted(settings, parts)
    assert (weight.block_type.name if isinstance(weight, QuantizedTensor) else None) == kept
    assert (dequantized(weight, torch.float32) - values).abs().max() <= tolerance * values.abs().max()


@pytest.mark.parametrize("name", ["nf4", "fp4", "llm.int8", "fbgemm", "pack-quantized asymmetric"])
def test_odd_sizes_are_expanded(name):
    write, settings, _, _ = CASES[name]
    parts, values = write((35, 71))
    assert (converted(settings, parts).float() - values).abs().max() <= 4e-3 * values.abs().max()


@pytest.mark.parametrize("factor", [1e-5, 1e8])
def test_scales_beyond_float16_are_not_rounded_to_it(factor):
    parts, values = int8((32, 64))
    parts[".weight_scale"] *= factor
    torch.testing.assert_close(converted(compressed("int-quantized"), parts), values * factor, rtol=1e-6, atol=0)


def test_fp8_tiles_are_read_as_transformers_reads_them():
    write, settings, _, _ = CASES["fp8 tiles"]
    parts, _ = write((128, 256))
    stock = Fp8Dequantize(None)._dequantize_one(parts[".weight"], parts[".weight_scale_inv"], torch.float32)
    assert torch.equal(converted(settings, parts).dequantize(), stock)


@pytest.mark.parametrize("name", CASES)
def test_a_damaged_matrix_is_refused_by_name_or_keeps_a_valid_form(name):
    write, settings, _, _ = CASES[name]
    intact, _ = write((32, 64))
    draw = random.Random(0)
    damages = [
        lambda tensor: tensor.flatten()[: tensor.numel() // 2],
        lambda tensor: tensor[None],
        lambda tensor: torch.cat([torch.atleast_1d(tensor)] * 2, draw.choice([0, -1])),
        lambda tensor: tensor.flatten()[:0],
        lambda tensor: tensor.float().flatten()[0].to(tensor.dtype),
        lambda tensor: tensor.to(draw.choice([torch.int64, torch.uint8, torch.bool, torch.float64])),
        lambda tensor: torch.full(tensor.shape, draw.choice([-7.0, 1e9, torch.nan])).to(tensor.dtype),
    ]
    num_refused = 0
    for suffix, tensor in intact.items():
        for parts in [{key: each for key, each in intact.items() if key != suffix}] + [
            intact | {suffix: damage(tensor)} for damage in damages
        ]:
            try:
                assert dequantized(converted(settings, parts)).isfinite().all()
            except ValueError as error:
                assert str(error).startswith("layer.")
                num_refused += 1
    assert num_refused >= 10


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "hqq"}, "quant_method is 'hqq'"),
        ({"quant_method": ["gptq"]}, "quant_method is"),
        ({"quant_method": "gptq"}, "`bits`"),
        ({"quant_method": "gptq", "bits": 5}, "bits is 5"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "'marlin'"),
        (AWQ | {"version": "gemv"}, "'gemv'"),
        ({"quant_method": "fp8", "weight_block_size": [0, 1]}, "weight_block_size"),
        (compressed("nvfp4-pack-quantized"), "'nvfp4-pack-quantized'"),
        (compressed("int-quantized") | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        (compressed("pack-quantized") | {"transform_config": {"config_groups": {}}}, "transform_config"),
    ],
)
def test_other_methods_and_variants_are_refused_by_name(llama, settings, named, tmp_path):
    with pytest.raises(UserError, match=named):
        source.load_config(checkpoints.replace_weights(llama, tmp_path / "model", {}, settings))


def test_inconsistent_folders_are_refused_and_leave_nothing_in_the_cache(llama, tmp_path, monkeypatch):
    monkeypatch.setenv("ATOLL_CACHE", str(tmp_path / "cache"))
    intact = load_file(prequantized_twins(llama, tmp_path, awq, AWQ)[0] / "model.safetensors")
    layer = "model.layers.1.mlp.up_proj"
    cases = [
        (load_file(llama / "model.safetensors"), AWQ, "remove its quantization_config"),
        ({name: each for name, each in intact.items() if name != f"{layer}.qzeros"}, AWQ, f"{layer}.qzeros is missing"),
        ({name: each for name, each in intact.items() if name != f"{layer}.qweight"}, AWQ, f"{layer}.* is not part"),
        (intact | {"model.layers.0.mlp.act.scales": torch.ones(128)}, AWQ, "scales an activation function"),
        (intact, AWQ | {"group_size": 64}, "but group_size is 64"),
        (intact, {"quant_method": "gptq", "bits": 4}, "qweight has the shape"),
    ]
    for index, (tensors, settings, message) in enumerate(cases):
        with pytest.raises(UserError, match=message):
            resident_model(checkpoints.replace_weights(llama, tmp_path / str(index), tensors, settings), torch.float32)
    assert not list(tmp_path.glob("cache/prequantized/*/"))
    (tmp_path / "0" / "model.safetensors").unlink()
    with pytest.raises(UserError, match="no weights"):
        resident_model(tmp_path / "0", torch.float32)


def test_a_folder_is_converted_once_and_again_when_it_changes(llama, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("ATOLL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(prequantized, "_QUICK_BYTES", 0)
    folder, _ = prequantized_twins(llama, tmp_path, *CASES["gptq desc_act"][:2])
    name = "model.layers.1.mlp.up_proj"
    first = stored_tensors(folder)[f"{name}.weight"]
    assert "only once" in (said := capsys.readouterr().err) and "13 of 13 quantized matrices" in said
    assert mapped.is_mapped(stored_tensors(folder)[f"{name}.weight"]) and not capsys.readouterr().err
    tensors = {key: each.clone() for key, each in load_file(folder / "model.safetensors").items()}
    tensors[f"{name}.scales"] *= -1
    save_file(tensors, tmp_path / "changed")
    (tmp_path / "changed").replace(folder / "model.safetensors")
    assert torch.equal(stored_tensors(folder)[f"{name}.weight"], -first)


def assert_same_logits(packed, plain):
    ids = torch.arange(12)[None]
    with torch.no_grad():
        torch.testing.assert_close(resident_model(packed, torch.float32)(ids).logits, stock_model(plain)(ids).logits)


@pytest.mark.parametrize(("family", "case"), [("qwen2", "fp8 tiles"), ("mixtral", "gptq"), ("gpt2", "nf4")])
def test_a_model_computes_what_its_expanded_twin_does(family, case, tmp_path):
    folder = save_model(tmp_path / "model", family, **{"n_embd": 64} if family == "gpt2" else WIDTHS)
    packed, plain = prequantized_twins(folder, tmp_path, *CASES[case][:2])
    assert source.is_quantized(packed) and "quantization_config" not in source.load_config(packed).to_dict()
    assert_same_logits(packed, plain)
    if family == "mixtral":
        with open_weights(packed, tmp_path) as weights:
            stacked = weights["model.layers.1.mlp.experts.gate_up_proj"]
            assert isinstance(stacked, QuantizedTensor) and stacked.ndim == 3 and mapped.is_mapped(stacked)


@pytest.fixture(scope="module")
def gpt_oss_twins(tmp_path_factory):
    out = tmp_path_factory.mktemp("gpt_oss")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16, "num_attention_heads": 4, "vocab_size": 258}
    sizes |= {"num_key_value_heads": 2, "num_hidden_layers": 2, "num_local_experts": 4, "num_experts_per_tok": 2}
    torch.manual_seed(0)
    config = AutoConfig.for_model("gpt_oss", **sizes, eos_token_id=257, initializer_range=0.1)
    AutoModelForCausalLM.from_config(config).save_pretrained(out / "model")
    byte_tokenizer().save_pretrained(out / "model")
    plain = load_file(out / "model" / "model.safetensors")
    stored = dict(plain)
    for name in [name for name in plain if name.endswith("_proj")]:
        packed, exponents = mxfp4(stored.pop(name).mT.shape)[0].values()
        stored[f"{name}_blocks"] = packed.unflatten(-1, (-1, 16))
        stored[f"{name}_scales"] = exponents
        plain[name] = convert_moe_packed_tensors(stored[f"{name}_blocks"], exponents, dtype=torch.float32)
    packed = checkpoints.replace_weights(out / "model", out / "packed", stored, {"quant_method": "mxfp4"})
    return packed, checkpoints.replace_weights(out / "model", out / "plain", plain)


def test_transposed_experts_stay_packed_and_equal_transformers(gpt_oss_twins):
    packed, plain = gpt_oss_twins
    name = "model.layers.0.mlp.experts.gate_up_proj"
    stacked = stored_tensors(packed)[name]
    values = load_file(plain / "model.safetensors")[name]
    staying = [
        lambda tensor: tensor.mT,
        lambda tensor: tensor[2].T,
        lambda tensor: tensor.unbind()[1].t(),
        lambda tensor: tensor[1:3, 32:, 5:77].double(),
        lambda tensor: tensor.index_select(0, torch.tensor([3, 0])),
        lambda tensor: torch.cat([tensor[..., :3], tensor[..., 9:]], -1),
    ]
    expanding = [lambda tensor: tensor[:, 3], lambda tensor: tensor[:, 1:], lambda tensor: tensor.reshape(-1, 128)]
    for operation in [*staying, *expanding, lambda tensor: tensor.transpose(0, 1)]:
        assert isinstance(operation(stacked), QuantizedTensor) == (operation in staying)
        assert torch.equal(dequantized(operation(stacked)), operation(values))
    assert_same_logits(packed, plain)


def assert_generates_as(reference, tmp_path, **options):
    prompts = write_prompts(tmp_path / "prompts.jsonl", PROMPTS[:2])
    result = atoll.generate(**options, prompts=prompts, max_tokens=4, kernels="torch", dtype="float32", threads=1)
    for prompt, output in zip(PROMPTS, result["outputs"], strict=False):
        assert_greedy(reference, prompt, output["token_ids"])


def test_an_adapter_finds_its_quantized_base(nf4_twins, tmp_path):
    packed, plain = nf4_twins
    reference = peft_adapters.save_adapter(tmp_path / "adapter", plain)
    reference.peft_config["default"].base_model_name_or_path = str(packed)
    reference.save_pretrained(tmp_path / "adapter")
    assert_generates_as(reference, tmp_path, model=tmp_path / "adapter")


@pytest.mark.slow
@pytest.mark.parametrize("twins", ["nf4_twins", "gpt_oss_twins"])
def test_training_equals_the_expanded_twins_and_exports_plain_weights(twins, request, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": f"Say {n}", "completion": "ab" * n} for n in range(1, 5)])
    options = {"data": data, "lora": 2, "steps": 2, "batch": 2, "optimizer": "sgd", "lr": 0.1, "holdout": 1}
    packed, plain = request.getfixturevalue(twins)
    for folder in (packed, plain):
        atoll.train(model=folder, out=tmp_path / folder.name, **options, kernels="torch", dtype="float32", threads=1)
    assert "quantization_config" not in json.loads((tmp_path / "packed" / "model" / "config.json").read_text())
    adapters = [load_file(tmp_path / name / "adapter" / "adapter_model.safetensors") for name in ("packed", "plain")]
    torch.testing.assert_close(*adapters)
    merged, expected = (stock_model(tmp_path / name / "model") for name in ("packed", "plain"))
    # A quantized base is merged in bf16.
    torch.testing.assert_close(merged.state_dict(), expected.state_dict(), rtol=2**-7, atol=1e-3, check_dtype=False)
    assert_generates_as(expected, tmp_path, model=tmp_path / "packed")
