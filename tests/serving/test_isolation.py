"""No request ends the server, or keeps other clients waiting."""

import json
import re
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Literal

import psutil
import pydantic
import pytest
from fuzzed_requests import chained, nested, optional_properties
from processes import until
from resident import needs_proc
from served import END, PROMPTS, TOKENIZER, Server, assert_greedy, ids_of, recite, stock_model
from serving_faults import fail_decoding, fail_forward, fail_sampling, small_output_budget

from atoll.core.errors import AtollError
from atoll.serving.sampling import grammar

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def server(family, tmp_path_factory):
    log = tmp_path_factory.mktemp("server") / "log"
    started = Server(log, [recite], model=family(), context=2000, max_running=8, max_requests=32)
    yield started.ready()
    errors = started.errors
    started.end()
    assert "Traceback" not in errors


def ask(server, schema, text="Hello", **fields):
    format = {"type": "json_schema", "json_schema": {"schema": schema}}
    body = {"messages": [{"role": "user", "content": text}], "response_format": format, "max_tokens": 20}
    return server.http.post("/v1/chat/completions", json=body | fields)


def post_and_do_not_read(server, path, body):
    host, port = server.address.split(":")
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.connect((host, int(port)))
    content = json.dumps(body)
    head = f"POST {path} HTTP/1.1\r\nhost: {server.address}\r\nconnection: close\r\ncontent-length: {len(content)}"
    connection.sendall(f"{head}\r\n\r\n{content}".encode())
    return connection


def grammar_processes(server):
    """The fork server comes first."""
    children = psutil.Process(server.process.pid).children(recursive=True)
    return [child for child in children if child.status() != psutil.STATUS_ZOMBIE]


def with_shortcuts(count):
    """Each definition is one reference from the root, yet a compiler that goes depth first follows the whole chain."""
    schema = chained(count, lambda next: {"type": "object", "properties": {"a": next}})
    return {"$defs": schema["$defs"], "anyOf": [{"$ref": f"#/$defs/d{n}"} for n in range(count)]}


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        (chained(1000), "chain of more than 256"),
        (chained(1000, lambda next: {"type": "object", "properties": {"a": next}}), "chain of more than 256"),
        (with_shortcuts(5000), "Simplify it"),
        (nested(400), "nested more than 100"),
        ({"enum": ["x" * 100] * 30_000}, "longer than"),
        ({"type": "string", "pattern": "^(a{1000}){1000}$"}, "cannot be followed"),
        (optional_properties(1000), "cannot be followed"),
        pytest.param(optional_properties(5000), "cannot be followed", marks=pytest.mark.slow),
    ],
    ids=["references", "objects", "stack overflow", "nesting", "enum", "regex", "1000 optional", "5000 optional"],
)
def test_a_schema_beyond_the_limits_gets_400_and_the_server_lives(server, schema, words):
    reply = ask(server, schema, n=2, temperature=0, logit_bias={str(TOKENIZER.encode("}")[0]): -100})
    assert reply.status_code == 400 and words in reply.json()["error"]["message"]
    assert ask(server, {"const": 7}).json()["choices"][0]["message"]["content"] == "7"


def test_a_tools_schema_has_the_same_limits(server):
    tools = [{"type": "function", "function": {"name": "f", "parameters": chained(1000)}}]
    reply = server.http.post(
        "/v1/chat/completions", json={"messages": HELLO, "tools": tools, "tool_choice": "required"}
    )
    assert reply.status_code == 400 and "chain of more than 256" in reply.text


class Node(pydantic.BaseModel):
    name: Annotated[str, pydantic.Field(pattern="^[a-z]+$", max_length=20)]
    kind: Literal["file", "folder"]
    children: list["Node"]


def test_large_and_recursive_pydantic_models_are_followed(server):
    parts = [pydantic.create_model(f"Part{n}", size=(int, ...), tree=(Node | None, None)) for n in range(300)]
    whole = pydantic.create_model("Whole", **{f"part{n}": (part | None, None) for n, part in enumerate(parts)})
    tree = {"name": "a", "kind": "folder", "children": [{"name": "b", "kind": "file", "children": []}]}
    text = json.dumps({"part7": {"size": 3, "tree": tree}, "part299": None})
    (choice,) = ask(server, whole.model_json_schema(), f"[[{text}]]", max_tokens=300, temperature=0).json()["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == (text, "stop")


def test_a_schema_that_ends_with_the_last_token_finishes_with_stop(server):
    reasons = [ask(server, {"const": "ab"}, max_tokens=n).json()["choices"][0]["finish_reason"] for n in (3, 4)]
    assert reasons == ["length", "stop"]


def test_a_grammar_that_hangs_and_dies_costs_its_own_client_alone(server):
    assert ask(server, {"const": 1}).status_code == 200
    before = set(grammar_processes(server))
    schema = {"type": "string", "minLength": 1800}
    assert ask(server, schema).status_code == 200
    (process,) = set(grammar_processes(server)) - before
    process.suspend()
    with ThreadPoolExecutor(1) as pool:
        try:
            hanging = pool.submit(ask, server, schema)
            until(lambda: server.metric("running") == 1)
            assert server.complete("a")["usage"]["completion_tokens"] == 16
            assert ask(server, {"const": 2}).status_code == 200
            assert not hanging.done()
        finally:
            process.kill()
    assert hanging.result().status_code == 400
    assert ask(server, schema).status_code == 200
    server.until_idle()


def test_grammar_processes_are_few_and_come_back_and_end_with_the_server(serve):
    server = serve().ready()
    for number in range(20):
        assert ask(server, {"const": number}).status_code == 200
    until(lambda: len(grammar_processes(server)) <= 10)
    (fork_server,) = psutil.Process(server.process.pid).children()
    fork_server.kill()
    until(lambda: fork_server.status() == psutil.STATUS_ZOMBIE)
    assert ask(server, {"const": "again"}).status_code == 200
    processes = grammar_processes(server)
    server.end()
    until(lambda: not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in processes))


@pytest.mark.slow
def test_a_schema_is_followed_across_a_hand_over_from_prefill_to_decode(serve):
    server = serve(layout="dp=2", prefill_workers=1).ready()
    for value in (7, "Oslo"):
        (choice,) = ask(server, {"const": value}).json()["choices"]
        assert (json.loads(choice["message"]["content"]), choice["finish_reason"]) == (value, "stop")
    assert server.metric("handed_over_bytes_total")


def test_a_grammar_waits_while_too_many_others_are_in_use(monkeypatch):
    monkeypatch.setattr(grammar, "MAX_GRAMMARS", 1)
    grammars = grammar.Grammars(TOKENIZER, len(TOKENIZER), [END])
    first, second = (grammars.grammar_of({"const": text}) for text in ("ab", "cd"))
    matcher = grammars.matcher(first, [])
    assert grammars.matcher(second, []) is None
    matcher.close()
    resumed = grammars.matcher(second, TOKENIZER.encode('"c'))
    assert grammar.token_mask(resumed.state.result()).nonzero().flatten().tolist() == TOKENIZER.encode("d")


def test_a_request_that_fills_the_queue_leaves_room_for_others(server):
    body = {"prompt": "a", "n": 32, "max_tokens": 1990, "ignore_eos": True}
    with post_and_do_not_read(server, "/v1/completions", body):
        until(lambda: server.metric("running") == 8)
        assert server.complete("b")["usage"]["completion_tokens"] == 16
        assert server.metric("waiting") >= 24  # None of the 32 has had to end for it.
    server.until_idle()


@pytest.mark.parametrize("fault", [fail_forward, fail_sampling])
def test_an_exception_in_a_pass_fails_that_request_alone(serve, family, fault):
    server = serve([fault], speculate=2).ready()
    with ThreadPoolExecutor(1) as pool:
        beside = pool.submit(server.complete, PROMPTS[-1], max_tokens=300, logprobs=0)
        until(lambda: server.metric("passes_total"))
        reply = server.http.post("/v1/completions", json={"prompt": PROMPTS[2] + "!"})
        assert reply.status_code == 500 and "planted" in reply.json()["error"]["message"]
    assert_greedy(stock_model(family()), PROMPTS[-1], ids_of(beside.result()["choices"][0]))
    # The failed prompt's pages were put in the prefix cache when it was scheduled, and never written.
    assert_greedy(stock_model(family()), PROMPTS[2], ids_of(server.complete(PROMPTS[2], logprobs=0)["choices"][0]))
    server.assert_matches(stock_model(family()))
    server.until_idle()


@pytest.mark.slow
def test_an_exception_in_a_pass_over_several_ranks_restarts_the_replica(serve, family):
    server = serve([fail_forward], layout="tp=2").ready()
    assert server.http.post("/v1/completions", json={"prompt": "a!"}).status_code == 500
    until(lambda: server.http.get("/health").status_code == 200)
    server.assert_matches(stock_model(family()))


def test_generate_names_the_prompt_on_which_the_model_fails(generate, monkeypatch, tmp_path):
    fail_forward(monkeypatch.setattr)
    (prompts := tmp_path / "prompts.txt").write_text("fine\nbad!\n")
    with pytest.raises(AtollError, match=r"line 2.*planted"):
        generate(prompts=prompts)


def test_an_exception_in_making_text_fails_that_request_alone(serve):
    server = serve([fail_decoding]).ready()
    assert server.http.post("/v1/completions", json={"prompt": "a", "stop": "x"}).status_code == 500
    assert server.complete("a")["usage"]["completion_tokens"] == 16
    server.until_idle()


@pytest.mark.parametrize(("written", "meant"), [(20.0, 20), (-1, 0)])
def test_top_k_in_generation_config_may_be_a_float_or_negative(generate, family, tmp_path, written, meant):
    folder = shutil.copytree(family(), tmp_path / "model")
    outputs = []
    for top_k in (written, meant):
        (folder / "generation_config.json").write_text(json.dumps({"do_sample": True, "top_k": top_k}))
        outputs.append(generate(model=folder, temperature=1.0, max_tokens=8)["outputs"])
    assert outputs[0] == outputs[1]


def peak_bytes(server):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1]) << 10


@pytest.mark.slow
@needs_proc
def test_the_memory_ceiling_holds_for_a_million_logprobs(serve):
    server = serve(memory="650MB").ready()
    body = {"messages": HELLO, "n": 128, "logprobs": True, "top_logprobs": 20, "max_tokens": 400, "ignore_eos": True}
    reply = server.http.post("/v1/chat/completions", json=body, timeout=600)
    assert reply.status_code == 200 and reply.content.count(b'"logprob"') == 128 * 400 * 21
    assert peak_bytes(server) < 650e6


def test_output_that_piles_up_ends_its_own_request(serve):
    server = serve([small_output_budget]).ready()
    body = {"messages": HELLO, "n": 16, "logprobs": True, "top_logprobs": 20, "ignore_eos": True}
    whole = server.http.post("/v1/chat/completions", json=body)
    assert (whole.status_code, whole.json()["error"]["code"]) == (400, "response_too_large")
    server.until_idle()
    passes = server.metric("passes_total")
    with post_and_do_not_read(server, "/v1/chat/completions", body | {"stream": True}) as connection:
        until(lambda: server.metric("passes_total") > passes)
        server.until_idle()
        assert server.complete("a", logprobs=20)["usage"]["completion_tokens"] == 16
        with connection.makefile("rb") as stream:
            assert b"response_too_large" in stream.read()[-500:]


def test_a_message_of_very_many_parts_is_refused_before_they_are_read(server):
    reply = server.http.post("/v1/chat/completions", json={"messages": [{"role": "user", "content": [""] * 60_000}]})
    assert reply.status_code == 400 and "50,000 parts" in reply.text


def test_a_tool_of_very_many_values_is_refused_before_it_is_rendered(server):
    tools = [{"name": "f", "parameters": {"enum": [0] * 400_001}}]
    reply = server.http.post(
        "/v1/chat/completions", json={"messages": [{"role": "user", "content": "a"}], "tools": tools}
    )
    assert reply.status_code == 400 and "400,000 values" in reply.text


def test_bytes_that_never_make_a_character_are_streamed_as_they_come(server):
    stray = TOKENIZER.encode("é")[1]
    body = {"prompt": "a", "logit_bias": {str(stray): 100}, "max_tokens": 300, "stream": True}
    events = server.http.post("/v1/completions", json=body).text.split("\n\n")[:-2]
    choices = [json.loads(event.removeprefix("data: "))["choices"][0] for event in events]
    assert "".join(choice["text"] for choice in choices) == "\ufffd" * 300


@pytest.mark.parametrize(
    "content",
    [
        b'{"messages": [{"role": "user", "content": "a"}], "temperature": NaN}',
        b'{"messages": [{"role": "user", "content": "a"}], "temperature": 1e999}',
        b'{"messages": [{"role": "user", "content": %s}]}' % (b"[" * 900 + b"]" * 900),
        b'{"messages": [{"role": "function_call", "content": %s}]}' % (b"[" * 900 + b"]" * 900),
        b'{"messages": [{"role": "user", "content": "a"}], "tools": [%s]}' % (b'{"a":' * 900 + b"1" + b"}" * 900),
        b'{"messages": [{"role": "assistant", "function_call": {"name": "f", "arguments": "{\\"\\\\ud800\\": 1}"}}]}',
        b'{"messages": [{"role": "user", "content": "a"}], "logit_bias": {"\\udc00": 1}}',
        b'{"messages": [{%s}]}' % b",".join(b'"%d":0' % n for n in range(600_000)),
    ],
    ids=["nan", "infinity", "deep content", "deep call", "deep tool", "surrogate", "surrogate key", "many keys"],
)
def test_odd_json_is_refused(server, content):
    reply = server.http.post("/v1/chat/completions", content=content)
    assert reply.status_code in (400, 413) and reply.json()["error"]["message"]
