"""Writes the folder that `Corpus` reads, a few rows at a time."""

from pathlib import Path

import msgspec
import numpy as np

from atoll.data import corpus
from atoll.data.corpus import CorpusStats, Manifest, Row

_FLUSH_TOKENS = 1 << 16


class CorpusWriter:
    def __init__(self, folder: Path, largest_id: int) -> None:
        self.rows = self.tokens = self.scored_tokens = self.max_token_id = 0
        self._folder = folder
        self._dtype = np.min_scalar_type(largest_id).newbyteorder("<").str
        self._waiting: list[Row] = []
        self._waiting_tokens = 0
        self._spare_bits = np.zeros(0, bool)

    def add(self, row: Row) -> None:
        self.rows += 1
        self._waiting.append(row)
        self._waiting_tokens += len(row.ids)
        if self._waiting_tokens >= _FLUSH_TOKENS:
            self._flush()

    def finish(self, format: str, rows_cut: int, rows_dropped: int, rows_unscored: int, notes: list[str]) -> None:
        self._flush()
        self._append(corpus.SCORED, np.packbits(self._spare_bits))
        stats = CorpusStats(
            format=format,
            rows=self.rows,
            tokens=self.tokens,
            scored_tokens=self.scored_tokens,
            rows_cut=rows_cut,
            rows_dropped=rows_dropped,
            rows_unscored=rows_unscored,
            max_token_id=self.max_token_id,
            notes=notes,
        )
        fingerprint = corpus.fingerprint_of(self._folder)
        manifest = Manifest(corpus.VERSION, self._dtype, fingerprint, stats)  # type: ignore[arg-type]
        (self._folder / corpus.MANIFEST).write_bytes(msgspec.json.format(msgspec.json.encode(manifest)))

    def _flush(self) -> None:
        if not self._waiting:
            return
        ids = np.concatenate([row.ids for row in self._waiting])
        lengths = np.array([len(row.ids) for row in self._waiting], np.int64)
        counts = np.array([np.count_nonzero(row.scored) for row in self._waiting], np.int64)
        bits = np.concatenate([self._spare_bits, *(row.scored for row in self._waiting)])
        whole_bytes = len(bits) // 8 * 8

        self._append(corpus.IDS, ids.astype(self._dtype))
        self._append(corpus.SCORED, np.packbits(bits[:whole_bytes]))
        starts = self.tokens + lengths.cumsum() - lengths
        for name, values in {corpus.STARTS: starts, corpus.LENGTHS: lengths, corpus.SCORED_COUNTS: counts}.items():
            self._append(name, values.astype(corpus.ROW_DTYPES[name]))

        self.tokens += len(ids)
        self.scored_tokens += int(counts.sum())
        self.max_token_id = max(self.max_token_id, int(ids.max()))
        self._waiting = []
        self._waiting_tokens = 0
        self._spare_bits = bits[whole_bytes:]

    def _append(self, name: str, values: np.ndarray) -> None:
        with (self._folder / name).open("ab") as file:
            file.write(values.tobytes())
