"""Tool turns (VerlTool): running a model's calls, and the tokens that bring their results back."""

import asyncio
import json
from typing import Any

from atoll.chat.messages import Chat, Message
from atoll.chat.replies.reply import ToolCall
from atoll.chat.template import MARK
from atoll.core.errors import UserError
from atoll.core.records import Notes
from atoll.reinforcement.functions import CallFailed, Functions, locate
from atoll.serving.language import Language

_MAX_CALLS, _RESULT_TOKENS = 8, 512


class Tools:
    """Only these functions are ever run, and what the model writes reaches them as arguments."""

    def __init__(self, given: str, functions: Functions) -> None:
        (self._path, names), self._functions = locate(given, "--tools"), functions
        described = functions.open("describe_tools", self._path, names)
        self.schemas: list[dict[str, Any]] = [{"type": "function", "function": tool} for tool in described]
        self.names = {tool["name"] for tool in described}

    async def run(self, calls: list[ToolCall]) -> list[str] | None:
        """None if one has hung or crashed, which ends the answer."""
        runs = (self._run(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in calls)
        results = [result for result in await asyncio.gather(*runs) if result is not None]
        return results if len(results) == len(calls) else None

    async def _run(self, name: str, arguments: dict[str, Any]) -> str | None:
        try:
            return (await self._functions.call("tool", self._path, name, arguments)).encode(errors="replace").decode()
        except CallFailed:
            return None


class Dialect:
    """How one model's template writes the results of calls."""

    def __init__(self, language: Language, tools: Tools) -> None:
        self._language = language
        self._tools = tools
        self._between: dict[int, list[list[int]]] = {}
        self._frame(1)
        try:
            self.max_calls = _MAX_CALLS
            self._frame(2)
        except UserError:
            self.max_calls = 1  # The template takes no more in a turn.

    def observation(self, results: list[str]) -> list[int]:
        """From the end of the model's turn to the start of its next. A result cannot spell a special token."""
        first, *rest = self._frame(len(results))
        ids = list(first)
        for result, after in zip(results, rest, strict=True):
            ids += self._language.tokenizer.encode(result, add_special_tokens=False, split_special_tokens=True)[
                :_RESULT_TOKENS
            ]
            ids += after
        return ids

    def _frame(self, count: int) -> list[list[int]]:
        """The tokens around so many results."""
        if count not in self._between:
            language, name = self._language, min(self._tools.names)
            function = {"name": name, "arguments": {"key": "probe_call"}}
            calls = [{"id": f"call{number:05}", "type": "function", "function": function} for number in range(count)]
            turns: list[Message] = [
                {"role": "user", "content": "?"},
                {"role": "assistant", "content": "", "tool_calls": calls},
            ]
            turns += [{"role": "tool", "content": MARK, "name": name, "tool_call_id": call["id"]} for call in calls]
            chat = language.template.adapt(Chat(turns, self._tools.schemas), Notes())
            text = language.template.render(*chat, generation_prompt=True).rpartition("probe_call")[2]
            ends = [language.decode([token], keeps_special=True) for token in language.chat_stop_ids]
            starts = [text.index(end) + len(end) for end in ends if end in text.partition(MARK)[0]]
            if not starts or text.count(MARK) != count:
                raise UserError(
                    "This model's template does not end a tool call with a stop token, so --tools cannot work."
                )
            parts = text[min(starts) :].split(MARK)
            self._between[count] = [language.tokenizer.encode(part, add_special_tokens=False) for part in parts]
        return self._between[count]
