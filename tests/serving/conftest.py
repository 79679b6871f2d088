import shutil
from functools import cache
from pathlib import Path

import pytest
from families import save_model
from served import TOKENIZER, Server, write_prompts

import atoll


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """The folder of a tiny model. The Llama has tied embeddings, and its file holds no head."""
    return cache(lambda name="llama", **changes: save_model(tmp_path_factory.mktemp(name), name, **changes))


@pytest.fixture
def generate(family, tmp_path):
    def generate(**options):
        usual = {"model": family(), "prompts": write_prompts(tmp_path / "usual.jsonl"), "max_tokens": 24}
        return atoll.generate(**usual | {"dtype": "float32", "threads": 1, "ignore_eos": True} | options)

    return generate


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """Files that version 1 of `generate` wrote. Their keys are for a model folder with no weights, so that passes."""
    monkeypatch.setattr("atoll.models.loading.source.require_weights", lambda folder: folder)
    folder = shutil.copytree(Path(__file__).parent / "stored", tmp_path / "stored")
    TOKENIZER.save_pretrained(folder / "model")
    return folder


@pytest.fixture
def serve(family, tmp_path):
    started = []

    def serve(prepare=(), environment=None, **options):
        options = options if "join" in options else {"model": family(), **options}
        started.append(Server(tmp_path / f"log{len(started)}", prepare, environment, **options))
        return started[-1]

    yield serve
    for server in started:
        server.end()
