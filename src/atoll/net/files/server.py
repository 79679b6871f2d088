"""The files that an island offers: their hashes, and sending them."""

import math
import os
import sys
import threading
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from atoll.core.errors import ProtocolError, UserError, describe
from atoll.core.files import remembered_sha256
from atoll.net.files.partial import PartialFile, current_path, whole_path
from atoll.net.files.pieces import cut_into_pieces
from atoll.net.messages import (
    FileData,
    FileInfo,
    FilePiece,
    FileRequest,
    IslandMessage,
    OpenFiles,
    PieceList,
    PieceListRequest,
    RangesRequest,
    Rejection,
)
from atoll.net.transport.channel import Channel, unexpected

CHUNK_BYTES = 1 << 18
_SAMPLE_BYTES = 1 << 13


def check_file_name(name: str) -> str:
    """Accept only a relative name that stays inside its folder, on any system."""
    parts = name.split("/")
    if (
        not name.isprintable()
        or "\\" in name
        or name[1:2] == ":"
        or len(name.encode()) > 1024
        or any(part in ("", ".", "..") or len(part.encode()) > 255 for part in parts)
    ):
        raise ProtocolError(f"The file name {name!r} is not a plain relative path.")
    return name


def file_info(path: Path) -> FileInfo:
    return FileInfo(remembered_sha256(path), path.stat().st_size)


def whole_file_info(path: Path) -> FileInfo:
    """Of a partial file, what it will be when it is whole."""
    partial = PartialFile.open(path)
    return partial.info if partial else file_info(whole_path(path))


class FileServer:
    """Joiners ask by hash, so they can read nothing but what is in the catalog.

    A file may be partial, and fill up while it is served. The catalog describes it as it will be when it is whole.
    """

    def __init__(self, files: Mapping[str, Path]) -> None:
        self._files = {check_file_name(name): path for name, path in files.items()}
        self._lock = threading.Lock()
        self._infos: dict[str, FileInfo] | None = None
        self._pieces_lock = threading.Lock()
        self._pieces: dict[Path, list[FilePiece]] = {}

    def catalog(self) -> dict[str, FileInfo]:
        with self._lock:  # Joiners that arrive together must not each hash a large model.
            if self._infos is None:
                self._infos = {name: whole_file_info(path) for name, path in self._files.items()}
            return self._infos

    def serve(self, connection: Channel, request: IslandMessage) -> None:
        """Answer requests until the joiner hangs up."""
        with suppress(OSError, ProtocolError):
            while True:
                try:
                    self._answer(connection, request)
                except (OSError, UserError) as error:
                    connection.send(Rejection(describe(error)))
                request = connection.receive(math.inf)
        connection.close()

    def _answer(self, connection: Channel, request: IslandMessage) -> None:
        match request:
            case FileRequest():
                path = self._find(request.sha256)
                if PartialFile.open(path):
                    raise FileNotFoundError("it has only the parts that its stage needs")
                _send_range(connection, path, request.offset, sys.maxsize)
            case PieceListRequest():
                connection.send(PieceList(self._pieces_of(self._find(request.sha256))))
            case RangesRequest():
                path = self._find(request.sha256)
                partial = PartialFile.open(path)
                for start, stop in request.ranges:
                    is_missing = partial and partial.missing([range(start, stop)])
                    _send_range(connection, current_path(path), start, start if is_missing else stop)
            case OpenFiles():
                pass
            case _:
                raise unexpected(request)

    def _find(self, sha256: str) -> Path:
        for name, info in self.catalog().items():
            if info.sha256 == sha256:
                return self._files[name]
        raise FileNotFoundError("it is not on offer")

    def _pieces_of(self, path: Path) -> list[FilePiece]:
        with self._pieces_lock:
            if path not in self._pieces:
                partial = PartialFile.open(path)
                try:
                    self._pieces[path] = partial.pieces if partial else cut_into_pieces(path)
                except ValueError:
                    self._pieces[path] = []
            return self._pieces[path]


def _send_range(connection: Channel, path: Path, start: int, stop: int) -> None:
    with path.open("rb") as file:
        stop = min(stop, os.fstat(file.fileno()).st_size)
        file.seek(min(start, stop))
        while data := file.read(min(CHUNK_BYTES, stop - file.tell())):
            # Weights shrink by less than a quarter, which is not worth the CPU that training would lose.
            sample = data[-_SAMPLE_BYTES:]
            compresses_well = len(zlib.compress(sample, 1)) < 0.75 * len(sample)
            payload = zlib.compress(data, 1) if compresses_well else data
            connection.send(FileData(payload, compressed=compresses_well))
    connection.send(FileData(b"", compressed=False))
