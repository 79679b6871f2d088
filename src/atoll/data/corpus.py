"""A prepared corpus: a flat folder of token rows, read through memory maps."""

import hashlib
import mmap
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec
import numpy as np

from atoll.core.errors import UserError
from atoll.core.files import sha256

VERSION = 1
MANIFEST = "corpus.json"
IDS = "ids.bin"
SCORED = "scored.bin"  # One bit for each token.
STARTS = "starts.bin"
LENGTHS = "lengths.bin"
SCORED_COUNTS = "scored_counts.bin"
ROW_DTYPES = {STARTS: "<i8", LENGTHS: "<i4", SCORED_COUNTS: "<i4"}
ARRAYS = (IDS, SCORED, *ROW_DTYPES)
_SMALL_BYTES = 8 << 20


class Row(NamedTuple):
    ids: np.ndarray
    scored: np.ndarray
    """`scored[i]` says that token i is a prediction target, so `scored[0]` is always false."""


class CorpusStats(msgspec.Struct, frozen=True):
    format: str
    rows: int
    tokens: int
    scored_tokens: int
    rows_cut: int
    rows_dropped: int
    rows_unscored: int
    max_token_id: int
    notes: list[str]


class Manifest(msgspec.Struct, frozen=True):
    version: int
    dtype: Literal["|u1", "<u2", "<u4"]
    fingerprint: str
    stats: CorpusStats


class _Versioned(msgspec.Struct):
    version: int


def fingerprint_of(folder: Path) -> str:
    """A hash of the rows alone, whatever file they came from."""
    return hashlib.sha256(" ".join(sha256(folder / name) for name in ARRAYS).encode()).hexdigest()


class Corpus:
    """Opening checks the folder against its fingerprint, and raises `UserError` if it is damaged."""

    def __init__(self, folder: Path) -> None:
        self.folder = Path(folder)
        self._large = list[mmap.mmap]()
        try:
            manifest = self._read_manifest()
            self.stats = manifest.stats
            self.fingerprint = manifest.fingerprint
            self._ids = self._map(IDS, manifest.dtype, self.stats.tokens)
            self._scored = self._map(SCORED, "u1", -(-self.stats.tokens // 8))
            self._starts = self._map(STARTS, ROW_DTYPES[STARTS], self.stats.rows)
            self.lengths = self._map(LENGTHS, ROW_DTYPES[LENGTHS], self.stats.rows)
            self.scored_counts = self._map(SCORED_COUNTS, ROW_DTYPES[SCORED_COUNTS], self.stats.rows)
            if fingerprint_of(self.folder) != self.fingerprint:
                raise ValueError("its content does not match its fingerprint")
            if (self.lengths.sum(), self.scored_counts.sum()) != (self.stats.tokens, self.stats.scored_tokens):
                raise ValueError("its rows do not add up to its totals")
        except (OSError, ValueError, msgspec.DecodeError) as error:
            raise UserError(f"{self.folder} is not usable prepared data: {error}. Delete it and run again.") from None

    def __len__(self) -> int:
        return self.stats.rows

    def __getitem__(self, index: int) -> Row:
        """A copy of one row, with int64 ids."""
        start = int(self._starts[index])
        length = int(self.lengths[index])
        bits = np.unpackbits(self._scored[start // 8 : (start + length + 7) // 8])
        row = Row(self._ids[start : start + length].astype(np.int64), bits[start % 8 :][:length].astype(bool))
        for mapping in self._large:
            mapping.madvise(mmap.MADV_DONTNEED)  # Or all that a run has read would count as its memory.
        return row

    @property
    def has_prompts(self) -> bool:
        return self.stats.format != "text"

    def prompt_ids(self, index: int) -> np.ndarray | None:
        """The tokens before a conversation's last answer. A window of a document has none."""
        ids, scored = self[index]
        start = np.flatnonzero(scored[1:] & ~scored[:-1])[-1] + 1
        return ids[:start] if start > 1 else None

    def _read_manifest(self) -> Manifest:
        text = (self.folder / MANIFEST).read_bytes()
        version = msgspec.json.decode(text, type=_Versioned).version
        if version != VERSION:
            raise ValueError(f"it has format version {version}, and this atoll reads version {VERSION}")
        return msgspec.json.decode(text, type=Manifest)

    def _map(self, name: str, dtype: str, count: int) -> np.ndarray:
        size = (self.folder / name).stat().st_size
        expected = count * np.dtype(dtype).itemsize
        if size != expected:
            raise ValueError(f"{name} has {size} bytes instead of {expected}")
        array = np.memmap(self.folder / name, dtype=dtype, mode="r")
        if name in (IDS, SCORED) and size > _SMALL_BYTES and isinstance(array.base, mmap.mmap):
            self._large.append(array.base)
        return np.asarray(array)
