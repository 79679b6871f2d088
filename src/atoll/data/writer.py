"""Writes the folder that `Corpus` reads, a few samples at a time."""

from pathlib import Path

import msgspec
import numpy as np

from atoll.data import corpus
from atoll.data.corpus import CorpusStats, Manifest, Sample

_FLUSH_TOKENS = 1 << 16


class CorpusWriter:
    def __init__(self, folder: Path, largest_id: int) -> None:
        self.num_samples = 0
        self._num_tokens = 0
        self._num_loss_tokens = 0
        self._max_token_id = 0
        self._folder = folder
        self._dtype = np.min_scalar_type(largest_id).newbyteorder("<").str
        self._pending: list[Sample] = []
        self._pending_tokens = 0
        self._spare_bits = np.zeros(0, bool)
        """The end of the loss mask so far, which does not fill a byte yet."""

    def add(self, sample: Sample) -> None:
        self.num_samples += 1
        self._pending.append(sample)
        self._pending_tokens += len(sample.ids)
        if self._pending_tokens >= _FLUSH_TOKENS:
            self._flush()

    def finish(self, format: str, num_cut: int, num_dropped: int, num_without_loss: int, notes: list[str]) -> None:
        self._flush()
        self._append(corpus.LOSS_MASK_FILE, np.packbits(self._spare_bits))
        stats = CorpusStats(
            format=format,
            rows=self.num_samples,
            tokens=self._num_tokens,
            scored_tokens=self._num_loss_tokens,
            rows_cut=num_cut,
            rows_dropped=num_dropped,
            rows_unscored=num_without_loss,
            max_token_id=self._max_token_id,
            notes=notes,
        )
        fingerprint = corpus.fingerprint_of(self._folder)
        manifest = Manifest(corpus.VERSION, self._dtype, fingerprint, stats)  # type: ignore[arg-type]
        (self._folder / corpus.MANIFEST_FILE).write_bytes(msgspec.json.format(msgspec.json.encode(manifest)))

    def _flush(self) -> None:
        if not self._pending:
            return
        ids = np.concatenate([sample.ids for sample in self._pending])
        lengths = np.array([len(sample.ids) for sample in self._pending], np.int64)
        loss_counts = np.array([np.count_nonzero(sample.loss_mask) for sample in self._pending], np.int64)
        bits = np.concatenate([self._spare_bits, *(sample.loss_mask for sample in self._pending)])
        num_packed_bits = len(bits) // 8 * 8

        self._append(corpus.IDS_FILE, ids.astype(self._dtype))
        self._append(corpus.LOSS_MASK_FILE, np.packbits(bits[:num_packed_bits]))
        starts = self._num_tokens + lengths.cumsum() - lengths
        index = {corpus.STARTS_FILE: starts, corpus.LENGTHS_FILE: lengths, corpus.LOSS_COUNTS_FILE: loss_counts}
        for name, values in index.items():
            self._append(name, values.astype(corpus.INDEX_DTYPES[name]))

        self._num_tokens += len(ids)
        self._num_loss_tokens += int(loss_counts.sum())
        self._max_token_id = max(self._max_token_id, int(ids.max()))
        self._pending = []
        self._pending_tokens = 0
        self._spare_bits = bits[num_packed_bits:]

    def _append(self, name: str, values: np.ndarray) -> None:
        with (self._folder / name).open("ab") as file:
            file.write(values.tobytes())
