"""Writes the folder that `Corpus` reads, a few samples at a time."""

from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np

from atoll.data import corpus
from atoll.data.corpus import CorpusKind, CorpusStats, Manifest, Sample

_FLUSH_TOKENS = 1 << 16


class CorpusWriter:
    def __init__(self, folder: Path, largest_id: int, kind: CorpusKind = "samples") -> None:
        self.num_rows = 0
        self._kind = kind
        self._num_tokens = 0
        self._num_loss_tokens = 0
        self._max_token_id = 0
        self._folder = folder
        self._dtype = np.min_scalar_type(largest_id).newbyteorder("<").str
        self._pending: list[Sample] = []
        self._pending_labels: list[bool | None] = []
        self._pending_tokens = 0
        self._spare_bits = np.zeros(0, bool)
        """The end of the loss mask so far, which does not fill a byte yet."""

    def add(self, *samples: Sample, label: bool | None = None) -> None:
        """Add a row: one sample, or a chosen and a rejected one."""
        assert len(samples) == (2 if self._kind == "pairs" else 1)
        assert (label is not None) == (self._kind == "labeled")
        self.num_rows += 1
        self._pending += samples
        self._pending_labels.append(label)
        self._pending_tokens += sum(len(sample.ids) for sample in samples)
        if self._pending_tokens >= _FLUSH_TOKENS:
            self._flush()

    def finish(
        self,
        format: str,
        num_cut: int,
        num_dropped: int,
        num_without_loss: int,
        notes: list[str],
        source_rows: Sequence[int] = (),
    ) -> None:
        self._flush()
        self._append(corpus.LOSS_MASK_FILE, np.packbits(self._spare_bits))
        stats = CorpusStats(
            format=format,
            rows=self.num_rows,
            tokens=self._num_tokens,
            scored_tokens=self._num_loss_tokens,
            rows_cut=num_cut,
            rows_dropped=num_dropped,
            rows_unscored=num_without_loss,
            max_token_id=self._max_token_id,
            notes=notes,
        )
        manifest = Manifest(
            version=corpus.VERSIONS[self._kind],
            dtype=self._dtype,  # type: ignore[arg-type]
            fingerprint=corpus.fingerprint_of(self._folder, self._kind),
            stats=stats,
            kind=self._kind,
            source_rows=tuple(source_rows) if len(source_rows) > 1 else (),
        )
        (self._folder / corpus.MANIFEST_FILE).write_bytes(msgspec.json.format(msgspec.json.encode(manifest)))

    def _flush(self) -> None:
        if not self._pending:
            return
        ids = np.concatenate([sample.ids for sample in self._pending])
        by_row = (len(self._pending_labels), -1)
        lengths = np.array([len(sample.ids) for sample in self._pending], np.int64).reshape(by_row)
        loss_counts = np.array([np.count_nonzero(mask) for _, mask in self._pending], np.int64).reshape(by_row)
        bits = np.concatenate([self._spare_bits, *(sample.loss_mask for sample in self._pending)])
        num_packed_bits = len(bits) // 8 * 8

        self._append(corpus.IDS_FILE, ids.astype(self._dtype))
        self._append(corpus.LOSS_MASK_FILE, np.packbits(bits[:num_packed_bits]))
        row_lengths = lengths.sum(axis=1)
        index = {
            corpus.STARTS_FILE: self._num_tokens + row_lengths.cumsum() - row_lengths,
            corpus.LENGTHS_FILE: row_lengths,
            corpus.LOSS_COUNTS_FILE: loss_counts.sum(axis=1),
            corpus.CHOSEN_LENGTHS_FILE: lengths[:, 0],
            corpus.CHOSEN_LOSS_COUNTS_FILE: loss_counts[:, 0],
            corpus.LABELS_FILE: np.array(self._pending_labels, bool),
        }
        for name, dtype in corpus.INDEX_DTYPES[self._kind].items():
            self._append(name, index[name].astype(dtype))

        self._num_tokens += len(ids)
        self._num_loss_tokens += int(loss_counts.sum())
        self._max_token_id = max(self._max_token_id, int(ids.max()))
        self._pending = []
        self._pending_labels = []
        self._pending_tokens = 0
        self._spare_bits = bits[num_packed_bits:]

    def _append(self, name: str, values: np.ndarray) -> None:
        with (self._folder / name).open("ab") as file:
            file.write(values.tobytes())
