"""Columns that change what may be trained on: labels, weights, preferences, and inputs that are not read."""

import shlex
from collections.abc import Mapping
from typing import Any

from atoll.chat.messages import Message
from atoll.core.records import BadRecord
from atoll.core.values import is_blank, plain_name

LEAVE_OUT = "-"
"""`--columns NAME=-` leaves the file's column NAME out."""
_MEDIA = ("image", "images", "image_url", "image_path", "video", "videos", "audio", "audios")
_PARTS_OF_A_PROMPT = ("choices", "options", "documents", "contexts")
_REQUESTS = ("instruction", "question")
_BAD_LABELS = ("0", "0.0", "-1", "-1.0", "no", "bad", "undesirable", "rejected")
_GOOD_LABELS = ("true", "1", "1.0", "yes", "good", "desirable", "chosen")
_SHORTEST_COPY = 20
"""A shorter text may occur in a prompt by chance."""


def leave_out_flag(column: str) -> str:
    return f"--columns {shlex.quote(f'{column[:40]}={LEAVE_OUT}')}"


def is_good_label(value: Any, column: str, is_chosen_by_user: bool) -> bool:
    """KTO's `label` says whether the completion is desirable. Tables hold it as text."""
    word = str(value).strip().lower()
    if word == "false" or (is_chosen_by_user and word in _BAD_LABELS):
        return False
    if is_chosen_by_user and word not in _GOOD_LABELS:
        raise BadRecord(f"{column!r} is {word[:40]!r}, but a label must be true or false, or 1 or 0.")
    if word not in _BAD_LABELS:
        return True
    raise BadRecord(
        f"{column!r} is {word}, which may mark a bad response or name a class. To skip such rows, add "
        f"--columns {shlex.quote(f'label={column}')}. To train on them, add {leave_out_flag(column)}."
    )


def is_weighted(value: Any, column: str) -> bool:
    word = str(value).strip().lower()
    if word not in ("0", "0.0", "false", "1", "1.0", "true"):
        raise BadRecord(
            f"{column!r} is {word[:40]}, but a row's weight can only be 0 or 1. "
            f"To give all rows the same weight, add {leave_out_flag(column)}."
        )
    return word in ("1", "1.0", "true")


def as_context(messages: list[Message]) -> list[Message]:
    """The same turns, with no loss on any answer."""
    return [{**turn, "weight": 0} if turn["role"] == "assistant" else turn for turn in messages]


def last_answer(messages: list[Message]) -> list[Message]:
    """The turns after the last one of the user."""
    start = max((index + 1 for index, turn in enumerate(messages) if turn["role"] in ("user", "system")), default=0)
    return messages[start:]


def same_turns(first: list[Message], second: list[Message]) -> bool:
    return _compared(first) == _compared(second)


def _compared(messages: list[Message]) -> list[Message]:
    return [{**turn, "content": str(turn["content"]).strip()} for turn in as_context(messages)]


def is_copied_in(text: str, messages: list[Message]) -> bool:
    """Many files carry a finished prompt beside the pieces that it was made from."""
    text = text.strip()
    return len(text) >= _SHORTEST_COPY and any(text in turn["content"] for turn in messages)


def refuse_unread_input(unread: Mapping[str, Any], messages: list[Message], is_guessed_pair: bool) -> None:
    """An answer that depends on something which the model is not shown teaches it to make things up."""
    for column, value in unread.items():
        name = plain_name(column)
        is_input = name in _PARTS_OF_A_PROMPT or (is_guessed_pair and name in _REQUESTS)
        if is_blank(value) or value == "[]" or not (is_input or name in _MEDIA):
            continue
        if name in _MEDIA:
            raise BadRecord(
                f"the row has {column!r}, and atoll trains on text only. If the responses do not depend on it, "
                f"add {leave_out_flag(column)}."
            )
        pieces = value if isinstance(value, list) else [value]
        if not all(any(str(piece).strip() in turn["content"] for turn in messages) for piece in pieces):
            raise BadRecord(
                f"{column!r} seems to belong to the prompt. To add it there, give "
                f"--columns {shlex.quote(f'context={column}')}. To leave it out, give {leave_out_flag(column)}."
            )
