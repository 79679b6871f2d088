"""Checks on the single values inside a record."""

import json
import math
import re
from decimal import Decimal
from itertools import islice
from typing import Any

from atoll.core.records import MAX_NESTING, MAX_RECORD_CHARS, MAX_RECORD_VALUES, BadRecord

_KINDS = {dict: "an object", list: "a list", bool: "true or false", str: "text", int: "a number", float: "a number"}
# Skips strings, even an unfinished one, up to the next comma or opening bracket. A value follows each of those.
_BEFORE_JSON_VALUE = re.compile(r'(?:[^",\[{]++|"(?:[^"\\]++|\\.?)*+"?)*+(?:[,\[{]|\Z)', re.DOTALL)


class _SpelledFloat(float):
    """A JSON number such as 2.50 or 1e3. As text it keeps that spelling."""

    spelling: str

    def __str__(self) -> str:
        return self.spelling

    def __reduce__(self) -> tuple[type, tuple[float]]:
        return float, (float(self),)  # A reward function's process does not import atoll.


def parse_json_float(spelling: str) -> float:
    number = float(spelling)
    if repr(number) == spelling:
        return number
    spelled = _SpelledFloat(number)
    spelled.spelling = spelling
    return spelled


def plain_name(column: str) -> str:
    return column.strip().casefold()


def is_null(value: Any) -> bool:
    """pandas writes a missing value as NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_blank(value: Any) -> bool:
    return is_null(value) or value == [] or (isinstance(value, str) and not value.strip())


def is_blank_record(fields: dict[str, Any]) -> bool:
    return all(map(is_blank, fields.values()))


def kind_of(value: Any) -> str:
    if is_null(value):
        return "null or missing"
    return _KINDS.get(float if isinstance(value, float) else type(value), f"of type {type(value).__name__}")


def as_text(value: Any, what: str) -> str:
    if type(value) in (int, float, _SpelledFloat, Decimal) and not is_null(value):
        return str(value)
    if not isinstance(value, str):
        raise BadRecord(f"{what} must be text, but it is {kind_of(value)}.")
    if len(value) > MAX_RECORD_CHARS:
        raise BadRecord(f"{what} is longer than {MAX_RECORD_CHARS:,} characters. Split it into smaller records.")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise BadRecord(f"{what} holds half of a character, {value[error.start]!a}. Remove it.") from None
    return value


def has_too_many_values(json_text: str) -> bool:
    """Counts without parsing. The text may be cut short."""
    if len(json_text) <= MAX_RECORD_VALUES or sum(map(json_text.count, ",[{")) <= MAX_RECORD_VALUES:
        return False
    # Up to two matches at the end of the text stand for no value.
    return any(islice(_BEFORE_JSON_VALUE.finditer(json_text), MAX_RECORD_VALUES + 2, None))


def as_structure(value: Any, expected: type, what: str) -> Any:
    """A list or an object, given as such or as JSON text, which is how a table's cell holds one."""
    if isinstance(value, str):
        if has_too_many_values(value):
            raise BadRecord(f"{what} has more than {MAX_RECORD_VALUES:,} values. Split it into smaller records.")
        try:
            value = json.loads(value, parse_float=parse_json_float)
        except RecursionError:
            raise BadRecord(f"{what} is nested more than {MAX_NESTING} levels deep.") from None
        except ValueError as error:
            raise BadRecord(f"{what} must be {_KINDS[expected]} in JSON, but it is not valid: {error}.") from None
    if not isinstance(value, expected):
        raise BadRecord(f"{what} must be {_KINDS[expected]}, but it is {kind_of(value)}.")
    return value


def as_fields(value: Any, what: str) -> dict[str, Any]:
    """An object with its keys in lower case and without its nulls."""
    fields = as_structure(value, dict, what)
    return {str(key).strip().lower(): item for key, item in fields.items() if item is not None}


def check_json(value: Any, what: str) -> None:
    """Make sure that a template can write `value` out."""
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [item.values() if isinstance(item, dict) else item for item in level if type(item) in (dict, list)]
        if not containers:
            break
        level = [item for container in containers for item in container]
    else:
        raise BadRecord(f"{what} is nested more than {MAX_NESTING} levels deep.")
    try:
        as_text(json.dumps(value, ensure_ascii=False), what)
    except TypeError as error:
        raise BadRecord(f"{what} cannot be written as JSON: {error}.") from None
