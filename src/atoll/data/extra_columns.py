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
_TRUE = (
    *("true", "thumbs up", "thumbs_up", "\N{THUMBS UP SIGN}"),
    *("wahr", "vrai", "verdadero", "vero", "verdadeiro", "waar"),  # As Excel writes CSV in other languages.
)
_FALSE = ("false", "thumbs down", "thumbs_down", "\N{THUMBS DOWN SIGN}", "falsch", "faux", "falso", "onwaar")
_BAD_LABELS = (*_FALSE, "0", "0.0", "-1", "-1.0", "no", "bad", "undesirable", "rejected")
_GOOD_LABELS = (*_TRUE, "1", "1.0", "+1", "yes", "good", "desirable", "chosen", "y", "t", "up")
_KTO_LABELS = dict.fromkeys(_GOOD_LABELS, True) | dict.fromkeys((*_BAD_LABELS, "n", "f", "down"), False)
_SHORTEST_COPY = 20
"""A shorter text may occur in a prompt by chance."""


def leave_out_flag(column: str) -> str:
    return f"--columns {shlex.quote(f'{column[:40]}={LEAVE_OUT}')}"


def kto_label(value: Any) -> bool | None:
    """Whether a label calls its response desirable. None if it says neither that nor the opposite."""
    return _KTO_LABELS.get(str(value).strip().lower())


def is_true_or_false(value: Any) -> bool:
    """Other labels, such as 0 or `no`, name classes as often as they judge a response."""
    return str(value).strip().lower() in (*_TRUE, *_FALSE)


def is_good_label(value: Any, column: str, is_chosen_by_user: bool) -> bool:
    """Whether supervised fine-tuning takes a labeled response. A `label` that the user did not name may be a class."""
    word = str(value).strip().lower()
    if word == "false":
        return False
    if is_chosen_by_user:
        return require_kto_label(value, column)
    if word not in _BAD_LABELS:
        return True
    raise BadRecord(
        f"{column!r} is {word}, which may mark a bad response or name a class. To learn from good and bad "
        "responses, add --objective kto. To skip such rows, add --objective sft "
        f"--columns {shlex.quote(f'label={column}')}. To train on them, add {leave_out_flag(column)}."
    )


def require_kto_label(value: Any, column: str) -> bool:
    label = kto_label(value)
    if label is None:
        word = str(value).strip().lower()
        raise BadRecord(
            f"{column!r} is {word[:40]!r}, but a label must be true or false, or 1 or 0. "
            f"If it is no such label, add {leave_out_flag(column)}."
        )
    return label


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
