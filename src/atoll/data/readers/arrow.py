"""Arrow files, as `datasets` writes them with `save_to_disk`."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from atoll.core.bounded_reads import read_text
from atoll.core.errors import UserError
from atoll.core.records import MAX_RECORD_CHARS, Record
from atoll.data.readers.arrow_rows import batch_to_rows
from atoll.data.readers.decoder import Decoder, DecodeRequest, memory_allowed

_BATCH_ROWS = 128
_MAX_EXPANSION = 32
"""Memory for each byte of the file. One compressed record batch may be the whole file."""
_RANDOM_ACCESS_MAGIC = b"ARROW1"


def read_arrow(path: Path, decoder: Decoder) -> Iterator[Record]:
    memory_bytes = memory_allowed(path.stat().st_size, _MAX_EXPANSION)
    return decoder.records(DecodeRequest(str(path), "pyarrow.ipc", partial(_decode, path), memory_bytes))


def saved_shards(folder: Path) -> set[str] | None:
    """The data files that `save_to_disk` wrote there, if any. `Dataset.map` leaves its caches beside them."""
    state = folder / "state.json"
    if not state.is_file():
        return None
    try:
        names = {str(entry["filename"]) for entry in json.loads(read_text(state, MAX_RECORD_CHARS))["_data_files"]}
    except (ValueError, KeyError, TypeError, RecursionError):
        raise UserError(f"{state} does not list the data set's files. Save it again, or name its files.") from None
    missing = names - {path.name for path in folder.iterdir()}
    if missing:
        raise UserError(f"{state} lists {min(missing)[:80]!r}, which is missing. Copy or save the data set again.")
    return names


def _decode(path: Path) -> Iterator[Record]:
    """Runs in the decoder's process."""
    import pyarrow as pa

    number = 0
    try:
        with path.open("rb") as source:
            for batch in _batches(source):
                batch.validate(full=True)  # Arrow follows a file's offsets without checking them.
                for start in range(0, len(batch), _BATCH_ROWS):
                    for fields in batch_to_rows(batch.slice(start, _BATCH_ROWS)):
                        number += 1
                        yield Record(f"{path}, row {number}", fields)
    except MemoryError:
        raise
    except (pa.ArrowException, OSError, ValueError, KeyError, TypeError, OverflowError) as error:
        where = f" after row {number}" if number else ""
        raise UserError(f"{path} cannot be read as Arrow{where}: {error}") from None


def _batches(source: BinaryIO) -> Iterator[Any]:
    import pyarrow as pa

    is_stream = source.read(len(_RANDOM_ACCESS_MAGIC)) != _RANDOM_ACCESS_MAGIC
    source.seek(0)
    options = pa.ipc.IpcReadOptions(use_threads=False)
    if is_stream:
        yield from pa.ipc.open_stream(source, options=options)
    else:
        file = pa.ipc.open_file(source, options=options)
        yield from map(file.get_batch, range(file.num_record_batches))
