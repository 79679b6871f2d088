"""Lets the columns of the data choose the kind of corpus, and so the objective."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import suppress

from atoll.core.records import BadRecord, ReadNotes, Record
from atoll.core.values import is_blank
from atoll.data.corpus import CorpusKind
from atoll.data.schemas import ColumnMapping, find_training_parts
from atoll.data.sources import select_rows
from atoll.data.splits import Purpose


def find_kind(sources: str | Sequence[str], columns: Mapping[str, str], purpose: Purpose) -> CorpusKind:
    """The kind as which every source can be read. It reads only as far as the first record of each that tells.

    Pairs can be split into labeled samples, and either gives plain samples.
    """
    kinds: dict[int, CorpusKind] = {}
    notes = ReadNotes()
    with suppress(OSError, BadRecord):  # The full reading reports these, with their place.
        parts = find_training_parts(sources, columns, notes, purpose, is_hashed=False)
        for part in select_rows(parts, purpose, (), notes):
            if part.source in kinds:
                continue
            kind = _kind_of_records(part.records(), ColumnMapping(part.columns)) if part.records else "samples"
            if kind == "samples":
                return kind
            if kind:
                kinds[part.source] = kind
        if len(kinds) == len({part.source for part in parts}):
            return "labeled" if "labeled" in kinds.values() else "pairs"
    return "samples"


def _kind_of_records(records: Iterator[Record], columns: ColumnMapping) -> CorpusKind | None:
    try:
        kinds = (columns.kind_of(fields) for _, fields in records if not all(map(is_blank, fields.values())))
        return next(filter(None, kinds), None)
    finally:
        if isinstance(records, Generator):
            records.close()  # This ends a decoder's process now.
