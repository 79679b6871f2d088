"""A prepared corpus: a folder of tokenized samples with their loss masks, read through memory maps.

It is indexed by row. A row is one sample, or the two samples of a preference pair, which are stored end to end.
"""

import copy
import hashlib
import mmap
import sys
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple, Self

import msgspec
import numpy as np

from atoll.core.errors import UserError
from atoll.core.files import sha256

CorpusKind = Literal["samples", "pairs", "labeled"]
"""What a row is: a sample; a chosen and a rejected sample; or a sample that is labeled as desirable or undesirable."""

ROW_NAMES: dict[CorpusKind, str] = {"samples": "samples", "pairs": "preference pairs", "labeled": "labeled samples"}
"""What messages call the rows."""
VERSIONS: dict[CorpusKind, int] = {"samples": 1, "pairs": 2, "labeled": 2}
MANIFEST_FILE = "corpus.json"
IDS_FILE = "ids.bin"
LOSS_MASK_FILE = "scored.bin"  # One bit for each token.
STARTS_FILE = "starts.bin"
LENGTHS_FILE = "lengths.bin"
LOSS_COUNTS_FILE = "scored_counts.bin"
CHOSEN_LENGTHS_FILE = "chosen_lengths.bin"
CHOSEN_LOSS_COUNTS_FILE = "chosen_scored_counts.bin"
LABELS_FILE = "labels.bin"
_COMMON_INDEX = {STARTS_FILE: "<i8", LENGTHS_FILE: "<i4", LOSS_COUNTS_FILE: "<i4"}
INDEX_DTYPES: dict[CorpusKind, dict[str, str]] = {
    "samples": _COMMON_INDEX,
    "pairs": _COMMON_INDEX | {CHOSEN_LENGTHS_FILE: "<i4", CHOSEN_LOSS_COUNTS_FILE: "<i4"},
    "labeled": _COMMON_INDEX | {LABELS_FILE: "u1"},
}
"""The files that hold one value for each row."""
_MAX_RESIDENT_BYTES = 8 << 20
"""The pages of a larger file are released after each read."""


class Sample(NamedTuple):
    ids: np.ndarray
    loss_mask: np.ndarray
    """True for each token that is a prediction target. The first token never is one."""


class CorpusStats(msgspec.Struct, frozen=True):
    """Stored in the manifest, which calls a loss token a scored token."""

    format: str
    rows: int
    tokens: int
    scored_tokens: int
    rows_cut: int
    rows_dropped: int
    rows_unscored: int
    max_token_id: int
    notes: list[str]


class Manifest(msgspec.Struct, frozen=True, omit_defaults=True):
    version: int
    dtype: Literal["|u1", "<u2", "<u4"]
    fingerprint: str
    stats: CorpusStats
    kind: CorpusKind = "samples"
    source_rows: tuple[int, ...] = ()
    """The number of rows from each source, if there are several."""


class _Versioned(msgspec.Struct):
    version: int


def fingerprint_of(folder: Path, kind: CorpusKind = "samples") -> str:
    """A hash of the samples alone, whatever file they came from."""
    names = (IDS_FILE, LOSS_MASK_FILE, *INDEX_DTYPES[kind])
    return hashlib.sha256(" ".join(sha256(folder / name) for name in names).encode()).hexdigest()


class Corpus:
    """A sequence of rows. Opening it verifies the fingerprint, and raises `UserError` if the folder is damaged.

    `lengths` and `loss_token_counts` hold each row's total. `source_rows` holds the number of rows from each source.
    """

    kind: CorpusKind = "samples"
    labels: np.ndarray | None = None
    """In a labeled corpus, whether each row is desirable."""

    def __init__(self, folder: Path) -> None:
        self.folder = Path(folder)
        self._large_mappings: list[mmap.mmap] = []
        try:
            manifest = self._read_manifest()
            self.stats = manifest.stats
            self.kind = manifest.kind
            self.source_rows = manifest.source_rows or (self.stats.rows,)
            self.fingerprint = manifest.fingerprint
            self._ids = self._map(IDS_FILE, manifest.dtype, self.stats.tokens)
            self._loss_mask_bits = self._map(LOSS_MASK_FILE, "u1", (self.stats.tokens + 7) // 8)
            dtypes = INDEX_DTYPES[self.kind]
            self._index = {name: self._map(name, dtype, self.stats.rows) for name, dtype in dtypes.items()}
            self.lengths = self._index[LENGTHS_FILE]
            self.loss_token_counts = self._index[LOSS_COUNTS_FILE]
            if self.kind == "labeled":
                self.labels = self._index[LABELS_FILE].view(bool)
            if fingerprint_of(self.folder, self.kind) != self.fingerprint:
                raise ValueError("its content does not match its fingerprint")
            if (self.lengths.sum(), self.loss_token_counts.sum()) != (self.stats.tokens, self.stats.scored_tokens):
                raise ValueError("its samples do not add up to its totals")
            if sum(self.source_rows) != self.stats.rows or min(self.source_rows) < 0:
                raise ValueError("its sources do not add up to its rows")
        except (OSError, ValueError, msgspec.DecodeError) as error:
            raise UserError(f"{self.folder} is not usable prepared data: {error}. Delete it and run again.") from None

    def __len__(self) -> int:
        return self.stats.rows

    def __getitem__(self, index: int) -> Sample:
        """A copy of the row's first sample, with int64 ids. Of a pair, that is the chosen one."""
        return self.samples(index)[0]

    def samples(self, index: int) -> tuple[Sample, ...]:
        """Copies of the row's samples. A pair gives the chosen one, then the rejected one."""
        ids, loss_mask = self._read_row(index)
        if self.kind != "pairs":
            return (Sample(ids, loss_mask),)
        end = int(self._index[CHOSEN_LENGTHS_FILE][index])
        return Sample(ids[:end], loss_mask[:end]), Sample(ids[end:], loss_mask[end:])

    @property
    def samples_per_row(self) -> int:
        return 2 if self.kind == "pairs" else 1

    @cached_property
    def sample_lengths(self) -> np.ndarray:
        """Of shape (rows, samples_per_row)."""
        return self._by_sample(self.lengths, CHOSEN_LENGTHS_FILE)

    @cached_property
    def sample_loss_token_counts(self) -> np.ndarray:
        """Of shape (rows, samples_per_row)."""
        return self._by_sample(self.loss_token_counts, CHOSEN_LOSS_COUNTS_FILE)

    def with_truncated_lengths(self, seq_len: int) -> Self:
        """A copy for estimates of memory. Its samples are not truncated, and must not be read."""
        cut = copy.copy(self)
        cut.sample_lengths = np.minimum(self.sample_lengths, seq_len)
        cut.lengths = cut.sample_lengths.sum(axis=1)
        return cut

    def _by_sample(self, totals: np.ndarray, chosen_file: str) -> np.ndarray:
        if self.kind != "pairs":
            return totals[:, None]
        chosen = self._index[chosen_file]
        return np.stack([chosen, totals - chosen], axis=1)

    def _read_row(self, index: int) -> Sample:
        start = int(self._index[STARTS_FILE][index])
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
        """The tokens before a conversation's last answer, or before a preference's response. A document has none."""
        ids, loss_mask = self[index]
        answer_starts = np.flatnonzero(loss_mask[1:] & ~loss_mask[:-1]) + 1
        prompt_length = answer_starts[-1 if self.kind == "samples" else 0]
        return ids[:prompt_length] if prompt_length > 1 else None

    def _read_manifest(self) -> Manifest:
        text = (self.folder / MANIFEST_FILE).read_bytes()
        version = msgspec.json.decode(text, type=_Versioned).version
        if version not in VERSIONS.values():
            newest = max(VERSIONS.values())
            raise ValueError(f"it has format version {version}, and this atoll reads versions 1 to {newest}")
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
