"""Parquet, a few rows at a time."""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from atoll.core.errors import UserError
from atoll.core.records import Record
from atoll.data.readers.arrow_rows import batch_to_rows
from atoll.data.readers.decoder import Decoder, DecodeRequest, memory_allowed

_BATCH_ROWS = 128
_MAX_EXPANSION = 32
"""Memory for each byte of the file. One page may be the whole file, and text compresses about 3 to 10 times."""


def read_parquet(path: Path, decoder: Decoder, as_v1: bool = False) -> Iterator[Record]:
    """`as_v1` reads as version 1 of the rules did, which kept no null in an object and decoded no JSON."""
    memory_bytes = memory_allowed(path.stat().st_size, _MAX_EXPANSION)
    return decoder.records(DecodeRequest(str(path), "pyarrow.parquet", partial(_decode, path, as_v1), memory_bytes))


def _decode(path: Path, as_v1: bool) -> Iterator[Record]:
    """Runs in the decoder's process."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    number = 0
    try:
        # With a buffer, pages are read as they are needed rather than a whole row group at once.
        with path.open("rb") as source, pq.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False) as file:
            for group in range(file.num_row_groups):
                for fields in _group_rows(file, group, as_v1):
                    number += 1
                    yield Record(f"{path}, row {number}", fields)
    except MemoryError:
        raise
    except (pa.ArrowException, OSError, ValueError, KeyError, TypeError, OverflowError) as error:
        where = f" after row {number}" if number else ""
        raise UserError(f"{path} cannot be read as Parquet{where}: {error}") from None


def _group_rows(file: Any, group: int, as_v1: bool) -> Iterator[dict[str, Any]]:
    num_read = 0
    try:
        for fields in _rows(file, group, _BATCH_ROWS, as_v1):
            yield fields
            num_read += 1
        return
    except MemoryError:
        pass
    # Rows that share a long value may fit one by one.
    yield from islice(_rows(file, group, 1, as_v1), num_read, None)


def _rows(file: Any, group: int, batch_rows: int, as_v1: bool) -> Iterator[dict[str, Any]]:
    for batch in file.iter_batches(batch_size=batch_rows, row_groups=[group], use_threads=False):
        if as_v1:
            yield from batch.to_pylist(maps_as_pydicts="strict")
        else:
            yield from batch_to_rows(batch)
