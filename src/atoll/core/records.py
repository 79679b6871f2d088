"""What readers yield, the limits that they keep, and what they tell the user."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from atoll.core.errors import UserError

MAX_RECORD_CHARS = 32_000_000
MAX_RECORD_VALUES = 2_000_000
"""A parsed value takes up to 30 times the memory of its text, so their number has a limit of its own."""
MAX_NESTING = 100
_MAX_IGNORED_COLUMNS = 20


class Record(NamedTuple):
    place: str
    """Such as "train.jsonl, line 7". Errors about the record start with it."""
    fields: dict[str, Any]


class BadRecord(UserError):
    """Something wrong with one record. Whoever knows the record's place puts it in front."""


def too_large(place: str) -> UserError:
    return UserError(f"{place}: a record is longer than {MAX_RECORD_CHARS:,} characters. Split it into smaller ones.")


def too_many_values(place: str) -> UserError:
    return UserError(f"{place}: a record has more than {MAX_RECORD_VALUES:,} values. Split it into smaller ones.")


class ReadNotes:
    """Counts things that the user should be told. They are stored with the corpus, so they name no path."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._ignored_columns: set[str] = set()

    def count(self, what: str, times: int = 1) -> None:
        self._counts[what] += times

    def count_once(self, others: Iterable["ReadNotes"]) -> None:
        """Count once each thing that any of `others` has counted."""
        self._counts.update({what for notes in others for what, times in notes._counts.items() if times})

    def ignore_column(self, name: str) -> None:
        if len(self._ignored_columns) < _MAX_IGNORED_COLUMNS:
            self._ignored_columns.add(name[:40].encode(errors="replace").decode())

    def copy(self) -> "ReadNotes":
        copied = ReadNotes()
        copied.restore(self)
        return copied

    def restore(self, earlier: "ReadNotes") -> None:
        """Go back to an earlier `copy`, so that reading the same data again counts nothing twice."""
        self._counts = earlier._counts.copy()
        self._ignored_columns = earlier._ignored_columns.copy()

    def sentences(self) -> list[str]:
        sentences = [f"{what}: {times:,}." for what, times in sorted(self._counts.items()) if times]
        if self._ignored_columns:
            sentences.append(f"Columns that are not read: {', '.join(sorted(self._ignored_columns))}.")
        return sentences
