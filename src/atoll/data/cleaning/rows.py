"""Reads the rows of sources once, through the user's filter, into temporary files."""

import copy
import inspect
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from atoll.core.errors import UserError
from atoll.core.records import MAX_RECORD_CHARS, BadRecord, ReadNotes, Record
from atoll.core.user_functions import describe_call_failure, load_function
from atoll.core.values import is_blank_record
from atoll.data.cleaning.content import RowContent, read_content
from atoll.data.cleaning.spool import Spool
from atoll.data.schemas import ColumnMapping, find_training_parts
from atoll.data.sources import DataSource, record_error, select_rows
from atoll.data.splits import Purpose

NUM_EXAMPLES = 3
_EXCERPT_CHARS = 100


class RowFilter:
    """The function that `--filter` names."""

    def __init__(self, spec: str) -> None:
        self._spec = spec
        self._function: Callable[..., Any] = load_function(spec, "--filter", "row")

    def keeps(self, record: Record) -> bool:
        try:
            result = self._function(copy.deepcopy(record.fields))
            is_kept = bool(result)
        except (Exception, SystemExit) as error:
            raise UserError(f"{record.place}: --filter {self._spec} {describe_call_failure(error)}.") from error
        # These are always true, so they would keep every row.
        if inspect.iscoroutine(result) or inspect.isgenerator(result):
            result.close()
        elif not isinstance(result, dict):
            return is_kept
        raise UserError(
            f"--filter {self._spec} returned a {type(result).__name__}. "
            "It must return True to keep a row, or False to remove it, and cannot change the row."
        )


class SpooledRows:
    """The rows that training or evaluation would read. A plain text file is one row, with the column `text`."""

    def __init__(self, sources: Sequence[str], columns: Mapping[str, str], purpose: Purpose) -> None:
        self.notes = ReadNotes()
        self.parts = find_training_parts(sources, columns, self.notes, purpose, is_hashed=False)
        self._sources = sources
        self._purpose = purpose
        self.records = Spool[Record]()
        self.contents = Spool[RowContent]()
        self.digests = bytearray()
        self.source_of_row = array("i")
        self.num_filtered = 0
        self.filtered_examples: list[dict[str, str]] = []

    def __len__(self) -> int:
        return len(self.records)

    def close(self) -> None:
        self.records.close()
        self.contents.close()

    def read(self, row_filter: RowFilter | None = None, keeps_fields: bool = False) -> None:
        """The filter comes first, so it can remove rows that training would refuse."""
        for part in select_rows(self.parts, self._purpose, (), self.notes):
            columns = ColumnMapping(part.columns if part.records else {})
            for record in self._records_of(part):
                if is_blank_record(record.fields):
                    continue
                if row_filter and not row_filter.keeps(record):
                    self._count_filtered(record)
                    continue
                try:
                    content = read_content(columns, record.fields)
                except BadRecord as error:
                    raise record_error(record.place, error, len(self._sources)) from None
                self._add(record if keeps_fields else Record(record.place, {}), content, part.source)
            part.check_unchanged()

    def describe(self, index: int) -> dict[str, str]:
        content = self.contents[index]
        return {"place": self.records[index].place, "text": _excerpt([*content.prompt[-1:], *content.responses])}

    def _add(self, record: Record, content: RowContent, source: int) -> None:
        try:
            self.records.append(record)
        except RecursionError:
            raise UserError(f"{record.place}: the record is nested too deeply to be written.") from None
        self.contents.append(content)
        self.digests += content.digest
        self.source_of_row.append(source)

    def _count_filtered(self, record: Record) -> None:
        self.num_filtered += 1
        if len(self.filtered_examples) < NUM_EXAMPLES:
            texts = [str(value) for value in record.fields.values()]
            self.filtered_examples.append({"place": record.place, "text": _excerpt(texts)})

    def _records_of(self, part: DataSource) -> Iterator[Record]:
        if part.records:
            yield from part.records()
            return
        assert part.text
        name = part.name or self._sources[part.source]
        blocks = []
        num_chars = 0
        for block in part.text():
            blocks.append(block)
            num_chars += len(block)
            if num_chars > MAX_RECORD_CHARS:
                raise UserError(
                    f"{name} is one document of more than {MAX_RECORD_CHARS:,} characters, which is too long to "
                    "compare. Split it into files, or into rows with the column `text`."
                )
        self.notes.count("Plain text files, each of which is one row")
        yield Record(name, {"text": "".join(blocks)})


def _excerpt(texts: Sequence[str]) -> str:
    text = " | ".join(" ".join(text[: 2 * _EXCERPT_CHARS].split()) for text in texts)
    return text if len(text) <= _EXCERPT_CHARS else f"{text[:_EXCERPT_CHARS]}..."
