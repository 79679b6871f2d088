"""A parsed reply, and the deltas in which it is streamed."""

import json
import secrets
from dataclasses import dataclass, field
from typing import Any

from atoll.chat.replies.cursor import MalformedCall

ToolCall = dict[str, Any]
"""In OpenAI's form, with the arguments as JSON text."""


@dataclass
class Reply:
    """As a delta, its calls have an `index`, and only a call's first delta has its id and name."""

    reasoning: str = ""
    content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


class _TextField:
    """White space next to markup is padding, so white space waits until it is known what follows."""

    def __init__(self) -> None:
        self.parts: list[str] = []
        self._num_taken = 0
        self._space: list[str] = []
        self._space_before_markup = ""
        self._follows_markup = False

    def add(self, text: str) -> None:
        words = text.strip()
        if not words:
            self._space.append(text)
            return
        space = "".join(self._space) + text[: len(text) - len(text.lstrip())]
        if self._follows_markup and self.parts:
            space = self._space_before_markup or space
        elif self._follows_markup:
            space = space.rpartition("\n")[2] if "\n" in space else ""  # The first line keeps its indentation.
        self.parts.append(space + words)
        self._space = [text[len(text.rstrip()) :]]
        self._space_before_markup = ""
        self._follows_markup = False

    def mark(self, joiner: str = "") -> None:
        self._space_before_markup = self._space_before_markup or "".join(self._space) or joiner
        self._space = []
        self._follows_markup = True

    def flush(self) -> None:
        if not self._follows_markup and any(self._space):
            self.parts.append("".join(self._space))
            self._space = []

    def take(self) -> str:
        new = "".join(self.parts[self._num_taken :])
        self._num_taken = len(self.parts)
        return new


class ReplyBuilder:
    """A call is streamed from its name on. If it then proves malformed, the whole reply does not have it."""

    def __init__(self, max_calls: int | None) -> None:
        self.reasoning = _TextField()
        self.content = _TextField()
        self._max_calls = max_calls
        self._calls: list[ToolCall] = []
        self._deltas: list[ToolCall] = []
        self._num_begun = 0
        self._id = ""
        self._name = ""
        self._arguments: list[str] = []

    def begin_call(self, name: str) -> None:
        self._id = secrets.token_hex(5)[:9]  # Some templates take only ids of nine letters and digits.
        self._name = name
        self._arguments = []
        if self._has_room:
            self._deltas.append({"index": self._num_begun, **self._call("")})
            self._num_begun += 1

    def add_arguments(self, text: str) -> None:
        self._arguments.append(text)
        if text and self._has_room:
            if not self._deltas:
                self._deltas.append({"index": self._num_begun - 1, "function": {"arguments": ""}})
            # Popped, so that CPython extends the string in place.
            function = self._deltas[-1]["function"]
            arguments = function.pop("arguments")
            arguments += text
            function["arguments"] = arguments

    def end_call(self) -> None:
        arguments = "".join(self._arguments)
        parsed = load_json(arguments)
        if not isinstance(parsed, dict):
            raise MalformedCall
        if self._has_room:
            self._calls.append(self._call(arguments))
        self.content.mark()

    def take_delta(self) -> Reply:
        deltas = self._deltas
        self._deltas = []
        return Reply(self.reasoning.take(), self.content.take(), deltas)

    def whole(self) -> Reply:
        return Reply("".join(self.reasoning.parts), "".join(self.content.parts), self._calls)

    @property
    def _has_room(self) -> bool:
        return self._max_calls is None or len(self._calls) < self._max_calls

    def _call(self, arguments: str) -> ToolCall:
        return {"id": self._id, "type": "function", "function": {"name": self._name, "arguments": arguments}}


def dump_json(value: Any) -> str:
    """It refuses what a client could not read: NaN, infinity and lone surrogates."""
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
        text.encode()
    except (ValueError, TypeError, RecursionError):
        raise MalformedCall from None
    return text


def load_json(text: str) -> Any:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        raise MalformedCall from None
    dump_json(value)
    return value
