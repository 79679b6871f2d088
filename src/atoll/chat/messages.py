"""OpenAI and ShareGPT turns, brought into the one form that chat templates take."""

from typing import Any, NamedTuple

from atoll.core.records import BadRecord
from atoll.core.values import as_fields, as_structure, as_text, check_json, is_blank

Message = dict[str, Any]
"""`role` and `content` are always text. `weight` is present, as 0, on an answer that is not to be scored."""

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}


class Chat(NamedTuple):
    messages: list[Message]
    tools: list[dict[str, Any]]


def read_turns(value: Any, what: str) -> list[Message]:
    turns = as_structure(value, list, what)
    return [_message(turn, f"turn {number} of {what}") for number, turn in enumerate(turns, start=1)]


def read_tools(value: Any) -> list[dict[str, Any]]:
    if is_blank(value):
        return []
    tools = [as_structure(tool, dict, "each tool") for tool in as_structure(value, list, "the list of tools")]
    check_json(tools, "the list of tools")
    return [{"type": "function", "function": tool.get("function", tool)} for tool in tools]


def _message(turn: Any, what: str) -> Message:
    fields = as_fields(turn, what)
    speaker = as_text(fields.get("role", fields.get("from")), f"the role in {what}").strip().lower()
    if speaker not in _ROLES:
        raise BadRecord(f"{what} has the unknown role {speaker[:40]!r}. Use system, user, assistant or tool.")
    role, content = _ROLES[speaker], fields.get("content", fields.get("value"))
    message: Message = {"role": role}
    for key in ("name", "tool_call_id"):
        if key in fields:
            message[key] = as_text(fields[key], f"the {key} in {what}")

    if role == "assistant":
        calls = fields.get("tool_calls") or ([fields["function_call"]] if fields.get("function_call") else [])
        if speaker == "function_call":
            calls, content = content if str(content).lstrip().startswith("[") else [content], None
        if calls:
            listed = as_structure(calls, list, f"the tool calls in {what}")
            message["tool_calls"] = [_call(call, f"a tool call in {what}") for call in listed]
            content = "" if content is None else content
        if reasoning := fields.get("reasoning_content") or fields.get("reasoning") or fields.get("thinking"):
            message["reasoning_content"] = as_text(reasoning, f"the reasoning in {what}")
        if not _is_weighted(fields.get("weight", 1), what):
            message["weight"] = 0
    message["content"] = _content(content, f"the content of {what}")
    return message


def _is_weighted(weight: Any, what: str) -> bool:
    if weight not in (0, 1, "0", "1"):
        raise BadRecord(f"the weight in {what} must be 0 or 1, but it is {str(weight)[:40]}.")
    return weight in (1, "1")


def _content(content: Any, what: str) -> str:
    if not isinstance(content, list):
        return as_text(content, what)
    texts = []
    for part in content:
        fields = {"text": part} if isinstance(part, str) else as_fields(part, f"each part of {what}")
        kind = str(fields.get("type", "text")).lower()
        if kind not in ("text", "input_text", "output_text"):
            raise BadRecord(f"{what} has a part of type {kind[:40]!r}. atoll reads only text parts: remove it.")
        texts.append(as_text(fields.get("text"), f"a text part of {what}"))
    return "".join(texts)


def _call(call: Any, what: str) -> dict[str, Any]:
    outer = as_fields(call, what)
    function = as_fields(outer["function"], what) if "function" in outer else outer
    given = function.get("arguments", function.get("parameters"))
    arguments = {} if is_blank(given) else as_structure(given, dict, f"the arguments of {what}")
    check_json(arguments, what)
    name = as_text(function.get("name"), f"the name of {what}")
    identity = {"id": as_text(outer["id"], f"the id of {what}")} if "id" in outer else {}
    return {**identity, "type": "function", "function": {"name": name, "arguments": arguments}}
