"""A file's format by its name, and its bytes as text."""

import gzip
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from atoll.core.errors import UserError

FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst", ".raw"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    ".csv": "csv",
    **dict.fromkeys((".tsv", ".tab"), "tsv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
}
BLOCK_CHARS = 1 << 16


def format_of(path: Path) -> str | None:
    return FORMATS.get(Path(path.name.lower().removesuffix(".gz")).suffix)


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """UTF-8 without its BOM, with every line ending turned into a line feed."""
    try:
        try:
            with _open(path, errors="strict") as file:
                yield file
        except UnicodeDecodeError:
            # The search for the line may find that a damaged gzip file is the cause.
            raise not_utf8(f"{path}, line {_first_bad_line(path)}") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path} is not a whole gzip file: {error}.") from None


def not_utf8(place: str) -> UserError:
    return UserError(f'{place}: this is not UTF-8 text. Save the file as UTF-8 ("CSV UTF-8" in a spreadsheet).')


def _open(path: Path, errors: str) -> TextIO:
    if path.suffix.lower() == ".gz":
        return gzip.open(path, "rt", encoding="utf-8-sig", errors=errors)
    return path.open(encoding="utf-8-sig", errors=errors)


def _first_bad_line(path: Path) -> int:
    # Decoding runs ahead of the reader, so the reader's own line number is too small.
    line = 1
    with _open(path, errors="surrogateescape") as file:
        while block := file.read(BLOCK_CHARS):
            if bad := re.search("[\udc80-\udcff]", block):
                return line + block.count("\n", 0, bad.start())
            line += block.count("\n")
    return line
