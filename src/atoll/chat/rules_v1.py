"""Version 1 of the rules that turn a conversation into text and a loss mask. It must not change, faults included.

A run that began under them recorded only a hash of its tokens. Making those tokens again is how a resume tells
corrected tokens from changed data. Nothing is trained on them.
"""

import re
from datetime import date
from functools import cached_property
from typing import Any

from atoll.chat import rewrite
from atoll.chat.answer_layout import ANSWER, MARK, QUESTION, shared_header, shared_start
from atoll.chat.loss_mask import Span
from atoll.chat.messages import Chat, Message, read_turns
from atoll.chat.template import default_template, fixed_clock, prints_date
from atoll.core.records import BadRecord
from atoll.core.values import as_fields, as_structure

_TURN_KEYS = (
    *("role", "from", "content", "value", "name", "tool_call_id", "tool_calls", "function_call"),
    *("reasoning_content", "reasoning", "thinking", "weight"),
)


def read_turns_v1(value: Any) -> list[Message]:
    turns = [as_fields(turn, "a turn") for turn in as_structure(value, list, "the turns")]
    return read_turns([{key: turn[key] for key in _TURN_KEYS if key in turn} for turn in turns], "the turns")


class TemplateV1:
    def __init__(self, tokenizer: Any, today: date | None, uses_default: bool = False) -> None:
        """`uses_default` is for a template that is only in `chat_template.json`, which version 1 did not read."""
        self._tokenizer = tokenizer
        self._clock = fixed_clock(today) if today and prints_date(tokenizer) and not uses_default else None
        self._source = None if tokenizer.chat_template and not uses_default else default_template(tokenizer)
        before, _, after = self.render([QUESTION, ANSWER]).partition(MARK)
        prompt = self.render([QUESTION], generation_prompt=True)
        if prompt == self.render([QUESTION]) and before[shared_start(prompt, before) :].strip():
            prompt = before
        self.openings, self.prefill = self._split_header(prompt, before)
        self.closing, self.end_id = self._split_closing(after)

    def prompt_ids(self, chat: Chat) -> list[int]:
        chat = self._adapt(chat)
        text = self.render(chat.messages, chat.tools, generation_prompt=True)
        return self._tokenizer.encode(text, add_special_tokens=False)

    def render_with_answers(self, chat: Chat) -> tuple[str, list[Span]]:
        chat = self._adapt(chat)
        answers = [turn for turn in chat.messages if turn["role"] == "assistant"]
        if not answers:
            return "", []
        text = self.render(chat.messages, chat.tools)
        spans = _between_frames(self, chat, text, answers) or _by_prefixes(self, chat, text)
        return text, [span for turn, span in zip(answers, spans, strict=True) if _is_scored(turn)]

    def render(self, messages: list[Message], tools: list[Any] | None = None, generation_prompt: bool = False) -> str:
        try:
            source = self._source
            if self._clock:
                source = self._clock + self._tokenizer.get_chat_template(tools=tools or None)
            return self._tokenizer.apply_chat_template(
                messages,
                tools=tools or None,
                chat_template=source,
                add_generation_prompt=generation_prompt,
                tokenize=False,
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise BadRecord(f"the model's chat template refuses the conversation: {error}") from None

    def _adapt(self, chat: Chat) -> Chat:
        if rewrite.uses_tools(chat):
            if self._tool_arguments is None:
                chat = rewrite.inline_tools(chat)
            elif self._tool_arguments is str:
                chat = rewrite.arguments_as_text(chat)
        if any(turn["role"] == "system" for turn in chat.messages) and not self._takes_system:
            chat = _fold_system(chat)
        return chat

    def _split_header(self, prompt: str, before: str) -> tuple[list[str], str]:
        """The role header is what the generation prompt shares with a last, an earlier and a reasoned answer."""
        earlier = self._probe(Chat([QUESTION, ANSWER, QUESTION, ANSWER], [])).partition(MARK)[0]
        reasoned = self._probe(Chat([QUESTION, {**ANSWER, "reasoning_content": MARK}], [])).partition(MARK)[0]
        asked = "".join(before.partition(QUESTION["content"])[:2])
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
            return self.render(chat.messages, chat.tools)
        except BadRecord:
            return ""

    @cached_property
    def _takes_system(self) -> bool:
        return "probe_system" in self._probe(
            Chat([{"role": "system", "content": "probe_system"}, QUESTION, ANSWER], [])
        )

    @cached_property
    def _tool_arguments(self) -> type | None:
        """The type in which the template wants a call's arguments, or None if it loses any part of tool use."""
        parameters = {"type": "object", "properties": {"city": {"type": "string", "description": "A city."}}}
        tool = {"name": "weather", "description": "probe_tool", "parameters": {**parameters, "required": ["city"]}}
        function = {"name": "weather", "arguments": {"city": "probe_call"}}
        call = {"id": "call00001", "type": "function", "function": function}
        messages: list[Message] = [
            QUESTION,
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "probe_result", "name": "weather", "tool_call_id": "call00001"},
            ANSWER,
        ]
        chat = Chat(messages, [{"type": "function", "function": tool}])
        for kind, probe in ((dict, chat), (str, rewrite.arguments_as_text(chat))):
            text = self._probe(probe)
            mangled = "'probe_call'" in text or '\\"probe_call' in text
            if not mangled and all(word in text for word in ("probe_tool", "probe_call", "probe_result")):
                return kind
        return None


def _is_scored(turn: Message) -> bool:
    return turn.get("weight") != 0 and bool(
        turn["content"].strip() or turn.get("tool_calls") or turn.get("reasoning_content")
    )


def _fold_system(chat: Chat) -> Chat:
    """Put each system turn's text at the start of the user turn after it, or make it a user turn."""
    messages: list[Message] = []
    after_system = False
    for turn in chat.messages:
        if after_system and turn["role"] in ("user", "system"):
            messages[-1]["content"] = "\n\n".join(filter(None, [messages[-1]["content"], turn["content"]]))
        else:
            messages.append({**turn, "role": "user"} if turn["role"] == "system" else turn)
        after_system = turn["role"] == "system"
    return Chat(messages, chat.tools)


def _between_frames(template: TemplateV1, chat: Chat, text: str, answers: list[Message]) -> list[Span] | None:
    """Render again with a mark for each answer. What surrounds the marks also surrounds the real answers.

    This takes one more rendering however long the chat is, and holds when the template trims or rewrites answers.
    """
    marked = [{"role": "assistant", "content": MARK} if turn["role"] == "assistant" else turn for turn in chat.messages]
    try:
        first, *later = template.render(marked, chat.tools).split(MARK)
    except BadRecord:
        return None
    first = _without_opening(template, first)
    if len(later) != len(answers) or not text.startswith(first):
        return None

    spans = []
    start = len(first)
    for number, (turn, frame) in enumerate(zip(answers, later, strict=True), start=1):
        closing = _closing(template, frame)
        frame = frame[len(closing) :]
        if number == len(answers):
            end = len(text) - len(frame) if text.endswith(frame) else -1
        else:
            frame = _without_opening(template, frame)
            end = _find_end(text, start, turn["content"].strip(), closing, frame, template)
        if end < start:
            return None
        if not (turn["content"] and text.startswith(turn["content"], start)):
            start += shared_header(template.prefill, text[start:end])
        spans.append((start, end))
        start = end + len(frame)
    return spans


def _without_opening(template: TemplateV1, frame: str) -> str:
    return frame.removesuffix(next(filter(frame.endswith, template.openings), ""))


def _closing(template: TemplateV1, frame: str) -> str:
    """The start of `frame` that ends the answer before it."""
    if frame.startswith(template.closing):
        return template.closing
    # Some templates end earlier answers with another token than the last.
    token = re.match(r"\s*<[^<>\s]+>", frame)
    return token.group() if token and template.end_id is not None else ""


def _find_end(text: str, start: int, content: str, closing: str, frame: str, template: TemplateV1) -> int:
    # An answer may quote the turn that follows it, so the search begins after the answer's own words.
    words = text.find(content, start, start + len(template.openings[0]) + len(content) + 16)
    after = start if words < 0 else words + len(content)
    if text.startswith(closing + frame, after):
        return after + len(closing)
    return text.find(frame, after)


def _by_prefixes(template: TemplateV1, chat: Chat, text: str) -> list[Span]:
    """Render up to each answer and through it. For templates in which a tool call changes the turns around it."""
    spans: list[Span] = []
    trailer = template.render([{"role": "user", "content": "?"}, {"role": "assistant", "content": MARK}])
    trailer = trailer.partition(MARK + template.closing)[2]
    for number, turn in enumerate(chat.messages):
        if turn["role"] != "assistant":
            continue
        prompt = template.render(chat.messages[:number], chat.tools, generation_prompt=True)
        through = template.render(chat.messages[: number + 1], chat.tools).removesuffix(trailer)
        start = shared_header(prompt, text)
        end = shared_start(through, text)
        if len(through) - end > len(template.closing) or end < start or (spans and start < spans[-1][1]):
            raise BadRecord(
                f"the model's chat template rewrites turn {number + 1} so that its response cannot be found."
            )
        if end < len(through) and (token := re.compile(r"[^<>\s]*>").match(text, end)):
            end = token.end()  # The two renderings end the answer with different tokens that start alike.
        spans.append((start, end))
    return spans
