"""The recording on disk: numbered files of JSON lines in `timings/`, of which the oldest are deleted."""

import codecs
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import msgspec

from atoll.core.errors import UserError
from atoll.core.formats import LOG_FORMAT, Versioned, check_format
from atoll.diagnose.entries import FORMAT, Entry, Finding, Header, Incident, IslandJoined, StepEntry, decode, encode

T = TypeVar("T")
FOLDER = "timings"
FILE_BYTES = 2 << 20
NUM_FILES = 32
_MAX_CARRIED = 2048
_MAX_LINE_BYTES = 1 << 20


@dataclass
class LogContents:
    entries: list[Entry] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def files(run: Path) -> list[Path]:
    return sorted((run / FOLDER).glob("[0-9]" * 8 + ".jsonl"))


def read(run: Path) -> LogContents:
    """Reads every entry that can be read. Damage becomes a warning."""
    contents = LogContents()
    for path in files(run)[-2 * NUM_FILES :]:
        num_damaged = 0
        num_before = len(contents.entries)
        try:
            for entry in _entries(path):
                if entry is None:
                    num_damaged += 1
                else:
                    contents.entries.append(entry)
        except FileNotFoundError:
            continue  # A live run has just deleted it.
        except OSError as error:
            contents.warnings.append(f"{path} cannot be read: {error.strerror}.")
            continue
        if num_damaged:
            contents.warnings.append(f"{path} has {num_damaged:,} damaged or cut-off lines, which were left out.")
        elif len(contents.entries) == num_before:
            contents.warnings.append(f"{path} is empty.")
    return contents


def jsonl_lines(path: Path) -> Iterator[bytes]:
    """The lines of a JSON Lines file that may have been through an editor. A line that is too long comes in parts."""
    with path.open("rb") as file:
        while line := file.readline(_MAX_LINE_BYTES):
            line = line.removeprefix(codecs.BOM_UTF8)
            if not line.isspace():
                yield line


def read_lines(path: Path, kind: type[T], warnings: list[str]) -> Iterator[T]:
    """The lines of one of the run's JSON Lines files. Damage becomes a warning."""
    decoder = msgspec.json.Decoder(kind, strict=False)
    num_damaged = 0
    versions = msgspec.json.Decoder(Versioned)
    try:
        for line in jsonl_lines(path):
            try:
                check_format(path, versions.decode(line).format, LOG_FORMAT)
                yield decoder.decode(line)
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                num_damaged += 1
    except FileNotFoundError:
        return
    except OSError as error:
        warnings.append(f"{path} cannot be read: {error.strerror}.")
    if num_damaged:
        warnings.append(f"{path} has {num_damaged:,} damaged or cut-off lines, which were left out.")


def _entries(path: Path) -> Iterator[Entry | None]:
    """Yields None for each damaged line."""
    for line in jsonl_lines(path):
        entry = decode(line)
        if isinstance(entry, Header) and entry.format > FORMAT:
            raise UserError(f"{path} has format {entry.format}, and this atoll reads up to {FORMAT}. Upgrade.")
        yield entry


class TimingLog:
    """Appends to the recording.

    Each file starts with the joins, incidents and findings so far, so deleting old files loses only old steps.
    One thread writes. Any call may raise `OSError`.
    """

    def __init__(self, run: Path) -> None:
        self._run = run
        self._carried: dict[object, bytes] = {}
        (run / FOLDER).mkdir(exist_ok=True)
        self._number = 0
        self._num_bytes = FILE_BYTES
        if earlier := files(run):
            self._continue_from(earlier[-1])

    def write(self, lines: Iterable[tuple[Entry, bytes]], findings: Iterable[Finding] = ()) -> None:
        """Appends the entries with their encoded lines. The current `findings` are written only if a file begins."""
        if self._num_bytes >= FILE_BYTES:
            self._begin_file(findings)
        texts = []
        for entry, line in lines:
            texts += [line, b"\n"]
            if not isinstance(entry, StepEntry):
                self._carry(entry)
        with self._path.open("ab") as file:
            self._num_bytes += file.write(b"".join(texts))

    def _continue_from(self, path: Path) -> None:
        self._number = int(path.stem)
        for entry in filter(None, _entries(path)):
            self._carry(entry)
        # After a line that was cut off, the next write begins a new file.
        if path.read_bytes().endswith(b"\n"):
            self._num_bytes = path.stat().st_size

    @property
    def _path(self) -> Path:
        return self._run / FOLDER / f"{self._number:08d}.jsonl"

    def _begin_file(self, findings: Iterable[Finding]) -> None:
        self._number += 1
        first_lines = []
        room = FILE_BYTES // 2
        for line in reversed([*self._carried.values(), *map(encode, findings)]):
            room -= len(line) + 1
            if room > 0:
                first_lines.append(line)
        self._num_bytes = self._path.write_bytes(b"\n".join([encode(Header(FORMAT)), *reversed(first_lines), b""]))
        for path in files(self._run)[:-NUM_FILES]:
            path.unlink(missing_ok=True)

    def _carry(self, entry: Entry) -> None:
        key: object
        match entry:
            case IslandJoined():
                key = entry.process
            case Incident():
                key = entry.what, entry.process, entry.epoch, entry.observer
            case Finding():
                key = entry.kind, entry.island, entry.first_step
            case _:
                return
        self._carried.pop(key, None)
        self._carried[key] = encode(entry)
        if len(self._carried) > _MAX_CARRIED:
            del self._carried[next(iter(self._carried))]


def pack(run: Path) -> bytes:
    """The newest part of the recording, compressed for an island that joins later."""
    return zlib.compress(b"".join(path.read_bytes() for path in files(run)[-2:]), 1)


def unpack(packed: bytes) -> list[bytes]:
    try:
        return zlib.decompressobj().decompress(packed, 4 * FILE_BYTES).splitlines()
    except zlib.error:
        return []
