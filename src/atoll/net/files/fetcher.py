"""Fetches a run's files by hash: from this machine if it has their content already, or else over the network."""

import hashlib
import shutil
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from atoll.core.errors import PeerLost, ProtocolError, UserError, describe
from atoll.core.files import PARTIAL, cache_dir, scratch_beside
from atoll.net.files.server import CHUNK_BYTES, check_file_name, file_info
from atoll.net.messages import FileData, FileInfo, FileRequest, Rejection
from atoll.net.transport.channel import Channel, unexpected
from atoll.net.transport.listener import OnEvent

PROGRESS_S = 5.0
_CHUNK_TIMEOUT_S = 60.0


@dataclass
class FetchResult:
    bytes_received: int = 0
    """As they crossed the network, so after compression."""
    bytes_reused: int = 0


def _has_content(path: Path, info: FileInfo) -> bool:
    with suppress(OSError):
        return path.is_file() and path.stat().st_size == info.size and file_info(path) == info
    return False


def _destination(into: Path, name: str) -> Path:
    path = into / check_file_name(name)
    if not path.parent.resolve().is_relative_to(into.resolve()):
        raise ProtocolError(f"The file name {name!r} leads out of {into} through a symbolic link.")
    return path


def _decompress(chunk: FileData) -> bytes:
    try:
        # Anything beyond a chunk's size is cut off, and the hash then fails.
        return zlib.decompressobj().decompress(chunk.data, CHUNK_BYTES) if chunk.compressed else chunk.data
    except zlib.error as error:
        raise ProtocolError(f"An island sent a damaged chunk of a file: {error}") from None


class FileFetcher:
    """Downloads files from a `FileServer`, through a cache. It connects only if a file is missing."""

    def __init__(self, dial: Callable[[], Channel], on_event: OnEvent) -> None:
        self._dial = dial
        self._on_event = on_event
        self._connection: Channel | None = None
        self._result = FetchResult()
        self._last_report = time.monotonic()

    def fetch(self, files: Mapping[str, FileInfo], into: Path, have: Iterable[Path]) -> FetchResult:
        destinations = {name: _destination(into, name) for name in files}
        candidates = list(have)
        try:
            for name, destination in destinations.items():
                self._place(name, files[name], destination, candidates)
                candidates.append(destination)
        except OSError as error:
            raise UserError(f"Cannot write the run's files to {error.filename or into}: {describe(error)}.") from None
        finally:
            if self._connection:
                self._connection.close()
        return self._result

    def _place(self, name: str, info: FileInfo, destination: Path, candidates: list[Path]) -> None:
        cached = cache_dir("files") / info.sha256
        source = next((path for path in [destination, *candidates, cached] if _has_content(path, info)), None)
        if source:
            self._result.bytes_reused += info.size
        else:
            source = cached
            self._fill_cache(name, info, cached)
        if source != destination:
            with scratch_beside(destination) as scratch:
                shutil.copyfile(source, scratch)  # With a hard link, editing either file would change both.
                scratch.replace(destination)

    def _fill_cache(self, name: str, info: FileInfo, cached: Path) -> None:
        # Two joiners on one machine share the download: the second waits here for the first.
        with FileLock(cached.with_suffix(".lock")):
            if _has_content(cached, info):
                self._result.bytes_reused += info.size
                return
            partial = cached.with_name(PARTIAL + cached.name)
            resumed = partial.exists()
            try:
                self._download(name, info, partial)
            except ProtocolError:
                if not resumed:
                    raise
                self._download(name, info, partial)  # A crash may have damaged the part that was here.
            partial.replace(cached)

    def _download(self, name: str, info: FileInfo, path: Path) -> None:
        """Go on from whatever `path` holds. It is removed if the result is wrong, and kept if the island is lost."""
        try:
            with path.open("a+b") as file:
                file.seek(0)
                digest = hashlib.file_digest(file, "sha256")
                resumed_at = file.tell()
                size = resumed_at
                for data in self._receive_chunks(name, FileRequest(info.sha256, size)):
                    size += len(data)
                    if size > info.size:
                        break
                    file.write(data)
                    digest.update(data)
                    self._report_progress(name, size, info.size)
            if FileInfo(digest.hexdigest(), size) != info:
                raise ProtocolError(f"{name} arrived with the wrong hash. Has it changed on the island that sent it?")
        except ProtocolError:
            path.unlink()
            raise
        self._result.bytes_reused += resumed_at

    def _receive_chunks(self, name: str, request: FileRequest) -> Iterator[bytes]:
        try:
            self._connection = self._connection or self._dial()
            self._connection.send(request)
            while isinstance(message := self._connection.receive(_CHUNK_TIMEOUT_S), FileData):
                if not message.data:
                    return
                self._result.bytes_received += len(message.data)
                yield _decompress(message)
        except (OSError, UserError) as error:
            raise PeerLost(f"Lost the island that was sending {name}: {describe(error)}.") from None
        if isinstance(message, Rejection):
            raise PeerLost(f"An island cannot send {name}: {message.reason}.")
        raise unexpected(message)

    def _report_progress(self, name: str, done: int, size: int) -> None:
        if time.monotonic() - self._last_report >= PROGRESS_S:
            self._last_report = time.monotonic()
            message = f"Receiving {name}: {done / 1e6:,.1f} of {size / 1e6:,.1f} MB."
            self._on_event("fetching", message, file=name, bytes_done=done, bytes_total=size)
