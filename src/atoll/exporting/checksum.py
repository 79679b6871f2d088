"""A checksum in an exported GGUF file's metadata, by which atoll knows the file as its own and as unchanged.

A plain marker would not do, since other tools copy a file's metadata into what they make of it.
"""

from pathlib import Path
from typing import BinaryIO

import xxhash

_KEY = "atoll.checksum"
_DIGITS = 32
PLACEHOLDER = {_KEY: "0" * _DIGITS}
"""Metadata that must come early in the file."""
_OPENING_BYTES = 1024
_TYPE_AND_LENGTH_BYTES = 12
_CHUNK_BYTES = 1 << 20


def write_checksum(path: Path) -> None:
    with path.open("r+b") as file:
        position = _find_value(file)
        assert position is not None
        digest = _digest_after(file, position)
        file.seek(position)
        file.write(digest)


def has_valid_checksum(path: Path) -> bool:
    with path.open("rb") as file:
        position = _find_value(file)
        if position is None:
            return False
        file.seek(position)
        return file.read(_DIGITS) == _digest_after(file, position)


def _find_value(file: BinaryIO) -> int | None:
    start = file.read(_OPENING_BYTES).find(_KEY.encode())
    return None if start < 0 else start + len(_KEY) + _TYPE_AND_LENGTH_BYTES


def _digest_after(file: BinaryIO, position: int) -> bytes:
    digest = xxhash.xxh3_128()
    file.seek(position + _DIGITS)
    while chunk := file.read(_CHUNK_BYTES):
        digest.update(chunk)
    return digest.hexdigest().encode()
