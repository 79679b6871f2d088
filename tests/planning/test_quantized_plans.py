"""Plans for weights that are quantized, or will be."""

import json

import pytest
from families import save_model
from gguf_models import save_gguf, writable_model
from quantized import quantized_twins

import atoll
from atoll.kernels.quantized.block_types import Q4_0
from atoll.planning.read_model import read_shape
from atoll.quantization.rounding import quantize


def test_qlora_fits_a_card_that_lora_does_not(llamas):
    options = {"model": llamas["70b"], "hardware": "h100", "devices": 1, "lora": 16, "steps": 10, "seq_len": 512}
    with pytest.raises(atoll.UserError, match="short"):
        atoll.plan(**options)
    assert "--quantize int4" in atoll.plan(quantize="int4", **options)["plans"][0]["command"]


def test_a_quantized_model_is_planned_at_the_size_of_its_files(tmp_path):
    model = save_model(tmp_path / "model", hidden_size=128, head_dim=32, intermediate_size=256)
    packed, expanded = quantized_twins(model, tmp_path)
    assert read_shape(str(packed), False).quantized_itemsize == pytest.approx(4.5 / 8, rel=0.05)
    assert read_shape(str(expanded), False).quantized_itemsize is None


def test_a_gguf_file_of_any_size_is_planned_for_qlora(tmp_path, monkeypatch):
    monkeypatch.setattr("atoll.planning.read_model._MAX_CONFIG_BYTES", 10_000)
    model = writable_model()
    tensors = {name: quantize(each, Q4_0) if each.ndim > 1 else each for name, each in model.state_dict().items()}
    path = save_gguf(tmp_path / "model.gguf", model, tensors)
    result = atoll.plan(model=path, hardware="h100", devices=1, steps=10, seq_len=32)
    assert "--lora 16" in result["plans"][0]["command"]
    assert not any("give --model" in note for note in result["notes"])


def test_a_prequantized_model_is_planned_from_its_config_before_its_weights_are_downloaded(llamas, tmp_path):
    config = json.loads((llamas["70b"] / "config.json").read_bytes())
    config["quantization_config"] = {"quant_method": "gptq", "bits": 4}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert 4 < 8 * read_shape(str(tmp_path), False).quantized_itemsize < 5
