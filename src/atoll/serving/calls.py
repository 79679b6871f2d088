"""Tool calls in an answer. How the model writes them is read off its own chat template."""

import json
import secrets
from dataclasses import dataclass
from typing import Any

from atoll.chat.messages import Chat
from atoll.chat.template import MARK, Template, shared_header
from atoll.core.errors import UserError
from atoll.core.records import Notes
from atoll.serving.text import held_back

_DECODER = json.JSONDecoder(parse_constant=int)  # NaN is no JSON, and int refuses it.
_ARGUMENTS = ("arguments", "parameters")
Call = dict[str, Any]


@dataclass(frozen=True)
class CallFormat:
    opening: str
    """What comes before the JSON of the first call. It may be nothing."""
    closing: str
    arguments: str
    """The key of the arguments."""

    @classmethod
    def of(cls, template: Template) -> "CallFormat":
        tool = {"name": "probe_tool", "description": "A probe.", "parameters": {"type": "object", "properties": {}}}
        call = {"id": "call00001", "type": "function", "function": {"name": "probe_tool", "arguments": {"key": "x"}}}

        def rendered(answer: dict[str, Any]) -> str:
            turns = [{"role": "user", "content": "Is it raining?"}, {"role": "assistant", **answer}]
            return template.render(*template.adapt(Chat(turns, [{"type": "function", "function": tool}]), Notes()))

        before, text = rendered({"content": MARK}).partition(MARK)[0], rendered({"content": "", "tool_calls": [call]})
        opening, brace, rest = text[shared_header(before, text) :].partition("{")
        try:
            written, end = _DECODER.raw_decode(brace + rest)
            key = next(
                key for key in _ARGUMENTS if written.get(key) == {"key": "x"} and written["name"] == "probe_tool"
            )
        except (ValueError, StopIteration, KeyError):
            raise UserError(
                "This model's template does not write tool calls as JSON, so atoll cannot read them."
            ) from None
        return cls(opening, (brace + rest)[end:].partition(template.closing or "\0")[0], key)

    def schema(self, tools: list[dict[str, Any]]) -> dict[str, Any]:
        """Of one call to any of these."""
        choices: list[dict[str, Any]] = []
        for function in (tool["function"] for tool in tools):
            # With an id, its references stay relative to itself.
            arguments = {
                "$id": f"urn:tool:{len(choices)}",
                "type": "object",
                **(function.get("parameters") or {"additionalProperties": False}),
            }
            properties = {"name": {"const": function["name"]}, self.arguments: arguments}
            choices.append(
                {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
            )
        return {"anyOf": choices}


class CallReader:
    """It lets text through until a call may have begun, and holds the rest until the end."""

    def __init__(self, format: CallFormat, names: set[str], is_forced: bool, most: int | None) -> None:
        self._marker, self._closing = format.opening.strip().rstrip("[").strip(), format.closing.strip().lstrip("]")
        self._names, self._most = names, most
        self._held, self._is_inside, self._has_shown = format.opening * is_forced, is_forced, False

    def take(self, text: str) -> str:
        self._held = text = self._held + text
        if self._marker and not self._is_inside:
            self._is_inside = (start := text.find(self._marker)) >= 0
            shown = text[:start] if self._is_inside else text[: len(text) - held_back(text, [self._marker])]
            shown = shown.rstrip()
        else:
            self._is_inside |= not self._has_shown and text.lstrip().startswith(("{", "["))
            shown = "" if self._is_inside or not (text.strip() or self._has_shown) else text
        self._held, self._has_shown = text[len(shown) :], self._has_shown or bool(shown)
        return shown

    def end(self) -> tuple[str, list[Call]]:
        """The text that is left, and the calls. What is not a whole call of a known tool stays text."""
        calls, rest = [], self._held
        while self._is_inside and (found := self._next_call(rest)):
            calls.append(found[0])
            rest = found[1].lstrip(" \n]").removeprefix(self._closing)
        return rest.strip() if calls else rest, calls[: self._most]

    def _next_call(self, text: str) -> tuple[Call, str] | None:
        try:
            written, end = _DECODER.raw_decode(text := text.lstrip().removeprefix(self._marker).lstrip(" \n[,;"))
            given: Any = next((written[key] for key in _ARGUMENTS if key in written), {})
            arguments = _DECODER.decode(given) if isinstance(given, str) else given
            if written["name"] not in self._names or not isinstance(arguments, dict):
                return None
            function = {
                "name": written["name"],
                "arguments": json.dumps(arguments, ensure_ascii=False, allow_nan=False),
            }
            function["arguments"].encode()
        except (ValueError, KeyError, TypeError, RecursionError):
            return None
        # Some templates take only ids of nine letters and digits.
        return {"id": secrets.token_hex(5)[:9], "type": "function", "function": function}, text[end:]
