from functools import cache

import pytest
from families import save_model
from served import Server, write_prompts

import atoll


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """The folder of a tiny model. The Llama has tied embeddings, and its file holds no head."""
    return cache(lambda name="llama", **changes: save_model(tmp_path_factory.mktemp(name), name, **changes))


@pytest.fixture
def generate(family, tmp_path):
    def generate(**options):
        usual = {"model": family(), "prompts": write_prompts(tmp_path / "usual.jsonl"), "max_tokens": 24}
        return atoll.generate(**usual | {"dtype": "float32", "threads": 2, "ignore_eos": True} | options)

    return generate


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
