"""Parquet, a few rows at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from atoll.core.errors import UserError
from atoll.data.records import Record


def read_parquet(path: Path) -> Iterator[Record]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    number = 0
    try:
        # With a buffer, pages are read as they are needed rather than a whole row group at once.
        with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            for batch in file.iter_batches(batch_size=128, use_threads=False):
                for fields in batch.to_pylist(maps_as_pydicts="strict"):
                    number += 1
                    yield arrow_record(f"{path}, row {number}", fields)
    except (pa.ArrowException, OSError, ValueError, KeyError, OverflowError) as error:
        where = f" after row {number}" if number else ""
        raise UserError(f"{path} cannot be read as Parquet{where}: {error}") from None


def arrow_record(place: str, fields: dict[str, Any]) -> Record:
    """Arrow gives each object the keys of all its neighbours, filled with nulls. Those are taken out again."""
    return Record(place, {name: _without_nulls(value) for name, value in fields.items()})


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return value
