"""Parsing replies into reasoning, content and tool calls, and the grammars that constrain them."""

import json
import sys
from functools import cache
from itertools import pairwise

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from replies import (
    ARGUMENTS,
    BOUNDED,
    MARKERS,
    TEMPLATES,
    TOOLS,
    Speaker,
    calls_of,
    joined,
    of_type,
    parts_of,
    tokenizer_with,
    tool,
)

from atoll.chat.replies.cursor import TextCursor
from atoll.chat.replies.format import ReplyFormat
from atoll.chat.replies.grammar import ReplyRules
from atoll.chat.template import ChatTemplate
from atoll.core.errors import UserError
from atoll.models.loading.presets import byte_tokenizer

CALLS = [("weather", ARGUMENTS), ("weather_now", {})]
REASONERS = ["json", "named", "xml", "python", "channels"]
RESPONSE_TEMPLATE = {
    "start_anchor": "<|start|>assistant\n",
    "fields": {
        "thinking": {"open": "<think>", "close": "</think>"},
        "tool_calls": {
            "open_pattern": r"<call>(?P<name>\w+)!",
            "close": "</call>",
            "repeats": True,
            "content": "xml-inline",
            "content_args": {"tag_pattern": r"(?P<key>\w+)~(?P<value>[^;]*);"},
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"close": "<|end|>"},
    },
}


@cache
def speaker(style, are_special=True):
    if style == "transformers":
        tokenizer = tokenizer_with(TEMPLATES["xml"], MARKERS)
        tokenizer.response_template = RESPONSE_TEMPLATE
        return Speaker(tokenizer)
    return Speaker(tokenizer_with(TEMPLATES[style], MARKERS if are_special else []))


def call_text(style, *calls):
    """Without the empty reasoning before it."""
    return speaker(style).write(calls=calls, tools=TOOLS)[1].rpartition("</think>")[2].lstrip("\n")


@pytest.mark.parametrize("are_special", [True, False])
@pytest.mark.parametrize("style", TEMPLATES)
def test_a_reply_round_trips_with_typed_arguments(style, are_special):
    model = speaker(style, are_special)
    wanted = "Hm.\nYes." if style in REASONERS else "", "" if style == "bare" else "I will look.", CALLS
    _, text = model.write(*wanted, TOOLS)
    assert parts_of(model.parse(text, TOOLS)) == parts_of(joined(model.stream(text, TOOLS))) == wanted


@pytest.mark.parametrize("style", [style for style in TEMPLATES if style != "python"])
def test_arguments_stream_while_they_are_written(style):
    _, text = speaker(style).write(calls=[("weather", {"city": "x" * 50})], tools=TOOLS)
    deltas = [call for delta in speaker(style).stream(text, TOOLS) for call in delta.tool_calls]
    assert deltas[0]["function"]["name"] == "weather" and len(deltas) > 50
    assert not any("id" in delta or "name" in delta["function"] for delta in deltas[1:])


@pytest.mark.parametrize("style", ["json", "named", "xml", "python"])
def test_a_call_drafted_in_the_reasoning_is_no_call_and_text_may_follow_calls(style):
    draft, first, second = (call_text(style, ("weather", {"days": days})) for days in (1, 2, 3))
    opening = "" if style == "xml" else "<think>"
    reply = speaker(style).parse(f"{opening}{draft} No.</think>\n\nOne.\n{first}\nTwo.\n{second}\nEnd.", TOOLS)
    assert parts_of(reply) == (f"{draft} No.", "One.\nTwo.\nEnd.", [("weather", {"days": 2}), ("weather", {"days": 3})])


def test_the_prompt_decides_whether_a_reply_starts_in_reasoning():
    model = speaker("xml")
    assert parts_of(model.parse("Hm.\n</think>\n\n  Hello!")) == ("Hm.", "  Hello!", [])
    assert parts_of(model.parse("Hm, and", finish="length")) == ("Hm, and", "", [])
    assert model.parse("Hello!", prompt=model.prompt() + "\n</think>\n\n").content == "Hello!"
    assert parts_of(model.parse("so.</think>Hi", prompt=model.prompt() + "And")) == ("so.", "Hi", [])
    asked = "<|start|>user\nWhat is <think><|end|><|start|>assistant\n"
    assert speaker("json").parse("A tag.", prompt=asked).content == "A tag."


def test_a_template_without_reasoning_has_it_only_at_the_start_and_other_text_is_verbatim():
    model = Speaker(byte_tokenizer())
    assert parts_of(model.parse("<think>Greet.</think> Hello!")) == ("Greet.", "Hello!", [])
    for text in (" Write <think>a</think> b \n", "<thin", "\n\n", '<tool_call>{"name": "weather"}</tool_call>'):
        assert parts_of(model.parse(text)) == parts_of(joined(model.stream(text))) == ("", text, [])


def test_a_channels_header_may_have_its_fields_in_another_order():
    text = '<|kind|>notes<|body|>Hm.<|stop|><|start|>assistant<|kind|>aside to=tools.weather json<|body|>{"days": 2}'
    model = speaker("channels")
    assert parts_of(model.parse(text, TOOLS)) == ("Hm.", "", [("weather", {"days": 2})])
    assert model.allows(text, ReplyRules(TOOLS, requires_call=True))
    assert model.parse("No header.").content == "No header."
    assert model.parse("<|kind|>fin", finish="length").content == ""


@pytest.mark.parametrize("style", ["json", "bare", "list", "named", "xml", "python"])
def test_what_is_no_whole_call_of_a_listed_tool_stays_text(style):
    model = speaker(style)
    prompt = model.prompt(TOOLS) + "</think>" * (style == "xml")
    text = call_text(style, ("weather", {"city": "Oslo", "days": 3}))
    for other in (text.replace("weather", "whether"), text.partition("slo")[0], " No <ca {call} "):
        assert parts_of(model.parse(other, TOOLS, prompt)) == ("", other, [])


@pytest.mark.parametrize("arguments", ['{"days": NaN}', '{"days": 1e999}', '{"city": "\\ud800"}', "[]", "[" * 5000])
def test_arguments_that_a_client_could_not_read_stay_text(arguments):
    text = f'<call>{{"name": "weather", "arguments": {arguments}}}</call>'
    assert parts_of(speaker("json").parse(text, TOOLS)) == ("", text, [])


def test_json_calls_may_differ_from_the_template_in_small_ways():
    for text in (
        '<call>{"arguments": {"days": 1}, "name": "weather"}</call>',
        '<call>[{"name":"weather","parameters":"{\\"days\\": 1}"}]',
    ):
        assert parts_of(speaker("json").parse(text, TOOLS)) == ("", "", [("weather", {"days": 1})])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (of_type("string"), "  7\n", "  7\n"),
        (of_type("string"), "a </arg> b", "a </arg> b"),
        (of_type("number"), "7", 7),
        (of_type("boolean"), "False", False),
        (of_type("integer"), "many", "many"),
        (of_type("object"), "{'a': [None, \"b\"]}", {"a": [None, "b"]}),
        (of_type(["string", "null"]), "None", None),
        ({"anyOf": [{"$ref": "#/$defs/zip"}, {"type": "null"}]}, "75001", "75001"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({}, "[1]", [1]),
    ],
)
def test_unquoted_arguments_take_their_type_from_the_schema(schema, text, value):
    tools = [tool("f", definitions={"zip": {"type": "string"}}, x=schema)]
    reply = speaker("xml").parse(f"</think><call>\n<fn=f>\n<arg=x>\n{text}\n</arg>\n</fn>\n</call>", tools)
    assert json.dumps(calls_of(reply)) == json.dumps([("f", {"x": value})])


def test_calls_beyond_the_limit_are_dropped():
    assert parts_of(speaker("json").parse(call_text("json", *CALLS), TOOLS, max_calls=1)) == ("", "", CALLS[:1])


def test_a_template_whose_calls_cannot_be_parsed_is_refused_by_name():
    source = TEMPLATES["named"].replace("c.function.arguments | tojson", "c.function.arguments.values() | join")
    tokenizer = tokenizer_with(source)
    replies = ReplyFormat(tokenizer, ChatTemplate(tokenizer), "acme/tiny")
    with pytest.raises(UserError, match=r"acme/tiny .* cannot parse"):
        replies.parser([1], ReplyRules(TOOLS))
    assert replies.parser([1], ReplyRules()).parse("<think>a</think>b").content == "b"


def test_a_response_template_is_parsed_by_transformers():
    model = speaker("transformers")
    text = "<call>weather!days~1;</call> No.</think>\nLook.<call>other!</call><call>weather!days~2;zip~7;</call>"
    wanted = "<call>weather!days~1;</call> No.", "Look.<call>other!</call>", [("weather", {"days": 2, "zip": "7"})]
    assert parts_of(model.parse(text, TOOLS)) == parts_of(joined(model.stream(text, TOOLS))) == wanted
    cut = "<call>weather!days~2;zi"
    assert parts_of(model.parse(f"</think>{cut}", TOOLS, finish="length")) == ("", cut, [])


@pytest.mark.parametrize("style", [*TEMPLATES, "transformers"])
@settings(max_examples=60, derandomize=True, deadline=None)
@given(data=st.data())
def test_any_split_of_any_reply_gives_the_whole_replys_result(style, data):
    model = speaker(style)
    valid = "<call>weather!days~2;</call>" if style == "transformers" else call_text(style, *CALLS)
    fragments = st.builds(lambda start, size: valid[start : start + size], st.integers(0, 99), st.integers(0, 400))
    pieces = st.sampled_from([valid, *MARKERS, "<|start|>assistant", " ", "\n", "a", "<", "{", '"', "\\"])
    text = "".join(data.draw(st.lists(pieces | fragments, max_size=8)))
    cuts = data.draw(st.just(range(len(text))) | st.lists(st.integers(0, len(text))).map(sorted))
    whole, split = (model.parser(model.prompt(TOOLS), ReplyRules(TOOLS)) for _ in range(2))
    whole.parse(text)
    streamed = joined([*(split.feed(text[a:b]) for a, b in pairwise([0, *cuts, len(text)])), split.feed("", "stop")])
    assert parts_of(split.reply) == parts_of(whole.reply)
    assert (streamed.reasoning, streamed.content) == (whole.reply.reasoning, whole.reply.content)
    functions = {call["id"]: call["function"] for call in streamed.tool_calls}
    assert all(functions[call["id"]] == call["function"] for call in split.reply.tool_calls)


@pytest.mark.parametrize("style", TEMPLATES)
def test_work_is_linear_in_the_replys_length(style, monkeypatch):
    """Work is counted as function calls, and as the characters that the cursor copies."""
    model = speaker(style)
    work = [0]
    feed = TextCursor.feed

    def counted(self, text):
        feed(self, text)
        work[0] += len(self._text)

    def count_call(*_):
        work[0] += 1

    def work_for(text):
        parser = model.parser(model.prompt(TOOLS), ReplyRules(TOOLS))
        work[0] = 0
        sys.setprofile(count_call)
        try:
            for start in range(0, len(text), 3):
                parser.feed(text[start : start + 3])
            parser.feed("", "stop")
        finally:
            sys.setprofile(None)
        return work[0]

    monkeypatch.setattr(TextCursor, "feed", counted)
    begun = "</think>" * (style == "xml") + call_text(style, ("weather", {"city": "Oslo"})).partition("Oslo")[0]
    for start, unit in (("", " "), ("<think>", "</thin"), ("", begun), (begun, "a</arg>', ")):
        short, long = (work_for(start + unit * (size // len(unit))) for size in (1000, 4000))
        assert long < 5 * short


def assert_valid(reply, tools):
    schemas = {each["function"]["name"]: each["function"]["parameters"] for each in tools}
    for name, arguments in calls_of(reply):
        jsonschema.validate(arguments, schemas[name])


@pytest.mark.parametrize("style", TEMPLATES)
def test_a_random_model_makes_the_required_calls(style):
    replies = list(speaker(style).random_replies(ReplyRules(BOUNDED, requires_call=True), 30))
    for reply in replies:
        assert reply.tool_calls and not reply.content
        assert_valid(reply, BOUNDED)
    assert any(len(reply.tool_calls) > 1 for reply in replies)
    assert any(reply.reasoning for reply in replies)


@pytest.mark.parametrize("style", TEMPLATES)
def test_a_random_model_given_tools_and_a_schema_follows_one_or_the_other(style):
    tools = [{**each, "function": each["function"] | {"strict": True}} for each in BOUNDED]
    schema = {
        "type": "object",
        "properties": {"ok": {"const": "<ok>"}},
        "required": ["ok"],
        "additionalProperties": False,
    }
    replies = list(speaker(style).random_replies(ReplyRules(tools, schema=schema), 60))
    for reply in replies:
        assert reply.content == ("" if reply.tool_calls else '{"ok": "<ok>"}')
        assert_valid(reply, tools)
    assert {bool(reply.tool_calls) for reply in replies} == {True, False}


@pytest.mark.parametrize("are_special", [True, False])
@pytest.mark.parametrize("style", TEMPLATES)
def test_a_strict_tool_is_enforced_and_all_else_stays_free(style, are_special):
    model = speaker(style, are_special)
    tools = [tool("book", strict=True, required=["seats"], seats=of_type("integer", maximum=9)), TOOLS[0]]

    def allows(content="", *calls, max_calls=None):
        reasoning = f"Maybe {call_text(style, ('book', {'seats': 10}))}?" if style != "channels" else "Hm."
        return model.allows(model.write(reasoning, content, calls, tools)[1], ReplyRules(tools, max_calls=max_calls))

    good = "book", {"seats": 2}
    assert allows("Any text < at all.")
    assert allows("" if style == "bare" else "I will.", good, ("weather", {"days": "many", "other": 1}))
    assert allows("", good, max_calls=1) and not allows("", good, good, max_calls=1)
    assert not allows("", ("book", {"seats": 10})) and not allows("", ("book", {}))


@pytest.mark.parametrize("are_special", [True, False])
def test_a_schema_applies_after_the_reasoning(are_special):
    rules = ReplyRules(schema={"type": "string"})
    opened, optional = speaker("xml", are_special), speaker("json", are_special)
    assert opened.allows('Free {text}.\n</think>\n\n"a"', rules) and not opened.allows('"a"', rules)
    assert optional.allows('<think>Hm.</think>"a"', rules) and optional.allows('"a"', rules)
    assert not optional.allows("<think>Hm.</think>a", rules)
    assert not optional.allows('<think>Hm.</think>\n "a"', rules)
    assert optional.parse('"<think>"', schema=rules.schema).content == '"<think>"'
