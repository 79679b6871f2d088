"""Fetches a run's files by hash: from this machine if it has their content already, or else over the network."""

import hashlib
import shutil
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from atoll.core.errors import PeerLost, ProtocolError, UserError, describe
from atoll.core.files import PARTIAL, cache_dir, scratch_beside
from atoll.net.files.partial import PartialFile, current_path
from atoll.net.files.pieces import LENGTH_BYTES, check_pieces, header_range
from atoll.net.files.server import CHUNK_BYTES, check_file_name, file_info
from atoll.net.messages import (
    FileData,
    FileInfo,
    FilePiece,
    FileRequest,
    IslandMessage,
    PieceList,
    PieceListRequest,
    RangesRequest,
    Rejection,
)
from atoll.net.transport.channel import STALL_S, Channel, unexpected
from atoll.net.transport.listener import OnEvent

PROGRESS_S = 5.0
_CHUNK_TIMEOUT_S = 60.0
_SAVE_S = 2.0
"""How often the pieces that have arrived are recorded. A crash loses the rest."""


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


def _lost_island(name: str, error: Exception) -> PeerLost:
    return PeerLost(f"Lost the island that was sending {name}: {describe(error)}.")


class FileFetcher:
    """Downloads files from a `FileServer`, through a cache. It connects only if a file is missing."""

    def __init__(self, dial: Callable[[], Channel], on_event: OnEvent) -> None:
        self._dial = dial
        self._on_event = on_event
        self._connection: Channel | None = None
        self._is_cancelled = False
        self.result = FetchResult()
        self._last_report = time.monotonic()

    def fetch(
        self,
        files: Mapping[str, FileInfo],
        into: Path,
        have: Iterable[Path],
        parts: Mapping[str, Sequence[range]] | None = None,
    ) -> FetchResult:
        """Of a safetensors file that is named in `parts`, only the header and those ranges cross the network."""
        destinations = {name: _destination(into, name) for name in files}
        candidates = list(have)
        with self._transferring(into):
            for name, destination in destinations.items():
                self._place(name, files[name], destination, candidates, (parts or {}).get(name))
                candidates.append(destination)
        return self.result

    def fetch_ranges(self, ranges: Mapping[Path, Sequence[range]]) -> None:
        """Add to these partial files what the island has of those ranges, which may be nothing."""
        with self._transferring(next(iter(ranges)).parent):
            for path, wanted in ranges.items():
                partial = PartialFile.open(path)
                if partial:
                    self._download_ranges(partial, wanted)

    def cancel(self) -> None:
        """From any thread: the transfer raises `PeerLost`."""
        self._is_cancelled = True
        if self._connection:
            self._connection.close()

    @contextmanager
    def _transferring(self, into: Path) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(f"Cannot write the run's files to {error.filename or into}: {describe(error)}.") from None
        finally:
            if self._connection:
                self._connection.close()

    def _place(
        self, name: str, info: FileInfo, destination: Path, candidates: list[Path], ranges: Sequence[range] | None
    ) -> None:
        cached = cache_dir("files") / info.sha256
        source = next((path for path in [destination, *candidates, cached] if _has_content(path, info)), None)
        if source:
            self.result.bytes_reused += info.size
        elif ranges is not None and self._place_in_part(name, info, destination, ranges):
            return
        else:
            source = cached
            self._fill_cache(name, info, cached)
        if source != destination:
            with scratch_beside(destination) as scratch:
                shutil.copyfile(source, scratch)  # With a hard link, editing either file would change both.
                scratch.replace(destination)

    def _place_in_part(self, name: str, info: FileInfo, destination: Path, ranges: Sequence[range]) -> bool:
        """False if the file can only be had whole."""
        partial = self._start_partial(name, info, destination)
        if not partial:
            return False
        self._require_ranges(partial, [range(LENGTH_BYTES)])
        self._require_ranges(partial, [header_range(current_path(destination)), *ranges])
        return True

    def _fill_cache(self, name: str, info: FileInfo, cached: Path) -> None:
        # Two joiners on one machine share the download: the second waits here for the first.
        with FileLock(cached.with_suffix(".lock")):
            if _has_content(cached, info):
                self.result.bytes_reused += info.size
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
                self._send(name, FileRequest(info.sha256, size))
                for data in self._receive_chunks(name):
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
        self.result.bytes_reused += resumed_at

    def _start_partial(self, name: str, info: FileInfo, destination: Path) -> PartialFile | None:
        """None if the file cannot be cut into pieces."""
        partial = PartialFile.resume(destination, info)
        if partial:
            return partial
        self._send(name, PieceListRequest(info.sha256))
        answer = self._receive(name, STALL_S)  # The island reads the whole file first.
        if not isinstance(answer, PieceList):
            raise unexpected(answer)
        return PartialFile.create(destination, info, check_pieces(answer.pieces, info.size)) if answer.pieces else None

    def _require_ranges(self, partial: PartialFile, ranges: Sequence[range]) -> None:
        self._download_ranges(partial, ranges)
        if partial.missing(ranges):
            raise PeerLost(f"An island lacks parts of {partial.path.name} that this one needs.")

    def _download_ranges(self, partial: PartialFile, ranges: Sequence[range]) -> None:
        """Take what the island has of them."""
        name = partial.path.name
        pieces = partial.missing(ranges)
        if pieces:
            total = sum(piece.stop - piece.start for piece in pieces)
            done = 0
            saved_at = time.monotonic()
            self._send(name, RangesRequest(partial.info.sha256, [(piece.start, piece.stop) for piece in pieces]))
            try:
                for piece in pieces:
                    data = self._receive_piece(name, piece)
                    if data:
                        partial.write(piece, data)
                        done += len(data)
                        self._report_progress(name, done, total)
                    if time.monotonic() - saved_at >= _SAVE_S:
                        partial.save()
                        saved_at = time.monotonic()
            finally:
                partial.save()
        if partial.has_all_pieces:
            partial.finish()

    def _receive_piece(self, name: str, piece: FilePiece) -> bytes:
        data = bytearray()
        for chunk in self._receive_chunks(name):
            data += chunk
            if len(data) > piece.stop - piece.start:
                raise ProtocolError(f"An island sent more of {name} than was asked for.")
        return bytes(data)

    def _receive_chunks(self, name: str) -> Iterator[bytes]:
        while isinstance(message := self._receive(name, _CHUNK_TIMEOUT_S), FileData):
            if not message.data:
                return
            self.result.bytes_received += len(message.data)
            yield _decompress(message)
        raise unexpected(message)

    def _send(self, name: str, request: IslandMessage) -> None:
        try:
            self._connection = self._connection or self._dial()
            if self._is_cancelled:
                raise ConnectionError("the transfer was cancelled")
            self._connection.send(request)
        except (OSError, UserError) as error:
            raise _lost_island(name, error) from None

    def _receive(self, name: str, timeout_s: float) -> IslandMessage:
        assert self._connection
        try:
            message = self._connection.receive(timeout_s)
        except OSError as error:
            raise _lost_island(name, error) from None
        if isinstance(message, Rejection):
            raise PeerLost(f"An island cannot send {name}: {message.reason}.")
        return message

    def _report_progress(self, name: str, done: int, size: int) -> None:
        if time.monotonic() - self._last_report >= PROGRESS_S:
            self._last_report = time.monotonic()
            message = f"Receiving {name}: {done / 1e6:,.1f} of {size / 1e6:,.1f} MB."
            self._on_event("fetching", message, file=name, bytes_done=done, bytes_total=size)
