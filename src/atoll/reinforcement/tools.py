"""Tool turns (VerlTool): running a model's calls, and the tokens that bring their results back."""

import asyncio
import json
from contextlib import suppress
from typing import Any

from atoll.chat.messages import Chat, Message
from atoll.chat.replies.reply import ToolCall
from atoll.chat.template import MARK
from atoll.core.errors import UserError
from atoll.core.records import ReadNotes
from atoll.core.user_functions import parse_functions
from atoll.reinforcement.functions import CallFailed, FunctionPool
from atoll.serving.model_info import ModelInfo

_MAX_CALLS = 8
_MAX_RESULT_TOKENS = 512


class Tools:
    """The functions of `--tools`. Only these are ever run, and the model's output reaches them only as arguments."""

    def __init__(self, spec: str, functions: FunctionPool) -> None:
        self._functions = functions
        self._path, names = parse_functions(spec, "--tools")
        described = functions.load("describe_tools", self._path, names)
        self.schemas: list[dict[str, Any]] = [{"type": "function", "function": tool} for tool in described]
        self.names = {tool["name"] for tool in described}

    async def run(self, calls: list[ToolCall]) -> list[str] | None:
        """None if one has hung or crashed, which ends the rollout."""
        runs = (self._run(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in calls)
        results = [result for result in await asyncio.gather(*runs) if result is not None]
        return results if len(results) == len(calls) else None

    async def _run(self, name: str, arguments: dict[str, Any]) -> str | None:
        try:
            result = await self._functions.call("tool", self._path, name, arguments)
        except CallFailed:
            return None
        return result.encode(errors="replace").decode()  # A tokenizer takes no lone surrogates.


class ToolFormat:
    """How one model's template writes the results of calls."""

    def __init__(self, model_info: ModelInfo, tools: Tools) -> None:
        self._model_info = model_info
        self._tools = tools
        name = min(tools.names)
        self._check([name])
        self.max_calls = 1
        with suppress(UserError):  # The template takes no more in a turn.
            for count in range(2, _MAX_CALLS + 1):
                self._check([name] * count)
                self.max_calls = count

    def result_ids(self, calls: list[ToolCall], results: list[str]) -> list[int]:
        """From the end of the model's turn to the start of its next, with the tokens that training would give."""
        names = [call["function"]["name"] for call in calls]
        text = self._from_stop_token(names, [self._shortened(result) for result in results])
        # The stop token is encoded too, since SentencePiece puts a space before the start of a text.
        ids = self._model_info.template.encode(text)
        stop = next(index for index, token in enumerate(ids) if token in self._model_info.chat_stop_ids)
        return ids[stop + 1 :]

    def _shortened(self, result: str) -> str:
        template = self._model_info.template
        ids = template.encode(template.escape(result, "tool"))
        if len(ids) <= _MAX_RESULT_TOKENS:
            return result
        return self._model_info.decode(ids[:_MAX_RESULT_TOKENS]).rstrip("\ufffd")

    def _check(self, names: list[str]) -> None:
        if self._from_stop_token(names, [MARK] * len(names)).count(MARK) != len(names):
            raise UserError("This model's template does not end a tool call with a stop token, so --tools cannot work.")

    def _from_stop_token(self, names: list[str], results: list[str]) -> str:
        """The rendering from the token that ends calls of these tools. Empty if no such token follows them."""
        model_info = self._model_info
        calls: list[ToolCall] = []
        turns: list[Message] = [
            {"role": "user", "content": "?"},
            {"role": "assistant", "content": "", "tool_calls": calls},
        ]
        for number, (name, result) in enumerate(zip(names, results, strict=True)):
            call_id = f"call{number:05}"
            function = {"name": name, "arguments": {"key": f"probe_call{number}"}}
            calls.append({"id": call_id, "type": "function", "function": function})
            turns.append({"role": "tool", "content": result, "name": name, "tool_call_id": call_id})
        chat = model_info.template.adapt(Chat(turns, self._tools.schemas), ReadNotes())
        rendered = model_info.template.render(*chat, generation_prompt=True)
        _, _, text = rendered.partition(f"probe_call{len(names) - 1}")
        stops = [model_info.decode([token], keeps_special=True) for token in model_info.chat_stop_ids]
        return text[min((text.index(stop) for stop in stops if stop in text), default=len(text)) :]
