"""Where a chat template starts and ends an answer, learned by rendering a few probe conversations."""

import os
import re
from collections.abc import Callable
from functools import cached_property
from typing import Any

from atoll.chat.messages import Chat, Message
from atoll.core.errors import UserError
from atoll.core.records import BadRecord

MARK = "\ue000atoll\ue001"
"""Stands in for an answer. It is made of private-use characters, which no template trims or splits on."""

QUESTION: Message = {"role": "user", "content": "Is it raining?"}
ANSWER: Message = {"role": "assistant", "content": MARK}
_LAST_THINK_TAGS = re.compile(r"(?:</?think>\s*)+\Z")
_TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")


def shared_start(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071 (characters are meant, not folders)


def shared_header(prompt: str, text: str) -> int:
    """How much of `prompt` starts `text`. Two different tags share nothing, though both begin with "<"."""
    shared = shared_start(prompt, text)
    tag = re.compile(r"<[^<>\s]*\Z").search(prompt, max(0, shared - 64), shared)
    return tag.start() if tag and shared < len(prompt) else shared


def tool_probe(num_calls: int = 1) -> Chat:
    """A question, calls with the arguments probe_call0 and so on, their results, and an answer."""
    parameters = {"type": "object", "properties": {"city": {"type": "string", "description": "A city."}}}
    tool = {"name": "weather", "description": "probe_tool", "parameters": {**parameters, "required": ["city"]}}
    calls = []
    results = []
    for number in range(num_calls):
        call_id = f"call{number:05}"
        function = {"name": "weather", "arguments": {"city": f"probe_call{number}"}}
        calls.append({"id": call_id, "type": "function", "function": function})
        results.append({"role": "tool", "content": f"probe_result{number}", "name": "weather", "tool_call_id": call_id})
    messages = [QUESTION, {"role": "assistant", "content": "", "tool_calls": calls}, *results, ANSWER]
    return Chat(messages, [{"type": "function", "function": tool}])


class AnswerLayout:
    """The text that a chat template writes around an answer.

    It holds for one set of template variables, since `enable_thinking` and the like change it.
    """

    header: str
    """From the end of a question to the end of the assistant's role header."""
    openings: list[str]
    """What may come between the role header and an answer, such as an empty reasoning block. Longest first."""
    prefill: str
    """What the generation prompt has after the role header. The model never has to write it."""
    closing: str
    """What follows the last answer, up to and including the stop token."""
    stop: str | None
    """The token that ends the last answer, if the template has one."""
    earlier_stop: str | None
    """The token that ends an earlier answer. It is mostly the same."""
    ends_with_next_role: bool
    """Whether the stop token begins the next turn, so that the template writes none after the last answer."""

    def __init__(self, render: Callable[..., str], added_tokens: re.Pattern[str]) -> None:
        """`render` takes messages, tools and `generation_prompt`."""
        self._render = render
        self.added_tokens = added_tokens
        self.headers_after: dict[str, str] = {}
        """The latest text seen between a turn of some role and the answer to it."""
        before, found, after = render([QUESTION, ANSWER]).partition(MARK)
        if not found:
            raise UserError(
                "The model's chat template leaves out the assistant's response. Give another --chat-template."
            )
        prompt = render([QUESTION], generation_prompt=True)
        if prompt == render([QUESTION]) and before[shared_start(prompt, before) :].strip():
            prompt = before  # The template ignores the generation prompt, so all before the answer is the header.
        earlier, _, rest = self._probe([QUESTION, ANSWER, QUESTION, ANSWER]).partition(MARK)
        self._find_header(prompt, before, earlier)
        between = rest.partition(QUESTION["content"])[0]
        self._find_closing(after, between)
        self.question_header = between.removeprefix(after)

    def without_opening(self, text: str) -> str:
        return text.removesuffix(next(filter(text.endswith, self.openings), ""))

    @cached_property
    def prefill_opens_reasoning(self) -> bool:
        tags = _TAG.findall(self.prefill)
        return len(tags) == 1 and "/" not in tags[0] and bool(re.search("think|thought|reason", self.prefill.lower()))

    @cached_property
    def reasoning_delimiters(self) -> tuple[str, str] | None:
        """What the template writes before and after reasoning, where it writes any."""
        reasoned = {"reasoning_content": "probe_reasoning"}
        for variables in ({}, {"enable_thinking": True, "thinking": True}):
            text = self._after_header([QUESTION, ANSWER | reasoned], variables=variables)
            opening, found, rest = text.partition("probe_reasoning")
            if found and MARK in rest:
                return opening, rest.partition(MARK)[0]
        # Some templates keep reasoning only where a call follows it.
        probe = tool_probe()
        calling = probe.messages[1]
        tools = probe.tools
        opening, found, rest = self._after_header([QUESTION, calling | reasoned], tools).partition("probe_reasoning")
        call = self._after_header([QUESTION, calling], tools)
        return (opening, rest.removesuffix(call)) if found and rest.endswith(call) else None

    def call_stop(self, probe: Chat) -> str | None:
        """The token that ends a turn of calls, in a conversation that `tool_probe` made."""
        between = self._probe(probe.messages, probe.tools).rpartition("probe_call0")[2].partition("probe_result0")[0]
        last = self._probe(probe.messages[:2], probe.tools).rpartition("probe_call0")[2]
        own = self.added_tokens.findall(between, 0, shared_header(last, between))
        following = self.added_tokens.findall(between, shared_header(last, between))
        for stop in (self.stop, self.earlier_stop):
            if stop in own:
                return stop
        if self.ends_with_next_role or not between.startswith(last.rstrip()):
            return next(iter(following), None)
        # A closing tag is part of the call itself.
        return own[-1] if own and last.rstrip().endswith(own[-1]) and not own[-1].startswith(("</", "[/")) else None

    def _find_header(self, prompt: str, before: str, earlier: str) -> None:
        """The role header is what the generation prompt shares with a last, an earlier and a reasoned answer."""
        reasoned = self._probe([QUESTION, {**ANSWER, "reasoning_content": MARK}]).partition(MARK)[0]
        asked = "".join(before.partition(QUESTION["content"])[:2])
        starts = [before, *(start for start in (earlier, reasoned) if start.startswith(asked))]
        header_end = min(shared_header(prompt, start) for start in starts)
        think_tags = _LAST_THINK_TAGS.search(prompt, len(asked), header_end)
        if think_tags:
            header_end = think_tags.start()
        self.header = prompt[len(asked) : header_end]
        self.openings = sorted((start[header_end:] for start in starts), key=len, reverse=True)
        self.prefill = prompt[header_end:]

    def _find_closing(self, after: str, between: str) -> None:
        """`after` follows the last answer, and `between` lies between an answer and the next question."""
        last_tokens = list(self.added_tokens.finditer(after))
        earlier_token = self.added_tokens.search(between)
        self.ends_with_next_role = bool(earlier_token and not last_tokens)
        if last_tokens:
            # Several tokens may end every answer, such as the end of a message and then that of the turn.
            is_same = between.startswith(after.rstrip())
            token = last_tokens[-1] if is_same else last_tokens[0]
            self.closing = after[: token.end()]
            self.stop = token[0]
            self.earlier_stop = earlier_token[0] if earlier_token and not is_same else self.stop
        elif earlier_token:
            self.closing = between[: earlier_token.end()]
            self.stop = self.earlier_stop = earlier_token[0]
        else:
            self.closing = after
            self.stop = self.earlier_stop = None

    def _after_header(self, messages: list[Message], tools: Any = None, variables: Any = None) -> str:
        after_question = self._probe(messages, tools, variables).partition(QUESTION["content"])[2]
        return after_question.partition(self.header or "\0")[2]

    def _probe(self, messages: list[Message], tools: Any = None, variables: Any = None) -> str:
        try:
            return self._render(messages, tools, variables)
        except BadRecord:
            return ""
