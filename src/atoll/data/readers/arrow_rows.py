"""Turns Arrow's rows back into the records that were written.

Arrow gives each object the keys of all its neighbors, with nulls for those that it lacked. The decoder takes nulls
out again, except those that are marked here as written in a tool call. `datasets` also stores values of mixed types,
or with differing keys, as text of Arrow's JSON type, which is parsed here.
"""

import json
from collections.abc import Iterator
from typing import Any

from atoll.core.records import MAX_NESTING
from atoll.data.readers.decoder import WRITTEN_NULL


def batch_to_rows(batch: Any) -> list[dict[str, Any]]:
    rows = batch.to_pylist(maps_as_pydicts="strict")
    _decode_json_columns(rows, batch.schema)
    argument_types = [arrow_type for column in batch.schema for arrow_type in _argument_types(column)]
    if argument_types:
        for row in rows:
            mark_written_nulls(row, argument_types)
    return list(rows)


def _argument_types(field: Any) -> Iterator[Any]:
    if field.name == "arguments" and field.type.num_fields:
        yield field.type
    else:
        for index in range(field.type.num_fields):
            yield from _argument_types(field.type.field(index))


def mark_written_nulls(row: dict[str, Any], argument_types: list[Any]) -> None:
    """A null was written if the row's tool requires that argument. Without the tool, if no row has a value for it."""
    import pyarrow as pa

    are_maps = bool(argument_types) and all(map(pa.types.is_map, argument_types))
    never_set = [
        field.name
        for arrow_type in argument_types
        if pa.types.is_struct(arrow_type)
        for field in arrow_type
        if field.type == pa.null()
    ]
    functions = [found for found in _nested_objects(row) if isinstance(found.get("name"), str)]
    required = {
        function["name"]: function["parameters"].get("required")
        for function in functions
        if isinstance(function.get("parameters"), dict)
    }
    for function in functions:
        arguments = function.get("arguments")
        if not isinstance(arguments, dict):
            continue
        written = list(arguments) if are_maps else required.get(function["name"], never_set)
        for key, value in arguments.items():
            if value is None and isinstance(written, list) and key in written:
                arguments[key] = WRITTEN_NULL


def _nested_objects(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _nested_objects(item)


def _decode_json_columns(rows: list[dict[str, Any]], schema: Any) -> None:
    for column in schema:
        if _holds_json(column.type):
            for row in rows:
                row[column.name] = _decode_json(row[column.name], column.type, may_be_text=True)


def _is_json(arrow_type: Any) -> bool:
    return getattr(arrow_type, "extension_name", None) == "arrow.json"


def _holds_json(arrow_type: Any) -> bool:
    return _is_json(arrow_type) or any(
        _holds_json(arrow_type.field(index).type) for index in range(arrow_type.num_fields)
    )


def _decode_json(value: Any, arrow_type: Any, may_be_text: bool = False) -> Any:
    import pyarrow as pa

    if value is None or not _holds_json(arrow_type):
        return value
    if _is_json(arrow_type):
        return _parse_json_text(value, may_be_text)
    if pa.types.is_map(arrow_type) and isinstance(value, dict):
        return {key: _decode_json(item, arrow_type.item_type) for key, item in value.items()}
    if pa.types.is_struct(arrow_type):
        is_turn = "role" in value or "from" in value
        return {
            field.name: _decode_json(value[field.name], field.type, is_turn and field.name in ("content", "value"))
            for field in arrow_type
        }
    if isinstance(value, list):
        return [_decode_json(item, arrow_type.value_type) for item in value]
    return value


def _parse_json_text(text: str, may_be_text: bool) -> Any:
    """`datasets` stores a string that is itself JSON, such as a tool's result, as it is. So where text may stand, only
    a string, a null or a list of content parts is decoded. The rest is read as a table's cell would be.
    """
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return text
    if not may_be_text:
        return _with_written_nulls(value, depth=0)
    if value is None or isinstance(value, str):
        return value
    is_parts = isinstance(value, list) and bool(value) and all(map(_is_content_part, value))
    return _with_written_nulls(value, depth=0) if is_parts else text


def _is_content_part(item: Any) -> bool:
    kind = item.get("type") if isinstance(item, dict) else None
    return isinstance(kind, str) and any(word in kind for word in ("text", "image", "audio", "video"))


def _with_written_nulls(value: Any, depth: int) -> Any:
    if depth > MAX_NESTING:
        raise ValueError(f"a record is nested more than {MAX_NESTING} levels deep")
    if isinstance(value, dict):
        return {key: _with_written_nulls(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_written_nulls(item, depth + 1) for item in value]
    return WRITTEN_NULL if value is None else value
