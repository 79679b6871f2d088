"""Arrow's JSON type. `datasets` stores values of mixed types or with differing keys in it, as JSON text."""

import json
from typing import Any

from atoll.core.records import MAX_NESTING
from atoll.data.readers.decoder import WRITTEN_NULL


def decode_json_columns(rows: list[dict[str, Any]], schema: Any) -> None:
    for column in schema:
        if _holds_json(column.type):
            for row in rows:
                row[column.name] = _decoded(row[column.name], column.type, may_be_text=True)


def _is_json(kind: Any) -> bool:
    return getattr(kind, "extension_name", None) == "arrow.json"


def _holds_json(kind: Any) -> bool:
    return _is_json(kind) or any(_holds_json(kind.field(index).type) for index in range(kind.num_fields))


def _decoded(value: Any, kind: Any, may_be_text: bool = False) -> Any:
    import pyarrow as pa

    if value is None or not _holds_json(kind):
        return value
    if _is_json(kind):
        return _parsed(value, may_be_text)
    if pa.types.is_map(kind) and isinstance(value, dict):
        return {key: _decoded(item, kind.item_type) for key, item in value.items()}
    if pa.types.is_struct(kind):
        is_turn = "role" in value or "from" in value
        return {
            field.name: _decoded(value[field.name], field.type, is_turn and field.name in ("content", "value"))
            for field in kind
        }
    if isinstance(value, list):
        return [_decoded(item, kind.value_type) for item in value]
    return value


def _parsed(text: str, may_be_text: bool) -> Any:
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
