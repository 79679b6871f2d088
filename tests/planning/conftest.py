import json

import pytest

LLAMA = {"model_type": "llama", "num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 131072}
SIZES = {"8b": (4096, 14336, 32, 32), "70b": (8192, 28672, 80, 64), "405b": (16384, 53248, 126, 128)}


@pytest.fixture(scope="session")
def llamas(tmp_path_factory):
    """Folders that hold a config and nothing else."""
    names, found = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"), {}
    for name, sizes in SIZES.items():
        found[name] = tmp_path_factory.mktemp(name)
        (found[name] / "config.json").write_text(json.dumps(LLAMA | dict(zip(names, sizes, strict=True))))
    return found


@pytest.fixture
def write(tmp_path):
    def write(name, text):
        (tmp_path / name).write_bytes(text.encode())
        return tmp_path / name

    return write
