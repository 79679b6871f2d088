"""The files that an island offers: their hashes, and sending them."""

import math
import os
import threading
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from atoll.core.errors import ProtocolError, describe
from atoll.core.files import remembered_sha256
from atoll.net.messages import FileData, FileInfo, FileRequest, IslandMessage, Rejection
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


class FileServer:
    """Joiners ask by hash, so they can read nothing but what is in the catalog."""

    def __init__(self, files: Mapping[str, Path]) -> None:
        self._files = {check_file_name(name): path for name, path in files.items()}
        self._lock = threading.Lock()
        self._infos: dict[str, FileInfo] | None = None

    def catalog(self) -> dict[str, FileInfo]:
        with self._lock:  # Joiners that arrive together must not each hash a large model.
            if self._infos is None:
                self._infos = {name: file_info(path) for name, path in self._files.items()}
            return self._infos

    def serve(self, connection: Channel, request: IslandMessage) -> None:
        """Answer requests until the joiner hangs up."""
        with suppress(OSError, ProtocolError):
            while True:
                if not isinstance(request, FileRequest):
                    raise unexpected(request)
                try:
                    self._send(connection, request)
                except OSError as error:
                    connection.send(Rejection(describe(error)))
                request = connection.receive(math.inf)
        connection.close()

    def _send(self, connection: Channel, request: FileRequest) -> None:
        paths = [self._files[name] for name, info in self.catalog().items() if info.sha256 == request.sha256]
        if not paths:
            raise FileNotFoundError("it is not on offer")
        with paths[0].open("rb") as file:
            file.seek(min(request.offset, os.fstat(file.fileno()).st_size))
            while data := file.read(CHUNK_BYTES):
                # Weights shrink by less than a quarter, which is not worth the CPU that training would lose.
                sample = data[-_SAMPLE_BYTES:]
                compresses_well = len(zlib.compress(sample, 1)) < 0.75 * len(sample)
                payload = zlib.compress(data, 1) if compresses_well else data
                connection.send(FileData(payload, compressed=compresses_well))
        connection.send(FileData(b"", compressed=False))
