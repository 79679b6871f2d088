"""Parses a reply with transformers' response parser, for a tokenizer that has a `response_template`."""

import re
from typing import Any

from atoll.chat.replies.calls import schemas_of
from atoll.chat.replies.cursor import MalformedCall
from atoll.chat.replies.parser import ReplyParser
from atoll.chat.replies.reply import Reply, dump_json, load_json

_CALLS = "tool_calls"
_REASONING = ("reasoning_content", "reasoning", "thinking")
_DELIMITERS = ("open", "open_pattern", "close", "close_pattern")
_VERBATIM = {"content": "text", "content_args": {"strip": False}}
_MAX_LAG = 1024


class ResponseTemplateParser(ReplyParser):
    """transformers' stream cannot go on after a malformed call, so it only finds the regions. Each region of calls is
    then parsed by itself, and is streamed whole.
    """

    def __init__(self, tokenizer: Any, prompt: str, tools: list[dict[str, Any]], max_calls: int | None) -> None:
        super().__init__(max_calls)
        self._tokenizer = tokenizer
        self._tools = tools
        self._names = schemas_of(tools).keys()
        template = tokenizer.response_template
        regions = {name: _region(name, field) for name, field in template["fields"].items()}
        self._stream = tokenizer.get_response_parser({**template, "defaults": {}, "fields": regions}, prefix=prompt)
        self._waiting: list[str] = []
        self._num_waiting = 0
        self._num_fed = 0
        self._builder.reasoning.mark()

    def feed(self, text: str, finish: str | None = None) -> Reply:
        self._waiting.append(text)
        self._num_waiting += len(text)
        # The stream copies all of its text at each call. Pieces that grow with the reply keep the total linear.
        if finish or self._num_waiting * _MAX_LAG >= self._num_fed:
            self._handle(self._stream.feed("".join(self._waiting)), is_cut=False)
            self._num_fed += self._num_waiting
            self._waiting = []
            self._num_waiting = 0
        if finish:
            self._handle(self._stream.finalize()[1], is_cut=finish == "length")
            self._builder.content.flush()
        return self._builder.take_delta()

    def _handle(self, events: list[dict[str, Any]], is_cut: bool) -> None:
        builder = self._builder
        for event in events:
            name = event["field"]
            if event["type"] == "region_chunk" and name != _CALLS:
                (builder.reasoning if name in _REASONING else builder.content).add(event["text"])
            elif event["type"] == "region_close" and name in _REASONING:
                builder.reasoning.mark("\n")
                builder.content.mark()
            elif event["type"] == "region_close" and name == _CALLS:
                opening, body, closing = event["value"]
                text = opening + body + closing
                try:
                    if is_cut and not closing:
                        raise MalformedCall
                    for function, arguments in self._calls_in(text):
                        builder.begin_call(function)
                        builder.add_arguments(arguments)
                        builder.end_call()
                except MalformedCall:
                    builder.content.add(text)

    def _calls_in(self, text: str) -> list[tuple[str, str]]:
        template = self._tokenizer.response_template
        only_calls = {**template, "defaults": {}, "fields": {_CALLS: template["fields"][_CALLS]}}
        calls = []
        try:
            pending = [self._tokenizer.parse_response(text, only_calls, prefix="", tools=self._tools)[_CALLS]]
            while pending:
                call = pending.pop()
                if isinstance(call, list):
                    pending += reversed(call)
                    continue
                function = call.get("function", call)
                arguments = function.get("arguments", function.get("parameters", {}))
                arguments = load_json(arguments) if isinstance(arguments, str) else arguments
                if function["name"] not in self._names or not isinstance(arguments, dict):
                    raise MalformedCall
                calls.append((function["name"], dump_json(arguments)))
        except (ValueError, KeyError, TypeError, AttributeError, SyntaxError, RecursionError):
            raise MalformedCall from None
        return calls


def _region(name: str, field: dict[str, Any]) -> dict[str, Any]:
    """A field with the same delimiters, whose value is its text. For calls, that is [opening, body, closing]."""
    if name != _CALLS:
        return {key: field[key] for key in _DELIMITERS if key in field} | _VERBATIM | {"transform": "{content}"}
    opening = _pattern(field, "open")
    closing = _pattern(field, "close")
    if opening is None:
        region = {"transform": ["", "{content}", ""]} | ({"close_pattern": closing} if closing else {})
        return region | _VERBATIM
    # The empty group gives the closing a value when the reply ends inside the region.
    region = {"open_pattern": f"(?P<whole_opening>{opening})(?P<whole_closing>)"}
    if closing:
        region["close_pattern"] = f"(?P<whole_closing>{closing})"
    return region | _VERBATIM | {"transform": ["{whole_opening}", "{content}", "{whole_closing}"]}


def _pattern(field: dict[str, Any], side: str) -> str | None:
    if side not in field:
        return field.get(f"{side}_pattern")
    literals = [field[side]] if isinstance(field[side], str) else field[side]
    return "|".join(map(re.escape, sorted(literals, key=len, reverse=True)))
