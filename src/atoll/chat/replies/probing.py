"""Derives a reply's syntax by rendering probe conversations and comparing the results."""

import json
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from typing import Any

from atoll.chat import rewrite
from atoll.chat.messages import Chat, Message
from atoll.chat.replies.calls import schemas_of
from atoll.chat.replies.parser import SyntaxParser
from atoll.chat.replies.syntax import (
    CallSyntax,
    ChannelSyntax,
    JsonEnvelope,
    PairSyntax,
    ReasoningSyntax,
    ReplyStart,
    ReplySyntax,
    atoms,
    first_marker,
    tags,
)
from atoll.chat.template import ChatTemplate
from atoll.core.records import BadRecord, ReadNotes

_QUESTION = "probe_question"
_REASONING = "probe_reasoning"
_CONTENT = "probe_content"
_NAME = "probe_first"
_OTHER_NAME = "probe_second"
_KEY = "probe_a"
_OTHER_KEY = "probe_b"
_STRING = "probe_string"
_NUMBERS = {_KEY: 70001, _OTHER_KEY: 70002}
_TYPED = {"a": "70003", "b": 7, "c": True, "d": [1, "two"], "e": {"f": "g"}}
_TYPES = {"a": "string", "b": "integer", "c": "boolean", "d": "array", "e": "object"}
_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "A probe.",
            "parameters": {
                "type": "object",
                "properties": {key: {"type": kind, "description": "A value."} for key, kind in _TYPES.items()},
                "required": [],
            },
        },
    }
    for name in (_NAME, _OTHER_NAME)
]
_REASONED = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), _REASONING)
"""Templates differ in the key that they read."""

_Adapt = Callable[[Chat], Chat]
_Call = tuple[str, dict[str, Any]]


class _Unreadable(Exception):
    """The probes do not fit any `CallSyntax`."""


def _common_start(first: str, second: str) -> str:
    pairs = takewhile(lambda pair: pair[0] == pair[1], zip(atoms(first), atoms(second), strict=False))
    return "".join(atom for atom, _ in pairs)


def _common_end(first: str, second: str) -> str:
    pairs = zip(reversed(atoms(first)), reversed(atoms(second)), strict=False)
    return "".join(reversed([atom for atom, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]))


def _split(text: str, *marks: Any) -> list[str]:
    """The texts before, between and after the marks."""
    parts = []
    for mark in marks:
        before, found, text = text.partition(str(mark))
        if not found:
            raise _Unreadable
        parts.append(before)
    return [*parts, text]


def _from_last_tag(markup: str) -> str:
    found = tags(markup)
    return markup[markup.rindex(found[-1]) :] if found else ""


def _tool_calls(calls: tuple[_Call, ...], first_id: int = 1) -> list[dict[str, Any]]:
    return [
        {"id": f"call{number:05}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for number, (name, arguments) in enumerate(calls, start=first_id)
    ]


class TemplateProber:
    def __init__(self, template: ChatTemplate, added_tokens: Collection[str]) -> None:
        self._template = template
        self._prompt = self._render(None)
        self._before_content, _, self._ending = self._render({"content": _CONTENT}).partition(_CONTENT)
        self.syntax = self._reply_syntax(added_tokens)

    def call_syntaxes(self) -> list[CallSyntax]:
        """First the one that prompts show. If that is Hermes' fallback, the model may still write its template's own.

        Empty if the calls that prompts show cannot be parsed.
        """
        shown = self._derive_calls(self._adapt)
        if shown is None:
            return []
        own = self._derive_calls(lambda chat: chat) or self._derive_calls(rewrite.arguments_as_text)
        return [shown, own] if own and own.trigger != shown.trigger else [shown]

    def _derive_calls(self, adapt: _Adapt) -> CallSyntax | None:
        try:
            return _CallProber(self, adapt).derive()
        except _Unreadable:
            return None

    def _adapt(self, chat: Chat) -> Chat:
        return self._template.adapt(chat, ReadNotes())

    def _render(self, answer: Message | None, adapt: _Adapt | None = None) -> str:
        """What follows the question. Empty if the template refuses. With no answer, it is the generation prompt."""
        messages: list[Message] = [{"role": "user", "content": _QUESTION}]
        if answer:
            messages.append({"role": "assistant", **answer})
        try:
            chat = (adapt or self._adapt)(Chat(messages, _TOOLS if answer and "tool_calls" in answer else []))
            if sum(turn["role"] == "assistant" for turn in chat.messages) > 1:
                return ""  # It takes one call in a turn.
            return self._template.render(*chat, generation_prompt=not answer).rpartition(_QUESTION)[2]
        except BadRecord:
            return ""

    def calls_text(self, calls: list[dict[str, Any]], adapt: _Adapt) -> str:
        """What the model writes for these calls, without reasoning or the stop token."""
        text = self._render({"content": "", "tool_calls": calls}, adapt).rstrip()
        if text.endswith(self._ending.strip()):
            text = text.removesuffix(self._ending.strip())
        elif tags(text):  # A turn with calls ends with a token of its own.
            text = text.removesuffix(tags(text)[-1])
        before, name, rest = text.partition(_NAME)
        if self.syntax.channels:
            before = before.rpartition(self.syntax.role)[2]
        elif self.syntax.reasoning.closing in before:
            before = before.rpartition(self.syntax.reasoning.closing)[2]
        else:
            before = before.removeprefix(_common_start(before, self._before_content))
        return before + name + rest

    def _reply_syntax(self, added_tokens: Collection[str]) -> ReplySyntax:
        lead = _common_start(self._prompt, self._before_content)
        text = self._render({"content": _CONTENT, **_REASONED})
        if _REASONING not in text:  # Some templates show reasoning only before a call.
            text = self._render({"content": "", "tool_calls": _tool_calls(((_NAME, {}),)), **_REASONED})
        before, found, after = text.partition(_REASONING)
        between = after.partition(_CONTENT)[0] if _CONTENT in after else first_marker(after)
        if not (found and between.strip()):
            reasoning = self._unrendered_reasoning(self._prompt.removeprefix(lead), added_tokens)
            return ReplySyntax(self._role(lead, reasoning), reasoning)

        lead = _common_start(lead, before)
        opening = before.removeprefix(lead)
        content_header = self._before_content.removeprefix(lead)
        message_end = first_marker(between)
        role = between.removesuffix(content_header).partition(message_end)[2]
        if tags(opening) and tags(content_header) and role.strip() and lead.endswith(role):
            channels = ChannelSyntax(message_end, role, opening, content_header)
            return ReplySyntax(role.strip(), ReasoningSyntax(opening, message_end, is_known=True), channels)

        if not opening.strip():  # The generation prompt has it too.
            opening = _from_last_tag(before)
        if not opening.strip():
            return ReplySyntax(self._role(lead, ReasoningSyntax()), ReasoningSyntax())
        closing = message_end if tags(message_end) else between.strip()
        reasoning = ReasoningSyntax(opening, closing, between.partition(closing)[2], is_known=True)
        return ReplySyntax(self._role(lead, reasoning), reasoning)

    def _unrendered_reasoning(self, prefill: str, added_tokens: Collection[str]) -> ReasoningSyntax:
        """For a template that renders no reasoning. Its generation prompt may still have an empty block."""
        found = tags(prefill)
        if len(found) == 2 and prefill.strip().endswith(found[1]) and found[0] not in self._before_content:
            before, closing, after = prefill.rpartition(found[1])
            return ReasoningSyntax(before, closing, after, is_known=True)
        usual = ReasoningSyntax()
        is_known = usual.closing in added_tokens or bool({usual.opening, usual.closing} & {*tags(self._prompt)})
        return replace(usual, is_known=is_known)

    @staticmethod
    def _role(lead: str, reasoning: ReasoningSyntax) -> str:
        header = lead.partition(reasoning.opening.strip())[0].partition(reasoning.closing)[0]
        found = tags(header)
        # The first of several tags ends the turn before, which need not be a question.
        return header[header.index(found[1]) :].strip() if len(found) > 1 else header.strip()


class _CallProber:
    def __init__(self, prober: TemplateProber, adapt: _Adapt) -> None:
        self._prober = prober
        self._adapt = adapt
        self._channels = prober.syntax.channels

    def derive(self) -> CallSyntax:
        header, body = self._split_header(self._text((_NAME, _NUMBERS)))
        both = self._text((_NAME, _NUMBERS), (_OTHER_NAME, _NUMBERS))
        syntax = CallSyntax(header=header, is_parallel=_OTHER_NAME in both)

        start, end, written = self._json_in(body)
        if written is None:
            before, after_name, *_, after = _split(body, _NAME, _KEY, _NUMBERS[_OTHER_KEY])
            pairs = self._pairs(body)
            syntax = replace(syntax, pairs=pairs, after_name=after_name.removesuffix(pairs.key_opening))
            after = after.removeprefix(pairs.value_closing)
        elif written == _NUMBERS:
            before, name, after_name = body[:start].partition(_NAME)
            syntax = replace(syntax, after_name=after_name, repeats_name=bool(name))
            after = body[end:]
        else:
            name_key = next(key for key, value in written.items() if value == _NAME)
            arguments_key = next(key for key, value in written.items() if value == _NUMBERS)
            syntax = replace(syntax, envelope=JsonEnvelope(name_key, arguments_key, '": ' not in body[start:end]))
            before = body[:start]
            after = body[end:]

        syntax = replace(syntax, opening=before, closing=after)
        if syntax.is_parallel and not self._channels:
            # Only a call's id differs between its two renderings, and that has a fixed length.
            size = len(body) - len(before) - len(after)
            between = both[len(before) + size : len(both) - len(after) - size - len(_OTHER_NAME) + len(_NAME)]
            closing = _common_start(between, after)
            opening = _common_end(between.removeprefix(closing), before)
            syntax = replace(
                syntax,
                section_opening=before.removesuffix(opening),
                opening=opening,
                closing=closing,
                separator=between.removeprefix(closing).removesuffix(opening),
                section_closing=after.removeprefix(closing),
            )
        self._verify(syntax)
        return syntax

    def _text(self, *calls: _Call, first_id: int = 1) -> str:
        return self._prober.calls_text(_tool_calls(calls, first_id), self._adapt)

    def _split_header(self, text: str) -> tuple[tuple[str, str] | None, str]:
        if not self._channels:
            return None, text
        before_name, rest = _split(text, _NAME)
        found = tags(rest)
        end = next((tag for tag in found if tag in self._prober.syntax.header_ends), found[0] if found else "")
        if not end:
            raise _Unreadable
        after_name, body = _split(rest, end)
        return (before_name, after_name + end), body.partition(self._channels.message_end)[0]

    @staticmethod
    def _json_in(body: str) -> tuple[int, int, Any]:
        """The span and value of the JSON object with the name and the arguments, or else of the arguments alone."""
        found: tuple[int, int, Any] = 0, 0, None
        for start in (index for index, character in enumerate(body) if character == "{"):
            with suppress(ValueError):
                value, end = json.JSONDecoder().raw_decode(body, start)
                if _NAME in value.values() and _NUMBERS in value.values():
                    return start, end, value
                if value == _NUMBERS:
                    found = start, end, value
        return found

    def _pairs(self, body: str) -> PairSyntax:
        _, before_key, before_value, between, _, after = _split(
            body, _NAME, _KEY, _NUMBERS[_KEY], _OTHER_KEY, _NUMBERS[_OTHER_KEY]
        )
        value_closing = _common_start(between, after)
        key_opening = _common_end(between.removeprefix(value_closing), before_key)
        separator = between.removeprefix(value_closing).removesuffix(key_opening)

        def first_argument(value: str) -> str:
            return _split(self._text((_NAME, _NUMBERS | {_KEY: value})), _KEY, between + _OTHER_KEY)[1]

        before_string, quote = _split(first_argument(_STRING), _STRING)
        before_string = before_string.removesuffix(quote)
        if not (quote or value_closing.strip()) or not after.removeprefix(value_closing).strip():
            raise _Unreadable  # Nothing shows where a value or the call ends.
        awkward = f"{_STRING}<\\\n&{_STRING}"
        before, verbatim, after = first_argument(awkward).removeprefix(before_string).partition(awkward)
        wrapper = (before, after) if verbatim and before and after and not quote else None
        return PairSyntax(
            key_opening, before_value, before_string, value_closing, separator, quote, not verbatim, wrapper
        )

    def _verify(self, syntax: CallSyntax) -> None:
        """Parse calls with other names, ids and types than those that the syntax came from."""
        calls = [(_NAME, _TYPED), (_OTHER_NAME, {})][: 2 if syntax.is_parallel else 1]
        parser = SyntaxParser(self._prober.syntax, ReplyStart(), [syntax], schemas_of(_TOOLS))
        reply = parser.parse(self._text(*calls, first_id=7))
        functions = [call["function"] for call in reply.tool_calls]
        if reply.content or [(each["name"], json.loads(each["arguments"])) for each in functions] != calls:
            raise _Unreadable
