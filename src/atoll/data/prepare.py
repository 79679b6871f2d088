"""From a source of data to a cached corpus of token rows."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock

from atoll.chat.loss_mask import render_with_answers
from atoll.chat.template import Template, leading_ids, prints_date
from atoll.core.errors import UserError
from atoll.core.files import cache_dir, cache_root, replace_folder
from atoll.core.records import BadRecord, Notes, Record
from atoll.core.values import is_blank
from atoll.data.corpus import MANIFEST, VERSION, Corpus
from atoll.data.encoder import Encoder, tokenizer_definition
from atoll.data.readers.builtin import BUILTIN, BUILTIN_EVAL
from atoll.data.schemas import Columns
from atoll.data.sources import Part, find_parts
from atoll.data.writer import CorpusWriter

__all__ = ["BUILTIN", "BUILTIN_EVAL", "Reading", "days_prepared", "prepare"]

_RULES_VERSION = 1
"""Raise this whenever the same input would give other rows, so that no cache holds the old ones."""


@dataclass(frozen=True)
class Reading:
    seq_len: int
    columns: Mapping[str, str] = field(default_factory=dict)
    """atoll's column names, mapped to the file's."""
    overlong: Literal["cut", "drop"] = "cut"
    """What happens to a conversation of more than `seq_len` tokens."""
    today: date = field(default_factory=date.today)
    """For a chat template that prints the date."""

    def __post_init__(self) -> None:
        if self.seq_len < 2:
            raise UserError(f"--seq-len is {self.seq_len}, but a row needs at least 2 tokens.")
        if self.overlong not in ("cut", "drop"):
            raise UserError(f"Overlong rows can be 'cut' or 'drop', not {self.overlong!r}.")


def prepare(source: str, tokenizer: Any, reading: Reading) -> Corpus:
    """Tokenise `source`, unless the cache has it. If another process is preparing the same, this waits for it."""
    try:
        job = _Preparation(str(source), tokenizer, reading)
        folder = cache_dir("tokens") / job.key()
        with FileLock(folder.with_suffix(".lock")):
            with suppress(UserError):  # A missing or damaged entry is made again.
                return Corpus(folder)
            with replace_folder(folder) as scratch:
                job.write(scratch)
            return Corpus(folder)
    except OSError as error:
        path = error.filename or "the token cache (ATOLL_CACHE moves it)"
        raise UserError(f"Cannot prepare {source}: {error.strerror or error}: {path}") from None


def days_prepared(fingerprint_start: str) -> list[date]:
    """The days on which this machine's cache got the corpora whose fingerprint begins so."""
    days = []
    for manifest in cache_root().glob(f"tokens/*/{MANIFEST}"):
        with suppress(OSError, ValueError, KeyError):
            if json.loads(manifest.read_bytes())["fingerprint"].startswith(fingerprint_start):
                days.append(date.fromtimestamp(manifest.stat().st_mtime))
    return days


class _Preparation:
    def __init__(self, source: str, tokenizer: Any, reading: Reading) -> None:
        self._source, self._tokenizer, self._reading = source, tokenizer, reading
        self._notes = Notes()
        self._columns = Columns(reading.columns)
        self._parts: list[Part] = find_parts(source, self._columns.is_header, self._notes)
        self._definition = tokenizer_definition(tokenizer)
        self._formats: set[str] = set()

    @cached_property
    def _template(self) -> Template:
        """Made on first use, so that a broken template does not stop plain text."""
        return Template(self._tokenizer, self._reading.today)

    def key(self) -> str:
        tokenizer, reading = self._tokenizer, self._reading
        inputs = [
            [VERSION, _RULES_VERSION],
            [[part.content_id for part in self._parts], self._notes.sentences()],
            [self._definition, tokenizer.special_tokens_map, leading_ids(tokenizer), tokenizer.chat_template],
            [reading.seq_len, self._columns.renames, reading.overlong],
        ]
        if prints_date(tokenizer):
            inputs.append([reading.today])
        return hashlib.sha256(json.dumps(inputs, sort_keys=True, default=str).encode()).hexdigest()[:32]

    def write(self, folder: Path) -> None:
        seq_len, notes = self._reading.seq_len, self._notes
        writer = CorpusWriter(folder, largest_id=max(self._tokenizer.get_vocab().values()))
        encoder = Encoder(self._tokenizer, self._definition, seq_len, self._reading.overlong == "drop", writer.add)
        for part in self._parts:
            if part.text:
                self._formats.add("text")
                encoder.add_document(part.text(), ends_in_eos=False)
            elif part.records:
                self._add_records(part.records(), encoder)
            part.check_unchanged()
        encoder.flush()

        notes.count(f"Rows longer than {seq_len:,} tokens that are cut", encoder.rows_cut)
        notes.count(f"Rows longer than {seq_len:,} tokens that are dropped", encoder.rows_dropped)
        notes.count("Rows left out because nothing in them is scored", encoder.rows_unscored)
        if not writer.rows:
            raise UserError(f"{self._source} has no scored token. {self._why_empty(encoder)}")
        format = "+".join(sorted(self._formats))
        writer.finish(format, encoder.rows_cut, encoder.rows_dropped, encoder.rows_unscored, notes.sentences())

    def _add_records(self, records: Iterator[Record], encoder: Encoder) -> None:
        kinds: set[type] = set()
        for place, fields in records:
            if all(map(is_blank, fields.values())):
                continue
            try:
                format, content = self._columns.read(fields, self._notes)
                self._formats.add(format)
                kinds.add(type(content))
                if len(kinds) > 1:
                    raise BadRecord("the file mixes text records with conversations. Is a column missing?")
                if isinstance(content, str):
                    encoder.add_document([content], ends_in_eos=True)
                else:
                    encoder.add_chat(*render_with_answers(self._template, content, self._notes))
            except BadRecord as error:
                raise UserError(f"{place}: {error}") from None

    def _why_empty(self, encoder: Encoder) -> str:
        if encoder.rows_cut or encoder.rows_dropped:
            return f"No answer fits in a row of {self._reading.seq_len:,} tokens: raise --seq-len."
        if self._formats <= {"text"}:
            return "It is empty, or none of its texts has two tokens."
        return "Only the assistant's answers are scored, and all are missing, empty or have weight 0."
