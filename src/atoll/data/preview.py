"""Reads the first records of local data, so that a wrong path or column is reported before a model is loaded.

It uses the readers of the full reading, and refuses only what that would refuse. Hub data sets are left to it.
"""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from atoll.config.options import listed
from atoll.core.errors import UserError
from atoll.core.records import BadRecord, ReadNotes, Record
from atoll.core.values import is_blank, plain_name
from atoll.data.extra_columns import LEAVE_OUT
from atoll.data.schemas import ColumnMapping
from atoll.data.sources import check_named_paths, first_local_part
from atoll.data.splits import Purpose, split_of_row, unwanted_row_splits

_NUM_RECORDS = 10
_RL_PROMPT_COLUMNS = ("messages", "conversations", "conversation", "prompt", "question", "instruction", "text")

_Sources = str | Sequence[str] | None


def check_samples(sources: _Sources, renames: Mapping[str, str], purpose: Purpose) -> None:
    """For data that is trained or evaluated on."""
    columns = ColumnMapping(renames)

    def check(fields: dict[str, Any]) -> None:
        if not all(map(is_blank, fields.values())):
            columns.read(fields, ReadNotes())

    _check_first_records(sources, purpose, columns.is_header, check)


def check_prompts(sources: _Sources, renames: Mapping[str, str], as_chat: bool | None) -> None:
    """For the prompts of `generate`."""
    columns = ColumnMapping(renames)
    _check_first_records(sources, "all", columns.has_prompt, lambda fields: columns.read_prompt(fields, as_chat))


def check_rl_prompts(sources: _Sources, renames: Mapping[str, str], purpose: Purpose) -> None:
    """For the prompts of `rl`, where `--columns` may give any name, since the reward function reads whole rows."""
    usual = ColumnMapping({})
    header_names = {*_RL_PROMPT_COLUMNS, *map(plain_name, renames.values())}
    renamed = {plain_name(ours): theirs for ours, theirs in renames.items() if theirs != LEAVE_OUT}

    def is_header(names: Sequence[str]) -> bool:
        return any(plain_name(name) in header_names for name in names)

    def check(fields: dict[str, Any]) -> None:
        for theirs in renamed.values():
            if plain_name(theirs) not in map(plain_name, fields):
                raise BadRecord(f"--columns names {theirs!r}, but the columns are {', '.join(fields)[:200]}.")
        if not usual.has_prompt([*fields, *renamed]):
            usual.read_prompt(fields, as_chat=None)  # It raises, and says how to name the prompt.

    _check_first_records(sources, purpose, is_header, check)


def _check_first_records(
    sources: _Sources,
    purpose: Purpose,
    is_header: Callable[[Sequence[str]], bool],
    check: Callable[[dict[str, Any]], object],
) -> None:
    check_named_paths(sources, purpose)
    # The full reading may skip these rows, and a test row often has no answer.
    unwanted_splits = unwanted_row_splits(purpose, spec=None, columns_left_out=())
    for source in listed(sources):
        with suppress(OSError):  # Each verb has its own words for these.
            part = first_local_part(source, is_header, purpose)
            if part and part.text:
                next(part.text(), None)
            elif part and part.records:
                _check_records(part.records(), check, unwanted_splits)


def _check_records(
    records: Iterator[Record], check: Callable[[dict[str, Any]], object], unwanted_splits: tuple[str, ...]
) -> None:
    try:
        for place, fields in islice(records, _NUM_RECORDS):
            if split_of_row(fields) in unwanted_splits:
                continue
            try:
                check(fields)
            except BadRecord as error:
                raise UserError(f"{place}: {error}") from None
    finally:
        if isinstance(records, Generator):
            records.close()  # This ends a decoder's process now.
