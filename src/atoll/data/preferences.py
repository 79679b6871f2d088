"""Finds the prompt and the responses of a preference pair, in the shapes of TRL, LLaMA-Factory and OpenAI."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from atoll.chat.messages import Chat, Message
from atoll.core.records import BadRecord, ReadNotes
from atoll.core.values import as_fields, as_text, is_blank
from atoll.data.conversation import ColumnValues, build_chat, prompt_turns, turns_in, with_system
from atoll.data.extra_columns import as_context, last_answer, same_turns

SIDES = ("chosen", "rejected")
CONVERSATION_COLUMNS = ("messages", "conversations")


class Continuation(NamedTuple):
    """A prompt and its response as plain text, which does not go through the chat template."""

    prompt: str
    response: str


def build_sides(prompt_column: str | None, given: ColumnValues) -> list[Chat] | list[Continuation]:
    """The prompt with each response that `given` has, the chosen one first. Only the responses have a loss."""
    sides = [given[name] for name in SIDES if name in given]
    turns = [turns_in(*side) for side in sides]
    context = {name: value for name, value in given.items() if name not in SIDES}
    if prompt_column == "input" and _is_request(given["input"][0]):
        prompt_column = "messages"
        context |= _request_values(*context.pop("input"))
    conversations = list(filter(_has_prompt, turns))
    if conversations:
        shared = _shared_turns(conversations)
        prompt = _prompt_inside_sides(shared, prompt_column, context)
        turns = [side[len(shared) :] if _has_prompt(side) else side for side in turns]
    elif prompt_column in (None, "text") and not any(turns):
        return _continuations(given["text"] if prompt_column else None, sides)
    elif prompt_column is None:
        raise _no_prompt_error()
    else:
        prompt = _separate_prompt(prompt_column, context, turns)

    chats = []
    for side, response in zip(sides, turns, strict=True):
        if not (response or is_blank(side[0]) or turns_in(*side)):
            response = [{"role": "assistant", "content": as_text(*side)}]
        chats.append(prompt._replace(messages=[*as_context(prompt.messages), *response]))
    return chats


def with_final_response_only(chat: Chat) -> Chat:
    """The same conversation, with no loss on the responses before the user's last turn."""
    response = last_answer(chat.messages)
    prompt = chat.messages[: len(chat.messages) - len(response)]
    return chat._replace(messages=[*as_context(prompt), *response])


def _has_prompt(turns: list[Message]) -> bool:
    return bool(turns) and turns[0]["role"] in ("system", "user")


def _no_prompt_error() -> BadRecord:
    return BadRecord(
        "the chosen and the rejected response do not begin with the same prompt, and no column holds one. "
        "If one does, add --columns prompt=YOURS."
    )


def _shared_turns(conversations: list[list[Message]]) -> list[Message]:
    """The turns before the conversations part. Even equal ones keep their last response."""
    first = conversations[0]
    if len(conversations) == 1:
        return first[: len(first) - len(last_answer(first))]
    limit = min(len(turns) - 1 if turns[-1]["role"] == "assistant" else len(turns) for turns in conversations)
    length = 0
    while length < limit and same_turns([first[length]], [conversations[1][length]]):
        length += 1
    return first[:length]


def _prompt_inside_sides(shared: list[Message], prompt_column: str | None, context: ColumnValues) -> Chat:
    """Beside whole conversations, a prompt column repeats their start, and can only add a system turn."""
    questions = _user_texts(shared)
    if not questions:
        raise BadRecord("the chosen and the rejected conversation must begin with the same user's turn.")
    if prompt_column and not is_blank(context[prompt_column][0]):
        value, what = context[prompt_column]
        repeated = prompt_turns(value, what)
        copies = _user_texts(repeated)
        if copies and not any(copy in text or text in copy for copy in copies for text in questions):
            raise BadRecord(
                f"{what} is not the prompt with which the chosen and the rejected conversation begin. "
                "To use theirs, leave that column out with --columns NAME=-."
            )
        if repeated[0]["role"] == "system":
            shared = with_system(shared, repeated[0]["content"])
    context = {name: value for name, value in context.items() if name != "input"}
    return build_chat(("messages",), context | {"messages": (shared, "the prompt")}, ReadNotes())


def _user_texts(turns: list[Message]) -> list[str]:
    """Of the first and the last of the user's turns, which are those that data sets copy."""
    texts = [turn["content"].strip() for turn in turns if turn["role"] == "user"]
    return texts[:1] + texts[-1:]


def _separate_prompt(prompt_column: str, context: ColumnValues, responses: list[list[Message]]) -> Chat:
    if prompt_column not in CONVERSATION_COLUMNS:
        return build_chat((prompt_column, "completion"), context, ReadNotes())
    chat = build_chat((prompt_column,), context, ReadNotes())
    if not chat.messages or chat.messages[-1]["role"] != "assistant":
        return chat
    # The conversation already ends in a response, whose place the pair's take.
    own = last_answer(chat.messages)
    length = len(own) if any(same_turns(own, response) for response in responses) else 1
    return chat._replace(messages=chat.messages[:-length])


def _is_request(value: Any) -> bool:
    """OpenAI's `input` is a request to the chat API. A table holds it as JSON text."""
    if isinstance(value, str):
        return value.lstrip().startswith("{") and value.rstrip().endswith("}") and '"messages"' in value
    return isinstance(value, dict) and "messages" in value


def _request_values(value: Any, what: str) -> ColumnValues:
    request = as_fields(value, what)
    values = {"messages": (request.get("messages"), f"the messages in {what}")}
    if "tools" in request:
        values["tools"] = (request["tools"], f"the tools in {what}")
    return values


def _continuations(prompt: tuple[Any, str] | None, sides: Sequence[tuple[Any, str]]) -> list[Continuation]:
    texts = ["" if is_blank(value) else as_text(value, what) for value, what in sides]
    if prompt:
        return [Continuation(as_text(*prompt), text) for text in texts]
    if not all(texts):
        return [Continuation("", "") for _ in texts]
    shared = os.path.commonprefix(texts)  # noqa: RUF071 (these are no paths)
    # Each response keeps at least a character, and the space before its first word.
    shared = shared[:-1] if shared in texts else shared.removesuffix(" ")
    if len(texts) < 2 or not shared.strip():
        raise _no_prompt_error()
    return [Continuation(shared, text[len(shared) :]) for text in texts]
