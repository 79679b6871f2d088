"""`start_server` serves from a process of its own."""

import socket
from urllib.parse import urlsplit

import openai
import pytest
from served import PROMPTS

import atoll

pytestmark = pytest.mark.slow


def test_it_answers_as_generate_does_and_frees_its_port(model, monkeypatch):
    monkeypatch.setenv("ATOLL_API_KEY", "a-key-for-this-test-only")
    options = {"model": model, "dtype": "float32", "threads": 1}
    with atoll.start_server(**options) as server:
        client = openai.OpenAI(base_url=server.url, api_key=server.api_key, max_retries=0)
        reply = client.completions.create(model=server.model, prompt=PROMPTS[0], max_tokens=4, temperature=0)
        assert server.is_running
    assert not server.is_running
    server.stop()
    address = urlsplit(server.url)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((address.hostname, address.port))
    (expected,) = atoll.generate(prompts=PROMPTS[:1], max_tokens=4, temperature=0, **options)["outputs"]
    assert reply.choices[0].text == expected["text"]


def test_a_failure_to_start_is_raised_in_the_caller(model):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(atoll.UserError, match="is taken"):
        atoll.start_server(model=model, listen=f"127.0.0.1:{taken.getsockname()[1]}")
