"""Derives Ollama's template from a chat template, and tests it against that one on other conversations."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from atoll.chat.messages import Chat, Message
from atoll.chat.template import ChatTemplate
from atoll.core.errors import UserError
from atoll.exporting.ollama.go_interpreter import GoTemplate, Struct
from atoll.exporting.ollama.probing import TemplateProbe
from atoll.exporting.ollama.template_source import TemplateWriter


def _turn(role: str, content: str, **more: Any) -> Message:
    return {"role": role, "content": content, **more}


def _tool(name: str, *keys: str) -> dict[str, Any]:
    properties = {key: {"type": "string", "description": f"The {key}."} for key in keys}
    parameters = {"type": "object", "properties": properties, "required": list(keys)}
    return {"type": "function", "function": {"name": name, "description": f"Gives a {name}.", "parameters": parameters}}


def _calls(*items: str, content: str = "", **more: Any) -> Message:
    functions = [{"name": "price", "arguments": {"item": item, "shop": "Lee's"}} for item in items]
    return _turn(
        "assistant", content, tool_calls=[{"type": "function", "function": each} for each in functions], **more
    )


_RULE = _turn("system", "Be brief.\nUse {{ no }} lists.")
_ASK = _turn("user", 'What\'s "tea" in French?')
_ANSWER = _turn("assistant", "Thé.")
_MORE = _turn("user", "And (green) tea?")
_RESULT = _turn("tool", '{"euros": 3}')
_TOOLS = [_tool("price", "item", "shop"), _tool("time", "zone"), _tool("map", "place")]
_HISTORY = [_ASK, _ANSWER, _MORE, _turn("assistant", "Thé vert."), _turn("user", "Thanks!")]

PLAIN_CHATS = [Chat([*start, *turns], []) for start in ([], [_RULE]) for turns in ([_ASK], _HISTORY[:3], _HISTORY)]
TOOL_CHATS = [
    Chat([*start, *turns], _TOOLS)
    for start in ([], [_RULE])
    for turns in ([_ASK], [_ASK, _calls("tea"), _RESULT], [_ASK, _calls("tea"), _RESULT, _ANSWER, _MORE])
]
OTHER_CHATS = {
    "white space around a turn's text": Chat(
        [_turn(turn["role"], f" {turn['content']}\n") for turn in [_RULE, *_HISTORY[:3]]], []
    ),
    "a system turn after the first turn": Chat([_ASK, _ANSWER, _RULE, _MORE], []),
    "a conversation that the assistant begins": Chat([_RULE, _ANSWER, _MORE], []),
    "thinking turned off": Chat(_HISTORY[:3], [], {"enable_thinking": False}),
    "thinking turned on": Chat(_HISTORY[:3], [], {"enable_thinking": True}),
    "reasoning in earlier turns": Chat([_ASK, _ANSWER | {"reasoning_content": "Easy."}, _MORE], []),
    "reasoning before a tool call": Chat([_ASK, _calls("tea", reasoning_content="Look it up."), _RESULT], _TOOLS),
    "text beside a tool call": Chat([_ASK, _calls("tea", content="One moment."), _RESULT], _TOOLS),
    "parallel tool calls": Chat([_ASK, _calls("tea", "milk"), _RESULT, _turn("tool", "1 euro")], _TOOLS),
    "several rounds of tool calls": Chat([_ASK, _calls("tea"), _RESULT, _calls("milk"), _RESULT], _TOOLS),
}
"""Where the two templates may differ, by the words in which the user is told."""


class OllamaTemplate(NamedTuple):
    source: str
    system: str | None
    """The default system prompt. The template writes it too, where a conversation has none."""
    has_tools: bool
    differences: list[str]
    """The keys of `OTHER_CHATS` for which the prompt is not the chat template's."""


def derive_template(template: ChatTemplate) -> OllamaTemplate:
    """Raises `UserError` unless plain conversations get exactly the chat template's prompts."""
    probe = TemplateProbe(template)

    def agrees(program: GoTemplate, chats: Sequence[Chat], system: str | None) -> bool:
        # A conversation that the chat template refuses has no right prompt.
        return all(probe.prompt(chat) in (None, program.execute(ollama_values(chat, system))) for chat in chats)

    for has_tools in (True, False) if probe.tools else (False,):
        source = TemplateWriter(probe, has_tools).source()
        program = GoTemplate(source)
        required = PLAIN_CHATS + TOOL_CHATS if has_tools else PLAIN_CHATS
        system = probe.default_system
        if agrees(program, required, None) and agrees(program, required, system):
            others = {name: chat for name, chat in OTHER_CHATS.items() if has_tools or not chat.tools}
            differences = [name for name, chat in others.items() if not agrees(program, [chat], system)]
            return OllamaTemplate(source, system, has_tools, differences)
    raise UserError(
        "Ollama's templates cannot express this model's chat template: even plain conversations would get other "
        "prompts. Give --format gguf, and run the file with llama.cpp, which reads the chat template itself."
    )


def ollama_values(chat: Chat, system: str | None) -> Mapping[str, Any]:
    """What Ollama gives a template for this request, if the Modelfile has this SYSTEM."""
    messages = chat.messages
    if system and messages[0]["role"] != "system":
        messages = [_turn("system", system), *messages]
    thinking = chat.template_kwargs.get("enable_thinking")
    return {
        "Messages": [_message_struct(turn) for turn in messages],
        "Tools": [{"Type": tool["type"], "Function": _function_struct(tool["function"])} for tool in chat.tools],
        "IsThinkSet": thinking is not None,
        "Think": bool(thinking),
    }


def _message_struct(turn: Message) -> dict[str, Any]:
    functions = [call["function"] for call in turn.get("tool_calls", [])]
    return {
        "Role": turn["role"],
        "Content": turn["content"],
        "Thinking": turn.get("reasoning_content", ""),
        "ToolCalls": [{"Function": {"Name": each["name"], "Arguments": each["arguments"]}} for each in functions],
    }


def _function_struct(function: Mapping[str, Any]) -> dict[str, Any]:
    schema = function["parameters"]
    properties = {
        key: Struct(Type=each["type"], Description=each["description"]) for key, each in schema["properties"].items()
    }
    parameters = {"Type": schema["type"], "Properties": properties, "Required": schema["required"], "Defs": None}
    return {"Name": function["name"], "Description": function["description"], "Parameters": parameters}
