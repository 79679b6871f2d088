"""The prompts of `generate`, from any file that training reads."""

import io
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from atoll.chat.messages import Chat, read_tools, read_turns
from atoll.core.errors import UserError
from atoll.core.records import MAX_RECORD_CHARS, Notes, Record, too_large
from atoll.core.values import as_text, is_blank, plain_name
from atoll.data.sources import find_parts
from atoll.serving.language import Language

_TURNS, _QUESTIONS = ("messages", "conversations", "conversation"), ("question", "instruction")
COLUMNS = (*_TURNS, "prompt", *_QUESTIONS, "text")


@dataclass(frozen=True)
class Prompt:
    place: str
    ids: list[int]
    chat: Chat | None
    """None for a text that the model continues."""

    @property
    def is_chat(self) -> bool:
        return self.chat is not None


def read_prompts(source: str, language: Language, as_chat: bool | None, notes: Notes) -> list[Prompt]:
    prompts = []
    for record in read_records(source, notes):
        try:
            content, answer, unread = content_of(record.fields, as_chat)
            notes.count("Rows whose last turn is an answer, which the model is asked to give anew", answer is not None)
            for name in unread:
                notes.ignore_column(name)
            ids = language.chat_ids(content) if isinstance(content, Chat) else language.text_ids(content)
        except UserError as error:
            raise UserError(f"{record.place}: {error}") from None
        prompts.append(Prompt(record.place, ids, content if isinstance(content, Chat) else None))
    if not prompts:
        raise UserError(f"{source} has no prompts.")
    return prompts


def read_records(source: str, notes: Notes, columns: Collection[str] = COLUMNS) -> Iterator[Record]:
    """A table's header is known by one of the `columns`."""

    def is_header(names: Sequence[str]) -> bool:
        return any(plain_name(name) in columns for name in names)

    try:
        for part in find_parts(source, is_header, notes):
            yield from (
                part.records() if part.records else _lines(part.name or source, part.text() if part.text else iter(()))
            )
    except OSError as error:
        raise UserError(f"Cannot read {error.filename or source}: {error.strerror}.") from None


def _lines(source: str, blocks: Iterator[str]) -> Iterator[Record]:
    number = 1
    line = io.StringIO()
    for block in chain(blocks, ["\n"]):
        for index, piece in enumerate(block.split("\n")):
            if index:
                if line.getvalue().strip():
                    yield Record(f"{source}, line {number}", {"prompt": line.getvalue()})
                number += 1
                line = io.StringIO()
            line.write(piece)
            if line.tell() > MAX_RECORD_CHARS:
                raise too_large(f"{source}, line {number}")


def content_of(fields: dict[str, Any], as_chat: bool | None) -> tuple[str | Chat, str | None, set[str]]:
    """What the model is asked, the answer with which a conversation ended, and the columns that are no part of it."""
    given: dict[str, Any] = {}
    for name, value in fields.items():
        if (plain := plain_name(name)) in given and plain in COLUMNS:
            raise UserError(f"two columns stand for {plain!r}. Rename one.")
        if not is_blank(value) or (plain == "prompt" and isinstance(value, str) and value):
            given[plain] = value
    if not (column := next((name for name in COLUMNS if name in given), None)):
        raise UserError(f"a row needs text in `prompt`, or `messages`. Its columns are {', '.join(fields)[:200]}.")
    is_turns = column in _TURNS or isinstance(given[column], list)
    unread = given.keys() - {column, "system", "tools", *["input"] * (not is_turns)}
    if is_turns:
        turns = read_turns(given[column], repr(column))
    else:
        text = "\n\n".join(as_text(given[name], repr(name)) for name in (column, "input") if name in given)
        if not (as_chat or column in _QUESTIONS or {"system", "tools"} & {plain_name(name) for name in fields}):
            return text, None, unread
        turns = [{"role": "user", "content": text}]
    answer = turns.pop()["content"] if turns and turns[-1]["role"] == "assistant" else None
    if not turns:
        raise UserError(f"{column!r} has no turn to answer.")
    if "system" in given and turns[0]["role"] != "system":
        turns.insert(0, {"role": "system", "content": as_text(given["system"], "'system'")})
    return Chat(turns, read_tools(given.get("tools"))), answer, unread
