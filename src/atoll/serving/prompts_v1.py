"""How version 1 read a row of prompts. It only identifies what a stored file or run was asked, and must not change."""

from typing import Any

from atoll.chat.messages import Chat, read_tools
from atoll.chat.rules_v1 import read_turns_v1
from atoll.core.errors import UserError
from atoll.core.values import as_text, is_blank, plain_name

_TURNS = ("messages", "conversations", "conversation")
_QUESTIONS = ("question", "instruction")
COLUMNS_V1 = (*_TURNS, "prompt", *_QUESTIONS, "text")


def content_v1(fields: dict[str, Any], as_chat: bool) -> tuple[str | Chat, str | None]:
    """What the model was asked, and the answer with which a conversation ended."""
    plain = {plain_name(name): value for name, value in fields.items()}
    given = {name: value for name, value in plain.items() if not is_blank(value)}
    if isinstance(plain.get("prompt"), str) and plain["prompt"]:
        given["prompt"] = plain["prompt"]
    column = next((name for name in COLUMNS_V1 if name in given), None)
    if column is None:
        raise UserError("the row has no prompt.")
    if column in _TURNS or isinstance(given[column], list):
        turns = read_turns_v1(given[column])
    else:
        text = "\n\n".join(as_text(given[name], name) for name in (column, "input") if name in given)
        if not (as_chat or column in _QUESTIONS or "system" in plain or "tools" in plain):
            return text, None
        turns = [{"role": "user", "content": text}]
    answer = turns.pop()["content"] if turns and turns[-1]["role"] == "assistant" else None
    if "system" in given and turns and turns[0]["role"] != "system":
        turns.insert(0, {"role": "system", "content": as_text(given["system"], "system")})
    return Chat(turns, read_tools(given.get("tools"))), answer
