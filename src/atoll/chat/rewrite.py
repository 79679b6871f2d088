"""Rewrites the parts of a chat that its template cannot render as ordinary user and assistant text."""

import json
from typing import Any

from atoll.chat.messages import Chat, Message

_TOOLS_PROMPT = (
    "You may call these functions:\n<tools>\n{tools}\n</tools>\n"
    "To call one, reply with its name and arguments as JSON:\n"
    '<tool_call>\n{{"name": <function-name>, "arguments": <args-json-object>}}\n</tool_call>'
)


def uses_tools(chat: Chat) -> bool:
    return bool(chat.tools) or any("tool_calls" in turn or turn["role"] == "tool" for turn in chat.messages)


def inline_tools(chat: Chat) -> Chat:
    """Write definitions, calls and results into the content, in the Hermes convention."""
    messages: list[Message] = []
    after_result = False
    for turn in chat.messages:
        role, content = turn["role"], turn["content"]
        if role == "tool":
            role, content = "user", f"<tool_response>\n{content}\n</tool_response>"
        calls = [f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in turn.get("tool_calls", [])]
        content = "\n".join(filter(None, [content, *calls]))
        if role == "user" and after_result:
            # Many templates insist that user and assistant take turns.
            messages[-1]["content"] += f"\n{content}"
        else:
            kept: Message = {key: turn[key] for key in ("weight", "reasoning_content") if key in turn}
            messages.append({**kept, "role": role, "content": content})
        after_result = turn["role"] == "tool"
    if chat.tools:
        definitions = _TOOLS_PROMPT.format(tools="\n".join(map(_json, chat.tools)))
        system = messages.pop(0)["content"] if messages and messages[0]["role"] == "system" else ""
        messages.insert(0, {"role": "system", "content": _paragraphs(system, definitions)})
    return chat._replace(messages=messages, tools=[])


def arguments_as_text(chat: Chat) -> Chat:
    """For templates that paste a call's arguments in rather than writing them as JSON."""

    def convert(call: dict[str, Any]) -> dict[str, Any]:
        return {**call, "function": {**call["function"], "arguments": _json(call["function"]["arguments"])}}

    messages = [
        {**turn, "tool_calls": [convert(call) for call in turn["tool_calls"]]} if "tool_calls" in turn else turn
        for turn in chat.messages
    ]
    return chat._replace(messages=messages)


def fold_system(chat: Chat) -> Chat:
    """Put each system turn's text at the start of the user turn after it, or make it a user turn."""
    messages: list[Message] = []
    after_system = False
    for turn in chat.messages:
        if after_system and turn["role"] in ("user", "system"):
            messages[-1]["content"] = _paragraphs(messages[-1]["content"], turn["content"])
        else:
            messages.append({**turn, "role": "user"} if turn["role"] == "system" else turn)
        after_system = turn["role"] == "system"
    return chat._replace(messages=messages)


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
