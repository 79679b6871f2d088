"""The server in a real process, through the official client and raw HTTP."""

import asyncio
import json
import random
import shutil
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
from processes import free_address, until
from served import (
    END,
    PROMPTS,
    TOKENIZER,
    Server,
    assert_greedy,
    fail_on_long_prompts,
    ids_of,
    recite,
    save_adapter,
    slow_passes,
    stock_log_p,
    stock_model,
)
from tokenizers.processors import TemplateProcessing

from atoll.models.loading.presets import byte_tokenizer
from atoll.serving.api.metrics import PHASES

WEATHER = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": WEATHER}} for name in ("weather", "time")]


@pytest.fixture(scope="module")
def server(family, tmp_path_factory):
    started = Server(tmp_path_factory.mktemp("server") / "log", [recite], model=family(), context=1500, max_body="1MB")
    yield started.ready()
    errors = started.errors
    started.end()
    assert "Traceback" not in errors


@pytest.fixture
def chat(server):
    """It asks whole and streamed, checks that the two agree, and returns the first choice and the chunks."""

    def chat(content, **fields):
        fields = {
            "model": "m",
            "messages": [{"role": "user", "content": content}],
            "temperature": 0,
            "max_tokens": 200,
        } | fields
        whole = server.client().chat.completions.create(**fields)
        chunks = list(
            server.client().chat.completions.create(**fields, stream=True, stream_options={"include_usage": True})
        )
        choice, (*parts, last) = whole.choices[0], chunks
        assert "".join(part.choices[0].delta.content or "" for part in parts) == (choice.message.content or "")
        assert [part.choices[0].finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
        assert parts[0].choices[0].delta.role == "assistant" and not any(part.usage for part in parts)
        assert last.choices == [] and last.usage.total_tokens == whole.usage.total_tokens
        choice.usage = whole.usage
        return choice, [part.choices[0] for part in parts]

    return chat


@pytest.mark.parametrize("name", ["llama", "qwen3", "granite", "gemma2", "gpt2", "mixtral", "lfm2"])
def test_log_probabilities_are_the_stock_models(serve, family, name):
    serve(model=family(name), batch_tokens=50, max_running=9).ready().assert_matches(stock_model(family(name)))


def test_chat_log_probabilities_and_models(server, family, chat):
    choice, parts = chat("Hello", max_tokens=5, logprobs=True, top_logprobs=3)
    ids = TOKENIZER.encode("<|start|>user\nHello<|end|><|start|>assistant\n")
    wanted = stock_log_p(stock_model(family()), ids)[-1].topk(3).values
    first, *_ = entries = choice.logprobs.content
    torch.testing.assert_close(torch.tensor([top.logprob for top in first.top_logprobs]), wanted)
    assert bytes(b for entry in entries for b in entry.bytes).decode(errors="replace") == choice.message.content
    assert [entry.bytes for part in parts for entry in part.logprobs.content] == [entry.bytes for entry in entries]
    assert [model.id for model in server.client().models.list()] == [server.client().models.retrieve("m").id] == ["m"]


def test_the_clients_own_sum_of_a_stream_has_each_score_once(server):
    with server.client().chat.completions.stream(
        model="m", messages=HELLO, n=2, logprobs=True, max_tokens=4, seed=0
    ) as stream:
        stream.until_done()
    assert [len(choice.logprobs.content) for choice in stream.current_completion_snapshot.choices] == [4, 4]


def test_a_whole_context_can_be_scored_but_not_without_end(server):
    fields = {"prompt": "a" * 1500, "max_tokens": 0, "echo": True, "logprobs": 20}
    assert len(server.complete(**fields)["choices"][0]["logprobs"]["tokens"]) == 1500
    assert server.http.post("/v1/completions", json=fields | {"n": 64}).status_code == 400


def test_a_stock_model_that_fails_on_one_request_goes_on(serve, family):
    server = serve([fail_on_long_prompts], model=family("mamba")).ready()
    assert server.http.post("/v1/completions", json={"prompt": "a" * 39}).status_code == 500
    assert server.complete("a", temperature=0)["usage"]["completion_tokens"] == 16


def test_no_part_of_a_stop_string_is_streamed(chat):
    choice, _ = chat("[[a red hen, a red fox, an owl]]", stop=["red fox"])
    assert (choice.message.content, choice.finish_reason) == ("a red hen, a ", "stop")
    choice, _ = chat("[[a red fox]]", stop="red fox", max_tokens=5)
    assert (choice.message.content, choice.finish_reason) == ("a red", "length")


def test_characters_of_several_tokens_arrive_whole(chat):
    assert [part.delta.content for part in chat("[[🦊 狐]]")[1]] == ["", "🦊", " ", "狐", ""]


def test_a_stream_ends_with_done_and_parts_count_as_text(server, chat):
    assert server.http.post("/v1/completions", json={"prompt": "a", "stream": True}).text.endswith(
        "\n\ndata: [DONE]\n\n"
    )
    plain, parts = (chat(content, max_tokens=9)[0] for content in ("Hello", [{"type": "text", "text": "Hello"}]))
    assert (plain.message.content, plain.usage.prompt_tokens) == (parts.message.content, parts.usage.prompt_tokens)


def test_seeded_choices_differ_and_repeat_beside_other_requests(server):
    def ask(seed):
        return server.complete(PROMPTS[2], n=3, seed=seed, temperature=1, max_tokens=30)

    alone = ask(7)
    assert len({choice["text"] for choice in alone["choices"]}) == 3
    assert (alone["usage"]["prompt_tokens"], alone["usage"]["completion_tokens"]) == (80, 90)
    with ThreadPoolExecutor(6) as pool:
        again, *others = pool.map(ask, [7, 8, None, None, None, None])
    assert again["choices"] == alone["choices"] and again["usage"]["prompt_tokens_details"]["cached_tokens"] == 64
    assert len({reply["choices"][0]["text"] for reply in (again, *others)}) == 6


def test_penalties_and_biases_reach_the_sampler(server):
    assert server.complete("a", logit_bias={str(TOKENIZER.encode("q")[0]): 100})["choices"][0]["text"] == "q" * 16
    plain, varied = (
        ids_of(server.complete("a", max_tokens=60, logprobs=0, presence_penalty=p)["choices"][0]) for p in (0, 2)
    )
    assert len(set(plain)) < len(set(varied))


@pytest.mark.parametrize("stream", [False, True])
def test_a_long_prompt_is_refused_with_both_sizes(server, chat, stream):
    with pytest.raises(openai.BadRequestError, match=r"1600 tokens.*1500") as refusal:
        server.client().completions.create(model="m", prompt="x" * 1600, stream=stream)
    assert refusal.value.code == "context_length_exceeded"
    choice, _ = chat("[[long enough]]", max_completion_tokens=3)
    assert (choice.usage.completion_tokens, choice.finish_reason) == (3, "length")
    assert server.complete("x" * 1495, max_tokens=10**30)["usage"]["total_tokens"] == 1500


HELLO = [{"role": "user", "content": "Hello"}]
BAD = [
    (b"{nope", 400, "not JSON"),
    (b"[" * 100_000, 400, "not JSON"),
    (b"[]", 400, "JSON object"),
    (b"[" + b"[]," * 300_000 + b"[]]", 413, "brackets"),
    ({"messages": HELLO, "logit_bias": dict.fromkeys(map(str, range(30_000)), "")}, 400, "entries"),
    ({"messages": HELLO, "functions": [{"name": "f"}]}, 400, "functions"),
    *(
        ({"messages": HELLO, "response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}, 400, words)
        for schema, words in (({"$ref": "#"}, "cannot be followed"), ({"const": "a<|end|>"}, "special token"))
    ),
    (b'{"messages": [{"role": "user", "content": "\\ud800"}]}', 400, "not JSON"),
    (b" " * 1_000_001, 413, "1MB"),
    ({"messages": "Hello"}, 400, "messages"),
    ({"messages": [{"role": "king", "content": "Hello"}]}, 400, "unknown role"),
    ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, 400, "only text parts"),
    ({"messages": HELLO, "model": "other"}, 404, "This server has m"),
    ({"messages": HELLO, "temperature": -1}, 400, "temperature"),
    ({"messages": HELLO, "n": 10**6}, 400, "n:"),
    ({"messages": HELLO, "logit_bias": {"999": 1}}, 400, "logit_bias"),
    ({"messages": HELLO, "tools": [{"function": 1}]}, 400, "Each tool"),
    ({"messages": HELLO, "tool_choice": "required"}, 400, "tool_choice"),
    (
        {"messages": HELLO, "response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 1}}}},
        400,
        "schema",
    ),
]


@pytest.mark.parametrize(("body", "status", "words"), BAD, ids=lambda value: str(value)[-25:])
def test_bad_requests_get_an_error_object(server, body, status, words):
    reply = server.http.post("/v1/chat/completions", content=body if isinstance(body, bytes) else json.dumps(body))
    assert (reply.status_code, set(reply.json()["error"])) == (status, {"message", "type", "param", "code"})
    assert words in reply.json()["error"]["message"]


def test_nulls_count_as_absent_and_other_refusals_have_the_same_form(server):
    nulls = dict.fromkeys(["model", "stop", "n", "seed", "tools", "stream", "stream_options", "logit_bias", "top_p"])
    assert (
        server.http.post("/v1/chat/completions", json={"messages": HELLO, "max_tokens": 2, **nulls}).status_code == 200
    )
    assert "error" in server.http.get("/v1/nothing").json()
    assert server.http.post("/v1/completions", content=iter([b" " * 600_000] * 2)).status_code == 413
    assert server.http.post("/v1/completions", json={"prompt": "a"}, headers={"origin": "null"}).status_code == 403
    for prompt in ("", [], [999], [[]], [1, "a"]):
        assert server.http.post("/v1/completions", json={"prompt": prompt}).status_code == 400


def test_tool_calls_arrive_as_such(chat):
    calls = [{"name": "weather", "arguments": {"city": "Oslo"}}, {"name": "time", "arguments": {}}]
    text = "\n".join(f"<tool_call>\n{json.dumps(call)}\n</tool_call>" for call in calls)
    choice, parts = chat(f"[[I will look.\n{text}]]", tools=TOOLS)
    assert (choice.message.content, choice.finish_reason) == ("I will look.", "tool_calls")
    found = [call.function for call in choice.message.tool_calls]
    assert [{"name": each.name, "arguments": json.loads(each.arguments)} for each in found] == calls
    deltas = [call for part in parts for call in part.delta.tool_calls or []]
    for index, function in enumerate(found):
        assert "".join(call.function.arguments for call in deltas if call.index == index) == function.arguments
    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "[[It rains.]]"}
    answer, _ = chat("", messages=[*HELLO, choice.message.model_dump(), result], tools=TOOLS)
    assert (answer.message.content, answer.finish_reason) == ("It rains.", "stop")
    assert chat(f"[[{text}]]", tools=TOOLS, tool_choice="none")[0].message.content == text


@pytest.mark.parametrize("tool_choice", ["required", {"type": "function", "function": {"name": "time"}}])
def test_a_random_model_can_be_made_to_call_a_tool(chat, tool_choice):
    parameters = {"type": "object", "properties": {"at": {"$ref": "#/$defs/place"}}, "$defs": {"place": WEATHER}}
    tools = [
        {
            "type": "function",
            "function": {
                "name": "time",
                "parameters": parameters | {"required": ["at"], "additionalProperties": False},
            },
        }
    ]
    tools += [] if tool_choice == "required" else TOOLS[:1]
    choice, _ = chat("Hello", tools=tools, tool_choice=tool_choice, parallel_tool_calls=False)
    (call,) = choice.message.tool_calls
    assert choice.message.content is None and call.function.name == "time"
    assert json.loads(call.function.arguments)["at"]["city"] in ("Oslo", "Lima")


def test_a_random_model_follows_a_schema(server):
    schema = {"type": "array", "items": WEATHER, "minItems": 2, "maxItems": 3}
    format = {"type": "json_schema", "json_schema": {"name": "cities", "schema": schema}}
    for choice in (
        server.client().chat.completions.create(model="m", messages=HELLO, response_format=format, n=8).choices
    ):
        rows = json.loads(choice.message.content)
        assert choice.finish_reason == "stop" and len(rows) in (2, 3)
        assert all(row in ({"city": "Oslo"}, {"city": "Lima"}) for row in rows)


def test_there_is_one_bos_when_template_and_tokenizer_both_add_it(serve, family, tmp_path):
    folder, tokenizer = shutil.copytree(family(), tmp_path / "model"), byte_tokenizer()
    tokenizer.bos_token = "<|start|>"
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<|start|> $A", special_tokens=[("<|start|>", 256)])
    tokenizer.chat_template = "{{ bos_token }}{% for m in messages %}{{ m.content }}<|end|>{% endfor %}"
    tokenizer.save_pretrained(folder)
    server, ids = serve(model=folder).ready(), [256, *TOKENIZER.encode("Hello"), END]
    assert server.client().chat.completions.create(model="m", messages=HELLO, max_tokens=1).usage.prompt_tokens == len(
        ids
    )
    for prompt in ("Hello<|end|>", "<|start|>Hello<|end|>"):
        assert ids_of(server.complete(prompt, max_tokens=0, echo=True, logprobs=0)["choices"][0]) == ids


def post(server, **fields):
    """A request on a connection of its own, which the test can drop."""
    body, (host, port) = (
        json.dumps({"prompt": "a", "max_tokens": 2000, "ignore_eos": True} | fields),
        server.address.split(":"),
    )
    connection = socket.create_connection((host, int(port)))
    connection.sendall(
        f"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode()
    )
    return connection


def test_a_full_queue_is_refused_and_clients_that_leave_free_their_places(serve):
    server = serve([slow_passes(0.02)], max_running=2, max_requests=3).ready()
    clients = [post(server, stream=True), post(server)]
    until(lambda: server.metric("running") == 2)
    queued = post(server)
    until(lambda: server.metric("waiting") == 1)
    with pytest.raises(openai.RateLimitError):
        server.client().completions.create(model="m", prompt="a")
    queued.close()
    until(lambda: server.metric("waiting") == 0)
    before = server.metric("passes_total")
    for client in clients:
        client.close()
    server.until_idle()
    assert server.metric("passes_total") < before + 20 and server.metric("requests_total", outcome="cancelled") == 3


def test_a_delay_shows_in_its_own_phase_and_the_phases_add_up(serve):
    """Each request waits 0.3 s in prefill and 0.6 s in decode, and one of them waits in the queue for the other.

    Load can only lengthen a phase. The phases add up, so a delay that is counted in the wrong one leaves its own short.
    """
    server = serve([slow_passes(0.3)], max_running=1).ready()
    blocker = post(server)  # It holds the only place until both have arrived. A cancelled request counts in no phase.
    until(lambda: server.metric("running") == 1)
    started = time.monotonic()
    with ThreadPoolExecutor(2) as pool:
        replies = pool.map(lambda prompt: server.complete(prompt, max_tokens=3), "ab")
        until(lambda: server.metric("waiting") == 2)
        blocker.close()
        list(replies)
    until(lambda: server.metric("request_seconds_count") == 2)
    elapsed_s = time.monotonic() - started
    seconds = {phase: server.metric("request_phase_seconds_sum", phase=phase) for phase in PHASES}
    assert sum(seconds.values()) == pytest.approx(server.metric("request_seconds_sum"))
    assert sum(seconds.values()) <= 2 * elapsed_s
    assert min(seconds.values()) >= 0
    assert seconds["queue"] >= 0.9
    assert seconds["prefill"] >= 0.6
    assert seconds["decode"] > 1.1
    assert server.metric("pass_phase_seconds_total", phase="forward") >= 1.8


def test_adapters_come_and_go_while_answers_are_under_way(serve, family, tmp_path):
    models = {
        name: save_adapter(tmp_path / name, family(), seed, use_rslora=bool(seed)) for seed, name in enumerate("ab")
    }
    server = serve([slow_passes(0.01)], adapters=f"style={tmp_path / 'a'}").ready()

    def load(path, name="style"):
        return server.http.post("/v1/load_lora_adapter", json={"lora_name": name, "lora_path": str(path)})

    with ThreadPoolExecutor(2) as pool:
        early = [pool.submit(server.complete, PROMPTS[0], model=m, max_tokens=150, logprobs=0) for m in ("m", "style")]
        until(lambda: server.metric("running") == 2)
        assert load(tmp_path / "b").status_code == 200 and not early[1].done()
        server.assert_matches(models["b"], model="style")
    for model, reply in zip([stock_model(family()), models["a"]], early, strict=True):
        assert_greedy(model, PROMPTS[0], ids_of(reply.result()["choices"][0]))
    save_adapter(tmp_path / "other", family(hidden_size=64))
    save_adapter(tmp_path / "dora", family(), use_dora=True)
    for name, words in (("other", "another shape"), ("dora", "--model"), ("none", "not an adapter")):
        assert words in load(tmp_path / name, name).json()["error"]["message"]
    assert [model.id for model in server.client().models.list()] == ["m", "style"]
    server.http.post("/v1/unload_lora_adapter", json={"lora_name": "style"})
    with pytest.raises(openai.NotFoundError):
        server.client().completions.create(model="style", prompt="a")


def test_the_token_is_the_key_if_no_other_is_set(serve):
    server = serve(environment={"ATOLL_TOKEN": "a secret, with a comma"}).ready()
    with pytest.raises(openai.AuthenticationError):
        server.client("wrong").models.list()
    assert server.client("a secret, with a comma").models.list().data
    assert (server.http.get("/metrics").status_code, server.http.get("/health").status_code) == (401, 200)
    assert "is taken" in serve(listen=server.address).wait(2).errors


@pytest.mark.parametrize("drain_seconds", [60, 0.2])
def test_sigterm_lets_answers_end_or_ends_them_with_an_error(serve, drain_seconds):
    server = serve([slow_passes(0.02)], drain_seconds=drain_seconds, listen=free_address()).ready()
    stream = server.client().completions.create(
        model="m", prompt="a", max_tokens=80, stream=True, extra_body={"ignore_eos": True}
    )
    server.signal(signal.SIGTERM)
    if drain_seconds > 1:
        assert list(stream)[-1].choices[0].finish_reason == "length"
    else:
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
    server.wait(0)


def test_500_clients_with_disconnects_and_bad_requests_leave_no_page(serve, family):
    server, draw = serve(cache_tokens=1024, speculate=2).ready(), random.Random(0)

    async def client(kind, prompt):
        reader, writer = await asyncio.open_connection(*server.address.split(":"))
        fields = {"prompt": prompt, "max_tokens": 40, "temperature": 0, "ignore_eos": True, "logprobs": 0}
        body = json.dumps(fields | {"stream": kind == "leaves"})[: 9 if kind == "broken" else None]
        headers = f"host: localhost\r\nconnection: close\r\ncontent-length: {len(body)}"
        head = f"POST /v1/completions HTTP/1.0\r\n{headers}\r\n\r\n"  # Its replies are never chunked.
        await everyone.wait()
        writer.write((head + body)[: -5 if kind == "cut" else None].encode())
        reply = await reader.read({"leaves": 500, "cut": 0, "hasty": 0}.get(kind, -1))
        writer.close()
        return reply

    async def crowd():
        return await asyncio.gather(*(client(*pair) for pair in asked))

    kinds, everyone = ["whole", "whole", "leaves", "hasty", "cut", "broken"], asyncio.Barrier(500)
    asked, answers = [(draw.choice(kinds), draw.choice(PROMPTS)) for _ in range(500)], set()
    for (kind, prompt), reply in zip(asked, asyncio.run(crowd()), strict=True):
        if kind == "whole":
            answers.add((prompt, *ids_of(json.loads(reply.partition(b"\r\n\r\n")[2])["choices"][0])))
        assert kind != "broken" or reply.startswith(b"HTTP/1.1 400")
    for prompt, *answer in answers:
        assert_greedy(stock_model(family()), prompt, answer)
    server.until_idle()
    assert server.metric("preemptions_total") and server.http.get("/health").status_code == 200
    server.signal(signal.SIGTERM)
    server.wait(0)
