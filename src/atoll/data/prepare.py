"""From a source of data to a cached corpus of tokenized samples."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cached_property, partial
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal, NamedTuple

from filelock import FileLock

from atoll.chat.loss_mask import render_with_answers
from atoll.chat.messages import Chat
from atoll.chat.preformatted import mark_preformatted
from atoll.chat.template import ChatTemplate, leading_ids, prints_date
from atoll.config.options import listed
from atoll.core.errors import UserError
from atoll.core.files import cache_dir, cache_root, replace_folder
from atoll.core.records import BadRecord, ReadNotes, Record
from atoll.core.values import is_blank_record
from atoll.data.corpus import MANIFEST_FILE, VERSIONS, Corpus, CorpusKind
from atoll.data.encoder import RenderedText, SampleEncoder, tokenizer_definition
from atoll.data.preferences import Continuation
from atoll.data.readers.builtin import BUILTIN, BUILTIN_EVAL
from atoll.data.schemas import ColumnMapping, Content, Example, find_training_parts
from atoll.data.sources import DataSource, record_error, select_rows
from atoll.data.splits import Purpose
from atoll.data.writer import CorpusWriter

__all__ = [
    "BUILTIN",
    "BUILTIN_EVAL",
    "ReadOptions",
    "RowRecord",
    "days_prepared",
    "prepare",
    "records_of_rows",
    "seq_len_for_whole_chats",
]

_RULES_VERSION = 5
"""Raise this whenever the same input would give other samples, so that no cache holds the old ones."""
_FORMATS_OF_TURNS = ("messages", "sharegpt", "chosen")
"""The first columns of the formats whose prompts are always turns, and never text in the chat template's markup."""


@dataclass(frozen=True)
class ReadOptions:
    """How records become samples."""

    seq_len: int
    columns: Mapping[str, str] = field(default_factory=dict)
    """atoll's column names, mapped to the file's. A source's own mapping takes its place."""
    overlong: Literal["cut", "drop"] = "cut"
    """What happens to a conversation of more than `seq_len` tokens."""
    today: date = field(default_factory=date.today)
    """For a chat template that prints the date."""
    allow_dropped_text: bool = False
    """Whether a conversation is kept though the chat template drops some of its text."""
    kind: CorpusKind = "samples"
    """What to make of the records. A pair gives its chosen response as a sample, or two labeled samples."""

    def __post_init__(self) -> None:
        if self.seq_len < 2:
            raise UserError(f"--seq-len is {self.seq_len}, but a sample needs at least 2 tokens.")
        if self.overlong not in ("cut", "drop"):
            raise UserError(f"Overlong samples can be 'cut' or 'drop', not {self.overlong!r}.")


class RowRecord(NamedTuple):
    """What a row of a corpus was made from."""

    place: str
    fields: dict[str, Any]
    columns: Mapping[str, str]
    content: Content
    """Of a pair, the chosen one."""
    label: bool | None


class _OverlongChat(Exception):
    """Ends a preparation that is of use only if every conversation fits."""


def prepare(sources: str | Sequence[str], tokenizer: Any, options: ReadOptions, purpose: Purpose = "train") -> Corpus:
    """Tokenize `sources`, unless the cache has them. If another process is preparing the same, this waits for it."""
    return _prepare(sources, tokenizer, options, purpose, stop_if_overlong=False)


def seq_len_for_whole_chats(
    sources: str | Sequence[str], tokenizer: Any, options: ReadOptions, purpose: Purpose, limit: int
) -> int:
    """`options.seq_len`, doubled until every conversation fits or it reaches `limit`.

    A try ends at the first conversation that is too long. The one that succeeds leaves its corpus in the cache.
    """
    seq_len = options.seq_len
    while seq_len < limit:
        with suppress(_OverlongChat):
            corpus = _prepare(sources, tokenizer, replace(options, seq_len=seq_len), purpose, stop_if_overlong=True)
            if not (corpus.stats.rows_cut or corpus.stats.rows_dropped):
                break
        seq_len = min(2 * seq_len, limit)
    return seq_len


def _prepare(
    sources: str | Sequence[str], tokenizer: Any, options: ReadOptions, purpose: Purpose, stop_if_overlong: bool
) -> Corpus:
    try:
        builder = _CorpusBuilder(listed(sources), tokenizer, options, purpose, stop_if_overlong)
        folder = cache_dir("tokens") / builder.cache_key()
        with FileLock(folder.with_suffix(".lock")):
            with suppress(UserError):  # A missing or damaged entry is made again.
                return Corpus(folder)
            with replace_folder(folder) as scratch:
                builder.write(scratch)
            return Corpus(folder)
    except OSError as error:
        path = error.filename or "the token cache (ATOLL_CACHE moves it)"
        raise UserError(f"Cannot prepare {', '.join(listed(sources))}: {error.strerror or error}: {path}") from None


def records_of_rows(
    sources: str | Sequence[str],
    tokenizer: Any,
    options: ReadOptions,
    purpose: Purpose,
    corpus: Corpus,
    rows: Iterable[int],
) -> Iterator[RowRecord]:
    """Reads the sources again, for some rows of the corpus that `prepare` has made of them. They come in order."""
    wanted = set(rows)
    try:
        builder = _CorpusBuilder(listed(sources), tokenizer, options, purpose, stop_if_overlong=False)
        if builder.cache_key() != corpus.folder.name:
            raise UserError(f"{', '.join(listed(sources))} has changed while it was read. Run the command again.")
        for row, record in zip(range(max(wanted, default=-1) + 1), builder.records(corpus), strict=False):
            if row in wanted:
                yield record
    except OSError as error:
        raise UserError(f"Cannot read {error.filename or ', '.join(listed(sources))}: {error.strerror}.") from None


def days_prepared(fingerprint_start: str) -> list[date]:
    """The days on which this machine's cache got the corpora whose fingerprint begins so."""
    days = []
    for manifest in cache_root().glob(f"tokens/*/{MANIFEST_FILE}"):
        with suppress(OSError, ValueError, KeyError):
            if json.loads(manifest.read_bytes())["fingerprint"].startswith(fingerprint_start):
                days.append(date.fromtimestamp(manifest.stat().st_mtime))
    return days


class _CorpusBuilder:
    """Finds the files of some sources, and tokenizes them into a folder of the cache."""

    def __init__(
        self, sources: list[str], tokenizer: Any, options: ReadOptions, purpose: Purpose, stop_if_overlong: bool
    ) -> None:
        self._sources = sources
        self._tokenizer = tokenizer
        self._options = options
        self._purpose = purpose
        self._stop_if_overlong = stop_if_overlong
        self._notes = ReadNotes()
        self._parts = find_training_parts(sources, options.columns, self._notes, purpose)
        self._definition = tokenizer_definition(tokenizer)
        self._formats: set[str] = set()

    @cached_property
    def _template(self) -> ChatTemplate:
        """Made on first use, so that a broken template does not stop plain text."""
        return ChatTemplate(self._tokenizer, self._options.today)

    def cache_key(self) -> str:
        tokenizer = self._tokenizer
        options = self._options
        columns = ColumnMapping(self._parts[0].columns)
        inputs: list[list[Any]] = [
            [VERSIONS[options.kind], _RULES_VERSION],
            [[(part.content_id, part.split_spec) for part in self._parts], self._purpose, self._notes.sentences()],
            [self._definition, tokenizer.special_tokens_map, leading_ids(tokenizer), tokenizer.chat_template],
            [options.seq_len, columns.renames, columns.left_out, options.overlong, options.allow_dropped_text],
        ]
        if prints_date(tokenizer):
            inputs.append([options.today])
        if options.kind != "samples":
            inputs.append([options.kind])
        if len(self._sources) > 1:
            inputs.append([(part.source, dict(part.columns)) for part in self._parts])
        return hashlib.sha256(json.dumps(inputs, sort_keys=True, default=str).encode()).hexdigest()[:32]

    def write(self, folder: Path) -> None:
        seq_len = self._options.seq_len
        kind = self._options.kind
        notes = self._notes
        writer = CorpusWriter(folder, max(self._tokenizer.get_vocab().values()), kind)
        drop_overlong = self._options.overlong == "drop"
        encoder = SampleEncoder(self._tokenizer, self._definition, seq_len, drop_overlong, writer.add)
        source_rows = [0] * len(self._sources)
        for source, parts in groupby(select_rows(self._parts, self._purpose, (), notes), attrgetter("source")):
            for part in parts:
                self._add_part(part, encoder)
            encoder.flush()
            source_rows[source] += writer.num_rows - sum(source_rows)
        self._check_overlong(encoder)

        rows = "Pairs" if kind == "pairs" else "Samples"
        notes.count(f"{rows} longer than {seq_len:,} tokens that are cut", encoder.num_cut)
        notes.count(f"{rows} longer than {seq_len:,} tokens that are dropped", encoder.num_dropped)
        lack = "a response has" if kind == "pairs" else "they have"
        notes.count(f"{rows} left out because {lack} no loss token", encoder.num_without_loss)
        notes.count("Pairs whose responses have the same tokens, and so show no preference", encoder.num_equal_pairs)
        if not writer.num_rows:
            raise UserError(f"{', '.join(self._sources)} has no loss token. {self._explain_no_loss_tokens(encoder)}")
        format = "+".join(sorted(self._formats))
        sentences = notes.sentences()
        writer.finish(format, encoder.num_cut, encoder.num_dropped, encoder.num_without_loss, sentences, source_rows)

    def records(self, corpus: Corpus) -> Iterator[RowRecord]:
        """One for each row of the `corpus` that `write` has made."""
        options = self._options
        emitted: list[object] = []
        encoder = SampleEncoder(
            self._tokenizer,
            self._definition,
            options.seq_len,
            options.overlong == "drop",
            lambda *samples, **_: emitted.append(None),
        )

        def count_rows(add: Callable[[], None]) -> int:
            emitted.clear()
            add()
            encoder.flush()
            return len(emitted)

        # Otherwise only tokenizing a conversation tells whether it has a row.
        has_every_chat = not (corpus.stats.rows_dropped or corpus.stats.rows_unscored)
        for part in select_rows(self._parts, self._purpose, (), self._notes):
            if not part.records:
                num_rows = count_rows(partial(self._add_part, part, encoder))
                yield from [RowRecord(part.name, {}, part.columns, "", None)] * num_rows
                continue
            columns = ColumnMapping(part.columns)
            for place, fields in part.records():
                if is_blank_record(fields):
                    continue
                format, examples = columns.read_as(options.kind, fields, self._notes)
                for example in examples:
                    content = example.contents[0]
                    num_rows = 1
                    if isinstance(content, str) or not has_every_chat:
                        num_rows = count_rows(partial(self._add_example, example, format, encoder))
                    content = self._marked(content, format) if isinstance(content, Chat) else content
                    yield from [RowRecord(place, fields, part.columns, content, example.label)] * num_rows

    def _add_part(self, part: DataSource, encoder: SampleEncoder) -> None:
        if part.text and self._options.kind != "samples":
            raise UserError(
                f"{part.name or self._sources[part.source]} is plain text, but the objective needs preference pairs "
                "or labeled responses. Give other data, or --objective sft."
            )
        if part.text:
            self._formats.add("text")
            encoder.add_document(part.text(), ends_in_eos=False)
        elif part.records:
            self._add_records(part.records(), ColumnMapping(part.columns), encoder)
        part.check_unchanged()

    def _add_records(self, records: Iterator[Record], columns: ColumnMapping, encoder: SampleEncoder) -> None:
        are_documents: set[bool] = set()
        for place, fields in records:
            if is_blank_record(fields):
                continue
            try:
                format, examples = columns.read_as(self._options.kind, fields, self._notes)
                self._formats.add(format)
                are_documents.add(format == "text")
                if len(are_documents) > 1:
                    raise BadRecord("the file mixes text records with conversations. Is a column missing?")
                for example in examples:
                    self._add_example(example, format, encoder)
            except BadRecord as error:
                raise record_error(place, error, len(self._sources)) from None
            self._check_overlong(encoder)

    def _add_example(self, example: Example, format: str, encoder: SampleEncoder) -> None:
        first = example.contents[0]
        if isinstance(first, str):
            encoder.add_document([first], ends_in_eos=True)
        else:
            encoder.add_row(self._render_row(example.contents, format), example.label)

    def _marked(self, chat: Chat, format: str) -> Chat:
        return chat if format.startswith(_FORMATS_OF_TURNS) else mark_preformatted(self._template, chat)

    def _render_row(self, contents: Sequence[Content], format: str) -> list[RenderedText]:
        """The notes count a pair once, though both of its samples may give cause."""
        if len(contents) == 1:
            return [self._render(contents[0], format, self._notes)]
        side_notes = [ReadNotes() for _ in contents]
        texts = [self._render(content, format, notes) for content, notes in zip(contents, side_notes, strict=True)]
        self._notes.count_once(side_notes)
        return texts

    def _render(self, content: Content, format: str, notes: ReadNotes) -> RenderedText:
        assert not isinstance(content, str)
        if isinstance(content, Continuation):
            eos = self._tokenizer.eos_token or ""
            text = content.prompt + content.response.removesuffix(eos) + eos
            return RenderedText(text, [(len(content.prompt), len(text))] if content.response else [], is_plain=True)
        content = self._marked(content, format)
        text, answers = render_with_answers(self._template, content, notes, self._options.allow_dropped_text)
        if answers and self._options.kind != "samples" and not text[answers[-1][1] :].strip():
            # TRL scores the line break after the stop token too, and a length-normalized loss depends on that.
            answers[-1] = (answers[-1][0], len(text))
        return RenderedText(text, answers)

    def _check_overlong(self, encoder: SampleEncoder) -> None:
        if self._stop_if_overlong and encoder.has_overlong:
            raise _OverlongChat

    def _explain_no_loss_tokens(self, encoder: SampleEncoder) -> str:
        if encoder.has_overlong:
            return f"No response fits in a sequence of {self._options.seq_len:,} tokens: raise --seq-len."
        if self._formats <= {"text"}:
            return "It is empty, or none of its texts has two tokens."
        if self._options.kind != "samples":
            return "Every row lacks a response or its label, or has a weight of 0."
        return "Only the assistant's responses have a loss, and all are missing, empty, marked as bad or of weight 0."
