"""Lets the columns of the data choose the kind of corpus, and so the objective."""

from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from atoll.core.records import BadRecord, ReadNotes
from atoll.core.values import is_blank_record
from atoll.data.corpus import CorpusKind
from atoll.data.schemas import ColumnMapping, find_training_parts
from atoll.data.sources import DataSource, select_rows
from atoll.data.splits import Purpose

T = TypeVar("T")


def find_kind(sources: str | Sequence[str], columns: Mapping[str, str], purpose: Purpose) -> CorpusKind:
    """The kind as which every source can be read. It reads only as far as the first records that tell.

    Pairs can be split into labeled samples, and either gives plain samples. Labeled responses that are all desirable
    show no preference, so they are plain samples.
    """
    kinds: dict[int, CorpusKind] = {}
    notes = ReadNotes()
    with suppress(OSError, BadRecord):  # The full reading reports these, with their place.
        parts = find_training_parts(sources, columns, notes, purpose, is_hashed=False)
        for part in select_rows(parts, purpose, (), notes):
            if part.source in kinds:
                continue
            kind = _first_result(part, ColumnMapping(part.columns).kind_of) if part.records else "samples"
            if kind == "samples":
                return kind
            if kind:
                kinds[part.source] = kind
        if len(kinds) < len({part.source for part in parts}):
            return "samples"
        if "labeled" not in kinds.values():
            return "pairs"
        if "pairs" in kinds.values() or any(map(_has_undesirable, select_rows(parts, purpose, (), notes))):
            return "labeled"
    return "samples"


def _has_undesirable(part: DataSource) -> bool:
    return bool(part.records and _first_result(part, ColumnMapping(part.columns).is_undesirable))


def _first_result(part: DataSource, judge: Callable[[dict[str, Any]], T | None]) -> T | None:
    """The first that is true, for the records that are not blank."""
    assert part.records
    records = part.records()
    try:
        results = (judge(fields) for _, fields in records if not is_blank_record(fields))
        return next(filter(None, results), None)
    finally:
        if isinstance(records, Generator):
            records.close()  # This ends a decoder's process now.
