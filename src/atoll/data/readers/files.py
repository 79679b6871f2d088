"""A file's format by its name, and its bytes as text."""

import gzip
import io
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from atoll.core.errors import UserError

FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst", ".raw"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    ".csv": "csv",
    **dict.fromkeys((".tsv", ".tab"), "tsv"),
    ".xlsx": "xlsx",
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    ".arrow": "arrow",
}
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd", ".zstd": "zstd"}
BLOCK_CHARS = 1 << 16
_XZ_MEMORY_BYTES = 256 << 20
"""`xz -9` needs 65 MiB to decompress."""


def compression_of(path: Path) -> str | None:
    return COMPRESSIONS.get(path.suffix.lower())


def content_suffix(path: Path) -> str:
    """The file's suffix in lower case, such as `.jsonl` for `a.JSONL.gz`."""
    return Path(path.stem if compression_of(path) else path.name).suffix.lower()


def format_of(path: Path) -> str | None:
    return FORMATS.get(content_suffix(path))


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """UTF-8 without its BOM, with every line ending turned into a line feed."""
    try:
        try:
            with _open(path, errors="strict") as file:
                yield file
        except UnicodeDecodeError:
            # The search for the line may find that damage to a compressed file is the cause.
            raise not_utf8(f"{path}, line {_first_bad_line(path)}") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        # The decompressors' OSErrors have no errno, and the system's do.
        if getattr(error, "errno", None) or not compression_of(path):
            raise
        raise UserError(
            f"{path} is not a whole {compression_of(path)} file, or needs too much memory to decompress: {error}. "
            "Download it again, or decompress it first."
        ) from None


def not_utf8(place: str) -> UserError:
    return UserError(f'{place}: this is not UTF-8 text. Save the file as UTF-8 ("CSV UTF-8" in a spreadsheet).')


@contextmanager
def _open(path: Path, errors: str) -> Iterator[TextIO]:
    with (
        path.open("rb") as raw,
        io.TextIOWrapper(_decompressed(raw, compression_of(path)), encoding="utf-8-sig", errors=errors) as file,
    ):
        yield file


def _decompressed(raw: BinaryIO, compression: str | None) -> Any:
    if compression is None:
        return raw
    if compression == "gzip":
        return gzip.GzipFile(fileobj=raw)
    if compression == "xz":
        # LZMAFile takes no limit, and allocates whatever dictionary the header asks for.
        lzma.LZMADecompressor(memlimit=_XZ_MEMORY_BYTES).decompress(raw.read(BLOCK_CHARS), max_length=1)
        raw.seek(0)
        return lzma.LZMAFile(raw)
    import pyarrow as pa

    return pa.CompressedInputStream(raw, compression)


def _first_bad_line(path: Path) -> int:
    # Decoding runs ahead of the reader, so the reader's own line number is too small.
    line = 1
    with _open(path, errors="surrogateescape") as file:
        while block := file.read(BLOCK_CHARS):
            bad = re.search("[\udc80-\udcff]", block)
            if bad:
                return line + block.count("\n", 0, bad.start())
            line += block.count("\n")
    return line
