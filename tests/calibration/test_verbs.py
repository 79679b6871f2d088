"""`--quantize int4` through the verbs."""

import json

import pytest
from families import save_model
from served import write_prompts

import atoll
from atoll.calibration.folder import quantized_folder
from atoll.config.options import make
from atoll.config.sections import QuantizationOptions
from atoll.config.serve import EngineConfig
from atoll.config.train import EvalConfig
from atoll.core.device import pick_device
from atoll.net.files.server import file_info
from atoll.net.messages import FileOffer
from atoll.serving.workers import join_config
from atoll.training.evaluate import evaluate

pytestmark = pytest.mark.slow
EXACT = {"dtype": "float32", "threads": 1, "kernels": "torch"}


def evaluated(**options):
    return evaluate(make(EvalConfig, options))


@pytest.fixture(scope="module", params=["llama", "gpt2", "bloom"])
def folders(request, tmp_path_factory):
    """A model, and what the verbs should make of it. Bloom is served without the paged KV cache."""
    model = save_model(tmp_path_factory.mktemp("model"), request.param)
    return model, quantized_folder(model, QuantizationOptions(quantize="int4"), print, device=pick_device("auto"))


def test_eval_scores_the_quantized_model(folders, tmp_path):
    model, quantized = folders
    data = tmp_path / "data.txt"
    data.write_text("Four bits are enough for most weights. " * 4)
    loss = evaluated(model=model, data=data, quantize="int4", **EXACT)["loss"]
    assert loss == evaluated(model=quantized, data=data, **EXACT)["loss"]
    exact = evaluated(model=model, data=data, **EXACT)["loss"]
    assert loss != exact
    assert loss == pytest.approx(exact, rel=0.02)


def test_generate_runs_the_quantized_model_and_keys_its_file_by_it(folders, tmp_path):
    model, quantized = folders
    options = {"prompts": write_prompts(tmp_path / "prompts.jsonl"), "max_tokens": 4, **EXACT}
    out = tmp_path / "out.jsonl"
    outputs = atoll.generate(model=model, quantize="int4", out=out, **options)["outputs"]
    assert outputs == atoll.generate(model=quantized, **options)["outputs"]
    other = tmp_path / "other.jsonl"
    atoll.generate(model=model, quantize="int4", calibrate="none", out=other, **options)
    keys = [{json.loads(line)["key"] for line in path.read_text().splitlines()} for path in (out, other)]
    assert keys[0].isdisjoint(keys[1])


def test_a_joiner_with_its_own_copy_takes_the_servers_bits(folders, monkeypatch):
    model, quantized = folders
    offer = FileOffer("", {}, {name: file_info(path) for name, path in join_config.model_files(quantized).items()}, [])
    monkeypatch.setattr(join_config, "_fetch_model", lambda *_: quantized)
    assert join_config.obtain_model(EngineConfig(model=str(model)), offer, None, print) == quantized


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibrate": "none"}, "--calibrate has no meaning without --quantize int4"),
        ({"quantize": "int8", "quantize_size": "1MB"}, "--quantize-size has no meaning without --quantize int4"),
        ({"quantize": "int4", "calibrate": "none", "calibrate_tokens": 2048}, "does not work with --calibrate none"),
    ],
)
def test_options_that_would_do_nothing_are_refused(tmp_path, options, message):
    with pytest.raises(atoll.UserError, match=message):
        evaluated(model="tiny", **options)
    with pytest.raises(atoll.UserError, match=message):
        atoll.generate(model="tiny", prompts=write_prompts(tmp_path / "prompts.jsonl"), **options)
