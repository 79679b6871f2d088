"""Reads the first records of local data, so that a wrong path or column is reported before a model is loaded.

It uses the readers of the full reading, and refuses only what that would refuse. Hub data sets are left to it.
"""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

from atoll.config.options import listed
from atoll.core.records import BadRecord, ReadNotes, Record
from atoll.core.values import is_blank_record, plain_name
from atoll.data.extra_columns import LEAVE_OUT
from atoll.data.schemas import ColumnMapping
from atoll.data.sources import check_named_paths, first_local_part, record_error, split_columns
from atoll.data.splits import Purpose, split_of_row, unwanted_row_splits

_NUM_RECORDS = 10
_RL_PROMPT_COLUMNS = ("messages", "conversations", "conversation", "prompt", "question", "instruction", "text")

_Sources = str | Sequence[str] | None
_IsHeader = Callable[[Sequence[str]], bool]
_Check = Callable[[dict[str, Any]], object]


def check_samples(sources: _Sources, renames: Mapping[str, str], purpose: Purpose) -> None:
    """For data that is trained or evaluated on. It accepts a record that any objective could read."""
    ColumnMapping(renames)  # A wrong name is reported even if there is no source.
    _check_first_records(sources, renames, purpose, _sample_checks)


def _sample_checks(renames: Mapping[str, str]) -> tuple[_IsHeader, _Check]:
    columns = ColumnMapping(renames)

    def check(fields: dict[str, Any]) -> None:
        if is_blank_record(fields):
            return
        try:
            columns.read(fields, ReadNotes())
        except BadRecord as error:
            try:
                columns.read_as("labeled", fields, ReadNotes())  # It takes pairs too.
            except BadRecord:
                raise error from None

    return columns.is_header, check


def check_prompts(sources: _Sources, renames: Mapping[str, str], as_chat: bool | None) -> None:
    """For the prompts of `generate`."""
    columns = ColumnMapping(renames)
    checks = (columns.has_prompt, partial(columns.read_prompt, as_chat=as_chat))
    _check_first_records(sources, renames, "all", lambda _: checks)


def check_rl_prompts(sources: _Sources, renames: Mapping[str, str], purpose: Purpose) -> None:
    """For the prompts of `rl`, where `--columns` may give any name, since the reward function reads whole rows."""
    _check_first_records(sources, renames, purpose, _rl_prompt_checks)


def _rl_prompt_checks(renames: Mapping[str, str]) -> tuple[_IsHeader, _Check]:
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

    return is_header, check


def _check_first_records(
    sources: _Sources,
    renames: Mapping[str, str],
    purpose: Purpose,
    checks_for: Callable[[Mapping[str, str]], tuple[_IsHeader, _Check]],
) -> None:
    check_named_paths(sources, purpose)
    # The full reading may skip these rows, and a test row often has no answer.
    unwanted_splits = unwanted_row_splits(purpose, spec=None, columns_left_out=())
    for source, own_renames in map(split_columns, listed(sources)):
        is_header, check = checks_for(own_renames or renames)
        with suppress(OSError):  # Each verb has its own words for these.
            part = first_local_part(source, is_header, purpose)
            if part and part.text:
                next(part.text(), None)
            elif part and part.records:
                _check_records(part.records(), check, unwanted_splits, len(listed(sources)))


def _check_records(
    records: Iterator[Record], check: _Check, unwanted_splits: tuple[str, ...], num_sources: int
) -> None:
    try:
        for place, fields in islice(records, _NUM_RECORDS):
            if split_of_row(fields) in unwanted_splits:
                continue
            try:
                check(fields)
            except BadRecord as error:
                raise record_error(place, error, num_sources) from None
    finally:
        if isinstance(records, Generator):
            records.close()  # This ends a decoder's process now.
