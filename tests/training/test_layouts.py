"""Every layout gives one process's losses, gradient norms and weights."""

import pytest
from families import assert_same_weights, save_model
from results import assert_matches

import atoll

# SGD shows a wrong factor in any gradient, which AdamW would hide. The clip acts at every step.
STEPS = {"steps": 3, "batch": 7, "optimizer": "sgd", "lr": 0.5, "clip": 0.1, "weight_decay": 0.1, "holdout": 2}
FIVE = {
    "llama": {"num_key_value_heads": 1, "attention_bias": True, "mlp_bias": True},
    "mistral": {},
    "granite": {"tie_word_embeddings": True},
    "qwen3": {},
    "gemma2": {},
}


@pytest.fixture(scope="module")
def reference(recipe, tmp_path_factory):
    """The model's folder and one process's run."""
    known = {}

    def reference(family, blocks, **options):
        if (key := str((family, blocks, options))) not in known:
            folder = tmp_path_factory.mktemp(family)
            depth = {"num_hidden_layers": blocks} if blocks != 2 else {}
            model = save_model(folder / "start", family, **depth, **FIVE.get(family, {}))
            atoll.train(**{**recipe, **STEPS, "model": model, "out": folder / "run", **options})
            known[key] = model, folder / "run"
        return known[key]

    return reference


@pytest.fixture
def compare(reference, start, tmp_path):
    def compare(family, layout, blocks=2, shared=None, **options):
        model, alone = reference(family, blocks, **shared or {})
        process = start(**{**STEPS, "model": model, "layout": layout, **(shared or {}), **options}).wait()
        assert_matches(tmp_path / "run", alone)
        assert_same_weights(tmp_path / "run", alone, 2e-5)
        return process

    return compare


@pytest.mark.parametrize("layout", ["dp=2", "fsdp=2", "tp=2", "pp=2"])
def test_each_dimension(compare, layout):
    compare("llama", layout)
