"""The prompts of `generate`, from any file that training reads."""

import io
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from atoll.chat.messages import Chat
from atoll.chat.preformatted import mark_preformatted
from atoll.config.options import listed
from atoll.core.errors import UserError
from atoll.core.records import MAX_RECORD_CHARS, ReadNotes, Record, too_large
from atoll.core.values import plain_name
from atoll.data.schemas import ColumnMapping
from atoll.data.sources import find_parts, select_rows
from atoll.data.splits import Purpose
from atoll.serving.model_info import ModelInfo

_TURNS = ("messages", "conversations", "conversation")
COLUMNS = (*_TURNS, "prompt", "question", "instruction", "text")
_DEFAULT_COLUMNS = ColumnMapping({})


@dataclass(frozen=True)
class Prompt:
    place: str
    ids: list[int]
    chat: Chat | None
    """None for a text that the model continues."""

    @property
    def is_chat(self) -> bool:
        return self.chat is not None


def read_prompts(
    source: str,
    model_info: ModelInfo,
    as_chat: bool | None,
    notes: ReadNotes,
    columns: ColumnMapping = _DEFAULT_COLUMNS,
) -> list[Prompt]:
    """By default, a prompt beside its answer is put to the model as training puts it."""
    prompts = []
    for record in _records(source, notes, columns.has_prompt):
        try:
            content, answer, unread = content_of(record.fields, as_chat, columns)
            notes.count("Rows whose last turn is a response, which the model generates anew", answer is not None)
            for name in unread:
                notes.ignore_column(name)
            content = without_double_markup(content, [*record.fields, *columns.renames], model_info)
            ids = model_info.chat_ids(content) if isinstance(content, Chat) else model_info.text_ids(content)
        except UserError as error:
            raise UserError(f"{record.place}: {error}") from None
        prompts.append(Prompt(record.place, ids, content if isinstance(content, Chat) else None))
    if not prompts:
        raise UserError(f"{source} has no prompts.")
    return prompts


def without_double_markup(content: str | Chat, column_names: Collection[str], model_info: ModelInfo) -> str | Chat:
    """As in training, a pair's prompt that is already in the chat template's markup is not wrapped again."""
    if isinstance(content, str) or any(plain_name(name) in _TURNS for name in column_names):
        return content
    return mark_preformatted(model_info.template, content)


def read_records(
    sources: str | Sequence[str],
    notes: ReadNotes,
    columns: Collection[str] = COLUMNS,
    purpose: Purpose = "all",
    columns_left_out: Collection[str] = (),
) -> Iterator[Record]:
    """A table's header is known by one of the `columns`."""

    def is_header(names: Sequence[str]) -> bool:
        return any(plain_name(name) in columns for name in names)

    return _records(sources, notes, is_header, purpose, columns_left_out)


def _records(
    sources: str | Sequence[str],
    notes: ReadNotes,
    is_header: Callable[[Sequence[str]], bool],
    purpose: Purpose = "all",
    columns_left_out: Collection[str] = (),
) -> Iterator[Record]:
    source = ", ".join(listed(sources))
    try:
        for part in select_rows(find_parts(sources, is_header, notes, purpose), purpose, columns_left_out, notes):
            if part.records:
                yield from part.records()
            elif part.text:
                yield from _lines(part.name or source, part.text())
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


def content_of(
    fields: dict[str, Any], as_chat: bool | None, columns: ColumnMapping = _DEFAULT_COLUMNS
) -> tuple[str | Chat, str | None, set[str]]:
    """What the model is asked, the answer with which a conversation ended, and the columns that are no part of it."""
    content, unread = columns.read_prompt(fields, as_chat)
    if isinstance(content, str):
        return content, None, unread
    turns = content.messages
    answer = turns.pop()["content"] if turns and turns[-1]["role"] == "assistant" else None
    if not turns:
        raise UserError("the conversation has no turn to answer.")
    return content, answer, unread
