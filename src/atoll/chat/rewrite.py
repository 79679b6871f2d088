"""Rewrites the parts of a chat that its template cannot render as ordinary user and assistant text."""

import json
from typing import Any

from atoll.chat.messages import Chat, Message

_TOOLS_PROMPT = "You may call these functions:\n<tools>\n{tools}\n</tools>"
_CALL_INSTRUCTIONS = (
    "\nTo call one, reply with its name and arguments as JSON:\n"
    '<tool_call>\n{"name": <function-name>, "arguments": <args-json-object>}\n</tool_call>'
)


def uses_tools(chat: Chat) -> bool:
    return bool(chat.tools) or any("tool_calls" in turn or turn["role"] == "tool" for turn in chat.messages)


def inline_tools(chat: Chat) -> Chat:
    """Write definitions, calls and results into the content, in the Hermes convention."""
    messages: list[Message] = []
    after_result = False
    for turn in chat.messages:
        role = turn["role"]
        content = turn["content"]
        if role == "tool":
            role = "user"
            content = f"<tool_response>\n{content}\n</tool_response>"
        calls = [f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in turn.get("tool_calls", [])]
        content = "\n".join(filter(None, [content, *calls]))
        if role == "user" and after_result:
            # Many templates insist that user and assistant take turns.
            messages[-1]["content"] += f"\n{content}"
        else:
            kept: Message = {key: turn[key] for key in ("weight", "reasoning_content") if key in turn}
            messages.append({**kept, "role": role, "content": content})
        after_result = turn["role"] == "tool"
    return inline_definitions(chat._replace(messages=messages), _CALL_INSTRUCTIONS)


def inline_definitions(chat: Chat, instructions: str = "") -> Chat:
    """List the tools at the end of the first system turn."""
    messages = list(chat.messages)
    if chat.tools:
        definitions = _TOOLS_PROMPT.format(tools="\n".join(map(_json, chat.tools))) + instructions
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


def number_calls(chat: Chat) -> Chat:
    """Give an id to each call that lacks one, and to each result that of the first call still unanswered."""
    messages: list[Message] = []
    unanswered: list[dict[str, Any]] = []
    num_calls = 0
    for turn in chat.messages:
        if "tool_calls" in turn:
            # Some templates take only ids of nine letters and digits.
            calls = [{"id": f"call{n:05}", **call} for n, call in enumerate(turn["tool_calls"], start=num_calls)]
            num_calls += len(calls)
            unanswered = calls[::-1]
            turn = {**turn, "tool_calls": calls}
        elif turn["role"] == "tool" and unanswered:
            call = unanswered.pop()
            turn = {"tool_call_id": call["id"], "name": call["function"]["name"], **turn}
        messages.append(turn)
    return chat._replace(messages=messages)


def one_call_per_turn(chat: Chat) -> Chat:
    """Turn parallel calls that all have results into a call, its result, the next call, and so on."""
    messages: list[Message] = []
    position = 0
    while position < len(chat.messages):
        turn = chat.messages[position]
        calls = turn.get("tool_calls", [])
        results = chat.messages[position + 1 : position + 1 + len(calls)]
        if len(calls) < 2 or [result["role"] for result in results] != ["tool"] * len(calls):
            messages.append(turn)
            position += 1
            continue
        by_id = {result.get("tool_call_id"): result for result in results}
        if len(by_id) == len(calls) and by_id.keys() == {call.get("id") for call in calls}:
            results = [by_id[call.get("id")] for call in calls]
        for call, result in zip(calls, results, strict=True):
            messages += [{**turn, "tool_calls": [call]}, result]
            turn = {key: turn[key] for key in ("role", "weight") if key in turn} | {"content": ""}
        position += 1 + len(calls)
    return chat._replace(messages=messages)


def fold_later_system(chat: Chat) -> Chat:
    """Join the system turns at the start into one, and fold the others into user turns."""
    roles = [turn["role"] for turn in chat.messages]
    num_leading = next((number for number, role in enumerate(roles) if role != "system"), len(roles))
    messages = fold_system(chat._replace(messages=chat.messages[num_leading:])).messages
    if num_leading:
        content = _paragraphs(*(turn["content"] for turn in chat.messages[:num_leading]))
        messages.insert(0, {"role": "system", "content": content})
    return chat._replace(messages=messages)


def fold_system(chat: Chat) -> Chat:
    """Join each system turn's text to the user turn before or after it, or make it a user turn."""
    messages: list[Message] = []
    after_system = False
    for turn in chat.messages:
        after_user = bool(messages) and messages[-1]["role"] == "user"
        if after_user and (turn["role"] == "system" or (after_system and turn["role"] == "user")):
            messages[-1] = {**messages[-1], "content": _paragraphs(messages[-1]["content"], turn["content"])}
        else:
            messages.append({**turn, "role": "user"} if turn["role"] == "system" else turn)
        after_system = turn["role"] == "system"
    return chat._replace(messages=messages)


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
