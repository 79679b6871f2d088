"""Getting the run's files: from this machine where their content is here already, or else over the network."""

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
from atoll.net.messages import FileChunk, FileInfo, FileRequest, Refusal
from atoll.net.transport.channel import Channel, unexpected
from atoll.net.transport.listener import OnEvent

PROGRESS_S = 5.0
_CHUNK_S = 60.0


@dataclass
class FetchResult:
    bytes_received: int = 0
    """As they crossed the network, so after compression."""
    bytes_reused: int = 0


def _holds(path: Path, info: FileInfo) -> bool:
    with suppress(OSError):
        return path.is_file() and path.stat().st_size == info.size and file_info(path) == info
    return False


def _destination(into: Path, name: str) -> Path:
    path = into / check_file_name(name)
    if not path.parent.resolve().is_relative_to(into.resolve()):
        raise ProtocolError(f"The file name {name!r} leads out of {into} through a symbolic link.")
    return path


def _unpack(chunk: FileChunk) -> bytes:
    try:
        # Anything beyond a chunk's size is cut off, and the hash then fails.
        return zlib.decompressobj().decompress(chunk.data, CHUNK_BYTES) if chunk.compressed else chunk.data
    except zlib.error as error:
        raise ProtocolError(f"An island sent a damaged piece of a file: {error}") from None


class FileFetcher:
    """It connects only if something has to be sent."""

    def __init__(self, dial: Callable[[], Channel], report: OnEvent) -> None:
        self._dial = dial
        self._report = report
        self._connection: Channel | None = None
        self._fetched = FetchResult()
        self._reported = time.monotonic()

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
        return self._fetched

    def _place(self, name: str, info: FileInfo, destination: Path, candidates: list[Path]) -> None:
        cached = cache_dir("files") / info.sha256
        source = next((path for path in [destination, *candidates, cached] if _holds(path, info)), None)
        if source:
            self._fetched.bytes_reused += info.size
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
            if _holds(cached, info):
                self._fetched.bytes_reused += info.size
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
                size = resumed_at = file.tell()
                for data in self._stream(name, FileRequest(info.sha256, size)):
                    size += len(data)
                    if size > info.size:
                        break
                    file.write(data)
                    digest.update(data)
                    self._progress(name, size, info.size)
            if FileInfo(digest.hexdigest(), size) != info:
                raise ProtocolError(f"{name} arrived with the wrong hash. Has it changed on the island that sent it?")
        except ProtocolError:
            path.unlink()
            raise
        self._fetched.bytes_reused += resumed_at

    def _stream(self, name: str, request: FileRequest) -> Iterator[bytes]:
        try:
            self._connection = self._connection or self._dial()
            self._connection.send(request)
            while isinstance(message := self._connection.receive(_CHUNK_S), FileChunk):
                if not message.data:
                    return
                self._fetched.bytes_received += len(message.data)
                yield _unpack(message)
        except (OSError, UserError) as error:
            raise PeerLost(f"Lost the island that was sending {name}: {describe(error)}.") from None
        if isinstance(message, Refusal):
            raise PeerLost(f"An island cannot send {name}: {message.reason}.")
        raise unexpected(message)

    def _progress(self, name: str, done: int, size: int) -> None:
        if time.monotonic() - self._reported >= PROGRESS_S:
            self._reported = time.monotonic()
            message = f"Receiving {name}: {done / 1e6:,.1f} of {size / 1e6:,.1f} MB."
            self._report("fetching", message, file=name, bytes_done=done, bytes_total=size)
