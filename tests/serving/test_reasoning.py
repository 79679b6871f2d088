"""Reasoning and tool calls through a real server with OpenAI's client, and through `generate`."""

import json

import jsonschema
import openai
import pytest
from replies import BOUNDED, TOOLS, recite, reciting_start, save_model_with
from served import Server

import atoll
from atoll.serving.runner.base import PagedRunner

STRICT = [{**each, "function": each["function"] | {"strict": True}} for each in BOUNDED]
FLAG = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"], "additionalProperties": False}
FORMAT = {"type": "json_schema", "json_schema": {"name": "flag", "schema": FLAG}}


def call(name, **arguments):
    pairs = "".join(f"<arg={key}>\n{value}\n</arg>\n" for key, value in arguments.items())
    return f"<call>\n<fn={name}>\n{pairs}</fn>\n</call>"


def calls_in(choice):
    return [(each.function.name, json.loads(each.function.arguments)) for each in choice.message.tool_calls or []]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its prompt opens the reasoning, and its calls are XML."""
    return save_model_with(tmp_path_factory.mktemp("model"), "xml")


@pytest.fixture(scope="module")
def client(model, tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("server") / "log", [recite], model=model)
    yield server.ready().client()
    errors = server.errors
    server.end()
    assert "Traceback" not in errors


def request(script, **fields):
    messages = [{"role": "user", "content": f"[[{script}]]"}]
    return {"model": "m", "messages": messages, "temperature": 0, "max_tokens": 400} | fields


@pytest.fixture
def chat(client):
    """It asks whole and streamed, checks that the two agree, and returns the whole choice and the deltas."""

    def chat(script, **fields):
        (whole,) = client.chat.completions.create(**request(script, **fields)).choices
        with client.chat.completions.stream(**request(script, **fields)) as stream:
            deltas = [event.chunk.choices[0].delta for event in stream if event.type == "chunk"]
            (streamed,) = stream.current_completion_snapshot.choices
        for name in ("content", "reasoning_content"):
            assert (getattr(streamed.message, name, None) or "") == (getattr(whole.message, name, None) or "")
        assert (calls_in(streamed), streamed.finish_reason) == (calls_in(whole), whole.finish_reason)
        return whole, deltas

    return chat


def test_reasoning_is_returned_apart_from_content(chat):
    choice, deltas = chat("Greet them.\n</think>\n\nHello!")
    assert (choice.message.reasoning_content, choice.message.content) == ("Greet them.", "Hello!")
    assert sum(hasattr(delta, "reasoning_content") for delta in deltas) > 5


def test_reasoning_that_is_cut_off_is_no_content(client):
    (choice,) = client.chat.completions.create(**request("Greet them.</think>Hello!", max_tokens=5)).choices
    assert (choice.message.reasoning_content, choice.message.content, choice.finish_reason) == ("Greet", "", "length")


def test_only_the_real_calls_are_returned_typed_and_streamed_as_deltas(chat):
    draft = f"{call('weather', city='Lima')} No."
    real = call("weather", city="Oslo, or somewhere near it", days=2, zip=75001)
    script = f"{draft}</think>I will look.\n{real}{call('weather_now')}"
    choice, deltas = chat(script, tools=TOOLS)
    wanted = [("weather", {"city": "Oslo, or somewhere near it", "days": 2, "zip": "75001"}), ("weather_now", {})]
    assert (choice.message.reasoning_content, choice.message.content) == (draft, "I will look.")
    assert (calls_in(choice), choice.finish_reason) == (wanted, "tool_calls")
    assert sum(bool(delta.tool_calls) for delta in deltas) > 20
    assert calls_in(chat(script, tools=TOOLS, parallel_tool_calls=False)[0]) == wanted[:1]


def test_a_call_that_is_cut_off_finishes_by_length(client):
    script = f"</think>{call('weather_now')}{call('weather', city='x' * 99)}"
    (choice,) = client.chat.completions.create(**request(script, tools=TOOLS, max_tokens=80)).choices
    assert (calls_in(choice), choice.finish_reason) == ([("weather_now", {})], "length")


@pytest.mark.parametrize(
    ("fields", "wanted"),
    [
        ({"response_format": FORMAT}, ['{"ok": true}', '{"ok": false}']),
        ({"extra_body": {"guided_choice": ["red", "blue"]}}, ["red", "blue"]),
        ({"extra_body": {"guided_regex": "[xy]1"}}, ["x1", "y1"]),
        ({"extra_body": {"guided_grammar": 'root ::= "yes" | "no"'}}, ["yes", "no"]),
    ],
)
def test_structured_output_begins_after_the_reasoning(chat, fields, wanted):
    choice, _ = chat("Free {text}.</think>Prose.", **fields)
    assert choice.message.reasoning_content == "Free {text}."
    assert choice.message.content in wanted and choice.finish_reason == "stop"


def test_with_tools_and_a_response_format_the_model_may_use_either(chat):
    fields = {"tools": STRICT, "response_format": FORMAT}
    choice, _ = chat(f"Hm.</think>{call('book_nothing')}", **fields)
    assert (calls_in(choice), choice.message.content) == ([("book_nothing", {})], None)
    choice, _ = chat('Hm.</think>{"ok": true}', **fields)
    assert (calls_in(choice), choice.message.content) == ([], '{"ok": true}')


def test_a_strict_tool_is_enforced_but_not_forced(chat):
    choice, _ = chat(f"Hm.</think>{call('book', city='Paris')}", tools=STRICT, parallel_tool_calls=False)
    ((name, arguments),) = calls_in(choice)
    assert name == "book"
    jsonschema.validate(arguments, STRICT[0]["function"]["parameters"])
    assert chat("Hm.</think>No need.", tools=STRICT)[0].message.content == "No need."


@pytest.mark.parametrize("tool_choice", ["required", {"type": "function", "function": {"name": "book"}}])
def test_a_forced_call_follows_the_reasoning(chat, tool_choice):
    choice, _ = chat("Hm.</think>No need.", tools=BOUNDED[:1], tool_choice=tool_choice, parallel_tool_calls=False)
    ((_, arguments),) = calls_in(choice)
    assert (choice.message.reasoning_content, choice.message.content) == ("Hm.", None)
    jsonschema.validate(arguments, BOUNDED[0]["function"]["parameters"])


def test_required_allows_several_calls_and_a_named_tool_one(chat):
    script = "</think>" + call("book_nothing") * 2
    named = {"type": "function", "function": {"name": "book_nothing"}}
    assert len(calls_in(chat(script, tools=BOUNDED, tool_choice="required")[0])) == 2
    assert len(calls_in(chat(script, tools=BOUNDED, tool_choice=named)[0])) == 1


@pytest.mark.parametrize(
    ("parameters", "words"), [({"anyOf": [FLAG]}, "anyOf"), ({"properties": {"x": {"type": 1}}}, "schema")]
)
def test_a_schema_that_cannot_be_enforced_is_refused(client, parameters, words):
    tools = [{"type": "function", "function": {"name": "f", "strict": True, "parameters": parameters}}]
    with pytest.raises(openai.BadRequestError, match=words):
        client.chat.completions.create(**request("", tools=tools))


def test_generate_stores_reasoning_and_calls_beside_the_text(tmp_path, monkeypatch):
    monkeypatch.setattr(PagedRunner, "start", reciting_start())
    notes = "<|kind|>notes<|body|>Greet.<|stop|><|start|>assistant"
    scripts = [
        f"{notes}<|kind|>final<|body|>Hello!",
        f'{notes} to=tools.weather<|kind|>aside json<|body|>{{"days": 2}}',
    ]
    rows = [{"messages": [{"role": "user", "content": f"[[{script}]]"}], "tools": TOOLS} for script in scripts]
    rows.append({"text": "[[<think>a</think>b]]"})
    (tmp_path / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    options = {"model": save_model_with(tmp_path / "model", "channels"), "prompts": tmp_path / "prompts.jsonl"}
    options |= {"out": tmp_path / "out.jsonl", "dtype": "float32", "threads": 1}
    greeting, calling, plain = outputs = atoll.generate(**options)["outputs"]
    assert (greeting["reasoning_content"], greeting["text"]) == ("Greet.", "Hello!")
    assert calling["tool_calls"] == [{"type": "function", "function": {"name": "weather", "arguments": '{"days": 2}'}}]
    assert set(plain) == {"text", "token_ids", "finish_reason"}
    resumed = atoll.generate(**options)
    assert (resumed["outputs"], resumed["generated_tokens"]) == (outputs, 0)


def test_generate_enforces_a_strict_tool(model, tmp_path, monkeypatch):
    monkeypatch.setattr(PagedRunner, "start", reciting_start())
    messages = [{"role": "user", "content": f"[[Hm.</think>{call('book', city='Paris')}]]"}]
    prompts = tmp_path / "prompts.jsonl"
    options = {"model": model, "prompts": prompts, "max_tokens": 400, "dtype": "float32", "threads": 1}
    prompts.write_text("".join(json.dumps({"messages": messages, "tools": each}) + "\n" for each in (BOUNDED, STRICT)))
    outputs = atoll.generate(**options)["outputs"]
    free, strict = (json.loads(output["tool_calls"][0]["function"]["arguments"]) for output in outputs)
    assert free == {"city": "Paris"}
    jsonschema.validate(strict, STRICT[0]["function"]["parameters"])

    prompts.write_text(json.dumps({"messages": messages, "tools": [{"function": {"strict": True}}]}))
    with pytest.raises(atoll.UserError, match="line 1: Each tool needs a function with a name"):
        atoll.generate(**options)
