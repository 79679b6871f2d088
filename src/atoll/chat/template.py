"""A chat template: the one way from a conversation to text and tokens. Its source is never parsed."""

import json
import re
from collections.abc import Mapping
from datetime import date
from functools import cached_property
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from atoll.chat import rewrite
from atoll.chat.answer_layout import ANSWER, MARK, QUESTION, AnswerLayout, tool_probe
from atoll.chat.escaping import ESCAPE, TokenEscaper, literal_tokenizer
from atoll.chat.messages import Chat, Message
from atoll.core.errors import UserError
from atoll.core.records import BadRecord, ReadNotes

__all__ = ["MARK", "ChatTemplate", "default_template", "fixed_clock", "leading_ids", "prints_date"]

_MAX_LAYOUTS = 64
_SPELLED_ESCAPE = ascii(ESCAPE).strip("'")
"""As a template writes it when it prints a dict, or JSON in ASCII."""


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


def _format_date(today: date, directive: str) -> str:
    """One directive of `strftime`, with glibc's flags. Windows refuses them, and macOS lacks `^`."""
    flag = directive[:-1]
    text = today.strftime(f"%{directive[-1]}")
    if flag == "^":
        return text.upper()
    if not (flag and text.strip().isdecimal()):
        return text
    return str(int(text)).rjust(0 if flag == "-" else len(text), "0" if flag == "0" else " ")


def fixed_clock(today: date) -> str:
    """A macro to put before a template, in place of transformers' `strftime_now`. Templates take no functions."""
    directives = [flag + letter for flag in ("", *"-_^0") for letter in "aAbBcCdDeFGhHIjmMpRSTuUVwWxXyYzZ"]
    values = json.dumps({directive: _format_date(today, directive) for directive in directives})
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


class _ToolSupport(NamedTuple):
    """How a template renders calls and their results."""

    arguments_as_text: bool
    writes_definitions: bool
    takes_parallel_calls: bool
    needs_ids: bool
    stop: str | None


class ChatTemplate:
    """A tokenizer's chat template, with what probe conversations show about its abilities.

    A tokenizer with no template gets the default one here, and is not changed.
    `openings`, `prefill` and `closing` are those of `AnswerLayout`, with no template variable set.
    """

    def __init__(self, tokenizer: Any, today: date | None = None) -> None:
        """`today` is the date that the template prints. By default it reads the clock each time."""
        self._tokenizer = tokenizer
        self._clock = fixed_clock(today) if today and prints_date(tokenizer) else None
        self._source = None if tokenizer.chat_template else default_template(tokenizer)
        self._layouts: dict[str, AnswerLayout] = {}
        added = {id: token for id, token in tokenizer.added_tokens_decoder.items() if token.content.strip()}
        self._added_ids = {token.content: id for id, token in added.items()}
        self._special_tokens = {token.content for token in added.values() if token.special}
        longest_first = sorted(self._added_ids, key=len, reverse=True)
        self._added_tokens = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self.bos: str = tokenizer.bos_token if leading_ids(tokenizer) else ""
        self.eos: str = tokenizer.eos_token or ""
        self._takes_only_parts = False
        if MARK not in self._probe(Chat([QUESTION, ANSWER], [])):
            self._takes_only_parts = True  # As the templates of some multimodal models do.
            self._takes_only_parts = MARK in self._probe(Chat([QUESTION, ANSWER], []))
        try:
            layout = self.layout()
        except BadRecord as error:
            raise UserError(f"With one question and its response, {error}") from None
        self.openings = layout.openings
        self.prefill = layout.prefill
        self.closing = layout.closing
        self.end_id = self._added_ids.get(layout.stop or "")
        """The end-of-turn token, if the template has one."""

    def render(
        self,
        messages: list[Message],
        tools: list[Any] | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
        *,
        generation_prompt: bool = False,
        continue_final_message: bool = False,
    ) -> str:
        """The template's own text for exactly these messages. A user's conversation goes through `adapt` first."""
        if self._takes_only_parts:
            messages = [{**turn, "content": [{"type": "text", "text": turn["content"]}]} for turn in messages]
        try:
            source = self._source
            if self._clock:
                source = self._clock + self._tokenizer.get_chat_template(tools=tools or None)
            text = self._tokenizer.apply_chat_template(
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
        if _SPELLED_ESCAPE in text and ESCAPE in json.dumps([messages, tools, template_kwargs], ensure_ascii=False):
            return text.replace(_SPELLED_ESCAPE, ESCAPE)
        return text

    def prompt(self, chat: Chat, *, add_generation_prompt: bool = True, continue_final_message: bool = False) -> str:
        """The text after which the model answers, for `encode`. It has the BOS.

        With `continue_final_message` it ends inside the last turn, and has no generation prompt.
        """
        if chat.messages and chat.messages[0].get("preformatted"):
            return self.with_bos(chat.messages[0]["content"])
        adapted = self.adapt(chat, ReadNotes())
        return self.render(
            adapted.messages,
            adapted.tools,
            adapted.template_kwargs,
            generation_prompt=add_generation_prompt and not continue_final_message,
            continue_final_message=continue_final_message,
        )

    def encode(self, text: str) -> list[int]:
        """The tokens of a rendered conversation. What `adapt` has escaped stays text."""
        if ESCAPE not in text:
            return self._tokenizer.encode(text, add_special_tokens=False)
        if not hasattr(self._tokenizer, "backend_tokenizer"):
            return [id for piece in text.split(ESCAPE) for id in self.encode(piece)]
        return self._literal_tokenizer.encode(text, add_special_tokens=False).ids

    def with_bos(self, text: str) -> str:
        """Text that is already in the template's markup, with the BOS if the template writes one."""
        if self.bos and self._probe(Chat([QUESTION], [])).startswith(self.bos):
            return self.bos + text.removeprefix(self.bos)
        return text

    def adapt(self, chat: Chat, notes: ReadNotes) -> Chat:
        """The same conversation, escaped, and in a form of which the template loses as little as possible."""
        if self._source:
            notes.count("The tokenizer has no chat template. Samples written with a plain default one")
        escaped = self._escape(chat)
        if escaped != chat:
            notes.count("Samples whose text spells a special token, which stays plain text")
        chat = escaped
        if rewrite.uses_tools(chat):
            chat = self._adapt_tools(chat, notes)
        system_turns = [number for number, turn in enumerate(chat.messages) if turn["role"] == "system"]
        if system_turns and not self._takes_system:
            notes.count("The chat template has no system turn. Samples with that text moved into the user's turn")
            chat = rewrite.fold_system(chat)
        elif any(number > 0 for number in system_turns) and not self._takes_later_system:
            notes.count(
                "The chat template takes one system turn. Samples with later ones moved into a neighboring turn"
            )
            chat = rewrite.fold_later_system(chat)
        return chat

    def escape(self, value: Any, role: str) -> Any:
        """Text, or a JSON value, in which nothing can end the turn of this role."""
        return self._escapers[role if role in self._escapers else "user"].escape(value)

    def layout(self, template_kwargs: Mapping[str, Any] | None = None) -> AnswerLayout:
        key = json.dumps(dict(template_kwargs)) if template_kwargs else ""
        if key not in self._layouts:
            if len(self._layouts) >= _MAX_LAYOUTS:
                self._layouts = {"": self._layouts[""]}

            def render(messages: list[Message], tools: Any = None, variables: Any = None, **options: bool) -> str:
                return self.render(messages, tools, {**(template_kwargs or {}), **(variables or {})}, **options)

            self._layouts[key] = AnswerLayout(render, self._added_tokens)
        return self._layouts[key]

    @property
    def call_stop(self) -> str | None:
        """The token that ends a turn of tool calls."""
        return self._tool_support.stop if self._tool_support else self.layout().stop

    @property
    def stop_ids(self) -> list[int]:
        """The tokens with which the model is taught to end an answer, and a turn of calls."""
        return [self._added_ids[stop] for stop in dict.fromkeys([self.layout().stop, self.call_stop]) if stop]

    @property
    def knows_think_tags(self) -> bool:
        return "think>" in str(self._tokenizer.chat_template)

    @cached_property
    def turn_tokens(self) -> set[str]:
        """The added tokens that begin and end turns, special or not."""
        plain = [QUESTION, ANSWER, QUESTION, ANSWER]
        with_system = [{"role": "system", "content": "probe_system"}, *plain]
        text = self._probe(Chat(plain, [])) + self._probe(Chat(with_system, []))
        tokens = {*self._added_tokens.findall(text), self.call_stop, self.eos}
        # Answers write these themselves, and prompts mention them.
        return {token for token in tokens if token and not re.search("think|thought", token.lower())}

    @cached_property
    def _escapers(self) -> dict[str, TokenEscaper]:
        """An answer may hold special tokens, such as a call's. A tool's result must not even close its own tag."""
        control = self.turn_tokens | self._special_tokens
        source = str(self._tokenizer.chat_template)
        return {
            "assistant": TokenEscaper(self.turn_tokens),
            "user": TokenEscaper(control),
            "tool": TokenEscaper(control | {token for token in self._added_ids if token in source}),
        }

    @cached_property
    def _literal_tokenizer(self) -> Tokenizer:
        return literal_tokenizer(self._tokenizer.backend_tokenizer.to_str())

    def _escape(self, chat: Chat) -> Chat:
        messages = []
        for turn in chat.messages:
            escaped = dict(turn)
            for key in turn.keys() - {"role"}:
                escaped[key] = self.escape(turn[key], "user" if key == "tool_calls" else turn["role"])
            messages.append(escaped)
        return Chat(messages, self.escape(chat.tools, "user"), self.escape(dict(chat.template_kwargs), "user"))

    def _adapt_tools(self, chat: Chat, notes: ReadNotes) -> Chat:
        support = self._tool_support
        if support is None:
            notes.count("The chat template cannot render tools. Samples with them written as Hermes <tool_call> text")
            return rewrite.inline_tools(chat)
        if support.needs_ids:
            chat = rewrite.number_calls(chat)
        if not support.takes_parallel_calls:
            sequential = rewrite.one_call_per_turn(chat)
            if sequential != chat:
                notes.count("The chat template takes one call in a turn. Samples with calls made one by one")
            chat = sequential
        if chat.tools and not support.writes_definitions:
            notes.count("The chat template does not list tools. Samples with them listed in the system turn")
            chat = rewrite.inline_definitions(chat)
        return rewrite.arguments_as_text(chat) if support.arguments_as_text else chat

    def _probe(self, chat: Chat) -> str:
        try:
            return self.render(chat.messages, chat.tools, chat.template_kwargs)
        except BadRecord:
            return ""

    def _keeps_system_turns(self, messages: list[Message | None]) -> bool:
        """Each None stands for a system turn."""
        turns = [turn or {"role": "system", "content": f"probe_system{n}"} for n, turn in enumerate(messages)]
        text = self._probe(Chat(turns, []))
        return all(turn["content"] in text for turn in turns)

    def _heads_later_calls(self, probe: Chat) -> bool:
        """Whether a call in a second exchange has the role header, as that in the first has."""
        text = self._probe(probe._replace(messages=probe.messages * 2))
        first = text.partition(QUESTION["content"])[2]
        last = text.rpartition(QUESTION["content"])[2]
        header = self.layout().header
        return last.startswith(header) or not first.startswith(header)

    @cached_property
    def _takes_system(self) -> bool:
        return self._keeps_system_turns([None, QUESTION, ANSWER])

    @cached_property
    def _takes_later_system(self) -> bool:
        return self._keeps_system_turns([None, None, QUESTION, ANSWER, None, QUESTION, ANSWER])

    @cached_property
    def _tool_support(self) -> _ToolSupport | None:
        """None if the template loses a call or a result, or does not end a call."""
        for as_text in (False, True):
            one_call = tool_probe(num_calls=1)
            two_calls = tool_probe(num_calls=2)
            if as_text:
                one_call = rewrite.arguments_as_text(one_call)
                two_calls = rewrite.arguments_as_text(two_calls)
            text = self._probe(one_call)
            is_mangled = "{'city': 'probe_call0'}" in text or '\\"probe_call' in text
            if is_mangled or "probe_call0" not in text or "probe_result0" not in text:
                continue
            stop = self.layout().call_stop(one_call)
            if stop is None and self.layout().stop is not None:
                continue
            if not self._heads_later_calls(one_call):
                continue
            parallel = self._probe(two_calls)
            question, calling, result, answer = one_call.messages
            calls = [{key: call[key] for key in ("type", "function")} for call in calling["tool_calls"]]
            without_ids = [
                question,
                calling | {"tool_calls": calls},
                {"role": "tool", "content": result["content"]},
                answer,
            ]
            return _ToolSupport(
                arguments_as_text=as_text,
                writes_definitions="probe_tool" in text,
                takes_parallel_calls=all(f"probe_{kind}{n}" in parallel for kind in ("call", "result") for n in (0, 1)),
                needs_ids=not self._probe(Chat(without_ids, one_call.tools)),
                stop=stop,
            )
        return None
