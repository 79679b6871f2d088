"""A chat template, and what rendering a few probes shows about it. Its source is never parsed."""

import json
import os
import re
from collections.abc import Mapping
from datetime import date
from functools import cached_property
from typing import Any

from atoll.chat import rewrite
from atoll.chat.messages import Chat, Message
from atoll.core.errors import UserError
from atoll.core.records import BadRecord, Notes

MARK = "\ue000atoll\ue001"
"""Stands in for an answer. It is made of private-use characters, which no template trims or splits on."""

_QUESTION = {"role": "user", "content": "Is it raining?"}
_ANSWER = {"role": "assistant", "content": MARK}


def shared_start(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071 (characters are meant, not folders)


def shared_header(prompt: str, text: str) -> int:
    """How much of `prompt` starts `text`. Two different tags share nothing, though both begin with "<"."""
    shared = shared_start(prompt, text)
    tag = re.compile(r"<[^<>\s]*\Z").search(prompt, max(0, shared - 64), shared)
    return tag.start() if tag and shared < len(prompt) else shared


def default_template(tokenizer: Any) -> str:
    if tokenizer.eos_token is None:
        raise UserError("The model's tokenizer has neither a chat template nor an EOS token. Add one of them to it.")
    return ("{{ bos_token }}" if leading_ids(tokenizer) else "") + (
        "{% for message in messages %}"
        "{{ (message.role | capitalize) + ':\\n' + message.content }}"
        "{{ eos_token if message.role == 'assistant' else '' }}{{ '\\n\\n' }}"
        "{% endfor %}"
        "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
    )


def prints_date(tokenizer: Any) -> bool:
    """Whether the template can read the clock. That may happen only with tools, say, so no probe would show it."""
    return "strftime_now" in str(tokenizer.chat_template)


def _fixed_clock(today: date) -> str:
    """A macro to put before a template, in place of transformers' `strftime_now`. Templates take no functions."""
    directives = [flag + letter for flag in ("", *"-_^0") for letter in "aAbBcCdDeFGhHIjmMpRSTuUVwWxXyYzZ"]
    values = json.dumps({directive: today.strftime(f"%{directive}") for directive in directives})
    return (
        "{% macro strftime_now(format) %}{% set values = " + values + " %}"
        "{% for piece in format.split('%%') %}{{ '' if loop.first else '%' }}"
        "{% for part in piece.split('%') %}{% set size = 2 if part[:1] in '-_^0' else 1 %}"
        "{{ part if loop.first else values.get(part[:size], '%' + part[:size]) + part[size:] }}"
        "{% endfor %}{% endfor %}{% endmacro %}\n"
    )


def leading_ids(tokenizer: Any) -> list[int]:
    """The BOS, if the tokenizer puts one before a text."""
    ids = tokenizer.encode("a")
    return ids[:1] if ids[:1] == [tokenizer.bos_token_id] else []


class Template:
    """A tokenizer with no template gets the default one here, and is not changed."""

    openings: list[str]
    """What may come between the role header and an answer, such as an empty reasoning block. Longest first."""
    prefill: str
    """What the generation prompt has after the role header. The model never has to write it."""
    closing: str
    """What follows an answer, up to and including the end-of-turn token."""
    end_id: int | None
    """The end-of-turn token, if the template has one."""

    def __init__(self, tokenizer: Any, today: date | None = None) -> None:
        """`today` is the date that the template prints. By default it reads the clock each time."""
        self._tokenizer = tokenizer
        self._clock = _fixed_clock(today) if today and prints_date(tokenizer) else None
        self._source = None if tokenizer.chat_template else default_template(tokenizer)
        try:
            before, found, after = self.render([_QUESTION, _ANSWER]).partition(MARK)
            prompt = self.render([_QUESTION], generation_prompt=True)
            has_header = prompt != self.render([_QUESTION])
        except BadRecord as error:
            raise UserError(f"With one question and its answer, {error}") from None
        if not found:
            raise UserError("The model's chat template leaves out the assistant's answer. Use another template.")
        if not has_header and before[shared_start(prompt, before) :].strip():
            prompt = before  # The template ignores the generation prompt, so all before the answer is the header.
        self.openings, self.prefill = self._split_header(prompt, before)
        self.closing, self.end_id = self._split_closing(after)

    def render(
        self,
        messages: list[Message],
        tools: list[Any] | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
        *,
        generation_prompt: bool = False,
        continue_final_message: bool = False,
    ) -> str:
        try:
            source = self._source
            if self._clock:
                source = self._clock + self._tokenizer.get_chat_template(tools=tools or None)
            return self._tokenizer.apply_chat_template(
                messages,
                tools=tools or None,
                chat_template=source,
                add_generation_prompt=generation_prompt,
                continue_final_message=continue_final_message,
                tokenize=False,
                **(template_kwargs or {}),
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise BadRecord(f"the model's chat template refuses the conversation: {error}") from None

    def prompt(self, chat: Chat, *, add_generation_prompt: bool = True, continue_final_message: bool = False) -> str:
        """The text after which the model answers. It has the BOS, so the tokenizer must not add another.

        With `continue_final_message` it ends inside the last turn, and has no generation prompt.
        """
        return self.render(
            *self.adapt(chat, Notes()),
            generation_prompt=add_generation_prompt and not continue_final_message,
            continue_final_message=continue_final_message,
        )

    def adapt(self, chat: Chat, notes: Notes) -> Chat:
        """The same conversation, in a form of which the template loses nothing."""
        if self._source:
            notes.count("The tokenizer has no chat template. Rows written with a plain default one")
        if rewrite.uses_tools(chat):
            if self._tool_arguments is None:
                notes.count("The chat template cannot render tools. Rows with them written as Hermes <tool_call> text")
                chat = rewrite.inline_tools(chat)
            elif self._tool_arguments is str:
                chat = rewrite.arguments_as_text(chat)
        if any(turn["role"] == "system" for turn in chat.messages) and not self._takes_system:
            notes.count("The chat template has no system turn. Rows with that text moved into the user's turn")
            chat = rewrite.fold_system(chat)
        return chat

    def _split_header(self, prompt: str, before: str) -> tuple[list[str], str]:
        """The role header is what the generation prompt shares with a last, an earlier and a reasoned answer."""
        earlier = self._probe(Chat([_QUESTION, _ANSWER, _QUESTION, _ANSWER], [])).partition(MARK)[0]
        reasoned = self._probe(Chat([_QUESTION, {**_ANSWER, "reasoning_content": MARK}], [])).partition(MARK)[0]
        asked = "".join(before.partition(_QUESTION["content"])[:2])
        starts = [before, *(start for start in (earlier, reasoned) if start.startswith(asked))]
        header_end = min(shared_header(prompt, start) for start in starts)
        return sorted((start[header_end:] for start in starts), key=len, reverse=True), prompt[header_end:]

    def _split_closing(self, after: str) -> tuple[str, int | None]:
        added = self._tokenizer.added_tokens_decoder.items()
        ends = [(after.find(token.content), -len(token.content), id) for id, token in added if token.content.strip()]
        first = min((end for end in ends if end[0] >= 0), default=None)
        if first is None:
            return after, None
        position, negative_length, id = first
        return after[: position - negative_length], id

    def _probe(self, chat: Chat) -> str:
        try:
            return self.render(*chat)
        except BadRecord:
            return ""

    @cached_property
    def _takes_system(self) -> bool:
        return "probe_system" in self._probe(
            Chat([{"role": "system", "content": "probe_system"}, _QUESTION, _ANSWER], [])
        )

    @cached_property
    def _tool_arguments(self) -> type | None:
        """The type in which the template wants a call's arguments, or None if it loses any part of tool use."""
        parameters = {"type": "object", "properties": {"city": {"type": "string", "description": "A city."}}}
        tool = {"name": "weather", "description": "probe_tool", "parameters": {**parameters, "required": ["city"]}}
        function = {"name": "weather", "arguments": {"city": "probe_call"}}
        call = {"id": "call00001", "type": "function", "function": function}
        messages: list[Message] = [
            _QUESTION,
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "probe_result", "name": "weather", "tool_call_id": "call00001"},
            _ANSWER,
        ]
        chat = Chat(messages, [{"type": "function", "function": tool}])
        for kind, probe in ((dict, chat), (str, rewrite.arguments_as_text(chat))):
            text = self._probe(probe)
            mangled = "'probe_call'" in text or '\\"probe_call' in text
            if not mangled and all(word in text for word in ("probe_tool", "probe_call", "probe_result")):
                return kind
        return None
