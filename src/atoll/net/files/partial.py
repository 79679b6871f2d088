"""A file of which this machine has only some pieces: a sparse file, and a record of what it holds.

It has a hidden name until it is whole, so no other program can take its holes for content. The record is the only
state, so the threads and processes that fill and serve the file need share nothing else.
"""

import hashlib
from bisect import bisect_right
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

import msgspec
from filelock import FileLock

from atoll.core.errors import ProtocolError, UserError
from atoll.core.files import cache_dir, flush, link_file, remembered_sha256, write_text
from atoll.net.messages import Count, FileInfo, FilePiece

FORMAT = 1
_PREFIX = ".incomplete-"
_RECORD_SUFFIX = ".pieces"


class _Record(msgspec.Struct):
    format: int
    info: FileInfo
    pieces: list[FilePiece]
    held: set[Count]
    """The starts of the pieces that have been verified and are on the disk."""


def partial_path(path: Path) -> Path:
    return path.with_name(_PREFIX + path.name)


def whole_path(path: Path) -> Path:
    return path.with_name(path.name.removeprefix(_PREFIX))


def is_partial(path: Path) -> bool:
    return path.name.startswith(_PREFIX)


def current_path(path: Path) -> Path:
    """Where the file with this name is now, whether whole or partial."""
    return partial_path(path) if not path.exists() and partial_path(path).exists() else path


def discard_partial_files(folder: Path, keep: Collection[str] = ()) -> None:
    """`keep` has the names of whole files."""
    for record in folder.glob(f"{_PREFIX}*{_RECORD_SUFFIX}"):
        path = whole_path(record.with_suffix(""))
        if path.name not in keep or path.exists():
            _discard(path)


def _record_path(path: Path) -> Path:
    return path.with_name(_PREFIX + path.name + _RECORD_SUFFIX)


def _discard(path: Path) -> None:
    partial_path(path).unlink(missing_ok=True)
    _record_path(path).unlink(missing_ok=True)


def _read_record(path: Path) -> _Record | None:
    try:
        record = msgspec.json.decode(_record_path(path).read_bytes(), type=_Record)
        is_usable = record.format == FORMAT and partial_path(path).stat().st_size == record.info.size
    except (OSError, msgspec.DecodeError, RecursionError):
        return None
    return record if is_usable else None


class PartialFile:
    """What the file held when it was opened, and what has been written through this object since."""

    def __init__(self, path: Path, record: _Record) -> None:
        self.path = path
        """Its name once it is whole."""
        self.info = record.info
        self.pieces = record.pieces
        self._held = record.held

    @classmethod
    def open(cls, path: Path) -> "PartialFile | None":
        """None if the file is whole or absent. `path` may be either of its names."""
        path = whole_path(path)
        record = _read_record(path)
        if current_path(path) == path:
            return None
        if not record:
            raise UserError(
                f"{_record_path(path)} is damaged, so it is not known which parts of {path.name} are here. "
                "Join the run again, which fetches them anew."
            )
        return cls(path, record)

    @classmethod
    def resume(cls, path: Path, info: FileInfo) -> "PartialFile | None":
        """What an earlier transfer of this content has left, if anything."""
        record = _read_record(path)
        return cls(path, record) if record and record.info == info and not path.exists() else None

    @classmethod
    def create(cls, path: Path, info: FileInfo, pieces: list[FilePiece]) -> "PartialFile":
        """An empty one, in place of whatever has that name."""
        _discard(path)
        path.unlink(missing_ok=True)
        created = cls(path, _Record(FORMAT, info, pieces, set()))
        created._write_record()
        with partial_path(path).open("wb") as file:
            file.truncate(info.size)
        return created

    def missing(self, ranges: Iterable[range]) -> list[FilePiece]:
        """The pieces that these bytes need and that are not here, in the file's order."""
        indices: set[int] = set()
        for span in filter(None, ranges):
            first = bisect_right(self.pieces, span.start, key=lambda piece: piece.stop)
            stop = bisect_right(self.pieces, span.stop - 1, key=lambda piece: piece.start)
            indices.update(range(first, stop))
        return [self.pieces[index] for index in sorted(indices) if self.pieces[index].start not in self._held]

    @property
    def has_all_pieces(self) -> bool:
        return all(piece.start in self._held for piece in self.pieces)

    def write(self, piece: FilePiece, data: bytes) -> None:
        """Others learn of it at the next `save`."""
        if len(data) != piece.stop - piece.start or hashlib.sha256(data).hexdigest() != piece.sha256:
            raise ProtocolError(
                f"A piece of {self.path.name} arrived with the wrong hash. Has it changed on the island that sent it?"
            )
        with current_path(self.path).open("r+b") as file:
            file.seek(piece.start)
            file.write(data)
        self._held.add(piece.start)

    def save(self) -> None:
        """Record what has been written. After a crash, the record names no piece that did not reach the disk."""
        with self._lock():
            record = _read_record(self.path)
            if record:
                flush(partial_path(self.path))
                self._held |= record.held
                self._write_record()

    def finish(self) -> None:
        """Give a file that has all pieces its real name. If its hash is wrong, the damaged pieces count as missing."""
        sparse = partial_path(self.path)
        with self._lock():
            if self.path.exists():
                return
            if remembered_sha256(sparse) != self.info.sha256:
                self._forget_damaged_pieces()
                return
            try:
                sparse.replace(self.path)
            except PermissionError:  # Windows renames no file that is mapped.
                link_file(self.path, sparse)
                return
            _record_path(self.path).unlink(missing_ok=True)

    def _forget_damaged_pieces(self) -> None:
        with partial_path(self.path).open("rb") as file:
            for piece in self.pieces:
                if hashlib.sha256(file.read(piece.stop - piece.start)).hexdigest() != piece.sha256:
                    self._held.discard(piece.start)
        if self.has_all_pieces:
            with suppress(OSError):
                _record_path(self.path).unlink()
            raise UserError(
                f"The pieces of {self.path} do not give the file that the run offered. Has it changed on the island "
                "that sent it? Join the run again, which fetches it anew."
            )
        self._write_record()

    def _lock(self) -> FileLock:
        return FileLock(cache_dir("files") / f"{self.info.sha256}.pieces.lock")

    def _write_record(self) -> None:
        record = _Record(FORMAT, self.info, self.pieces, self._held)
        write_text(_record_path(self.path), msgspec.json.encode(record).decode())
