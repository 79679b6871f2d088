"""The log-probability of each sample under the reference model, computed when it is first needed and then cached."""

import hashlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import msgspec
import numpy as np
import torch

from atoll.models.packing import MaskedSample
from atoll.training.batch import Batch

FORMAT = 1


class _Line(msgspec.Struct):
    format: int
    model: str
    samples: list[int]
    logprobs: list[float]


class ReferenceCache:
    """A sample is known by a hash of its tokens and its loss mask, whichever row or data set it comes from."""

    def __init__(self, path: Path | None = None, model: str = "") -> None:
        """With a `path`, the values outlast the process. `model` tells apart whatever would give other values."""
        self._path = path
        self._model = model
        self._sums: dict[int, float] = {}
        if path and path.exists():
            self._read(path)

    def sums(self, batch: Batch) -> list[float]:
        """For each sample, the sum over its loss tokens. `add` must have had them."""
        return [self._sums[_key(batch.read(index))] for index in range(len(batch))]

    def missing(self, batches: Iterable[Batch]) -> list[Batch]:
        """The rows of these batches that have a sample without a value."""
        found = []
        for batch in batches:
            rows = [row for row in batch.rows if any(_key(sample) not in self._sums for sample in batch.samples(row))]
            if rows:
                found.append(batch.select([index for row in rows for index in row]))
        return found

    def add(self, batch: Batch, reference_logprobs: Callable[[Batch], list[np.ndarray]]) -> None:
        new = {}
        for index, logprobs in enumerate(reference_logprobs(batch)):
            key = _key(batch.read(index))
            if key not in self._sums:
                new[key] = torch.from_numpy(logprobs).sum().item()  # Rounded as `Rows.sum` rounds the policy's.
        self._sums |= new
        if self._path and new:
            line = _Line(FORMAT, self._model, list(new), list(new.values()))
            with self._path.open("ab") as file:
                # The break comes first, since a kill may have cut the last line short.
                file.write(b"\n" + msgspec.json.encode(line))

    def _read(self, path: Path) -> None:
        """Whatever cannot be read is computed again."""
        with path.open("rb") as file:
            for text in file:
                with suppress(ValueError, msgspec.DecodeError, RecursionError):
                    line = msgspec.json.decode(text, type=_Line)
                    if (line.format, line.model) == (FORMAT, self._model):
                        self._sums |= dict(zip(line.samples, line.logprobs, strict=True))


def _key(sample: MaskedSample) -> int:
    ids, loss_mask = sample
    digest = hashlib.blake2b(ids.astype("<u4").tobytes() + loss_mask.tobytes(), digest_size=8).digest()
    return int.from_bytes(digest, "little")
