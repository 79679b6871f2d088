"""Serving, training and planning read one context length from a config."""

import json

import pytest
from families import save_model
from transformers import AutoConfig

from atoll.config.serve import EngineConfig
from atoll.config.train import EvalConfig
from atoll.models.loading.context_length import context_length
from atoll.planning.inspection import inspect_model
from atoll.serving.model_info import ModelInfo
from atoll.training.job import open_inputs

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        ({}, 80),
        ({"rope_scaling": YARN}, 256),
        ({"rope_parameters": YARN}, 256),
        ({"rope_scaling": {"type": "yarn", "factor": 4.0}}, 320),
        ({"rope_scaling": YARN, "max_position_embeddings": 256}, 256),
        ({"rope_scaling": YARN, "max_position_embeddings": 300}, 300),
    ],
)
def test_yarn_added_to_the_config_gives_the_longer_context(edit, expected, tmp_path):
    path = save_model(tmp_path, "qwen3", max_position_embeddings=80) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | edit))
    assert ModelInfo(EngineConfig(), tmp_path).context == expected
    assert open_inputs(EvalConfig(model=str(tmp_path), seq_len=expected)).num_positions == expected
    assert inspect_model(str(tmp_path), False).max_positions == expected


def test_other_ways_to_state_a_context():
    text = {"max_position_embeddings": 64, "rope_scaling": dict(YARN)}
    assert context_length(AutoConfig.for_model("gemma3", text_config=text)) == 256
    assert context_length(AutoConfig.for_model("mpt", max_seq_len=96)) == 96
    assert context_length(AutoConfig.for_model("mamba")) is None
    longrope = {"rope_type": "longrope", "short_factor": [1.0] * 48, "long_factor": [2.0] * 48}
    phi = AutoConfig.for_model("phi3", max_position_embeddings=8192, rope_parameters=longrope)
    assert (context_length(phi), context_length(phi, fixed_rope=True)) == (8192, 4096)
