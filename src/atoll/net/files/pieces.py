"""Cuts a safetensors file into pieces that can be fetched and verified one by one. No piece spans two tensors."""

import hashlib
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO

import msgspec

from atoll.core.errors import ProtocolError
from atoll.net.messages import Count, FilePiece

PIECE_BYTES = 1 << 20
"""What a transfer that breaks off can lose."""
LENGTH_BYTES = 8
"""A file starts with the length of its header."""
_MAX_HEADER_BYTES = 100 << 20
_MAX_PIECES = 1 << 14
"""Larger files have larger pieces, so that their list fits in a message."""


class _Entry(msgspec.Struct):
    data_offsets: tuple[Count, Count]


def header_range(path: Path) -> range:
    with path.open("rb") as file:
        return range(_header_stop(file))


def tensor_ranges(path: Path) -> dict[str, range]:
    """The bytes of each tensor. A file that is not safetensors raises `ValueError`."""
    with path.open("rb") as file:
        data_start = _header_stop(file)
        if data_start > _MAX_HEADER_BYTES:
            raise ValueError("its header is too large")
        text = file.read(data_start - LENGTH_BYTES)
    try:
        header = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        header.pop("__metadata__", None)
        offsets = {name: msgspec.json.decode(entry, type=_Entry).data_offsets for name, entry in header.items()}
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"its header is damaged: {error}") from None
    return {name: range(data_start + start, data_start + stop) for name, (start, stop) in offsets.items()}


def cut_into_pieces(path: Path) -> list[FilePiece]:
    """Reads the whole file. One that is not safetensors raises `ValueError`."""
    size = path.stat().st_size
    edges = {0, size, *(edge for span in tensor_ranges(path).values() for edge in (span.start, span.stop))}
    if max(edges) > size:
        raise ValueError("it is shorter than its header says")
    piece_bytes = max(PIECE_BYTES, size // _MAX_PIECES)
    pieces = []
    with path.open("rb") as file:
        for first, last in pairwise(sorted(edges)):
            for start in range(first, last, piece_bytes):
                stop = min(start + piece_bytes, last)
                pieces.append(FilePiece(start, stop, hashlib.sha256(file.read(stop - start)).hexdigest()))
    return pieces


def check_pieces(pieces: list[FilePiece], size: int) -> list[FilePiece]:
    """Accept only pieces that cover a file of this size exactly."""
    starts = [piece.start for piece in pieces]
    stops = [piece.stop for piece in pieces]
    largest = max(PIECE_BYTES, size // _MAX_PIECES)
    if [*starts, size] != [0, *stops] or not all(0 < piece.stop - piece.start <= largest for piece in pieces):
        raise ProtocolError("An island sent a list of pieces that do not make up the file.")
    return pieces


def _header_stop(file: BinaryIO) -> int:
    return LENGTH_BYTES + int.from_bytes(file.read(LENGTH_BYTES), "little")
