"""A prepared corpus: a folder of tokenized samples with their loss masks, read through memory maps."""

import hashlib
import mmap
import sys
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec
import numpy as np

from atoll.core.errors import UserError
from atoll.core.files import sha256

VERSION = 1
MANIFEST_FILE = "corpus.json"
IDS_FILE = "ids.bin"
LOSS_MASK_FILE = "scored.bin"  # One bit for each token.
STARTS_FILE = "starts.bin"
LENGTHS_FILE = "lengths.bin"
LOSS_COUNTS_FILE = "scored_counts.bin"
INDEX_DTYPES = {STARTS_FILE: "<i8", LENGTHS_FILE: "<i4", LOSS_COUNTS_FILE: "<i4"}
"""The files that hold one value for each sample."""
ARRAY_FILES = (IDS_FILE, LOSS_MASK_FILE, *INDEX_DTYPES)
_MAX_RESIDENT_BYTES = 8 << 20
"""The pages of a larger file are released after each read."""


class Sample(NamedTuple):
    ids: np.ndarray
    loss_mask: np.ndarray
    """True for each token that is a prediction target. The first token never is one."""


class CorpusStats(msgspec.Struct, frozen=True):
    """Stored in the manifest, which calls a sample a row, and a loss token a scored token."""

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
    """A hash of the samples alone, whatever file they came from."""
    return hashlib.sha256(" ".join(sha256(folder / name) for name in ARRAY_FILES).encode()).hexdigest()


class Corpus:
    """A sequence of samples. Opening it verifies the fingerprint, and raises `UserError` if the folder is damaged."""

    def __init__(self, folder: Path) -> None:
        self.folder = Path(folder)
        self._large_mappings: list[mmap.mmap] = []
        try:
            manifest = self._read_manifest()
            self.stats = manifest.stats
            self.fingerprint = manifest.fingerprint
            self._ids = self._map(IDS_FILE, manifest.dtype, self.stats.tokens)
            self._loss_mask_bits = self._map(LOSS_MASK_FILE, "u1", (self.stats.tokens + 7) // 8)
            self._starts = self._map(STARTS_FILE, INDEX_DTYPES[STARTS_FILE], self.stats.rows)
            self.lengths = self._map(LENGTHS_FILE, INDEX_DTYPES[LENGTHS_FILE], self.stats.rows)
            self.loss_token_counts = self._map(LOSS_COUNTS_FILE, INDEX_DTYPES[LOSS_COUNTS_FILE], self.stats.rows)
            if fingerprint_of(self.folder) != self.fingerprint:
                raise ValueError("its content does not match its fingerprint")
            if (self.lengths.sum(), self.loss_token_counts.sum()) != (self.stats.tokens, self.stats.scored_tokens):
                raise ValueError("its samples do not add up to its totals")
        except (OSError, ValueError, msgspec.DecodeError) as error:
            raise UserError(f"{self.folder} is not usable prepared data: {error}. Delete it and run again.") from None

    def __len__(self) -> int:
        return self.stats.rows

    def __getitem__(self, index: int) -> Sample:
        """A copy of one sample, with int64 ids."""
        start = int(self._starts[index])
        length = int(self.lengths[index])
        ids = self._ids[start : start + length].astype(np.int64)
        bits = np.unpackbits(self._loss_mask_bits[start // 8 : (start + length + 7) // 8])
        loss_mask = bits[start % 8 :][:length].astype(bool)
        if sys.platform != "win32":
            for mapping in self._large_mappings:
                mapping.madvise(mmap.MADV_DONTNEED)  # Or all that a run has read would count as its memory.
        return Sample(ids, loss_mask)

    @property
    def has_prompts(self) -> bool:
        return self.stats.format != "text"

    def prompt_ids(self, index: int) -> np.ndarray | None:
        """The tokens before a conversation's last answer. A window of a document has none."""
        ids, loss_mask = self[index]
        answer_starts = np.flatnonzero(loss_mask[1:] & ~loss_mask[:-1]) + 1
        prompt_length = answer_starts[-1]
        return ids[:prompt_length] if prompt_length > 1 else None

    def _read_manifest(self) -> Manifest:
        text = (self.folder / MANIFEST_FILE).read_bytes()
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
        if name in (IDS_FILE, LOSS_MASK_FILE) and size > _MAX_RESIDENT_BYTES and isinstance(array.base, mmap.mmap):
            self._large_mappings.append(array.base)
        return np.asarray(array)
