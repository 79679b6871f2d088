"""Tells a null that was written in a tool call from one that Arrow filled in.

Arrow gives each object the keys of all its neighbours, with nulls for those that it lacked. The decoder takes nulls
out again, except those that are marked here.
"""

from collections.abc import Iterator
from typing import Any

from atoll.data.readers.arrow_json import decode_json_columns
from atoll.data.readers.decoder import WRITTEN_NULL


def rows_of(batch: Any) -> list[dict[str, Any]]:
    """The rows of an Arrow record batch."""
    rows = batch.to_pylist(maps_as_pydicts="strict")
    decode_json_columns(rows, batch.schema)
    argument_types = [kind for column in batch.schema for kind in _argument_types(column)]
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
        field.name for kind in argument_types if pa.types.is_struct(kind) for field in kind if field.type == pa.null()
    ]
    functions = [found for found in _objects(row) if isinstance(found.get("name"), str)]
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


def _objects(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _objects(item)
