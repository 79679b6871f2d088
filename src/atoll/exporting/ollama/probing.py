"""What a chat template writes between the parts of a conversation, learned by rendering probe conversations.

A conversation is a row of segments: the text of a turn, or one tool call. A prompt is those segments, with text between
them that depends on the kinds of its two neighbors, and on the `Situation`.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, Literal, NamedTuple

from atoll.chat.answer_layout import shared_header
from atoll.chat.messages import Chat, Message
from atoll.chat.template import ChatTemplate
from atoll.core.records import BadRecord
from atoll.exporting.ollama.json_source import STYLES, JsonStyle

Kind = Literal["", "system", "user", "assistant", "call", "tool"]
"""The empty kind is the start or the end of the prompt. A system turn that comes first is no segment."""

SYSTEM = "ProbeSystemText"
REASONING = "ProbeReasoningText"
TOOLS = "ProbeToolList"
"""These three may be part of the text between two segments."""

_OTHER_MARK = re.compile(r"Probe\d+[A-Z]")
_REASONING_TAG = r"([<\[][\w|/:]*(?:think|thought|reason)[\w|]*[>\]])"
_REASONING_BLOCK = re.compile(rf"{_REASONING_TAG}\s*{REASONING}\s*{_REASONING_TAG}", re.IGNORECASE)
_PATHS: dict[Kind, list[Kind]] = {
    "": [],
    "user": ["user"],
    "assistant": ["user", "assistant"],
    "system": ["user", "assistant", "system"],
    "call": ["user", "call"],
    "tool": ["user", "call", "tool"],
}
"""The shortest conversation that ends with each kind."""


class Situation(NamedTuple):
    has_system: bool = False
    has_tools: bool = False
    is_current: bool = True
    """Whether the segment is the last user turn, or comes after it."""
    has_reasoning: bool = False
    is_thinking_off: bool = False


class ToolJsonFormat(NamedTuple):
    before_arguments: str
    """What comes between the name of a call and its arguments."""
    arguments: JsonStyle
    definitions: JsonStyle
    lists_functions: bool
    """Whether a definition is the function alone, without the object around it."""
    separator: str
    """Between two definitions."""


def _tool(number: int) -> dict[str, Any]:
    properties = {"city": {"type": "string", "description": "A city."}}
    parameters = {"type": "object", "properties": properties, "required": ["city"]}
    function = {"name": f"Probe{number}Tool", "description": "A tool.", "parameters": parameters}
    return {"type": "function", "function": function}


_PROBE_TOOLS = [_tool(0), _tool(1)]


def _function(number: int) -> dict[str, Any]:
    return {"name": f"Probe{number}Name", "arguments": {"city": f"Probe{number}City", "days": 2}}


def _messages(kinds: Sequence[Kind], with_reasoning: int | None = None) -> list[Message]:
    """The turns with these segments. Calls belong to the assistant's turn before them, if there is one."""
    messages: list[Message] = []
    for number, kind in enumerate(kinds):
        if kind != "call":
            messages.append({"role": kind, "content": f"Probe{number}Text"})
        else:
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": ""})
            messages[-1].setdefault("tool_calls", []).append({"type": "function", "function": _function(number)})
        if number == with_reasoning:
            messages[-1]["reasoning_content"] = REASONING
    return messages


class TemplateProbe:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template

    def prompt(self, chat: Chat) -> str | None:
        """Less the BOS, which Ollama's tokenizer adds. As in Ollama, a last turn of the assistant is continued."""
        try:
            text = self._template.prompt(chat, continue_final_message=chat.messages[-1]["role"] == "assistant")
        except BadRecord:
            return None
        return text.removeprefix(self._template.bos)

    def between(self, previous: Kind, kind: Kind, situation: Situation) -> str | None:
        """None if the template refuses such a conversation, or moves its segments."""
        kinds = list(_PATHS[previous])
        position = len(kinds)
        if kind:
            kinds = self._completed([*kinds, kind], situation)
        messages = _messages(kinds, position if situation.has_reasoning else None)
        if situation.has_system:
            messages.insert(0, {"role": "system", "content": SYSTEM})
        variables = {"enable_thinking": False} if situation.is_thinking_off else {}
        text = self.prompt(Chat(messages, _PROBE_TOOLS if situation.has_tools else [], variables))
        if text is None:
            return None
        if situation.has_tools:
            text = text.replace(self._tool_list, TOOLS)
        start = re.escape(self._segment(previous, position - 1)) if previous else r"\A"
        stop = re.escape(self._segment(kind, position)) if kind else r"\Z"
        found = re.search(f"{start}(.*?){stop}", text, re.DOTALL)
        return found[1] if found and not _OTHER_MARK.search(found[1]) else None

    def _completed(self, kinds: list[Kind], situation: Situation) -> list[Kind]:
        """With results for its last calls, and with another user turn unless the last segment is a current one."""
        if kinds[-1] == "assistant" and situation.has_tools and situation.is_current:
            kinds.append("call")
        if "call" in kinds[-2:] and kinds[-1] in ("call", "tool"):
            kinds += ["tool"] * (kinds.count("call") - kinds.count("tool"))
        if not situation.is_current:
            kinds += ["user"] if kinds[-1] in ("assistant", "system") else ["assistant", "user"]
        return kinds

    def _segment(self, kind: Kind, number: int) -> str:
        if kind != "call":
            return f"Probe{number}Text"
        assert self.tools
        function = _function(number)
        return function["name"] + self.tools.before_arguments + self.tools.arguments.dumps(function["arguments"])

    def trimmed_sides(self, role: Kind) -> tuple[bool, bool]:
        """Whether white space is removed from the start, and from the end, of this role's text."""
        text = self._prompt_with(role, "   ProbeText   ")
        if "ProbeText" not in text:
            return False, False
        return "   ProbeText" not in text, "ProbeText   " not in text

    def escapes_as_json(self, role: Kind) -> bool:
        return 'Probe\\"Text' in self._prompt_with(role, 'Probe"Text')

    def _prompt_with(self, role: Kind, content: str) -> str:
        messages = _messages(_PATHS["tool"] if role == "tool" else ["system", "user", "assistant", "user"])
        next(turn for turn in reversed(messages) if turn["role"] == role)["content"] = content
        return self.prompt(Chat(messages, _PROBE_TOOLS if role == "tool" else [])) or ""

    @cached_property
    def default_system(self) -> str | None:
        """The system prompt that gives the same opening as none at all."""
        before, mark, after = (self.between("", "user", Situation(has_system=True)) or "").partition(SYSTEM)
        found = re.fullmatch(f"{re.escape(before)}(.+){re.escape(after)}", self._plain("", "user"), re.DOTALL)
        return found[1] if found and mark else None

    @cached_property
    def tools(self) -> ToolJsonFormat | None:
        """None unless definitions and arguments are written as JSON, which is all that Ollama can parse."""
        text = self.prompt(Chat(_messages(_PATHS["tool"]), _PROBE_TOOLS)) or ""
        function = _function(1)
        for arguments in STYLES:
            call = re.search(f"{function['name']}(.*?){re.escape(arguments.dumps(function['arguments']))}", text, re.S)
            for style in STYLES if call else ():
                for lists_functions in (False, True):
                    first, second = map(re.escape, _definitions(style, lists_functions))
                    listing = re.search(f"{first}(.*?){second}", text, re.DOTALL)
                    if call and listing:
                        return ToolJsonFormat(call[1], arguments, style, lists_functions, listing[1])
        return None

    @cached_property
    def _tool_list(self) -> str:
        assert self.tools
        return self.tools.separator.join(_definitions(self.tools.definitions, self.tools.lists_functions))

    @cached_property
    def call_tag(self) -> str:
        """What the model writes to begin a call, up to any JSON."""
        before = self.between("user", "call", Situation(has_tools=True)) or ""
        written = before[shared_header(self._plain("user", ""), before) :]
        if self.reasoning_tags:
            written = written.rpartition(self.reasoning_tags[1])[2]
        return written.partition("{")[0].strip()

    @cached_property
    def reasoning_tags(self) -> tuple[str, str] | None:
        with suppress(BadRecord):
            block = _REASONING_BLOCK.search(self._template.render(_messages(_PATHS["assistant"], with_reasoning=1)))
            if block:
                return block[1], block[2]
        return ("<think>", "</think>") if self._template.knows_think_tags else None

    def _plain(self, previous: Kind, kind: Kind) -> str:
        return self.between(previous, kind, Situation()) or ""


def _definitions(style: JsonStyle, lists_functions: bool) -> list[str]:
    return [style.dumps(tool["function"] if lists_functions else tool) for tool in _PROBE_TOOLS]
