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

DataRow = dict[str, Any]
RowCheck = Callable[[DataRow], object]


@dataclass(frozen=True, slots=True)
class RlPrompt:
    location: str
    """Of its row in the data, for messages."""
    ids: np.ndarray
    is_chat: bool
    text: str
    """Its last turn, for people to read."""
    row: DataRow
    max_tokens: int
    """The most tokens in one of its rollouts."""
    as_given: str | list[dict[str, Any]]
    """Its text, or its messages if the row holds a conversation."""


@dataclass(frozen=True)
class PromptSettings:
    """How rows become prompts."""

    model_info: ModelInfo
    as_chat: bool
    renames: Mapping[str, str]
    tools: list[dict[str, Any]]
    seq_len: int
    max_tokens: int
    check_row: RowCheck
    """It raises `UserError` for a row that cannot be scored."""


class PromptSet(Corpus):
    """A corpus of prompts. Each weighs as one loss token, and is as long as its longest possible rollout makes it."""

    def __init__(self, sources: str | Sequence[str], settings: PromptSettings, purpose: Purpose = "train") -> None:
        notes = ReadNotes()
        digest = hashlib.sha256()
        num_dropped = 0
        self.prompts: list[RlPrompt] = []
        columns = [*COLUMNS, *map(plain_name, settings.renames.values())]
        left_out = [plain_name(name) for name, target in settings.renames.items() if target == LEAVE_OUT]
        for record in read_records(sources, notes, columns, purpose, left_out):
            try:
                prompt = _read_prompt(record.place, record.fields, settings)
            except PromptTooLong:
                num_dropped += 1
                continue
            except UserError as error:
                raise UserError(f"{record.place}: {error}") from None
            self.prompts.append(prompt)
            digest.update(len(prompt.ids).to_bytes(4) + prompt.ids.tobytes())
            digest.update(json.dumps(prompt.row, sort_keys=True, default=str).encode())
        if not self.prompts:
            problem = f"{', '.join(listed(sources))} has no prompts"
            if num_dropped:
                problem += f" that leave room for a completion within {settings.seq_len:,} tokens. Raise --seq-len"
            raise UserError(f"{problem}.")
        notes.count("Prompts dropped since they leave no room for a completion within --seq-len", num_dropped)
        num_cut = sum(prompt.max_tokens < settings.max_tokens for prompt in self.prompts)
        notes.count("Prompts whose completions --seq-len keeps shorter than --max-tokens", num_cut)
        self.fingerprint = digest.hexdigest()
        self.loss_token_counts = np.ones(len(self.prompts), np.int32)
        self.lengths = np.array([len(prompt.ids) + prompt.max_tokens for prompt in self.prompts])
        self.stats = CorpusStats(
            format="messages" if any(prompt.is_chat for prompt in self.prompts) else "text",
            rows=len(self.prompts),
            tokens=sum(len(prompt.ids) for prompt in self.prompts),
            scored_tokens=0,
            rows_cut=num_cut,
            rows_dropped=num_dropped,
            rows_unscored=0,
            max_token_id=max(int(prompt.ids.max()) for prompt in self.prompts),
            notes=notes.sentences(),
        )

    @property
    def has_prompts(self) -> bool:
        return True

    def prompt_ids(self, index: int) -> np.ndarray:
        return self.prompts[index].ids


def _read_prompt(location: str, fields: DataRow, settings: PromptSettings) -> RlPrompt:
    model_info = settings.model_info
    by_plain_name = {plain_name(name): value for name, value in reversed(fields.items())}
    renames = {plain_name(ours): theirs for ours, theirs in settings.renames.items() if theirs != LEAVE_OUT}
    for theirs in renames.values():
        if plain_name(theirs) not in by_plain_name:
            raise UserError(f"--columns names {theirs!r}, but the columns are {', '.join(fields)[:200]}.")
    renamed = {ours: by_plain_name[plain_name(theirs)] for ours, theirs in renames.items()}

    # A column that is left out, or that stands for another, reaches only the reward.
    hidden = set(map(plain_name, renames.values())) - set(COLUMNS)
    hidden.update(map(plain_name, settings.renames))
    if renamed.keys() & COLUMNS:
        hidden.update(COLUMNS)
    shown = {name: value for name, value in fields.items() if plain_name(name) not in hidden}
    content, answer, _ = content_of(shown | renamed, settings.as_chat)
    if not settings.tools:
        content = without_double_markup(content, [*fields, *renamed], model_info)

    row = by_plain_name | fields | renamed
    if answer is not None and is_blank(row.get("answer")):
        row["answer"] = answer
    settings.check_row(row)

    if isinstance(content, Chat):
        ids = model_info.chat_ids(content._replace(tools=settings.tools or content.tools))
        text = content.messages[-1]["content"]
    else:
        ids = model_info.text_ids(content)
        text = content
    if len(ids) >= settings.seq_len:
        raise PromptTooLong(len(ids), settings.seq_len)
    max_tokens = min(settings.max_tokens, settings.seq_len - len(ids))
    as_given = _as_given(shown | renamed)
    return RlPrompt(location, np.array(ids, np.int32), isinstance(content, Chat), text, row, max_tokens, as_given)


def _as_given(fields: DataRow) -> str | list[dict[str, Any]]:
    content, _, _ = content_of(fields, as_chat=False)
    if isinstance(content, str):
        return content
    is_conversation = len(content.messages) > 1 or any(
        isinstance(value, list) for name, value in fields.items() if plain_name(name) in COLUMNS
    )
    return content.messages if is_conversation else content.messages[0]["content"]
