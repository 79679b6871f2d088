"""What is compared of a row: the text that a model would be trained on, whatever the file's shape and other columns."""

import json
import re
from contextlib import suppress
from typing import Any, NamedTuple

import xxhash

from atoll.chat.messages import Chat, Message
from atoll.core.records import BadRecord, ReadNotes
from atoll.data.corpus import CorpusKind
from atoll.data.extra_columns import last_answer
from atoll.data.preferences import Continuation
from atoll.data.schemas import ColumnMapping, Content, Example

_PARAGRAPH_BREAK = re.compile(r"\n\s*\n")
_NOT_TEXT = ("role", "content", "weight")
_DOCUMENT = "document"
_OTHER_KINDS: tuple[CorpusKind, ...] = ("labeled", "samples")
"""As which `--objective` may read a record, whatever its columns suggest."""


class RowContent(NamedTuple):
    digest: bytes
    """Equal for exact duplicates."""
    instructions: list[str]
    """The tools and the system prompt."""
    prompt: list[str]
    """The paragraphs of the other turns before the last response. A document has none."""
    responses: list[str]
    """The last response, or the chosen and the rejected one, or a document's text."""
    marks: str = ""
    """What duplicates must have exactly in common, such as the label and the response's tool calls."""

    @property
    def is_document(self) -> bool:
        return self.marks == _DOCUMENT


def read_content(columns: ColumnMapping, fields: dict[str, Any]) -> RowContent:
    """It takes any record that some objective can read, and raises `BadRecord` for the others."""
    examples = _read_examples(columns, fields)
    sides = [side for example in examples for side in example.contents]
    digest = _digest(examples)
    if isinstance(sides[0], str):
        return RowContent(digest, [], [], [sides[0]], _DOCUMENT)
    chats = [_as_chat(side) for side in sides]
    responses = [last_answer(chat.messages) for chat in chats]
    first = chats[0]
    turns = first.messages[: len(first.messages) - len(responses[0])]
    instructions = [_as_json(first.tools)] if first.tools else []
    instructions += [turn["content"] for turn in turns if turn["role"] == "system"]
    prompt = [text for turn in turns if turn["role"] != "system" for text in _PARAGRAPH_BREAK.split(_text_of(turn))]
    has_loss = [any(turn.get("weight", 1) for turn in response) for response in responses]
    labels = [example.label for example in examples]
    calls = [call["function"] for response in responses for turn in response for call in turn.get("tool_calls", ())]
    marks = _as_json([labels, has_loss, calls, bool(instructions), first.template_kwargs])
    texts = ["\n".join(map(_text_of, response)) for response in responses]
    return RowContent(digest, instructions, prompt, texts, marks)


def _read_examples(columns: ColumnMapping, fields: dict[str, Any]) -> list[Example]:
    unreported = ReadNotes()
    try:
        return columns.read_as(columns.kind_of(fields) or "samples", fields, unreported)[1]
    except BadRecord as error:
        for kind in _OTHER_KINDS:
            with suppress(BadRecord):
                examples = columns.read_as(kind, fields, unreported)[1]
                if examples:
                    return examples
        raise error from None


def _as_chat(side: Content) -> Chat:
    if isinstance(side, Continuation):
        return Chat([{"role": "user", "content": side.prompt}, {"role": "assistant", "content": side.response}], [])
    assert isinstance(side, Chat)
    return side


def _text_of(turn: Message) -> str:
    """With its reasoning and tool calls."""
    others = [value for key, value in turn.items() if key not in _NOT_TEXT]
    return "\n".join([*(value if isinstance(value, str) else _as_json(value) for value in others), turn["content"]])


def _digest(examples: list[Example]) -> bytes:
    return xxhash.xxh3_128_digest(_as_json(examples).encode(errors="surrogatepass"))


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, sort_keys=True, default=str)
