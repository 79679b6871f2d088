"""The prompts of a run, each with the row that its reward is given."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from atoll.chat.messages import Chat
from atoll.config.options import listed
from atoll.core.errors import UserError
from atoll.core.records import ReadNotes
from atoll.core.values import is_blank, plain_name
from atoll.data.corpus import Corpus, CorpusStats
from atoll.data.extra_columns import LEAVE_OUT
from atoll.data.splits import Purpose
from atoll.serving.model_info import ModelInfo, PromptTooLong
from atoll.serving.prompts import COLUMNS, content_of, read_records, without_double_markup

Row = dict[str, Any]


@dataclass(frozen=True, slots=True)
class RlPrompt:
    place: str
    ids: np.ndarray
    is_chat: bool
    text: str
    """Its last turn, for people to read."""
    row: Row
    max_tokens: int


@dataclass(frozen=True)
class PromptSettings:
    """How rows become prompts."""

    model_info: ModelInfo
    as_chat: bool
    renames: Mapping[str, str]
    tools: list[dict[str, Any]]
    seq_len: int
    max_tokens: int
    check: Callable[[Row], object]
    """It raises `UserError` for a row that cannot be scored."""


class PromptSet(Corpus):
    """A corpus whose rows are yet to be written. Each counts once, and is as long as it may become."""

    def __init__(self, sources: str | Sequence[str], asking: PromptSettings, purpose: Purpose = "train") -> None:
        notes = ReadNotes()
        digest = hashlib.sha256()
        num_dropped = 0
        self.all: list[RlPrompt] = []
        columns = [*COLUMNS, *map(plain_name, asking.renames.values())]
        for record in read_records(sources, notes, columns, purpose):
            try:
                self.all.append(question := _question(record.place, record.fields, asking))
            except PromptTooLong:
                num_dropped += 1
                continue
            except UserError as error:
                raise UserError(f"{record.place}: {error}") from None
            digest.update(len(question.ids).to_bytes(4) + question.ids.tobytes())
            digest.update(json.dumps(question.row, sort_keys=True, default=str).encode())
        if not self.all:
            fix = f" that leave room for an answer within {asking.seq_len:,} tokens. Raise --seq-len" * bool(
                num_dropped
            )
            raise UserError(f"{', '.join(listed(sources))} has no prompts{fix}.")
        notes.count("Rows dropped since their prompt leaves no room for an answer within --seq-len", num_dropped)
        num_cut = sum(question.max_tokens < asking.max_tokens for question in self.all)
        notes.count("Rows whose answers --seq-len keeps shorter than --max-tokens", num_cut)
        self.fingerprint, self.scored_counts = digest.hexdigest(), np.ones(len(self.all), np.int32)
        self.lengths = np.array([len(question.ids) + question.max_tokens for question in self.all])
        self.stats = CorpusStats(
            format="messages" if any(question.is_chat for question in self.all) else "text",
            rows=len(self.all),
            tokens=sum(len(question.ids) for question in self.all),
            scored_tokens=0,
            rows_cut=num_cut,
            rows_dropped=num_dropped,
            rows_unscored=0,
            max_token_id=max(int(question.ids.max()) for question in self.all),
            notes=notes.sentences(),
        )

    @property
    def has_prompts(self) -> bool:
        return True

    def prompt_ids(self, index: int) -> np.ndarray:
        return self.all[index].ids


def _question(place: str, fields: Row, asking: PromptSettings) -> RlPrompt:
    plain = {plain_name(name): value for name, value in reversed(fields.items())}
    model_info = asking.model_info
    renames = {plain_name(ours): theirs for ours, theirs in asking.renames.items() if theirs != LEAVE_OUT}
    if missing := [theirs for theirs in renames.values() if plain_name(theirs) not in plain]:
        raise UserError(f"--columns names {missing[0]!r}, but the columns are {', '.join(fields)[:200]}.")
    renamed = {ours: plain[plain_name(theirs)] for ours, theirs in renames.items()}
    # A column that is left out, or that stands for another, reaches only the reward.
    hidden = {*map(plain_name, asking.renames), *(set(map(plain_name, renames.values())) - set(COLUMNS))}
    if renamed.keys() & COLUMNS:
        hidden.update(COLUMNS)
    content, answer, _ = content_of(
        {k: v for k, v in fields.items() if plain_name(k) not in hidden} | renamed, asking.as_chat
    )
    if not asking.tools:
        content = without_double_markup(content, [*fields, *renamed], model_info)
    row = plain | fields | renamed
    if answer is not None and is_blank(row.get("answer")):
        row["answer"] = answer
    asking.check(row)
    if isinstance(content, Chat):
        ids = model_info.chat_ids(content._replace(tools=asking.tools or content.tools))
        text = content.messages[-1]["content"]
    else:
        ids = model_info.text_ids(content)
        text = content
    if len(ids) >= asking.seq_len:
        raise PromptTooLong(len(ids), asking.seq_len)
    room = min(asking.max_tokens, asking.seq_len - len(ids))
    return RlPrompt(place, np.array(ids, np.int32), isinstance(content, Chat), text, row, room)
